"""Tables of rows, which may be sharded by row and may also serve as the head."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from flax import nnx

from ..cuts import ShardSpec, sharding_of
from ..parallel import AXIS, gathered
from .linear import Linear

Embedding = nnx.Embed | Linear


def look_up(table: Embedding, rows: jax.Array) -> jax.Array:
    if (spec := _spec_of(table)) is None:
        return _rows_of(table, rows)
    own = rows.clip(0, spec.whole - 1) - jax.lax.axis_index(AXIS) * spec.length
    is_here = (own >= 0) & (own < spec.length)
    return jax.lax.psum(jnp.where(is_here[..., None], _rows_of(table, own), 0), AXIS)


def as_head(table: Embedding, x: jax.Array) -> jax.Array:
    """The product of x [B, T, width] with every row."""
    if isinstance(table, Linear):
        return table(x)
    return gathered(jnp.einsum("btd,vd->btv", x, table.embedding[...]), _spec_of(table))


def _spec_of(table: Embedding) -> ShardSpec | None:
    sharding = sharding_of(table.weight if isinstance(table, Linear) else table.embedding)
    return sharding.spec if sharding else None


def _rows_of(table: Embedding, rows: jax.Array) -> jax.Array:
    if isinstance(table, Linear):
        return table.rows(rows)
    return jnp.take(table.embedding[...], rows, axis=0, mode="clip")
