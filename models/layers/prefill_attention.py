"""Attention for a chunk of a prompt, in memory that is linear in the prompt.

Its cost follows the tokens present, and never the cache's capacity.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

# jax.nn's wrapper rounds the log-sum-exp to 16 bits, which is too coarse to merge two attentions by.
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.typing import DTypeLike

from ..caches import LayerCache, read
from ..memory import map_in_place
from ..quantisation.cache_dtypes import rounded

FUSED_BLOCK = 8192  # earlier tokens that cuDNN takes at a time
_QUERY_BLOCK, _KEY_BLOCK = 1024, 256
_HIDDEN = -1e30

History = Literal["none", "one block", "many blocks"]
Part = tuple[jax.Array, jax.Array]  # a normalised output [T, H, D], and its log-sum-exp [T, H]


class Chunk(NamedTuple):
    """Consecutive tokens of one prompt, padded at the end."""

    length: jax.Array  # without the padding
    history: History  # how much precedes them; a loop whose length is data stalls a GPU
    widest_fused_head: int = 0  # 0 where there is no cuDNN


def history_before(start: int) -> History:
    return "none" if start == 0 else "one block" if start <= FUSED_BLOCK else "many blocks"


def attend_chunk(
    queries: jax.Array,
    own: tuple[jax.Array, jax.Array] | None,
    cache: LayerCache,
    pages: jax.Array,
    start: jax.Array,
    chunk: Chunk,
    scale: float,
    window: int | None,
    cap: Callable[[jax.Array], jax.Array] | None,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """For queries [T, H, D] from slot start on. Their own keys and values [T, KV, D] are in the pool."""
    size = queries.shape[-1]
    fits = size <= chunk.widest_fused_head and size % 8 == 0 and queries.dtype.itemsize == 2
    if fits and own is not None and cap is None and (window is None or chunk.history == "none"):
        mixed, total = _fused(queries, own, cache, pages, start, chunk.history, scale, window)
        kept = mixed if sinks is None else mixed * jax.nn.sigmoid(total - sinks)[..., None]
        return kept.astype(queries.dtype)
    return _blockwise(queries, cache, pages, start, start + chunk.length, scale, window, cap, sinks)


def _block_of(
    cache: LayerCache, pages: jax.Array, number: jax.Array | int, count: int, dtype: DTypeLike
) -> list[jax.Array]:
    """The keys and values [KV, S, D] in the numbered run of count pages."""
    chosen = jnp.take(pages, number * count + jnp.arange(count), mode="clip")
    return [read(pool, chosen[None], dtype)[0] for pool in cache]


def _fused(
    queries: jax.Array,
    own: tuple[jax.Array, jax.Array],
    cache: LayerCache,
    pages: jax.Array,
    start: jax.Array,
    history: History,
    scale: float,
    window: int | None,
) -> Part:
    """cuDNN's causal mask starts at the first key, so the chunk and what precedes it are attended apart."""

    def flash(keys: jax.Array, values: jax.Array, **mask: object) -> Part:
        arrays = (array[None] for array in (queries, keys, values))
        mixed, total = cudnn.dot_product_attention(*arrays, scale=scale, return_residual=True, **mask)  # type: ignore[arg-type]
        return mixed[0], total[0].T

    window = window if window is not None and window < len(queries) else None
    # Rounded as in the pool, or the text would depend on where its chunks end.
    part = flash(*map(rounded, cache, own), mask_type=cudnn.MaskType.CAUSAL, sliding_window_length=window)
    if history == "none":
        return part
    page_size = cache[0].shape[2]
    count = min(len(pages), -(-FUSED_BLOCK // page_size))
    slots = count * page_size

    def with_block(number: jax.Array | int, part: Part) -> Part:
        keys, values = (
            array.swapaxes(0, 1) for array in _block_of(cache, pages, number, count, queries.dtype)
        )
        lengths = jnp.int32([len(queries)]), jnp.minimum(start - number * slots, slots)[None]
        mixed, total = flash(
            keys, values, mask_type=cudnn.MaskType.PADDING, q_seqlen=lengths[0], kv_seqlen=lengths[1]
        )
        share = jax.nn.sigmoid(total - part[1])[..., None]
        return part[0] * (1 - share) + mixed * share, jnp.logaddexp(part[1], total)

    if history == "one block":
        return with_block(0, part)
    wide = part[0].astype(jnp.float32), part[1]
    return jax.lax.fori_loop(0, -(-start // slots), with_block, wide)


def _blockwise(
    queries: jax.Array,
    cache: LayerCache,
    pages: jax.Array,
    start: jax.Array,
    end: jax.Array,
    scale: float,
    window: int | None,
    cap: Callable[[jax.Array], jax.Array] | None,
    sinks: jax.Array | None,
) -> jax.Array:
    """An online softmax in plain XLA, over the blocks of keys that each block of queries can see."""
    tokens, heads, size = queries.shape
    kv_heads, page_size = cache[0].shape[1:3]
    count = min(len(pages), max(1, _KEY_BLOCK // page_size))
    slots, rows = count * page_size, _QUERY_BLOCK if tokens % _QUERY_BLOCK == 0 else tokens

    def attend_block(block: jax.Array, own: jax.Array) -> jax.Array:
        groups, first = own.reshape(rows, kv_heads, -1, size).swapaxes(0, 1), start + block * rows
        positions = (first + jnp.arange(rows))[:, None, None]

        def add_keys(number: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            top, total, mixed = state
            keys, values = _block_of(cache, pages, number, count, queries.dtype)
            scores = jnp.einsum("ktgd,ksd->ktgs", groups, keys, preferred_element_type=jnp.float32) * scale
            age = positions - (number * slots + jnp.arange(slots))
            visible = (age >= 0) if window is None else (age >= 0) & (age < window)
            scores = jnp.where(visible, cap(scores) if cap else scores, _HIDDEN)
            higher = jnp.maximum(top, scores.max(-1, keepdims=True))
            shares, kept = jnp.exp(scores - higher), jnp.exp(top - higher)
            added = jnp.einsum(
                "ktgs,ksd->ktgd", shares.astype(values.dtype), values, preferred_element_type=jnp.float32
            )
            return higher, total * kept + shares.sum(-1, keepdims=True), mixed * kept + added

        oldest = 0 if window is None else jnp.maximum(first - window + 1, 0) // slots
        newest = jnp.where(first < end, -(-jnp.minimum(first + rows, end) // slots), 0)
        top = jnp.full((*groups.shape[:-1], 1), _HIDDEN, jnp.float32)
        if sinks is not None:  # a first key, with no value
            top = jnp.broadcast_to(sinks.astype(jnp.float32).reshape(kv_heads, 1, -1, 1), top.shape)
        empty = top, jnp.ones_like(top), jnp.zeros(groups.shape, jnp.float32)  # padding may see no key
        _, total, mixed = jax.lax.fori_loop(oldest, newest, add_keys, empty)
        return (mixed / total).astype(queries.dtype).swapaxes(0, 1).reshape(rows, heads, size)

    return map_in_place(attend_block, queries.reshape(-1, rows, heads, size)).reshape(queries.shape)
