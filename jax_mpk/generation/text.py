"""`generate`: prompts in, completions out, on an engine that is made to fit them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .batches import Phase, complete, requests_for
from .config import MAX_TREE_SIZE, PAGE_SIZE, RunOptions, split_options, takes
from .engine import Engine
from .prompts import as_list
from .request_options import RequestOptions
from .sampling import Sampling
from .served import Served, require_served, require_tokenizer

Prompt = str | Sequence[int]
SMALLEST_CACHE = 256
MAX_ROWS = 64  # prompts that always run together; more take turns


@takes(RequestOptions, Sampling, RunOptions)
def generate(
    model: Served,
    prompt: Prompt | Sequence[Prompt],
    *,
    n: int | None = None,
    on_text: Callable[[int, str], None] | None = None,
    on_phase: Callable[[Phase], None] | None = None,
    **options: Any,
) -> Any:
    """Continues a prompt, giving a Completion; or a list of any number of prompts, giving a list of them.

    Args:
        model: from jax_mpk.load.
        prompt: text or token ids, or a list of either. Text goes through the chat template, if there is one.
        n: samples each prompt so many times, and gives a list with a prompt's samples side by side.
        on_text: called with a completion's index and each new piece of its text.
        on_phase: called as "compiling", "prefilling" and "decoding" begin.
    """
    asked, sampling, run = split_options(options, RequestOptions, Sampling, RunOptions)
    require_served(model)
    prompts, is_batch = _as_batch(prompt)
    if on_text is not None:
        require_tokenizer(model)
    requests = requests_for(model, prompts, 1 if n is None else n, asked, sampling)
    longest = max(len(request.prompt) for request in requests) + max(asked.max_tokens, 1)
    runner = fitted_engine(model, len(requests), bucket(longest), run)
    completions = complete(runner, requests, on_text, on_phase)
    return completions if is_batch or n is not None else completions[0]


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


def _as_batch(prompt: Any) -> tuple[list[Any], bool]:
    prompt = as_list(prompt)
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        rows = list(map(as_list, prompt))
        if all(isinstance(row, str | list) for row in rows):
            return rows, True
    return [prompt], False
