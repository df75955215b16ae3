"""How large an engine's pool and its chunks of steps are."""

from __future__ import annotations

import bisect

import jax

from jax_mpk.models.memory import free_bytes, shortage

from .checks import positive
from .pacing import Lengths
from .pages import RESERVED
from .prefill import MOST_TEMPORARY_BYTES
from .programs import Footprint, Geometry

PAGE_SIZE = 64
MAX_BATCH = 16  # an engine's default: more rows take longer to warm up, and a larger pool
BATCH_SIZES = (1, 4, 8, 16, 32, 64)  # on a GPU, four rows cost little more than two
PREFILL_CHUNK = 2048

_CPU_POOL_BYTES = 256 << 20  # the host's memory is not the engine's to fill
_GPU_POOL_SHARE = 0.85  # of what prefill leaves
_SNAPSHOT_SHARE = 0.25  # of the pool, at most
_CHUNK_BYTES = 24e9  # about 8 ms: enough to hide the host's turn, and little to run past a stop token


def chunk_lengths(step_bytes: float, is_speculative: bool) -> Lengths:
    steps = 4 if jax.default_backend() == "cpu" else min(max(int(_CHUNK_BYTES / step_bytes), 2), 16)
    if not is_speculative:
        return Lengths((1, steps))
    # A guessing step may give several tokens, and so may leave any number of them for plain steps.
    guessing = min(steps, 2 if jax.default_backend() == "cpu" else 4)
    return Lengths(tuple(sorted({1, max(steps // 4, 1), steps})), (1, guessing))


def fit_pool(
    footprint: Footprint,
    seats: int,
    model_context: int,
    context: int | None,
    cache_tokens: int | None,
    page_size: int,
    spare: int,
    window_pages: int,
) -> tuple[Geometry, int]:
    """The pool, and the longest text that it serves. A step may write `spare` slots past a text's end.

    Windowed layers get window_pages, unless the others have no more than that.
    """
    page_bytes, windowed_bytes = page_size * footprint.token_bytes, page_size * footprint.windowed_bytes
    width = -(-((context or model_context) + spare) // page_size)

    def bytes_of(pages: int) -> int:
        return pages * page_bytes - max(0, pages - window_pages) * windowed_bytes

    if cache_tokens is None:
        states = _states(footprint.state_bytes, seats, 0)
        budget = _affordable_bytes(bytes_of(width), (states + seats) * footprint.state_bytes)
        affordable = bisect.bisect(range(1, 2 * seats * width + 2), budget, key=bytes_of)
        # Rounded, since the kernel is compiled for the pool's size, and free memory varies from run to run.
        coarse = max(0, affordable.bit_length() - 3)
        usable = min(seats * width + 1, max(affordable >> coarse << coarse, width if context else 2))
    else:
        usable = -(-positive("cache_tokens", cache_tokens) // page_size)
        states = _states(footprint.state_bytes, seats, bytes_of(usable))
    longest = min(context or model_context, usable * page_size - spare)
    if longest < (context or 2):
        raise ValueError(f"A cache of {usable * page_size:,} tokens cannot hold a text of {context or 2:,}.")
    if problem := shortage(
        bytes_of(usable) + RESERVED * page_bytes + (states + seats) * footprint.state_bytes
    ):
        rows = f" and the recurrent state of {seats} rows" if states else ""
        raise MemoryError(
            f"A cache of {usable * page_size:,} tokens{rows} {problem}: ask for fewer tokens or rows."
        )
    own_pages = window_pages + RESERVED if windowed_bytes and window_pages < usable else 0
    return Geometry(usable + RESERVED, page_size, min(width, usable), seats, own_pages, states), longest


def checked_context(context: int | None, model_context: int) -> int:
    if context is not None and positive("context", context) > model_context:
        raise ValueError(f"A context of {context:,} tokens is beyond the model's own, {model_context:,}.")
    return context or model_context


def _states(state_bytes: int, seats: int, taken: int) -> int:
    """A row for each seat, and up to two snapshots for each. Each seat also needs a lane."""
    if not state_bytes:
        return 0
    affordable = int(_SNAPSHOT_SHARE * _affordable_bytes(0, taken + 2 * seats * state_bytes)) // state_bytes
    return seats + min(2 * seats, 1 << max(affordable, 2).bit_length() - 1)


def _affordable_bytes(one_text: int, taken: int) -> int:
    free = max(free_bytes() - taken, 0)
    if jax.default_backend() == "cpu":
        return min(max(_CPU_POOL_BYTES, one_text), free // 8)
    return int(_GPU_POOL_SHARE * max(free - 2 * MOST_TEMPORARY_BYTES, free / 2))
