"""The formats that any matrix can be rounded to, with no calibration. Scales keep the model's dtype."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from .coded import Int4
from .format import UNIFORM, Block, Format, Planes, Sampler, multiply_then_scale

_GROUPS = (128, 64, 32)
_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8)


class _ByOutput(Format):
    """Bytes, and a scale for each output."""

    bits, made_from = 8, "rows"
    stored_as: ClassVar[DTypeLike]
    largest: ClassVar[int]

    @property
    def blocks(self) -> Planes:
        return Planes(Block(1, 1), Block(1, None))

    def shapes(self, shape: tuple[int, ...], dtype: DTypeLike) -> Planes:
        return Planes(jax.ShapeDtypeStruct(shape, self.stored_as), jax.ShapeDtypeStruct(shape[:-1], dtype))

    @partial(jax.jit, static_argnums=(0, 2))
    def encode(self, matrix: jax.Array, dtype: DTypeLike) -> Planes:
        matrix = matrix.astype(jnp.float32)
        scales = (jnp.abs(matrix).max(-1) / self.largest).astype(dtype)
        values = _divided(matrix, scales).clip(-self.largest, self.largest)
        is_whole = jnp.issubdtype(self.stored_as, jnp.integer)
        return Planes((jnp.round(values) if is_whole else values).astype(self.stored_as), scales)

    def decode(self, planes: Planes, dtype: DTypeLike) -> jax.Array:
        return planes.weight.astype(dtype) * planes.scales[..., None]

    def multiply(self, equation: str, x: jax.Array, planes: Planes) -> jax.Array:
        return multiply_then_scale(equation, x, planes.weight.astype(x.dtype), planes.scales)

    def keep_outputs(self, planes: Planes, kept: jax.Array) -> Planes:
        return planes._replace(scales=planes.scales * kept)

    def draw(self, plane: str, sample: Sampler, deviation: float) -> Any:
        spread = self.largest * UNIFORM
        scale = deviation / spread
        return sample(0.0, spread) if plane == "weight" else sample(scale, 0.1 * scale)


class RoundedInt8(_ByOutput):
    name, stored_as, largest = "int8", jnp.int8, 127


class RoundedFp8(_ByOutput):
    name, stored_as, largest = "fp8", jnp.float8_e4m3fn, 448


class RoundedInt4(Int4):
    """As a checkpoint's symmetric nibbles, in the largest groups that fit."""

    made_from = "rows"

    def fitted(self, inputs: int, dtype: DTypeLike) -> Self:
        return replace(self, group=_group_size(inputs))

    @partial(jax.jit, static_argnums=(0, 2))
    def encode(self, matrix: jax.Array, dtype: DTypeLike) -> Planes:
        *rows, inputs = matrix.shape
        groups = matrix.astype(jnp.float32).reshape(*rows, -1, _group_size(inputs))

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
        return Planes(pairs[..., 0] | pairs[..., 1] << 4, scales)


def _group_size(inputs: int) -> int:
    for size in _GROUPS:
        if inputs % size == 0:
            return size
    raise ValueError(
        f"int4 needs every matrix to have a multiple of {_GROUPS[-1]} inputs, but one has {inputs}: "
        "use int8 or fp8."
    )


def _divided(values: jax.Array, scales: jax.Array) -> jax.Array:
    return values / jnp.where(scales == 0, 1, scales).astype(jnp.float32)[..., None]
