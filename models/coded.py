"""Matrices [..., out, in] that came quantised, as the device holds and decodes them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from .cuts import Cut, all_gathered, cuts_inputs, split_parameter
from .matrix import Matrix, multiply_then_scale, take

# An fp8 byte is decoded as the float16 with the same fields, which is quicker, and so many times smaller.
FP8_SHRINKAGE = 256
MXFP4_GROUP = 32


class Planes(NamedTuple):
    """The arrays of one matrix, or of a stack."""

    weight: Any  # [..., out, in], with two nibbles to a byte, the first one low
    scales: Any  # [..., blocks of outputs, groups of inputs]
    zeros: Any = None  # beside each scale
    order: Any = None  # [..., in]: the input that each column of the weight multiplies


@dataclass(frozen=True)
class Format:
    code: Literal["int4", "int8", "fp8", "mxfp4"]
    group: int = 0  # the neighbouring inputs that share a scale; 0 for all
    rows: int = 1  # and the neighbouring outputs
    has_zeros: bool = False
    is_ordered: bool = False

    @property
    def bits(self) -> int:
        return 4 if self.code in ("int4", "mxfp4") else 8

    @property
    def scales_sums(self) -> bool:
        """Whether its scales can follow the whole product."""
        return self.bits == 8 and (self.group, self.rows, self.has_zeros) == (0, 1, False)

    def grid(self, outputs: int, inputs: int) -> tuple[int, int]:
        """The shape of the scales."""
        return -(-outputs // self.rows), -(-inputs // (self.group or inputs))

    def evened(self, inputs: int) -> Format:
        """With no short last group: each is cut into parts that share its scale."""
        if 0 < self.group < inputs or self.code == "mxfp4":
            return replace(self, group=math.gcd(self.group, inputs))
        return replace(self, group=0, is_ordered=False)

    def after(self, cut: Cut | None) -> Format:
        """That of one device's share. A block that the cut goes through becomes several with its scale."""
        if cut is None:
            return self
        if cut.side == "inputs":
            return replace(self, group=self.group and cut.uncut(self.group))
        return replace(self, rows=cut.uncut(self.rows))

    def planes(self, shape: tuple[int, ...], dtype: DTypeLike) -> Planes:
        """Their shapes and types, in a model of this dtype."""
        *stack, outputs, inputs = shape
        grid, stored = (*stack, *self.grid(outputs, inputs)), jnp.int8 if self.code == "int8" else jnp.uint8
        # The kernel moves a rounding of scaled weights to bfloat16, but none to float16.
        is_wide = self.scales_sums or (self.code == "fp8" and dtype != jnp.float16)
        scale_dtype = jnp.uint8 if self.code == "mxfp4" else jnp.float32 if is_wide else dtype
        return Planes(
            jax.ShapeDtypeStruct((*stack, outputs, inputs * self.bits // 8), stored),
            jax.ShapeDtypeStruct(grid, scale_dtype),
            jax.ShapeDtypeStruct(grid, stored) if self.has_zeros else None,
            jax.ShapeDtypeStruct((*stack, inputs), jnp.int32) if self.is_ordered else None,
        )

    def decode(self, planes: Planes, dtype: DTypeLike) -> jax.Array:
        """The matrix, with its columns as they are held."""
        scales = planes.scales
        if self.code == "mxfp4":  # each is a bare exponent
            scales = jax.lax.bitcast_convert_type(scales.astype(jnp.uint16) << 7, jnp.bfloat16).astype(dtype)
        levels = self.levels(planes.weight, scales.dtype)
        *leading, inputs = levels.shape

        def spread(grid: jax.Array) -> jax.Array:
            return jnp.repeat(grid, self.rows, -2)[..., : leading[-1], :, None]

        groups = levels.reshape(*leading, scales.shape[-1], -1)
        if self.has_zeros:
            groups = groups - spread(planes.zeros.astype(groups.dtype))
        return (groups * spread(scales)).astype(dtype).reshape(*leading, inputs)

    def levels(self, stored: jax.Array, dtype: DTypeLike) -> jax.Array:
        """The numbers before their zero points and scales."""
        if self.code == "int8":
            return stored.astype(dtype)
        if self.code == "fp8":
            wide = stored.astype(jnp.uint16)
            return jax.lax.bitcast_convert_type(wide >> 7 << 15 | (wide & 127) << 7, jnp.float16).astype(
                dtype
            )
        nibbles = jnp.stack([stored & 15, stored >> 4], -1).reshape(*stored.shape[:-1], -1)
        if self.code == "int4":
            return nibbles.astype(dtype) if self.has_zeros else nibbles.astype(dtype) - 8
        # A sign, and one of 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
        step = (nibbles & 7).astype(dtype)
        size = jnp.where(step < 5, step / 2, jnp.where(step < 7, step - 2, 6))
        return jnp.where(nibbles < 8, size, -size)


class CodedMatrix(Matrix):
    """It has shapes in place of arrays until they are loaded or drawn."""

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        format: Format,
        bias: bool = False,
        cut: Cut | None = None,
    ) -> None:
        if shape[-1] % (MXFP4_GROUP if format.code == "mxfp4" else 8 // format.bits):
            raise ValueError(f"A matrix with {shape[-1]} inputs cannot be held as {format.code}.")
        self.shape, self.cut, self.quantize, self.is_lossless = shape, cut, format.code, False
        self.format, self._dtype = format.after(cut), jnp.dtype(dtype)
        weight, scales, zeros, order = format.planes(shape, self._dtype)
        block = format.rows, format.group
        self.weight, self.scales = self._split_codes(weight), self._split_grid(scales, *block)
        self.zeros = None if zeros is None else self._split_grid(zeros, *block)
        self.order = (
            None if order is None else split_parameter(nnx.Param(order), cut if cuts_inputs(cut) else None)
        )
        self.bias = self._split_by_output(jax.ShapeDtypeStruct(shape[-2:-1], dtype)) if bias else None

    @property
    def dtype(self) -> jnp.dtype:
        return self._dtype

    @property
    def planes(self) -> Planes:
        """Its parameters."""
        return Planes(*(getattr(self, name) for name in Planes._fields))

    def hold(self, matrix: jax.Array) -> None:
        raise TypeError("A checkpoint's quantised matrix cannot be replaced: it took calibration to make.")

    def multiply(self, equation: str, x: jax.Array, chosen: jax.Array | None = None) -> jax.Array:
        planes = Planes(*(None if plane is None else take(plane, chosen) for plane in self.planes))
        if self.format.is_ordered:
            # A device's columns are whole groups, whose inputs come from every device.
            equation, x = _reordered(equation, all_gathered(x) if cuts_inputs(self.cut) else x, planes.order)
        if self.format.scales_sums:
            levels = self.format.levels(planes.weight, x.dtype)
            return multiply_then_scale(equation, x, levels, planes.scales[..., 0])
        return jnp.einsum(equation, x, self.format.decode(planes, x.dtype))

    def rows(self, chosen: jax.Array) -> jax.Array:
        planes = Planes(*(None if plane is None else plane[...] for plane in self.planes))
        return jnp.take(dequantised(self.format, planes, self.dtype), chosen, axis=0, mode="clip")

    def keep_outputs(self, kept: jax.Array) -> None:
        """Makes the other outputs' weights zero."""
        parameter = self.scales if self.format.code in ("int4", "int8") else self.weight
        parameter.set_value(jnp.where(kept[:, None], parameter[...], 0))


def dequantised(format: Format, planes: Planes, dtype: DTypeLike) -> jax.Array:
    matrix = format.decode(planes, dtype)
    if not format.is_ordered:
        return matrix
    return jnp.take_along_axis(matrix, jnp.argsort(planes.order)[..., None, :], -1)


def _reordered(equation: str, x: jax.Array, order: jax.Array) -> tuple[str, jax.Array]:
    """x's inputs in each matrix's order, which may give it more axes."""
    if order.ndim == 1:
        return equation, jnp.take(x, order, axis=-1, mode="clip")
    operands, result = equation.split("->")
    x_axes, weight_axes = operands.split(",")
    axes = result.replace(weight_axes[-2], "") + weight_axes[-1]
    x, order = (
        jnp.expand_dims(array, [at for at, axis in enumerate(axes) if axis not in own])
        for array, own in ((x, x_axes), (order, weight_axes))
    )
    return f"{axes},{weight_axes}->{result}", jnp.take_along_axis(x, order, -1, mode="clip")
