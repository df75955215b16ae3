"""The formats that checkpoints come in: codes of 4 or 8 bits, and a scale for each block of them."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ...cuts import Cut
from .format import UNIFORM, Block, Format, Planes, Sampler, Source, multiply_then_scale


@dataclass(frozen=True)
class Coded(Format):
    made_from: ClassVar[Source] = "planes"
    stored_as: ClassVar[DTypeLike] = jnp.uint8
    spread: ClassVar[float]  # the standard deviation of the levels that are drawn

    group: int = 0  # the neighbouring inputs that share a scale; 0 for all
    rows: int = 1  # and the neighbouring outputs
    has_zeros: bool = False
    is_ordered: bool = False

    @abstractmethod
    def levels(self, stored: jax.Array, dtype: DTypeLike) -> jax.Array:
        """The numbers before their zero points and scales."""

    @property
    def scales_sums(self) -> bool:
        """Whether its scales can follow the whole product."""
        return self.bits == 8 and (self.group, self.rows, self.has_zeros) == (0, 1, False)

    def scale_dtype(self, dtype: DTypeLike) -> DTypeLike:
        return jnp.float32 if self.scales_sums else dtype

    def factors(self, scales: jax.Array, dtype: DTypeLike) -> jax.Array:
        """The scales as numbers, in the type in which they multiply the levels."""
        return scales

    def grid(self, outputs: int, inputs: int) -> tuple[int, int]:
        """The shape of the scales."""
        return -(-outputs // self.rows), -(-inputs // (self.group or inputs))

    def evened(self, inputs: int) -> Self:
        """With no short last group: each is cut into parts that share its scale."""
        if 0 < self.group < inputs:
            return replace(self, group=math.gcd(self.group, inputs))
        return replace(self, group=0, is_ordered=False)

    def fitted(self, inputs: int, dtype: DTypeLike) -> Self:
        if inputs % math.lcm(8 // self.bits, self.group or 1):
            raise ValueError(f"A matrix with {inputs} inputs cannot be held as {self.name}.")
        return self

    def after(self, cut: Cut | None) -> Self:
        """A block that the cut goes through becomes several with its scale."""
        if cut is None:
            return self
        if cut.side == "inputs":
            return replace(self, group=self.group and cut.uncut(self.group))
        return replace(self, rows=cut.uncut(self.rows))

    @property
    def blocks(self) -> Planes:
        block = Block(self.rows, self.group)
        return Planes(Block(1, 8 // self.bits), block, block, Block(None, 1))

    def shapes(self, shape: tuple[int, ...], dtype: DTypeLike) -> Planes:
        *stack, outputs, inputs = shape
        grid = (*stack, *self.grid(outputs, inputs))
        return Planes(
            jax.ShapeDtypeStruct((*stack, outputs, inputs * self.bits // 8), self.stored_as),
            jax.ShapeDtypeStruct(grid, self.scale_dtype(dtype)),
            jax.ShapeDtypeStruct(grid, self.stored_as) if self.has_zeros else None,
            jax.ShapeDtypeStruct((*stack, inputs), jnp.int32) if self.is_ordered else None,
        )

    def decode(self, planes: Planes, dtype: DTypeLike) -> jax.Array:
        matrix = self.scaled_levels(planes, dtype)
        if not self.is_ordered:
            return matrix
        return jnp.take_along_axis(matrix, jnp.argsort(planes.order)[..., None, :], -1)

    def scaled_levels(self, planes: Planes, dtype: DTypeLike) -> jax.Array:
        """With the columns as they are held."""
        scales = self.factors(planes.scales, dtype)
        levels = self.levels(planes.weight, scales.dtype)
        *leading, inputs = levels.shape

        def by_output(grid: jax.Array) -> jax.Array:
            return (grid if self.rows == 1 else jnp.repeat(grid, self.rows, -2))[..., : leading[-1], :, None]

        groups = levels.reshape(*leading, scales.shape[-1], -1)
        if self.has_zeros:
            groups = groups - by_output(planes.zeros.astype(groups.dtype))
        return (groups * by_output(scales)).astype(dtype).reshape(*leading, inputs)

    def multiply(self, equation: str, x: jax.Array, planes: Planes) -> jax.Array:
        if self.scales_sums:
            levels = self.levels(planes.weight, x.dtype)
            return multiply_then_scale(equation, x, levels, planes.scales[..., 0])
        return jnp.einsum(equation, x, self.scaled_levels(planes, x.dtype))

    def keep_outputs(self, planes: Planes, kept: jax.Array) -> Planes:
        return planes._replace(weight=jnp.where(kept[:, None], planes.weight, 0))

    def draw(self, plane: str, sample: Sampler, deviation: float) -> Any:
        if plane == "weight":  # any byte will do
            return sample(128.0 * (self.stored_as == jnp.uint8), 127.9 * UNIFORM)
        scale = deviation / self.spread
        return sample(scale, 0.1 * scale)


class _Integers(Coded):
    middle: ClassVar[int]  # the zero point of symmetric weights

    def keep_outputs(self, planes: Planes, kept: jax.Array) -> Planes:
        return planes._replace(scales=jnp.where(kept[:, None], planes.scales, 0))

    def draw(self, plane: str, sample: Sampler, deviation: float) -> Any:
        return sample(float(self.middle), 1.0) if plane == "zeros" else super().draw(plane, sample, deviation)


class Int8(_Integers):
    name, bits, stored_as, middle, spread = "int8", 8, jnp.int8, 0, 128 * UNIFORM

    def levels(self, stored: jax.Array, dtype: DTypeLike) -> jax.Array:
        return stored.astype(dtype)


class Int4(_Integers):
    name, bits, middle, spread = "int4", 4, 8, 8 * UNIFORM

    def levels(self, stored: jax.Array, dtype: DTypeLike) -> jax.Array:
        nibbles = _nibbles(stored).astype(dtype)
        return nibbles if self.has_zeros else nibbles - self.middle

    def draw(self, plane: str, sample: Sampler, deviation: float) -> Any:
        if plane == "scales":  # with scales of one sign, the mean of the levels would pile up
            return sample(0.0, deviation / self.spread)
        return super().draw(plane, sample, deviation)


class Fp8(Coded):
    """A byte is decoded as the float16 with the same fields: quicker, and `shrinkage` times smaller."""

    shrinkage: ClassVar[int] = 256
    name, bits, spread = "fp8", 8, 448 * UNIFORM / shrinkage

    def levels(self, stored: jax.Array, dtype: DTypeLike) -> jax.Array:
        wide = stored.astype(jnp.uint16)
        return jax.lax.bitcast_convert_type(wide >> 7 << 15 | (wide & 127) << 7, jnp.float16).astype(dtype)

    def scale_dtype(self, dtype: DTypeLike) -> DTypeLike:
        # The kernel moves a rounding of scaled weights to bfloat16, but none to float16.
        return super().scale_dtype(dtype) if jnp.dtype(dtype) == jnp.float16 else jnp.float32

    def draw(self, plane: str, sample: Sampler, deviation: float) -> Any:
        if plane == "weight":
            return sample(0.0, self.spread * self.shrinkage, dtype=jnp.float8_e4m3fn).view(jnp.uint8)
        return super().draw(plane, sample, deviation)


class _E2M1(Coded):
    """Nibbles of float4_e2m1fn, in whole groups of the format's own size."""

    bits, spread = 4, 2.9

    def evened(self, inputs: int) -> Self:
        return self

    def levels(self, stored: jax.Array, dtype: DTypeLike) -> jax.Array:
        # A sign, and one of 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
        nibbles = _nibbles(stored)
        step = (nibbles & 7).astype(dtype)
        size = jnp.where(step < 5, step / 2, jnp.where(step < 7, step - 2, 6))
        return jnp.where(nibbles < 8, size, -size)


@dataclass(frozen=True)
class Mxfp4(_E2M1):
    """Each scale is a bare exponent."""

    name = "mxfp4"
    group: int = 32

    def scale_dtype(self, dtype: DTypeLike) -> DTypeLike:
        return jnp.uint8

    def factors(self, scales: jax.Array, dtype: DTypeLike) -> jax.Array:
        return jax.lax.bitcast_convert_type(scales.astype(jnp.uint16) << 7, jnp.bfloat16).astype(dtype)

    def draw(self, plane: str, sample: Sampler, deviation: float) -> Any:
        if plane == "scales":
            return sample(127.5 + math.log2(deviation / self.spread), 0.5)
        return super().draw(plane, sample, deviation)


@dataclass(frozen=True)
class Nvfp4(_E2M1):
    """A weight is its level, times its group's float8 scale, times the matrix's float32 one.

    The first product has 6 significant bits, from 2⁻¹⁰ to 2,688, so it is exact in any model's dtype.
    The second would not be, so it is left for the sums.
    """

    name = "nvfp4"
    group: int = 16

    def scale_dtype(self, dtype: DTypeLike) -> DTypeLike:
        return jnp.float8_e4m3fn

    def factors(self, scales: jax.Array, dtype: DTypeLike) -> jax.Array:
        return scales.astype(dtype)

    @property
    def blocks(self) -> Planes:
        return super().blocks._replace(tensor_scale=Block(0, None))

    def shapes(self, shape: tuple[int, ...], dtype: DTypeLike) -> Planes:
        tensor_scale = jax.ShapeDtypeStruct((*shape[:-2], 1), jnp.float32)
        return super().shapes(shape, dtype)._replace(tensor_scale=tensor_scale)

    def decode(self, planes: Planes, dtype: DTypeLike) -> jax.Array:
        return (self.scaled_levels(planes, jnp.float32) * planes.tensor_scale[..., None]).astype(dtype)

    def multiply(self, equation: str, x: jax.Array, planes: Planes) -> jax.Array:
        return multiply_then_scale(equation, x, self.scaled_levels(planes, x.dtype), planes.tensor_scale)

    def draw(self, plane: str, sample: Sampler, deviation: float) -> Any:
        typical = 128.0  # makers bring the largest scale to 448
        if plane == "scales":
            return sample(typical, typical / 4)
        return super().draw(plane, sample, deviation / typical)


def _nibbles(stored: jax.Array) -> jax.Array:
    return jnp.stack([stored & 15, stored >> 4], -1).reshape(*stored.shape[:-1], -1)
