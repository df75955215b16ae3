"""Many prompts at once: their requests, and running them all on the caller's thread."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from .checks import positive
from .prompts import encoded, is_templated
from .request import Completion, Request
from .request_options import RequestOptions
from .sampling import Sampling
from .served import Served

if TYPE_CHECKING:
    from .engine import Engine

Phase = Literal["compiling", "prefilling", "decoding"]


def requests_for(
    model: Served, prompts: Sequence[Any], n: int, asked: RequestOptions, sampling: Sampling
) -> list[Request]:
    """n for each prompt, side by side, which all draw independently."""
    samplings, tools = iter(sampling.for_rows(len(prompts) * positive("n", n))), asked.offered_tools()
    # In a batch that has some text, the template's variables are for that alone.
    takes_variables, requests = [is_templated(model, one, asked.raw) for one in prompts], []
    has_text = any(takes_variables)
    for prompt, is_taken in zip(prompts, takes_variables, strict=True):
        variables = asked.chat_template_kwargs if is_taken or not has_text else None
        shared = encoded(model, prompt, asked.raw, variables or {}, tools and tools.definitions)
        requests += [Request(model, shared, **vars(asked), **vars(next(samplings))) for _ in range(n)]
    return requests


def complete(
    engine: Engine,
    requests: Sequence[Request],
    on_text: Callable[[int, str], None] | None,
    on_phase: Callable[[Phase], None] | None,
    on_done: Callable[[], None] = lambda: None,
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
                if on_text is not None:
                    for piece in request.take():
                        if piece.text:
                            on_text(index, piece.text)
                if request.is_done:
                    running.pop(index).result()
                    on_done()
    finally:
        for request in requests:
            request.cancel()
    completions = [request.result() for request in requests]
    reused = sum(completion.statistics.reused_tokens for completion in completions)
    statistics = replace(engine.statistics(began, reused), batch=min(len(requests), engine.max_batch))
    return [replace(completion, statistics=statistics) for completion in completions]
