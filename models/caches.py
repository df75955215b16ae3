"""Writes and reads a layer's keys or values: contiguous or paged, in any of the cache dtypes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from .quantisation.cache_dtypes import decoded, encoded


class State(NamedTuple):
    """What a recurrent layer keeps of each row's text, however long that is."""

    inputs: Any  # [rows, taps - 1, channels]: the latest that its convolution took
    memory: Any = None  # [rows, heads, ...], in float32


class Split(NamedTuple):
    """One of a State's arrays, in a step whose first rows decode and whose other rows prefill one prompt."""

    decoding: Any
    prompt: Any  # [1, ...]


# Keys and values, each an array or an Int8. They are [B, KV, S, D], or a pool [pages, KV, page size, D].
# A recurrent layer has a State instead, and a layer that keeps nothing has ().
LayerCache = tuple[Any, ...]


def capacity_of(cache: Sequence[LayerCache], pages: jax.Array | None = None) -> int:
    """The most tokens that a row can hold in the layers that attend."""
    slots = next((layer[0].shape[2] for layer in cache if layer and not isinstance(layer, State)), 1)
    return int(slots * (1 if pages is None else pages.shape[1]))


def with_rows(shapes: LayerCache, rows: int) -> LayerCache:
    """An abstract layer cache with another number of rows or pages."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((rows, *leaf.shape[1:]), leaf.dtype), shapes)


def with_state_rows(shapes: Sequence[LayerCache], rows: int) -> list[LayerCache]:
    return [with_rows(layer, rows) if isinstance(layer, State) else layer for layer in shapes]


def store(cache: Any, new: jax.Array, first_slots: jax.Array, pages: jax.Array | None) -> Any:
    """Writes new [B, T, KV, D] to consecutive slots. pages [B, N] lists each row's pages in the pool."""
    return jax.tree.map(partial(_store, first_slots, pages), cache, encoded(cache, new))


def _store(first_slots: jax.Array, pages: jax.Array | None, cache: jax.Array, new: jax.Array) -> jax.Array:
    if pages is not None:
        slots, size = first_slots[:, None] + jnp.arange(new.shape[1]), cache.shape[2]
        return cache.at[jnp.take_along_axis(pages, slots // size, 1, mode="clip"), :, slots % size].set(new)
    new = new.swapaxes(1, 2)
    if len(cache) == 1:  # XLA runs a plain update faster than the scatter that vmap makes of it
        return jax.lax.dynamic_update_slice_in_dim(cache, new, first_slots[0], axis=2)
    store_row = jax.vmap(jax.lax.dynamic_update_slice_in_dim, in_axes=(0, 0, 0, None))
    return store_row(cache, new, first_slots, 1)


def store_tokens(
    pool: Any, new: jax.Array, pages: jax.Array, owners: jax.Array, slots: jax.Array, is_real: jax.Array
) -> Any:
    """Writes each real token of new [T, KV, D] to its slot, in its owner's row of pages."""

    def write(pool: jax.Array, new: jax.Array) -> jax.Array:
        flat, rows = _flat_rows(pool, pages, owners, slots)
        rows = jnp.where(is_real[:, None], rows, len(flat) + jnp.arange(rows.size).reshape(rows.shape))
        return flat.at[rows].set(new, mode="drop", unique_indices=True).reshape(pool.shape)

    return jax.tree.map(write, pool, encoded(pool, new))


def stored_tokens(pool: jax.Array, pages: jax.Array, owners: jax.Array, slots: jax.Array) -> jax.Array:
    """What one of a pool's arrays holds in those places, [T, KV, D]."""
    return jnp.take(*_flat_rows(pool, pages, owners, slots), axis=0, mode="clip")


def _flat_rows(pool: jax.Array, pages: jax.Array, owners: jax.Array, slots: jax.Array) -> tuple[Any, Any]:
    """By rows of the flattened pool, since XLA would transpose it to index two axes that lie apart."""
    count, heads, size, features = pool.shape
    page = pages.at[owners, slots // size].get(mode="clip").clip(0, count - 1)
    rows = (page[:, None] * heads + jnp.arange(heads)) * size + slots[:, None] % size
    return pool.reshape(-1, features), rows


def read(cache: Any, pages: jax.Array | None, dtype: DTypeLike) -> jax.Array:
    """Every slot of every row, as floats [B, KV, S, D]. The dtype is what fp8 is widened to."""
    return decoded(jax.tree.map(partial(_rows, pages), cache), dtype)


def _rows(pages: jax.Array | None, cache: jax.Array) -> jax.Array:
    if pages is None:
        return cache
    rows = jnp.take(cache, pages, axis=0, mode="clip").swapaxes(1, 2)
    return rows.reshape(*rows.shape[:2], -1, rows.shape[-1])
