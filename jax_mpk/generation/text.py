"""`generate`: prompts in, completions out, on an engine that is made to fit them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

from .config import MAX_TREE_SIZE, PAGE_SIZE, RunOptions, split_options, takes
from .engine import Engine
from .prompts import as_list, is_templated
from .request import Completion, Request
from .request_options import RequestOptions
from .sampling import Sampling
from .served import Served, require_served, require_tokenizer

Prompt = str | Sequence[int]
Phase = Literal["compiling", "prefilling", "decoding"]
SMALLEST_CACHE = 256
MAX_ROWS = 64  # prompts that always run together; more take turns


@takes(RequestOptions, Sampling, RunOptions)
def generate(
    model: Served,
    prompt: Prompt | Sequence[Prompt],
    *,
    on_text: Callable[[int, str], None] | None = None,
    on_phase: Callable[[Phase], None] | None = None,
    **options: Any,
) -> Any:
    """Continues a prompt, giving a Completion; or a list of any number of prompts, giving a list of them.

    Args:
        model: from jax_mpk.load.
        prompt: text or token ids, or a list of either. Text goes through the chat template, if there is one.
        on_text: called with a prompt's index and each new piece of its text.
        on_phase: called as "compiling", "prefilling" and "decoding" begin.
    """
    asked, sampling, run = split_options(options, RequestOptions, Sampling, RunOptions)
    require_served(model)
    prompts, is_batch = _as_batch(prompt)
    if on_text is not None:
        require_tokenizer(model)
    # In a batch that has some text, the template's variables are for that alone.
    takes_variables = [is_templated(model, one, asked.raw) for one in prompts]
    plain = replace(asked, chat_template_kwargs=None)
    requests = [
        Request(model, one, **vars(asked if is_taken or not any(takes_variables) else plain), **vars(own))
        for one, is_taken, own in zip(prompts, takes_variables, sampling.for_rows(len(prompts)), strict=True)
    ]
    longest = max(len(request.prompt) for request in requests) + max(asked.max_tokens, 1)
    runner = fitted_engine(model, len(requests), bucket(longest), run)
    completions = complete(runner, requests, on_text, on_phase)
    return completions if is_batch else completions[0]


def bucket(tokens: int) -> int:
    """Few sizes of cache, so that few kernels are compiled."""
    return max(SMALLEST_CACHE, 1 << (tokens - 1).bit_length())


def fitted_engine(model: Served, prompts: int, capacity: int, options: RunOptions) -> Engine:
    """An engine with one size of batch. Up to MAX_ROWS prompts all have room for their whole texts."""
    context = min(capacity, model.context)
    fixed = vars(options) | {"context": context, "prefill_chunk": None, "batch_sizes": (), "step_tokens": 0}
    if prompts > MAX_ROWS:
        engine = Engine(model, **fixed)
        return engine if engine.max_batch <= prompts else Engine(model, max_batch=prompts, **fixed)
    spare = 2 * MAX_TREE_SIZE if options.tree_nodes else 0  # a draft may try more nodes than it keeps
    pages = prompts * -(-(context + spare) // PAGE_SIZE) + 1  # and one to copy a page into
    return Engine(model, max_batch=prompts, cache_tokens=pages * PAGE_SIZE, **fixed)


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
        queued, running, is_decoding = deque(enumerate(requests)), dict[int, Request](), False
        while queued or running:
            while queued and len(running) < 2 * engine.max_batch:  # each turn looks at all that were added
                index, request = queued.popleft()
                running[index] = engine.add(request)
            engine.step()
            if not is_decoding and (not engine.is_prefilling or any(one.tokens for one in running.values())):
                announce("decoding")
                is_decoding = True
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
    statistics = replace(engine.statistics(began, reused), batch=min(len(requests), engine.max_batch))
    return [replace(completion, statistics=statistics) for completion in completions]


def _as_batch(prompt: Any) -> tuple[list[Any], bool]:
    prompt = as_list(prompt)
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        rows = list(map(as_list, prompt))
        if all(isinstance(row, str | list) for row in rows):
            return rows, True
    return [prompt], False
