"""The formats of quantised weights, for matrices [..., out, in]."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

FORMATS = ("int8", "fp8", "int4")
LOSSLESS = "lossless"  # no quantisation, but chosen like one
STORED_AS = {"int8": jnp.int8, "fp8": jnp.float8_e4m3fn, "int4": jnp.uint8}
LARGEST = {"int8": 127, "fp8": 448, "int4": 8}

_GROUPS = (128, 64, 32)
_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8)


def require_format(name: str | None) -> None:
    if name not in (None, LOSSLESS, *FORMATS):
        raise ValueError(f"quantize must be one of {LOSSLESS}, {', '.join(FORMATS)}, not {name!r}.")


def group_size(inputs: int) -> int:
    """How many neighbouring inputs share an int4 scale."""
    for size in _GROUPS:
        if inputs % size == 0:
            return size
    raise ValueError(
        f"int4 needs every matrix to have a multiple of {_GROUPS[-1]} inputs, but one has {inputs}: "
        "use int8 or fp8."
    )


def stored_shapes(name: str, shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of a matrix's values and of its scales."""
    *rows, inputs = shape
    if name == "int4":
        return (*rows, inputs // 2), (*rows, inputs // group_size(inputs))
    return shape, tuple(rows)


@partial(jax.jit, static_argnums=(1, 2))
def quantise(matrix: jax.Array, name: str, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    """The values, rounded to the nearest, and their scales in dtype."""
    matrix, largest = matrix.astype(jnp.float32), LARGEST[name]
    if name == "int4":
        return _quantise_groups(matrix, dtype)
    scales = (jnp.abs(matrix).max(-1) / largest).astype(dtype)
    values = _divided(matrix, scales).clip(-largest, largest)
    return (jnp.round(values) if name == "int8" else values).astype(STORED_AS[name]), scales


def dequantise(values: jax.Array, scales: jax.Array, name: str) -> jax.Array:
    """The matrix, in its scales' dtype."""
    if name != "int4":
        return values.astype(scales.dtype) * scales[..., None]
    nibbles = jnp.stack([values & 15, values >> 4], -1).reshape(*scales.shape, -1)
    return ((nibbles.astype(scales.dtype) - 8) * scales[..., None]).reshape(*scales.shape[:-1], -1)


def _divided(values: jax.Array, scales: jax.Array) -> jax.Array:
    return values / jnp.where(scales == 0, 1, scales).astype(jnp.float32)[..., None]


def _quantise_groups(matrix: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    *rows, inputs = matrix.shape
    groups = matrix.reshape(*rows, -1, group_size(inputs))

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
    return pairs[..., 0] | pairs[..., 1] << 4, scales
