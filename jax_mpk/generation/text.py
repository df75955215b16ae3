"""`generate`: prompts in, completions out, on an engine that is made to fit them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from jax_mpk.models import Decoder

from .engine import Engine
from .request import Completion, Request, as_list, is_templated
from .sampling import Sampling
from .served import Served, require_served, require_tokenizer
from .sizing import PAGE_SIZE
from .step import require_batch
from .trees import MAX_TREE_SIZE

Prompt = str | Sequence[int]
Phase = Literal["compiling", "prefilling", "decoding"]
SMALLEST_CACHE = 256


def generate(
    model: Served,
    prompt: Prompt | Sequence[Prompt],
    *,
    max_tokens: int = 256,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    presence_penalty: float | None = None,
    frequency_penalty: float | None = None,
    seed: int | None = None,
    stop_tokens: Iterable[int] | None = None,
    stop: str | Iterable[str] | None = None,
    logprobs: int | None = None,
    raw: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    kv_cache_dtype: str | None = None,
    engine: str = "mpk",
    speculate: str | None = None,
    draft: Decoder | None = None,
    tree_size: int | None = None,
    guess_cost: float | None = None,
    fallback: bool = False,
    on_text: Callable[[int, str], None] | None = None,
    on_phase: Callable[[Phase], None] | None = None,
) -> Any:
    """Continues a prompt, giving a Completion; or a list of up to 64 prompts, giving a list of them.

    Args:
        model: from jax_mpk.load.
        prompt: text or token ids, or a list of either. Text goes through the chat template, if there is one.
        max_tokens: the most new tokens for each prompt.
        temperature: 0 is greedy. The default is 0, or 1 if top_k, top_p or min_p is given.
        top_k: samples from the k likeliest tokens.
        top_p: samples from the fewest likeliest tokens that hold this share of the probability.
        min_p: samples from the tokens that are at least this share as likely as the likeliest.
        repetition_penalty: divides a positive logit, and multiplies a negative one, of any token so far.
        presence_penalty: is taken from the logit of each token that has been generated.
        frequency_penalty: is taken from it once for each time.
        seed: makes sampling repeatable.
        stop_tokens: ids that end a completion. By default, the checkpoint's.
        stop: a string, or several, before which the text ends. A reply's reasoning is not searched.
        logprobs: gives each token's log-probability, and so many of the likeliest tokens', up to 20.
        raw: skips the chat template.
        chat_template_kwargs: variables for the chat template, such as {"enable_thinking": False}.
        kv_cache_dtype: "fp8" or "int8" keeps keys and values in a byte each, which can change the text.
            None or "auto" keeps them in the model's dtype.
        engine: "mpk" runs each step as one kernel; "xla" leaves it to XLA.
        speculate: "lookup" guesses tokens from earlier in the text, and checks several in one step.
        draft: a smaller model with the same tokenizer, to make the guesses instead.
        tree_size: the tokens in each such step, from 2 to 16. The default is 8.
        guess_cost: what such a step costs, in plain steps. By default it is measured. Steps are plain while
            guesses gain less than that, so 1 or less always guesses.
        fallback: leaves to XLA what a kernel cannot run, and the collectives of a model on several devices.
        on_text: called with a prompt's index and each new piece of its text.
        on_phase: called as "compiling", "prefilling" and "decoding" begin.
    """
    penalties = repetition_penalty, presence_penalty, frequency_penalty
    sampling = Sampling(temperature, top_k, top_p, seed, min_p, *penalties)
    require_served(model)
    prompts, is_batch = _as_batch(prompt)
    require_batch(len(prompts))
    if on_text is not None:
        require_tokenizer(model)
    # In a batch that has some text, the template's variables are for that alone.
    takes_variables = [is_templated(model, one, raw) for one in prompts]
    shared: dict[str, Any] = {
        "max_tokens": max_tokens,
        "stop_tokens": None if stop_tokens is None else list(stop_tokens),
        "stop": stop if stop is None or isinstance(stop, str) else list(stop),
        "logprobs": logprobs,
        "raw": raw,
    }
    requests = [
        Request(
            model,
            one,
            chat_template_kwargs=chat_template_kwargs if takes or not any(takes_variables) else None,
            **shared,
            **vars(own),
        )
        for one, takes, own in zip(prompts, takes_variables, sampling.for_rows(len(prompts)), strict=True)
    ]
    longest = max(len(request.prompt) for request in requests) + max_tokens
    options = {
        "kv_cache_dtype": kv_cache_dtype,
        "engine": engine,
        "speculate": speculate,
        "draft": draft,
        "tree_size": tree_size,
        "guess_cost": guess_cost,
        "fallback": fallback,
    }
    runner = fitted_engine(model, len(requests), bucket(longest), options)
    completions = complete(runner, requests, on_text, on_phase)
    return completions if is_batch else completions[0]


def bucket(tokens: int) -> int:
    """Few sizes of cache, so that few kernels are compiled."""
    return max(SMALLEST_CACHE, 1 << (tokens - 1).bit_length())


def fitted_engine(model: Served, rows: int, capacity: int, options: Mapping[str, Any]) -> Engine:
    """An engine that always runs so many rows, each with room for its whole text."""
    context = min(capacity, model.context)
    spare = MAX_TREE_SIZE if options["speculate"] or options["draft"] is not None else 0
    pages = rows * -(-(context + spare) // PAGE_SIZE) + 1  # and one to copy a page into
    sizes: dict[str, Any] = {"max_batch": rows, "context": context, "cache_tokens": pages * PAGE_SIZE}
    return Engine(model, prefill_chunk=None, batch_sizes=(), **sizes, **options)


def complete(
    engine: Engine,
    requests: Sequence[Request],
    on_text: Callable[[int, str], None] | None,
    on_phase: Callable[[Phase], None] | None,
) -> list[Completion]:
    """Runs requests together on this thread. They share their statistics."""
    announce, began = on_phase or (lambda phase: None), engine.status().totals
    for request in requests:
        engine.check(request)
    announce("compiling")
    engine.prepare(requests)
    try:
        announce("prefilling")
        for request in requests:
            engine.add(request)
        while engine.is_reading:
            engine.step()
        announce("decoding")
        running = dict(enumerate(requests))
        while running:
            engine.step()
            for index, request in list(running.items()):
                for piece in request.take():
                    if piece.text and on_text is not None:
                        on_text(index, piece.text)
                if request.is_done:
                    running.pop(index).result()
    finally:
        for request in requests:
            request.cancel()
    completions = [request.result() for request in requests]
    reused = sum(completion.statistics.reused_tokens for completion in completions)
    statistics = replace(engine.statistics(began, reused), batch=len(requests))
    return [replace(completion, statistics=statistics) for completion in completions]


def _as_batch(prompt: Any) -> tuple[list[Any], bool]:
    prompt = as_list(prompt)
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        rows = list(map(as_list, prompt))
        if all(isinstance(row, str | list) for row in rows):
            return rows, True
    return [prompt], False
