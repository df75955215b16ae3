"""A low-rank adapter, kept apart from its weight: added to 16 bits, a small update would be rounded away."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from ..cuts import ShardSpec, shards_inputs, split_parameter
from ..parallel import added_once


class LoRA(nnx.Module):
    """`x @ lora_a @ lora_b`, for one shard. Any scale is part of `lora_b`, so a new one compiles nothing.

    The factor on the sharded side is sharded as the weight is, and every device holds the other whole.
    So it needs no collective of its own. For a table, the inputs are its rows.
    """

    def __init__(
        self,
        inputs: int,
        rank: int,
        outputs: int,
        dtype: DTypeLike,
        bias: bool = False,
        input_spec: ShardSpec | None = None,
        output_spec: ShardSpec | None = None,
    ) -> None:
        def zeros(*shape: int) -> nnx.Param:
            return nnx.LoRAParam(jnp.zeros(shape, dtype))

        self.summed_over = input_spec if shards_inputs(input_spec) else None
        self.lora_a = split_parameter(zeros(inputs, rank), input_spec, -2)
        self.lora_b = split_parameter(zeros(rank, outputs), output_spec)
        self.bias = split_parameter(zeros(outputs), output_spec) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x @ self.lora_a[...] @ self.lora_b[...]
        return y if self.bias is None else y + added_once(self.bias[...], self.summed_over)

    def rows(self, chosen: jax.Array) -> jax.Array:
        """What it adds to those rows of a table."""
        return jnp.take(self.lora_a[...], chosen, axis=0, mode="clip") @ self.lora_b[...]

    def columns(self, chosen: jax.Array) -> jax.Array:
        """What it adds to the weights of those outputs, as [..., inputs]."""
        return jnp.take(self.lora_b[...].T, chosen, axis=0, mode="clip") @ self.lora_a[...].T

    def keep_outputs(self, kept: jax.Array) -> None:
        for parameter in (self.lora_b, self.bias):
            if parameter is not None:
                parameter.set_value(parameter[...] * kept)
