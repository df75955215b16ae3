"""The one linear layer: a weight in any format, perhaps sharded, perhaps with an adapter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax.typing import DTypeLike

from ..cuts import ArraySharding, ShardSpec, shards_inputs
from ..parallel import all_gathered, gathered, summed
from ..quantisation.formats import IN_OUT, PLAIN, Block, WeightArrays, WeightFormat
from .lora import LoRA


class Linear(nnx.Module):
    """A matrix of `shape` [out, in], which also serves as a table of rows, or a stack [experts, out, in].

    It starts as zeros, in a parameter for each of its format's `WeightArrays`.
    If it is sharded, `shape` is still that of the whole, and `format` and each method are for one shard.
    """

    weight: nnx.Param  # or `kernel`, in the format that is held as [in, out]
    kernel: nnx.Param
    scales: nnx.Param
    # A module, such as LoRA or nnx.LoRA, from a shard's inputs to what is added to its outputs.
    adapter: Callable[[jax.Array], jax.Array] | None = None

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        format: WeightFormat = PLAIN,
        bias: bool = False,
        shard_spec: ShardSpec | None = None,
    ) -> None:
        whole = format.fitted(shape[-1], dtype)
        self.shape, self.shard_spec, self.format = shape, shard_spec, whole.of_shard(shard_spec)
        if shard_spec and self.shard_shape[-1] % whole.blocks.weight.inputs:
            name, number, *_ = shard_spec.parts[0]
            raise ValueError(
                f"The model's {number:,} {name} cannot be split among {shard_spec.devices} devices in 4 "
                "bits, since each would get an odd number of weights in a row: use another number of devices."
            )
        shards = self.format.shapes(self.shard_shape, dtype)
        for name, shard, block in zip(self.format.names, shards, whole.blocks, strict=True):
            if shard is not None:
                setattr(self, name, self._zeros(shard, block))
        by_output = jax.ShapeDtypeStruct(self.shard_shape[-2:-1], dtype)
        self.bias = self._zeros(by_output, Block(1, None)) if bias else None

    def _zeros(self, shard: Any, block: Block) -> nnx.Param:
        if (sharding := self._sharding(block)) is None:
            return nnx.Param(jax.tree.map(jnp.zeros_like, shard))
        held = jax.tree.map(lambda own: jnp.zeros_like(sharding.side_by_side(own)), shard)
        return nnx.Param(held, shards=sharding)

    def _sharding(self, block: Block) -> ArraySharding | None:
        """None for an array that every device holds whole."""
        if shards_inputs(self.shard_spec):
            axis, size = -1, block.inputs
        else:
            axis, size = -1 if block.inputs is None else -2, block.outputs
        return ArraySharding(self.shard_spec, axis, size) if self.shard_spec and size else None

    @property
    def shard_shape(self) -> tuple[int, ...]:
        sharding = self._sharding(Block(1, 1))
        return self.shape if sharding is None else sharding.shard_shape(self.shape)

    @property
    def parameters(self) -> WeightArrays:
        return WeightArrays(*(getattr(self, name, None) for name in self.format.names))

    @property
    def arrays(self) -> WeightArrays:
        """The values of its parameters."""
        return WeightArrays(*(None if held is None else held.get_value() for held in self.parameters))

    @property
    def dtype(self) -> jnp.dtype:
        """The type that `hold` takes and `rows` gives. Neither is for a quantised checkpoint's."""
        weight, scales, *_ = self.arrays
        return jnp.dtype((weight if scales is None else scales).dtype)

    def hold(self, matrix: jax.Array) -> None:
        """Replaces the weight."""
        self._set(self.format.encode(matrix, self.dtype))

    def keep_outputs(self, kept: jax.Array) -> None:
        """Makes the other outputs zero."""
        self._set(self.format.keep_outputs(self.arrays, kept))
        if self.bias is not None:
            self.bias.set_value(self.bias[...] * kept)
        if isinstance(self.adapter, LoRA):
            self.adapter.keep_outputs(kept)

    def _set(self, arrays: WeightArrays) -> None:
        for parameter, array in zip(self.parameters, arrays, strict=True):
            if parameter is not None:
                parameter.set_value(array)

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.format == IN_OUT:
            return self._adapted(x, self._as_flax_does(x))
        y = summed(self._adapted(x, self._einsum("...i,oi->...o", x)), self.shard_spec)
        return gathered(y if self.bias is None else y + self.bias[...], self.shard_spec)

    def _as_flax_does(self, x: jax.Array) -> jax.Array:
        """Libraries such as Qwix look for this spelling."""
        bias = None if self.bias is None else self.bias[...]
        x, kernel, bias = promote_dtype((x, self.kernel[...], bias))
        y = jax.lax.dot_general(x, kernel, (((x.ndim - 1,), (0,)), ((), ())))
        return y if bias is None else y + bias.reshape(*[1] * (y.ndim - 1), -1)

    def _adapted(self, x: jax.Array, y: jax.Array) -> jax.Array:
        return y if self.adapter is None else y + self.adapter(x).astype(y.dtype)

    def multiply(self, equation: str, x: jax.Array, chosen: jax.Array | None = None) -> jax.Array:
        """An einsum of x and a stack, or the chosen entries of its first axis.

        The weight's last axis is summed, and its others keep their order in the result.
        """
        if self.adapter is not None:
            raise ValueError("A stack of experts cannot take an adapter: merge it into their weights.")
        return self._einsum(equation, x, chosen)

    def _einsum(self, equation: str, x: jax.Array, chosen: jax.Array | None = None) -> jax.Array:
        arrays = self._picked(chosen)
        if arrays.order is not None:
            # A device's columns are whole groups, whose inputs come from every device.
            x = all_gathered(x) if shards_inputs(self.shard_spec) else x
            equation, x = _reordered(equation, x, arrays.order)
        return self.format.multiply(equation, x, arrays)

    def rows(self, chosen: jax.Array) -> jax.Array:
        return self.format.decode(self._picked(chosen), self.dtype)

    def matrix(self, dtype: DTypeLike) -> jax.Array:
        """The weight as [..., out, in], without the adapter."""
        return self.format.decode(self._picked(None), dtype).astype(dtype)

    def _picked(self, chosen: jax.Array | None) -> WeightArrays:
        return WeightArrays(
            *(None if array is None else self.format.pick(array, chosen) for array in self.arrays)
        )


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
