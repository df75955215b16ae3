"""jax-mpk generate"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

from . import options
from .loading import device_name, load_models
from .template_args import TemplateArgs, as_kwargs
from .terminal import Activity, activity, note, stdin, write

if TYPE_CHECKING:
    from jax_mpk.generation import Completion, Sampling
    from jax_mpk.models import Decoder

EXAMPLES = (
    'generate "Why is the sky blue?"',
    'generate --temperature 0.8 --top-p 0.9 --seed 1 "Write a haiku."',
    'generate --model openai-community/gpt2 --raw --max-tokens 40 "Once upon a time"',
    'generate --model Qwen/Qwen3-0.6B --template-arg enable_thinking=false "What is 2 + 2?"',
    'generate --quantize int8 --speculate lookup "Repeat after me: one, two, three, four."',
    'generate --adapter ./my-lora "Why is the sky blue?"',
    'generate --devices 3 "Why is the sky blue?"',
)


def generate(
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The prompt, or - to read it from stdin.")],
    model: options.Model = options.DEFAULT_MODEL,
    adapter: options.Adapter = None,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    template_args: TemplateArgs = None,
    max_tokens: options.MaxTokens = 256,
    stop: options.Stop = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    presence_penalty: options.PresencePenalty = None,
    frequency_penalty: options.FrequencyPenalty = None,
    seed: options.Seed = None,
    dtype: options.DType = None,
    quantize: options.Quantize = None,
    kv_cache_dtype: options.KVCacheDType = options.CacheDTypeName.auto,
    engine: options.Engine = options.EngineName.mpk,
    devices: options.Devices = 1,
    fallback: options.Fallback = False,
    speculate: options.Speculate = None,
    draft: options.Draft = None,
    tree_size: options.TreeSize = None,
    guess_cost: options.GuessCost = None,
) -> None:
    """Answer or continue a prompt. The new text goes to stdout, and the figures to stderr."""
    from jax_mpk import generation

    penalties = repetition_penalty, presence_penalty, frequency_penalty
    choices = checked_choices(generation.Sampling(temperature, top_k, top_p, seed, min_p, *penalties), stop)
    if raw and template_args:
        raise ValueError("--template-arg cannot be combined with --raw, which skips the template.")
    text = _read_stdin() if prompt == "-" else prompt
    if not text:
        raise ValueError("The prompt is empty.")
    decoder, speculation = load_models(
        model, dtype, quantize, speculate, draft, tree_size, guess_cost, devices, adapter
    )
    if not raw and decoder.tokenizer is not None and decoder.tokenizer.template is None:
        note("This checkpoint has no chat template, so the prompt is continued as raw text.")
    with activity() as shown:
        completion = generation.generate(
            decoder,
            text,
            max_tokens=max_tokens,
            **choices,
            raw=raw,
            chat_template_kwargs=as_kwargs(template_args),
            kv_cache_dtype=kv_cache_dtype,
            engine=engine.value,
            fallback=fallback,
            **speculation,
            on_text=lambda row, piece: write(piece),
            on_phase=lambda phase: show_phase(shown, phase),
        )
    write("\n")
    report(decoder, completion)


def checked_choices(sampling: Sampling, stop: list[str] | None) -> dict[str, Any]:
    """The options that choose tokens and end a text. Bad ones are refused before anything is loaded."""
    if stop and not all(stop):
        raise ValueError("--stop must not be empty.")
    return vars(sampling) | {"stop": stop}


def show_phase(shown: Activity, phase: str) -> None:
    if phase == "decoding":
        shown.hide()
    else:
        shown.show(phase)


def report(model: Decoder, completion: Completion) -> None:
    if completion.finish == "context":
        note(f"Stopped: the model's context of {model.config.context:,} tokens is full.")
    elif completion.finish == "length":
        note("Stopped at --max-tokens.")
    cost = completion.statistics
    weights = f" with {model.quantize} weights" if model.quantize else ""
    share = f"speculating in {cost.guessing_steps:,} of {cost.steps:,} steps"
    speculated = f", {cost.tokens_per_step:.2f} tokens a step, {share}" if cost.speculated else ""
    note(
        f"engine {cost.engine}, back end {device_name(model.devices)}, {model.dtype.name}{weights}: "
        f"compile {cost.compile_seconds:.1f} s, prefill {cost.prefill_seconds:.1f} s, "
        f"{len(completion.tokens)} tokens at {cost.tokens_per_second:,.1f} tokens/s, "
        f"{cost.gigabytes_per_second:,.1f} GB/s{speculated}"
    )


def _read_stdin() -> str:
    try:
        return stdin().buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"The prompt on stdin is not UTF-8 text (see byte {error.start}).") from None
