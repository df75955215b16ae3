"""The formats of float4_e2m1fn: MXFP4 and NVFP4."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from .base import Block, Sampler, WeightArrays
from .quantised import Quantised, multiply_then_scale, nibbles_of


class _E2M1(Quantised):
    """Nibbles of float4_e2m1fn, in whole groups of the format's own size."""

    bits, spread = 4, 2.9

    def evened(self, inputs: int) -> Self:
        return self

    def levels(self, stored: jax.Array, dtype: DTypeLike) -> jax.Array:
        # A sign, and one of 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
        nibbles = nibbles_of(stored)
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

    def draw(self, array: str, sample: Sampler, deviation: float) -> Any:
        if array == "scales":
            return sample(127.5 + math.log2(deviation / self.spread), 0.5)
        return super().draw(array, sample, deviation)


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
    def blocks(self) -> WeightArrays:
        return super().blocks._replace(tensor_scale=Block(0, None))

    def shapes(self, shape: tuple[int, ...], dtype: DTypeLike) -> WeightArrays:
        tensor_scale = jax.ShapeDtypeStruct((*shape[:-2], 1), jnp.float32)
        return super().shapes(shape, dtype)._replace(tensor_scale=tensor_scale)

    def decode(self, arrays: WeightArrays, dtype: DTypeLike) -> jax.Array:
        return (self.scaled_levels(arrays, jnp.float32) * arrays.tensor_scale[..., None]).astype(dtype)

    def multiply(self, equation: str, x: jax.Array, arrays: WeightArrays) -> jax.Array:
        return multiply_then_scale(equation, x, self.scaled_levels(arrays, x.dtype), arrays.tensor_scale)

    def draw(self, array: str, sample: Sampler, deviation: float) -> Any:
        typical = 128.0  # makers bring the largest scale to 448
        if array == "scales":
            return sample(typical, typical / 4)
        return super().draw(array, sample, deviation / typical)
