"""Quantised formats: levels of 4 or 8 bits, and a scale for each block of them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ...cuts import ShardSpec
from .base import UNIFORM, Block, Sampler, WeightArrays, WeightFormat
from .rounding import group_size, to_bytes, to_nibbles


@dataclass(frozen=True)
class Quantised(WeightFormat):
    """A weight is (level - zero point) * scale, whether a checkpoint came so or was rounded as it loaded."""

    stored_as: ClassVar[DTypeLike] = jnp.uint8
    spread: ClassVar[float]  # the standard deviation of the levels that are drawn

    group: int = 0  # the neighbouring inputs that share a scale; 0 for all
    rows: int = 1  # and the neighbouring outputs
    has_zeros: bool = False
    is_ordered: bool = False  # in activation order
    is_rounded: bool = False  # by `encode`, and not by a checkpoint's maker

    def levels(self, stored: jax.Array, dtype: DTypeLike) -> jax.Array:
        """The numbers before their zero points and scales."""
        return stored.astype(dtype)

    @property
    def scales_sums(self) -> bool:
        """Whether its scales can follow the whole product."""
        return self.bits == 8 and (self.group, self.rows, self.has_zeros) == (0, 1, False)

    @property
    def has_flat_scales(self) -> bool:
        """Whether they are [..., out], with no axis for groups."""
        return self.is_rounded and self.scales_sums

    def scale_dtype(self, dtype: DTypeLike) -> DTypeLike:
        return jnp.float32 if self.scales_sums and not self.is_rounded else dtype

    def factors(self, scales: jax.Array, dtype: DTypeLike) -> jax.Array:
        """The scales as numbers, in the type in which they multiply the levels."""
        return scales

    def grid(self, outputs: int, inputs: int) -> tuple[int, int]:
        """The shape of the scales."""
        return -(-outputs // self.rows), -(-inputs // (self.group or inputs))

    def evened(self, inputs: int) -> Self:
        """With no short last group: each is divided into parts that share its scale."""
        if 0 < self.group < inputs:
            return replace(self, group=math.gcd(self.group, inputs))
        return replace(self, group=0, is_ordered=False)

    def fitted(self, inputs: int, dtype: DTypeLike) -> Self:
        if inputs % math.lcm(8 // self.bits, self.group or 1):
            raise ValueError(f"A matrix with {inputs} inputs cannot be held as {self.name}.")
        return self

    def of_shard(self, spec: ShardSpec | None) -> Self:
        """A block that a shard's edge goes through becomes several with its scale."""
        if spec is None:
            return self
        if spec.side == "inputs":
            return replace(self, group=self.group and spec.undivided(self.group))
        return replace(self, rows=spec.undivided(self.rows))

    @property
    def blocks(self) -> WeightArrays:
        block = Block(self.rows, None if self.has_flat_scales else self.group)
        return WeightArrays(Block(1, 8 // self.bits), block, block, Block(None, 1))

    def shapes(self, shape: tuple[int, ...], dtype: DTypeLike) -> WeightArrays:
        *stack, outputs, inputs = shape
        grid = (*stack, outputs) if self.has_flat_scales else (*stack, *self.grid(outputs, inputs))
        return WeightArrays(
            jax.ShapeDtypeStruct((*stack, outputs, inputs * self.bits // 8), self.stored_as),
            jax.ShapeDtypeStruct(grid, self.scale_dtype(dtype)),
            jax.ShapeDtypeStruct(grid, self.stored_as) if self.has_zeros else None,
            jax.ShapeDtypeStruct((*stack, inputs), jnp.int32) if self.is_ordered else None,
        )

    def encode(self, matrix: Any, dtype: DTypeLike) -> WeightArrays:
        if not self.is_rounded:
            raise TypeError(
                "A checkpoint's quantised matrix cannot be replaced: it took calibration to make."
            )
        return to_nibbles(matrix, dtype) if self.bits == 4 else to_bytes(matrix, dtype, self.stored_as)

    def decode(self, arrays: WeightArrays, dtype: DTypeLike) -> jax.Array:
        if self.has_flat_scales:
            return self.levels(arrays.weight, dtype) * arrays.scales[..., None]
        matrix = self.scaled_levels(arrays, dtype)
        if not self.is_ordered:
            return matrix
        return jnp.take_along_axis(matrix, jnp.argsort(arrays.order)[..., None, :], -1)

    def scaled_levels(self, arrays: WeightArrays, dtype: DTypeLike) -> jax.Array:
        """With the columns as they are held."""
        scales = self.factors(arrays.scales, dtype)
        levels = self.levels(arrays.weight, scales.dtype)
        *leading, inputs = levels.shape

        def by_output(grid: jax.Array) -> jax.Array:
            return (grid if self.rows == 1 else jnp.repeat(grid, self.rows, -2))[..., : leading[-1], :, None]

        groups = levels.reshape(*leading, scales.shape[-1], -1)
        if self.has_zeros:
            groups = groups - by_output(arrays.zeros.astype(groups.dtype))
        return (groups * by_output(scales)).astype(dtype).reshape(*leading, inputs)

    def multiply(self, equation: str, x: jax.Array, arrays: WeightArrays) -> jax.Array:
        if self.scales_sums:
            levels = self.levels(arrays.weight, x.dtype)
            scales = arrays.scales if self.has_flat_scales else arrays.scales[..., 0]
            return multiply_then_scale(equation, x, levels, scales)
        return jnp.einsum(equation, x, self.scaled_levels(arrays, x.dtype))

    def keep_outputs(self, arrays: WeightArrays, kept: jax.Array) -> WeightArrays:
        return arrays._replace(weight=jnp.where(kept[:, None], arrays.weight, 0))

    def draw(self, array: str, sample: Sampler, deviation: float) -> Any:
        if array == "weight":  # any byte will do
            return sample(128.0 * (self.stored_as == jnp.uint8), 127.9 * UNIFORM)
        scale = deviation / self.spread
        return sample(scale, 0.1 * scale)


class _Integers(Quantised):
    middle: ClassVar[int]  # the zero point of symmetric weights

    def keep_outputs(self, arrays: WeightArrays, kept: jax.Array) -> WeightArrays:
        return arrays._replace(
            scales=jnp.where(kept if self.has_flat_scales else kept[:, None], arrays.scales, 0)
        )

    def draw(self, array: str, sample: Sampler, deviation: float) -> Any:
        return sample(float(self.middle), 1.0) if array == "zeros" else super().draw(array, sample, deviation)


class Int8(_Integers):
    name, bits, stored_as, middle, spread = "int8", 8, jnp.int8, 0, 128 * UNIFORM


class Int4(_Integers):
    name, bits, middle, spread = "int4", 4, 8, 8 * UNIFORM

    def fitted(self, inputs: int, dtype: DTypeLike) -> Self:
        return replace(self, group=group_size(inputs)) if self.is_rounded else super().fitted(inputs, dtype)

    def levels(self, stored: jax.Array, dtype: DTypeLike) -> jax.Array:
        nibbles = nibbles_of(stored).astype(dtype)
        return nibbles if self.has_zeros else nibbles - self.middle

    def draw(self, array: str, sample: Sampler, deviation: float) -> Any:
        if array == "scales":  # with scales of one sign, the mean of the levels would pile up
            return sample(0.0, deviation / self.spread)
        return super().draw(array, sample, deviation)


class NativeFp8(Quantised):
    """Held as float8_e4m3fn."""

    name, bits, stored_as, spread = "fp8", 8, jnp.float8_e4m3fn, 448 * UNIFORM

    def draw(self, array: str, sample: Sampler, deviation: float) -> Any:
        return sample(0.0, self.spread) if array == "weight" else super().draw(array, sample, deviation)


class Fp8(Quantised):
    """A byte is decoded as the float16 with the same fields: quicker, and `shrinkage` times smaller."""

    shrinkage: ClassVar[int] = 256
    name, bits, spread = "fp8", 8, 448 * UNIFORM / shrinkage

    def levels(self, stored: jax.Array, dtype: DTypeLike) -> jax.Array:
        wide = stored.astype(jnp.uint16)
        return jax.lax.bitcast_convert_type(wide >> 7 << 15 | (wide & 127) << 7, jnp.float16).astype(dtype)

    def scale_dtype(self, dtype: DTypeLike) -> DTypeLike:
        # The kernel moves a rounding of scaled weights to bfloat16, but none to float16.
        return super().scale_dtype(dtype) if jnp.dtype(dtype) == jnp.float16 else jnp.float32

    def draw(self, array: str, sample: Sampler, deviation: float) -> Any:
        if array == "weight":
            return sample(0.0, self.spread * self.shrinkage, dtype=jnp.float8_e4m3fn).view(jnp.uint8)
        return super().draw(array, sample, deviation)


def nibbles_of(stored: jax.Array) -> jax.Array:
    # XLA would give a `stack` a slow kernel of its own.
    pairs = jnp.where(np.array([True, False]), (stored & 15)[..., None], (stored >> 4)[..., None])
    return pairs.reshape(*stored.shape[:-1], -1)


def multiply_then_scale(equation: str, x: jax.Array, levels: jax.Array, scales: jax.Array) -> jax.Array:
    """For scales [..., out], or [..., 1]."""
    # Until they are scaled, the sums would overflow float16.
    sums = jnp.einsum(equation, x, levels, preferred_element_type=jnp.float32)
    inputs, output = equation.split("->")
    weight = inputs.split(",")[1][:-1]
    spread = [at for at, axis in enumerate(output.lstrip(".")) if axis not in weight]
    return (sums * jnp.expand_dims(scales, spread)).astype(x.dtype)
