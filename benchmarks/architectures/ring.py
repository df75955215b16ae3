"""Attention over `[batch, heads, slots, features]` ring buffers, which all rows write at one cursor."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.decoder.draws import Arrays

from .architecture import matrix


def head_weights(width: int, heads: int, kv_heads: int, head_size: int) -> Arrays:
    weights = {name: matrix(width, kv_heads, head_size) for name in "kv"}
    out = matrix(heads, head_size, width, inputs=heads * head_size)
    return weights | {"q": matrix(width, heads, head_size), "out": out}


def to_heads(x: Array, weights: Array) -> Array:
    return jnp.einsum("btm,mhd->bhtd", x, weights)


def from_heads(x: Array, weights: Array) -> Array:
    return jnp.einsum("bhtd,hdm->btm", x, weights)


def ring_at(position: int, batch: int, slots: int) -> Arrays:
    """`starts` are the slots of each row's oldest token."""
    oldest = position % slots if position >= slots else 0
    return {"cursor": np.int32(position % slots), "starts": np.full(batch, oldest, np.int32)}


def held(ring: Arrays, slots: int) -> Array:
    """How many tokens each row has, from 1 to `slots`."""
    return (ring["cursor"] - ring["starts"] - 1) % slots + 1


def written(cache: Array, new: Array, ring: Arrays) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(cache, new, ring["cursor"], 2)


def advanced(ring: Arrays, slots: int, tokens: Array) -> tuple[Arrays, Array]:
    """The ring after a step, and each slot's age then, which is negative if it is empty.

    Token 0 is padding, and a step of nothing else leaves the ring as it is.
    """
    added = (tokens != 0).sum(-1).max()
    cursor, before = (ring["cursor"] + added) % slots, held(ring, slots)
    starts = jnp.where(before + added > slots, cursor, ring["starts"])
    places = (jnp.arange(slots) - starts[:, None]) % slots
    return {"cursor": cursor, "starts": starts}, jnp.minimum(before + added, slots)[:, None] - 1 - places


def masked_softmax(scores: Array, visible: Array) -> Array:
    return jax.nn.softmax(jnp.where(visible[:, None, None], scores, -1e30).astype(jnp.float32))


def grouped_attention(q: Array, k: Array, v: Array, visible: Array, scale: float) -> Array:
    batch, heads, rows, size = q.shape
    grouped = batch, k.shape[1], -1, rows
    scores = jnp.einsum("bkgtd,bksd->bkgts", q.reshape(*grouped, size), k) * scale
    shares = masked_softmax(scores.reshape(batch, heads, rows, -1), visible)
    mixed = jnp.einsum("bkgts,bksd->bkgtd", shares.reshape(*grouped, k.shape[2]), v)
    return mixed.astype(q.dtype).reshape(q.shape)
