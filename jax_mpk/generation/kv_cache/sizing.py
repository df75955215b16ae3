"""How large a KV cache is, and how many requests it serves at once.

Programs are compiled for these sizes. So they follow from the card and the weights, and not from the memory
that happens to be free, unless something else holds much of it.
"""

from __future__ import annotations

import bisect

import jax

from jax_mpk.models.memory import default_device, free_bytes, shortage

from ..config import EngineConfig
from .block_pool import RESERVED
from .geometry import Footprint, Geometry

MOST_TEMPORARY_BYTES = 1e9  # of prefill
_CPU_POOL_BYTES = 256 << 20  # the host's memory is not the engine's to fill
_GPU_POOL_SHARE = 0.85  # of what prefill leaves
_SNAPSHOT_SHARE = 0.25  # of the pool, at most
_MOST_SNAPSHOTS = 16  # of a model's own cache
_TYPICAL_TOKENS = 1024  # in a request
_LEAST_DEFAULT_BATCH = 16


def room_beside(weight_bytes: int) -> int:
    """The memory that the weights leave on a device."""
    free, limit = free_bytes(), (default_device().memory_stats() or {}).get("bytes_limit")
    room = max(limit - weight_bytes, 0) if limit else free
    while room - min(MOST_TEMPORARY_BYTES, room / 8) > max(free, 0):  # the pool leaves more than that spare
        room = room * 3 // 4
    return int(room)


def default_batch(footprint: Footprint, room: int, config: EngineConfig, most: int) -> int:
    """The largest power of two of typical requests that fit, from 16 to `most`."""
    tokens = min(_TYPICAL_TOKENS, config.context or _TYPICAL_TOKENS)
    each = tokens * footprint.token_bytes + 3 * footprint.state_bytes
    each += max(0, footprint.window - tokens) * footprint.windowed_bytes
    fitting = _affordable_bytes(room, 0) // max(each, 1)
    if not footprint.token_bytes:  # no request can share its room with another
        return min(1 << max(fitting, 1).bit_length() - 1, most)
    if config.cache_tokens is not None:
        fitting = min(fitting, config.cache_tokens // tokens)
    return min(1 << max(fitting, _LEAST_DEFAULT_BATCH).bit_length() - 1, most)


def fit_pool(
    footprint: Footprint,
    room: int,
    config: EngineConfig,
    slots: int,
    model_context: int,
    window_pages: int,
    spare: int = 0,
) -> tuple[Geometry, int]:
    """The pool, and the longest text that it serves. Speculation writes `spare` slots past a text's end.

    Windowed layers get window_pages, unless the others have no more than that.
    """
    context, page_size = config.context, config.page_size
    page_bytes, windowed_bytes = page_size * footprint.token_bytes, page_size * footprint.windowed_bytes
    width = -(-((context or model_context) + spare) // page_size)

    def bytes_of(pages: int) -> int:
        return pages * page_bytes - max(0, pages - window_pages) * windowed_bytes

    if config.cache_tokens is None:
        states = _states(footprint.state_bytes, slots, room)
        budget = _affordable_bytes(room - (states + slots) * footprint.state_bytes, bytes_of(width))
        affordable = bisect.bisect(range(1, 2 * slots * width + 2), budget, key=bytes_of)
        coarse = max(0, affordable.bit_length() - 3)  # a card's memory varies a little with its driver
        usable = min(slots * width + 1, max(affordable >> coarse << coarse, width if context else 2))
    else:
        usable = -(-config.cache_tokens // page_size)
        states = _states(footprint.state_bytes, slots, room - bytes_of(usable))
    longest = min(context or model_context, usable * page_size - spare)
    if longest < (context or 2):
        raise ValueError(f"A cache of {usable * page_size:,} tokens cannot hold a text of {context or 2:,}.")
    windows = (
        (window_pages + RESERVED, footprint.window) if windowed_bytes and window_pages < usable else (0, 0)
    )
    geometry = Geometry(usable + RESERVED, page_size, min(width, usable), slots, *windows, states)
    if problem := shortage(geometry.bytes_of(footprint)):
        rows = f" and the recurrent state of {slots} rows" if states else ""
        raise MemoryError(
            f"A cache of {usable * page_size:,} tokens{rows} {problem}: ask for fewer tokens or rows."
        )
    return geometry, longest


def fit_caches(footprint: Footprint, room: int, slots: int, capacity: int) -> Geometry:
    """For a model with a cache of its own: one for each request slot, some snapshots, and an empty one."""
    states = min(_states(footprint.state_bytes, slots, room), slots + _MOST_SNAPSHOTS) + 1
    geometry = Geometry(slots + RESERVED, capacity, 1, slots, states=states)
    if problem := shortage(geometry.bytes_of(footprint)):
        raise MemoryError(f"Keeping the step's cache for {slots} rows {problem}: ask for fewer rows.")
    return geometry


def checked_context(context: int | None, model_context: int) -> int:
    if context is not None and context > model_context:
        raise ValueError(f"A context of {context:,} tokens is beyond the model's own, {model_context:,}.")
    return context or model_context


def _states(state_bytes: int, slots: int, room: int) -> int:
    """A row for each request slot, and up to two snapshots for each. Each slot also needs a lane."""
    if not state_bytes:
        return 0
    affordable = int(_SNAPSHOT_SHARE * _affordable_bytes(room - 2 * slots * state_bytes, 0)) // state_bytes
    return slots + min(2 * slots, 1 << max(affordable, 2).bit_length() - 1)


def _affordable_bytes(room: int, one_text: int) -> int:
    room = max(room, 0)
    if jax.default_backend() == "cpu":
        return min(max(_CPU_POOL_BYTES, one_text), room // 8)
    return int(_GPU_POOL_SHARE * max(room - 2 * MOST_TEMPORARY_BYTES, room / 2))
