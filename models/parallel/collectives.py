"""The collectives that join the results of a matrix's shards."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from ..cuts import ShardSpec, shards_inputs
from .mesh import AXIS


def summed(partial: jax.Array, spec: ShardSpec | None) -> jax.Array:
    return jax.lax.psum(partial, AXIS) if shards_inputs(spec) else partial


def added_once(bias: jax.Array, spec: ShardSpec | None) -> jax.Array:
    """For a bias on results that have yet to be summed."""
    return jnp.where(jax.lax.axis_index(AXIS) == 0, bias, 0) if shards_inputs(spec) else bias


def all_gathered(own: jax.Array) -> jax.Array:
    return jax.lax.all_gather(own, AXIS, axis=own.ndim - 1, tiled=True)


def gathered(own: jax.Array, spec: ShardSpec | None) -> jax.Array:
    return all_gathered(own)[..., : spec.whole] if spec is not None and spec.side == "gathered" else own
