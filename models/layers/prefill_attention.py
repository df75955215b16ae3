"""Attention for pieces of prompts that are packed end to end, in memory that is linear in the prompts.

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
    """Pieces of prompts in one row of tokens. Padding may follow each.

    tokens   a a a . b b . .       offsets  0 4 8    (an unused piece lies past the end)
    owners   0 0 0 0 1 1 1 1       lengths  3 2 0
    places   0 1 2 3 0 1 2 3
    """

    size: int
    offsets: jax.Array
    lengths: jax.Array
    history: History  # how much precedes them, at most; a loop whose length is data stalls a GPU
    widest_fused_head: int = 0  # 0 where there is no cuDNN

    @property
    def owners(self) -> jax.Array:
        return (self.offsets[1:] <= jnp.arange(self.size)[:, None]).sum(-1, dtype=jnp.int32)

    @property
    def places(self) -> jax.Array:
        return jnp.arange(self.size) - self.offsets[self.owners]

    @property
    def is_real(self) -> jax.Array:
        return self.places < self.lengths[self.owners]


def history_before(slots: int) -> History:
    return "none" if slots == 0 else "one block" if slots <= FUSED_BLOCK else "many blocks"


def attend_chunk(
    queries: jax.Array,
    own: tuple[jax.Array, jax.Array] | None,
    cache: LayerCache,
    pages: jax.Array,
    starts: jax.Array,
    chunk: Chunk,
    scale: float,
    window: int | None,
    cap: Callable[[jax.Array], jax.Array] | None,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """For queries [T, H, D], each piece from its start. Their keys and values [T, KV, D] are stored."""
    size = queries.shape[-1]
    fits = size <= chunk.widest_fused_head and size % 8 == 0 and queries.dtype.itemsize == 2
    if fits and own is not None and cap is None and (window is None or chunk.history == "none"):
        mixed, total = _fused(queries, own, cache, pages, starts, chunk, scale, window)
        kept = mixed if sinks is None else mixed * jax.nn.sigmoid(total - sinks)[..., None]
        return kept.astype(queries.dtype)
    return _blockwise(queries, cache, pages, starts, chunk, scale, window, cap, sinks)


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
    starts: jax.Array,
    chunk: Chunk,
    scale: float,
    window: int | None,
) -> Part:
    """cuDNN's causal mask starts at the first key, so the chunk and what precedes it are attended apart."""

    def flash(keys: jax.Array, values: jax.Array, **mask: object) -> Part:
        arrays = (array[None] for array in (queries, keys, values))
        mixed, total = cudnn.dot_product_attention(*arrays, scale=scale, return_residual=True, **mask)  # type: ignore[arg-type]
        return mixed[0], total[0].T

    window = window if window is not None and window < len(queries) else None
    is_packed, owners, mask = len(pages) > 1, chunk.owners, None
    if is_packed:  # cuDNN takes a mask or a window, and not both
        age = jnp.arange(len(queries))[:, None] - jnp.arange(len(queries))
        mask, window = (owners[:, None] == owners) & (age < (window or len(queries))), None
    # Rounded as in the pool, or the text would depend on where its chunks end.
    own_keys, own_values = map(rounded, cache, own)
    part = flash(
        own_keys, own_values, mask=mask, mask_type=cudnn.MaskType.CAUSAL, sliding_window_length=window
    )
    if chunk.history == "none":
        return part
    page_size = cache[0].shape[2]
    count = min(pages.size, -(-FUSED_BLOCK // page_size))
    slots, listed, filled, mask = count * page_size, pages[0], starts[0], None
    if is_packed:
        listed, filled, visible = _joined_histories(pages, starts, count, page_size)
        mask = visible[owners]

    def with_block(number: jax.Array | int, part: Part) -> Part:
        keys, values = (
            array.swapaxes(0, 1) for array in _block_of(cache, listed, number, count, queries.dtype)
        )
        lengths = {
            "q_seqlen": jnp.int32([len(queries)]),
            "kv_seqlen": (filled - number * slots).clip(1, slots)[None],
        }
        mixed, total = flash(keys, values, mask=mask, mask_type=cudnn.MaskType.PADDING, **lengths)
        has_history = (starts[owners] > 0)[:, None]
        share = jax.nn.sigmoid(total - part[1])[..., None]
        return (
            jnp.where(has_history[..., None], part[0] * (1 - share) + mixed * share, part[0]),
            jnp.where(has_history, jnp.logaddexp(part[1], total), part[1]),
        )

    if chunk.history == "one block" or is_packed:
        return with_block(0, part)
    wide = part[0].astype(jnp.float32), part[1]
    return jax.lax.fori_loop(0, -(-filled // slots), with_block, wide)


def _joined_histories(
    pages: jax.Array, starts: jax.Array, count: int, page_size: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """One list of the pages before all pieces, its length in slots, and the slots that each piece sees.

    Pages that a piece shares with the first are listed once. The caller keeps the list within `count`.
    """
    pieces, width = pages.shape
    is_needed = jnp.arange(width) * page_size < starts[:, None]
    is_firsts = is_needed[0] & (pages == pages[0])
    is_listed = is_needed & (~is_firsts).at[0].set(True)
    (found,) = jnp.nonzero(is_listed.ravel(), size=count)
    lister, index, listed = found // width, found % width, is_listed.sum(dtype=jnp.int32)
    has_page = jnp.where(lister == 0, is_firsts[:, index], lister == jnp.arange(pieces)[:, None])
    is_before = index[:, None] * page_size + jnp.arange(page_size) < starts[:, None, None]
    visible = (has_page & (jnp.arange(count) < listed))[..., None] & is_before
    return pages.ravel()[found], listed * page_size, visible.reshape(pieces, -1)


def _blockwise(
    queries: jax.Array,
    cache: LayerCache,
    pages: jax.Array,
    starts: jax.Array,
    chunk: Chunk,
    scale: float,
    window: int | None,
    cap: Callable[[jax.Array], jax.Array] | None,
    sinks: jax.Array | None,
) -> jax.Array:
    """An online softmax in plain XLA, over the blocks of keys that each block of queries can see."""
    tokens, heads, size = queries.shape
    kv_heads, page_size = cache[0].shape[1:3]
    count = min(pages.shape[1], max(1, _KEY_BLOCK // page_size))
    slots, rows = count * page_size, _QUERY_BLOCK if tokens % _QUERY_BLOCK == 0 else tokens
    owners = chunk.owners.reshape(-1, rows)

    def attend_block(block: jax.Array, own: jax.Array) -> jax.Array:
        def with_piece(piece: jax.Array, done: jax.Array) -> jax.Array:
            return jnp.where((owners[block] == piece)[:, None, None], attend_piece(block, piece, own), done)

        if len(pages) == 1:
            return attend_piece(block, 0, own)
        return jax.lax.fori_loop(owners[block, 0], owners[block, -1] + 1, with_piece, own)

    def attend_piece(block: jax.Array, piece: jax.Array | int, own: jax.Array) -> jax.Array:
        """As if all the block's queries were that piece's."""
        first, end = starts[piece] - chunk.offsets[piece] + block * rows, starts[piece] + chunk.lengths[piece]
        groups = own.reshape(rows, kv_heads, -1, size).swapaxes(0, 1)
        positions = (first + jnp.arange(rows))[:, None, None]

        def add_keys(number: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            top, total, mixed = state
            keys, values = _block_of(cache, pages[piece], number, count, queries.dtype)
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

        oldest = (
            0 if window is None else jnp.maximum(jnp.maximum(first, starts[piece]) - window + 1, 0) // slots
        )
        newest = jnp.where(first < end, -(-jnp.minimum(first + rows, end) // slots), 0)
        top = jnp.full((*groups.shape[:-1], 1), _HIDDEN, jnp.float32)
        if sinks is not None:  # a first key, with no value
            top = jnp.broadcast_to(sinks.astype(jnp.float32).reshape(kv_heads, 1, -1, 1), top.shape)
        empty = top, jnp.ones_like(top), jnp.zeros(groups.shape, jnp.float32)  # padding may see no key
        _, total, mixed = jax.lax.fori_loop(oldest, newest, add_keys, empty)
        return (mixed / total).astype(queries.dtype).swapaxes(0, 1).reshape(rows, heads, size)

    return map_in_place(attend_block, queries.reshape(-1, rows, heads, size)).reshape(queries.shape)
