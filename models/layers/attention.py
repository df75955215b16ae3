"""Attention of a few new tokens over a cache."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..caches import LayerCache, read, store, store_tokens
from .prefill_attention import Chunk, attend_chunk
from .rotary import Rotary, rotate

_NO_PAGE = 2**31 - 1


@dataclass(frozen=True)
class LayerKind:
    """How a layer treats positions. Layers of one kind share their mask and their angles."""

    rotary: Rotary | None = None
    window: int | None = None  # a token sees this many positions, its own included


class Span(NamedTuple):
    """Where T new tokens go, and what they may see."""

    first_slots: jax.Array  # [B]: the tokens fill consecutive cache slots from here
    positions: jax.Array  # [B, T]
    visible: jax.Array  # [B, T, S], boolean
    pages: jax.Array | None = None  # [B, N]: each row's pages, if the cache is a pool of them
    cos_sin: tuple[jax.Array, jax.Array] | None = None
    lengths: jax.Array | None = None  # [B] or [B, T]: of the whole prompts in prefill, for dynamic rope
    chunk: Chunk | None = None  # as from `packed`. `visible` is then not used
    window: int | None = None  # the one that `visible` has been narrowed to
    request_slots: jax.Array | None = None  # [B]: each row's place in recurrent state; by default its number
    window_pages: jax.Array | None = None  # [B, N]: windowed layers' pages, if they have a pool of their own
    owners: jax.Array | None = None  # [B]: each row's request, where several rows may have the same
    sampled: int | None = None  # only so many of the first rows need logits
    ancestors: jax.Array | None = None  # [B, T, T], if each row's tokens are a tree
    kept: jax.Array | None = None  # [B]: recurrent state takes in so many of a tree's first nodes, a chain
    listener: Callable[[int, Any], None] | None = None  # hears each `tap`, in the trace that makes it

    @staticmethod
    def causal(first_slots: jax.Array, count: int, capacity: int, pages: jax.Array | None = None) -> Span:
        positions = first_slots[:, None] + jnp.arange(count, dtype=first_slots.dtype)
        return Span(first_slots, positions, jnp.arange(capacity) <= positions[:, :, None], pages)

    @staticmethod
    def ragged(
        owners: jax.Array,
        slots: jax.Array,
        capacity: int,
        pages: jax.Array,
        hidden: jax.Array | None = None,
        window_pages: jax.Array | None = None,
    ) -> Span:
        """For rows of one token each, which belong to requests as data has it. Pass the tokens as [rows, 1].

        Row r fills slot slots[r] of request owners[r], whose pages are a row of pages [requests, N]. It sees
        that request's slots up to its own, with those that other rows fill. A tree's node must not see other
        branches: bit i of hidden [rows, W], in words of 32, hides the slot i before its own.
        A row whose owner is out of range is padding, and stores nothing.
        """
        is_real = (owners >= 0) & (owners < len(pages))
        pages, window_pages = jax.tree.map(
            lambda table: jnp.where(is_real[:, None], jnp.take(table, owners, axis=0, mode="clip"), _NO_PAGE),
            (pages, window_pages),
        )
        slots = jnp.where(is_real, slots, 0)
        back, positions = slots[:, None] - jnp.arange(capacity, dtype=slots.dtype), slots
        visible = jnp.arange(capacity) <= slots[:, None]
        for number, word in enumerate(
            () if hidden is None else jnp.unstack(hidden * is_real[:, None], axis=1)
        ):
            visible &= (back >> 5 != number) | ((word[:, None] >> (back & 31)) & 1 == 0)
            positions -= jax.lax.population_count(word)
        return Span(
            slots, positions[:, None], visible[:, None], pages, window_pages=window_pages, owners=owners
        )

    @staticmethod
    def packed(first_slots: jax.Array, chunk: Chunk, capacity: int, pages: jax.Array) -> Span:
        """For prefill by XLA, of pieces of prompts that lie end to end. Pass the tokens as [1, T].

        Here first_slots [pieces], pages [pieces, N] and any request slots have an entry for each piece.
        """
        places = jnp.minimum(chunk.places, chunk.lengths[chunk.owners] - 1).clip(0)
        positions = (first_slots[chunk.owners] + places)[None]
        return Span(first_slots, positions, jnp.arange(capacity) <= positions[:, :, None], pages, chunk=chunk)

    def tap(self, depth: int, x: jax.Array) -> None:
        """Offers a layer's output [B, T, width] to a draft. The first layer's depth is 0."""
        if self.listener is not None:
            self.listener(depth, x)

    def stored_at(self) -> tuple[jax.Array, jax.Array]:
        """For packed or ragged tokens, each one's list of pages, as a row of `pages`, and its slot."""
        if self.chunk is None:
            return jnp.arange(len(self.first_slots)), self.first_slots
        return self.chunk.owners, self.positions[0]

    def pages_of(self, kind: LayerKind) -> Any:
        return self.pages if kind.window is None or self.window_pages is None else self.window_pages

    def seen_by(self, kind: LayerKind) -> Span:
        """This span narrowed to a layer's window, with that layer's rotary angles."""
        visible, capacity = self.visible, self.visible.shape[-1]
        window = kind.window if kind.window is not None and kind.window < capacity else None
        if window is not None:
            visible &= jnp.arange(capacity) > self.positions[:, :, None] - window
        cos_sin = kind.rotary.cos_sin(self.positions, self.lengths) if kind.rotary else None
        return self._replace(pages=self.pages_of(kind), visible=visible, cos_sin=cos_sin, window=window)


def soft_cap(x: jax.Array, cap: float | None) -> jax.Array:
    return x if cap is None else jnp.tanh(x / cap) * cap


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    span: Span,
    cache: LayerCache,
    scale: float,
    cap: float | None = None,
    sinks: jax.Array | None = None,
) -> tuple[jax.Array, LayerCache]:
    """Stores keys and values [B, T, KV, D], then attends with queries [B, T, H, D]. Gives [B, T, H * D].

    sinks [H] are one more score in each head's softmax, which has no value.
    """
    if span.cos_sin is not None:
        queries, keys = rotate(queries, *span.cos_sin), rotate(keys, *span.cos_sin)
    cache = _store_rotated(keys, values, span, cache)
    if span.chunk is not None:
        return _attend_chunk(queries, (keys[0], values[0]), span, cache, scale, cap, sinks), cache
    return _attend_slots(queries, span, cache, scale, cap, sinks), cache


def store_kv(keys: jax.Array, values: jax.Array, span: Span, cache: LayerCache) -> LayerCache:
    """Stores keys and values [B, T, KV, D] as `attend` does, without attending."""
    return _store_rotated(keys if span.cos_sin is None else rotate(keys, *span.cos_sin), values, span, cache)


def _store_rotated(keys: jax.Array, values: jax.Array, span: Span, cache: LayerCache) -> LayerCache:
    pairs = zip(cache, (keys, values), strict=True)
    if span.chunk is None:
        return tuple(store(own, new, span.first_slots, span.pages) for own, new in pairs)
    assert span.pages is not None
    where = (span.pages, *span.stored_at(), span.chunk.is_real)
    return tuple(store_tokens(own, new[0], *where) for own, new in pairs)


def attend_shared(queries: jax.Array, span: Span, cache: LayerCache, scale: float) -> jax.Array:
    """Attends over a cache in which another layer has already stored these tokens."""
    if span.cos_sin is not None:
        queries = rotate(queries, *span.cos_sin)
    if span.chunk is not None:
        return _attend_chunk(queries, None, span, cache, scale, None, None)
    return _attend_slots(queries, span, cache, scale, None, None)


def _attend_chunk(
    queries: jax.Array,
    own: tuple[jax.Array, jax.Array] | None,
    span: Span,
    cache: LayerCache,
    scale: float,
    cap: float | None,
    sinks: jax.Array | None,
) -> jax.Array:
    assert span.pages is not None and span.chunk is not None
    pages, starts, capped = span.pages, span.first_slots, partial(soft_cap, cap=cap) if cap else None
    mixed = attend_chunk(queries[0], own, cache, pages, starts, span.chunk, scale, span.window, capped, sinks)
    return mixed.reshape(1, len(mixed), -1)


def _attend_slots(
    queries: jax.Array,
    span: Span,
    cache: LayerCache,
    scale: float,
    cap: float | None,
    sinks: jax.Array | None,
) -> jax.Array:
    keys, values = (read(stored, span.pages, queries.dtype) for stored in cache)
    batch, count, _, head_size = queries.shape
    groups = queries.reshape(batch, count, keys.shape[1], -1, head_size)
    scores = jnp.einsum("btkgd,bksd->bktgs", groups, keys, preferred_element_type=jnp.float32)
    scores = jnp.where(span.visible[:, None, :, None], soft_cap(scores * scale, cap), -1e30)
    if sinks is None:
        shares = jax.nn.softmax(scores)
    else:
        sinks = sinks.astype(jnp.float32).reshape(keys.shape[1], 1, -1, 1)
        sinks = jnp.broadcast_to(sinks, (*scores.shape[:-1], 1))
        shares = jax.nn.softmax(jnp.concatenate([scores, sinks], -1))[..., :-1]
    return jnp.einsum("bktgs,bksd->btkgd", shares.astype(values.dtype), values).reshape(batch, count, -1)
