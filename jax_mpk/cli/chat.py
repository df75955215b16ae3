"""jax-mpk chat"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from . import options
from .generate import checked_choices, report, show_phase
from .loading import load_models
from .template_args import TemplateArgs, as_kwargs
from .terminal import activity, note, printable, stdin, write

EXAMPLES = ("chat", 'chat --system "Answer in French." --temperature 0.7')


def chat(
    model: options.Model = options.DEFAULT_MODEL,
    adapter: options.Adapter = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    template_args: TemplateArgs = None,
    max_tokens: options.MaxTokens = 512,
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
    """Talk to a model, one line a turn. /reset starts afresh; /exit, Ctrl-D or Ctrl-C leaves."""
    at_keyboard = stdin().isatty()

    from jax_mpk.generation import Chat, Sampling

    penalties = repetition_penalty, presence_penalty, frequency_penalty
    choices = checked_choices(Sampling(temperature, top_k, top_p, seed, min_p, *penalties), stop)
    decoder, speculation = load_models(
        model, dtype, quantize, speculate, draft, tree_size, guess_cost, devices, adapter
    )
    conversation = Chat(
        decoder,
        system=system,
        chat_template_kwargs=as_kwargs(template_args),
        max_tokens=max_tokens,
        **choices,
        kv_cache_dtype=kv_cache_dtype,
        engine=engine.value,
        fallback=fallback,
        **speculation,
    )
    for line in _lines(at_keyboard):
        if line.strip() in ("/exit", "/quit"):
            break
        if line.strip() == "/reset":
            conversation.reset()
            note("Started a new conversation.")
        elif line.strip():
            try:
                with activity() as shown, _Transcript() as transcript:
                    reply = conversation.send(
                        line,
                        on_text=transcript.answer,
                        on_reasoning=transcript.reason,
                        on_phase=lambda phase: show_phase(shown, phase),
                    )
            except ValueError as error:
                if not at_keyboard:  # a script's later lines assume that this one was answered
                    raise
                note(f"error: {error} /reset starts a new conversation.")
                continue
            write("\n")
            report(decoder, reply)


class _Transcript(contextlib.AbstractContextManager["_Transcript"]):
    """Writes reasoning to stderr, on lines of its own, so that a pipe gets the answer alone."""

    _is_reasoning = False

    def reason(self, text: str) -> None:
        self._is_reasoning = True
        print(printable(text), end="", file=sys.stderr, flush=True)

    def answer(self, text: str) -> None:
        self._end_reasoning()
        write(text)

    def __exit__(self, *_: object) -> None:
        self._end_reasoning()

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            note("\n")


def _lines(at_keyboard: bool) -> Iterator[str]:
    if at_keyboard:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
        note("/reset starts a new conversation; /exit or Ctrl-D leaves.")
    while True:
        try:
            line = input("> " if at_keyboard and sys.stdout.isatty() else "")
        except EOFError:
            return
        yield line.removeprefix("\ufeff").removesuffix("\r")
