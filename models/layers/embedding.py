"""Tables of rows, which may be sharded by row and may also serve as the head."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from ..cuts import ShardSpec, sharding_of
from ..parallel import AXIS, gathered
from .linear import Linear
from .lora import LoRA

Embedding = nnx.Embed | Linear


def look_up(table: Embedding, rows: jax.Array) -> jax.Array:
    return _from_shards(partial(_rows_of, table), _spec_of(table), rows)


def head_rows(head: Embedding, rows: jax.Array, dtype: DTypeLike) -> jax.Array:
    """As `look_up`, for a matrix in any format. It may decode all of it, so it is not for a step."""
    if not isinstance(head, Linear):
        return look_up(head, rows).astype(dtype)

    def take(own: jax.Array) -> jax.Array:
        taken = jnp.take(head.matrix(dtype), own, axis=0, mode="clip")
        return taken + head.adapter.columns(own) if isinstance(head.adapter, LoRA) else taken

    return _from_shards(take, _spec_of(head), rows).astype(dtype)


def _from_shards(
    take: Callable[[jax.Array], jax.Array], spec: ShardSpec | None, rows: jax.Array
) -> jax.Array:
    if spec is None:
        return take(rows)
    own = rows.clip(0, spec.whole - 1) - jax.lax.axis_index(AXIS) * spec.length
    is_here = (own >= 0) & (own < spec.length)
    return jax.lax.psum(jnp.where(is_here[..., None], take(own), 0), AXIS)


def as_head(table: Embedding, x: jax.Array) -> jax.Array:
    """The product of x [..., width] with every row."""
    if isinstance(table, Linear):
        return table(x)
    return gathered(jnp.einsum("...d,vd->...v", x, table.embedding[...]), _spec_of(table))


def _spec_of(table: Embedding) -> ShardSpec | None:
    sharding = sharding_of(table.parameters.weight if isinstance(table, Linear) else table.embedding)
    return sharding.spec if sharding else None


def _rows_of(table: Embedding, rows: jax.Array) -> jax.Array:
    if isinstance(table, Linear):
        return table.rows(rows)
    taken, adapter = (
        jnp.take(table.embedding[...], rows, axis=0, mode="clip"),
        getattr(table, "adapter", None),
    )
    return taken + adapter.rows(rows) if isinstance(adapter, LoRA) else taken
