"""A weight held as [..., out, in], plain, packed or quantised."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_mpk.packing import Packed, pack, unpack

from .cuts import Cut, Split, cuts_inputs, gathered, split_parameter, summed
from .quantisation import LOSSLESS, STORED_AS, dequantise, group_size, quantise, stored_shapes


class Matrix(nnx.Module):
    """Serves as a linear layer, as a table of rows, or as a stack of experts. It starts as zeros.

    With a cut, `shape` is still that of the whole, and each method works on one device's share.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        quantize: str | None = None,
        bias: bool = False,
        cut: Cut | None = None,
    ) -> None:
        self.shape, self.cut, self.is_lossless = shape, cut, quantize == LOSSLESS
        self.quantize = quantize = None if self.is_lossless else quantize
        if self.is_lossless and jnp.dtype(dtype) != jnp.bfloat16:
            raise ValueError(
                f"lossless packs only bfloat16 weights, not {jnp.dtype(dtype).name}: set the dtype."
            )
        if quantize is None:
            self.weight = self._plain_weight(dtype)
        else:
            values, scales = stored_shapes(quantize, shape)
            self.weight = self._split_codes(jnp.zeros(values, STORED_AS[quantize]))
            if quantize == "int4":
                self.scales = self._split_grid(jnp.zeros(scales, dtype), 1, group_size(shape[-1]))
            else:
                self.scales = self._split_by_output(jnp.zeros(scales, dtype))
        self.bias = self._split_by_output(jnp.zeros(shape[-2], dtype)) if bias else None

    def _plain_weight(self, dtype: DTypeLike) -> nnx.Param:
        share = jax.ShapeDtypeStruct(self.share_shape, dtype)
        held = pack(share) if self.is_lossless else share
        if self.cut is None:
            return nnx.Param(jax.tree.map(jnp.zeros_like, held))
        split = Split(self.cut, self._cut_axis)
        return nnx.Param(jax.tree.map(lambda own: jnp.zeros_like(split.side_by_side(own)), held), split=split)

    def _split_codes(self, codes: Any) -> nnx.Param:
        in_a_byte = self.shape[-1] // codes.shape[-1]
        if self.cut and self.share_shape[-1] % in_a_byte:
            name, number, *_ = self.cut.parts[0]
            raise ValueError(
                f"The model's {number:,} {name} cannot be split among {self.cut.devices} devices in 4 bits, "
                "since each would get an odd number of weights in a row: use another number of devices."
            )
        return self._split_grid(codes, 1, in_a_byte)

    def _split_grid(self, grid: Any, outputs: int, inputs: int) -> nnx.Param:
        """For an array with an entry for each block of so many outputs and inputs, where 0 is all."""
        block = inputs if cuts_inputs(self.cut) else outputs
        return split_parameter(nnx.Param(grid), self.cut if block else None, self._cut_axis, block)

    def _split_by_output(self, array: Any) -> nnx.Param:
        return split_parameter(nnx.Param(array), None if cuts_inputs(self.cut) else self.cut)

    @property
    def _cut_axis(self) -> int:
        return -1 if cuts_inputs(self.cut) else -2

    @property
    def share_shape(self) -> tuple[int, ...]:
        return self.shape if self.cut is None else Split(self.cut, self._cut_axis).share_shape(self.shape)

    @property
    def dtype(self) -> jnp.dtype:
        """The type that it computes in."""
        return jnp.dtype((self.weight if self.quantize is None else self.scales).get_value().dtype)

    def hold(self, matrix: jax.Array) -> None:
        """Replaces the weight."""
        if self.quantize is None:
            self.weight.set_value(pack(matrix) if self.is_lossless else matrix)
        else:
            values, scales = quantise(matrix, self.quantize, self.dtype)
            self.weight.set_value(values)
            self.scales.set_value(scales)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = summed(self.multiply("...i,oi->...o", x), self.cut)
        return gathered(y if self.bias is None else y + self.bias[...], self.cut)

    def multiply(self, equation: str, x: jax.Array, chosen: jax.Array | None = None) -> jax.Array:
        """An einsum of x and the weight, or the chosen entries of its first axis.

        The weight's last axis is summed, and its others keep their order in the result.
        """
        values = take(self.weight, chosen)
        if self.quantize is None:
            return jnp.einsum(equation, x, values)
        scales = take(self.scales, chosen)
        if self.quantize == "int4":
            return jnp.einsum(equation, x, dequantise(values, scales, self.quantize))
        return multiply_then_scale(equation, x, values.astype(x.dtype), scales)

    def rows(self, chosen: jax.Array) -> jax.Array:
        values = take(self.weight, chosen)
        if self.quantize is None:
            return values
        return dequantise(values, take(self.scales, chosen), self.quantize)

    def keep_outputs(self, kept: jax.Array) -> None:
        """Makes the other outputs' weights zero."""
        if self.quantize is None:
            self.hold(unpack(self.weight.get_value()) * kept[:, None])
        else:
            self.scales.set_value(self.scales[...] * (kept[:, None] if self.quantize == "int4" else kept))


def multiply_then_scale(equation: str, x: jax.Array, levels: jax.Array, scales: jax.Array) -> jax.Array:
    """For a scale for each output."""
    # Until they are scaled, the sums would overflow float16.
    sums = jnp.einsum(equation, x, levels, preferred_element_type=jnp.float32)
    inputs, output = equation.split("->")
    weight = inputs.split(",")[1][:-1]
    spread = [at for at, axis in enumerate(output.lstrip(".")) if axis not in weight]
    return (sums * jnp.expand_dims(scales, spread)).astype(x.dtype)


def take(parameter: nnx.Param, chosen: jax.Array | None) -> jax.Array:
    def pick(array: jax.Array) -> jax.Array:
        return array if chosen is None else jnp.take(array, chosen, axis=0, mode="clip")

    held = parameter.get_value()
    # Of a stack, XLA should unpack only the chosen matrices.
    is_stack = isinstance(held, Packed) and held.shape != held.matrix_shape
    return unpack(jax.tree.map(pick, held)) if is_stack else pick(unpack(held))
