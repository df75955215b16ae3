"""A weight held as [..., out, in], in any format."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from ..cuts import Cut, Split, all_gathered, cuts_inputs, gathered, summed
from ..quantisation.formats import PLAIN, Block, Format, Planes


class Matrix(nnx.Module):
    """Serves as a linear layer, as a table of rows, or as a stack of experts. It starts as zeros.

    It has a parameter for each of its format's `Planes`, under the same name.
    With a cut, `shape` is still that of the whole, and `format` and each method are for one device's share.
    """

    weight: nnx.Param
    scales: nnx.Param | None

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        format: Format = PLAIN,
        bias: bool = False,
        cut: Cut | None = None,
    ) -> None:
        whole = format.fitted(shape[-1], dtype)
        self.shape, self.cut, self.format = shape, cut, whole.after(cut)
        if cut and self.share_shape[-1] % whole.blocks.weight.inputs:
            name, number, *_ = cut.parts[0]
            raise ValueError(
                f"The model's {number:,} {name} cannot be split among {cut.devices} devices in 4 bits, "
                "since each would get an odd number of weights in a row: use another number of devices."
            )
        shares = self.format.shapes(self.share_shape, dtype)
        for name, share, block in zip(Planes._fields, shares, whole.blocks, strict=True):
            setattr(self, name, None if share is None else self._zeros(share, block))
        by_output = jax.ShapeDtypeStruct(self.share_shape[-2:-1], dtype)
        self.bias = self._zeros(by_output, Block(1, None)) if bias else None

    def _zeros(self, share: Any, block: Block) -> nnx.Param:
        if (split := self._split(block)) is None:
            return nnx.Param(jax.tree.map(jnp.zeros_like, share))
        held = jax.tree.map(lambda own: jnp.zeros_like(split.side_by_side(own)), share)
        return nnx.Param(held, split=split)

    def _split(self, block: Block) -> Split | None:
        """None for a plane that every device holds whole."""
        if cuts_inputs(self.cut):
            axis, size = -1, block.inputs
        else:
            axis, size = -1 if block.inputs is None else -2, block.outputs
        return Split(self.cut, axis, size) if self.cut and size else None

    @property
    def share_shape(self) -> tuple[int, ...]:
        split = self._split(Block(1, 1))
        return self.shape if split is None else split.share_shape(self.shape)

    @property
    def parameters(self) -> Planes:
        return Planes(*(getattr(self, name) for name in Planes._fields))

    @property
    def planes(self) -> Planes:
        """The values of its parameters."""
        return Planes(*(None if held is None else held.get_value() for held in self.parameters))

    @property
    def dtype(self) -> jnp.dtype:
        """The type that `hold` takes and `rows` gives. Neither is for a checkpoint's own planes."""
        return jnp.dtype((self.weight if self.scales is None else self.scales).get_value().dtype)

    def hold(self, matrix: jax.Array) -> None:
        """Replaces the weight."""
        self._set(self.format.encode(matrix, self.dtype))

    def keep_outputs(self, kept: jax.Array) -> None:
        """Makes the other outputs' weights zero."""
        self._set(self.format.keep_outputs(self.planes, kept))

    def _set(self, planes: Planes) -> None:
        for parameter, plane in zip(self.parameters, planes, strict=True):
            if parameter is not None:
                parameter.set_value(plane)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = summed(self.multiply("...i,oi->...o", x), self.cut)
        return gathered(y if self.bias is None else y + self.bias[...], self.cut)

    def multiply(self, equation: str, x: jax.Array, chosen: jax.Array | None = None) -> jax.Array:
        """An einsum of x and the weight, or the chosen entries of its first axis.

        The weight's last axis is summed, and its others keep their order in the result.
        """
        planes = self._picked(chosen)
        if planes.order is not None:
            # A device's columns are whole groups, whose inputs come from every device.
            equation, x = _reordered(equation, all_gathered(x) if cuts_inputs(self.cut) else x, planes.order)
        return self.format.multiply(equation, x, planes)

    def rows(self, chosen: jax.Array) -> jax.Array:
        return self.format.decode(self._picked(chosen), self.dtype)

    def _picked(self, chosen: jax.Array | None) -> Planes:
        return Planes(*(None if plane is None else self.format.pick(plane, chosen) for plane in self.planes))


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
