"""Rounds a matrix to the nearest levels of a format, with no calibration. Scales get the model's dtype."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from .base import WeightArrays

_GROUPS = (128, 64, 32)
_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8)


@partial(jax.jit, static_argnums=(1, 2))
def to_bytes(matrix: jax.Array, dtype: DTypeLike, stored_as: DTypeLike) -> WeightArrays:
    """To int8 or float8, with a scale for each output."""
    is_integer = jnp.issubdtype(stored_as, jnp.integer)
    largest = int((jnp.iinfo if is_integer else jnp.finfo)(stored_as).max)
    matrix = matrix.astype(jnp.float32)
    scales = (jnp.abs(matrix).max(-1) / largest).astype(dtype)
    values = _divided(matrix, scales).clip(-largest, largest)
    return WeightArrays((jnp.round(values) if is_integer else values).astype(stored_as), scales)


@partial(jax.jit, static_argnums=1)
def to_nibbles(matrix: jax.Array, dtype: DTypeLike) -> WeightArrays:
    """To symmetric 4-bit integers, in the largest groups that fit."""
    *rows, inputs = matrix.shape
    groups = matrix.astype(jnp.float32).reshape(*rows, -1, group_size(inputs))

    def levels(scales: jax.Array) -> jax.Array:
        return jnp.round(_divided(groups, scales)).clip(-8, 7)

    def error(scales: jax.Array) -> jax.Array:
        return jnp.square(levels(scales) * scales[..., None] - groups).sum(-1)

    # The scale's sign sends a group's extreme to -8, the level that has no positive twin.
    low, high = groups.min(-1), groups.max(-1)
    extreme = jnp.where(-low > high, low, high)
    # Clipping the extreme a little makes every other step finer. Each group keeps its best trade.
    trials = jnp.stack([(extreme * (shrink / -8)).astype(dtype) for shrink in _SHRINKS])
    scales = jnp.take_along_axis(trials, jax.lax.map(error, trials).argmin(0)[None], 0)[0]
    pairs = (levels(scales) + 8).astype(jnp.uint8).reshape(*rows, -1, 2)
    return WeightArrays(pairs[..., 0] | pairs[..., 1] << 4, scales)


def group_size(inputs: int) -> int:
    for size in _GROUPS:
        if inputs % size == 0:
            return size
    raise ValueError(
        f"int4 needs every matrix to have a multiple of {_GROUPS[-1]} inputs, but one has {inputs}: "
        "use int8 or fp8."
    )


def _divided(values: jax.Array, scales: jax.Array) -> jax.Array:
    return values / jnp.where(scales == 0, 1, scales).astype(jnp.float32)[..., None]
