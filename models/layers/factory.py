"""What a family makes its parameters with."""

from __future__ import annotations

from dataclasses import dataclass

from flax import nnx
from jax.typing import DTypeLike

from ..cuts import Part, ShardSpec, Side, split_parameter
from ..quantisation.formats import IN_OUT, PLAIN
from .embedding import Embedding
from .linear import Linear

_LARGE_MATRIX = 1 << 20


class Bare(nnx.Param):
    """A parameter that checkpoints hold under its attribute's name, with no ".weight" after it.

    Random weights are drawn around `typical`, as in ``Bare(jnp.ones(8), typical=1.0)``, or else around 0.
    """


@dataclass(frozen=True)
class Factory:
    """Makes a model's matrices, plain and perhaps sharded. `assign_formats` quantises them afterwards."""

    dtype: DTypeLike
    rngs: nnx.Rngs
    out_in: bool = False  # plain matrices too are held as [out, in]
    devices: int = 1
    is_quantised: bool = False  # some of the matrices will be

    def cut(self, side: Side, *parts: Part) -> ShardSpec | None:
        return ShardSpec(side, parts, self.devices, self.is_quantised) if self.devices > 1 else None

    def linear(self, inputs: int, outputs: int, bias: bool = False, cut: ShardSpec | None = None) -> Linear:
        """Unless it is cut into shards, every device holds all of it."""
        # Rows that are not 16-byte aligned are read slowly, and many a vocabulary would give such rows.
        is_out_in = self.out_in or cut or (outputs % 8 and inputs * outputs >= _LARGE_MATRIX)
        return Linear((outputs, inputs), self.dtype, PLAIN if is_out_in else IN_OUT, bias, cut)

    def column_parallel(self, inputs: int, *outputs: Part, bias: bool = False) -> Linear:
        """Gives each device its shard of each part, in their order."""
        return self.linear(inputs, sum(part.length for part in outputs), bias, self.cut("outputs", *outputs))

    def row_parallel(self, inputs: Part, outputs: int, bias: bool = False) -> Linear:
        """Takes each device's shard of the inputs, and gives them all the whole result."""
        return self.linear(inputs.length, outputs, bias, self.cut("inputs", inputs))

    def gathering(self, inputs: int, outputs: int) -> Linear:
        """Each device computes some outputs, and gets them all."""
        return self.linear(inputs, outputs, cut=self.cut("gathered", Part("outputs", outputs)))

    def stack(self, count: int, inputs: int, outputs: int, cut: ShardSpec | None = None) -> Linear:
        return Linear((count, outputs, inputs), self.dtype, shard_spec=cut)

    def embedding(self, rows: int, width: int, is_head: bool = False) -> Embedding:
        """Only a table that is also the head can be quantised: of any other, a step reads just a row."""
        spec = self.cut("gathered", Part("rows", rows))
        if self.is_quantised and is_head:
            return Linear((rows, width), self.dtype, shard_spec=spec)
        table = nnx.Embed(rows, width, param_dtype=self.dtype, rngs=self.rngs)
        table.embedding = split_parameter(table.embedding, spec, -2)
        return table
