"""Layers that several families share. Each computes in the dtype of its input."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from ..cuts import AXIS, Cut, Part, Side, gathered, split_of, split_parameter
from ..quantisation.formats import Format, require_format
from .linear import Matrix

Table = nnx.Embed | Matrix

_LARGE_MATRIX = 1 << 20
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_fast": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


class Bare(nnx.Param):
    """A parameter that checkpoints hold under its attribute's name, with no ".weight" after it.

    Random weights are drawn around `typical`, as in ``Bare(jnp.ones(8), typical=1.0)``, or else around 0.
    """


@dataclass(frozen=True)
class Factory:
    """Makes a model's weight matrices, so that one place decides how they are stored."""

    dtype: DTypeLike
    rngs: nnx.Rngs
    quantize: str | None = None
    out_in: bool = False  # plain matrices too are held as [out, in]
    devices: int = 1
    is_coded: bool = False  # a checkpoint's quantised matrices will take the place of some

    @property
    def format(self) -> Format:
        return require_format(self.quantize)

    def cut(self, side: Side, *parts: Part) -> Cut | None:
        return (
            Cut(side, parts, self.devices, self.is_coded or bool(self.quantize)) if self.devices > 1 else None
        )

    def linear(
        self, inputs: int, outputs: int, bias: bool = False, cut: Cut | None = None
    ) -> nnx.Linear | Matrix:
        """Without a cut, every device holds all of it."""
        # Rows that are not 16-byte aligned are read slowly, and many a vocabulary would give such rows.
        if self.quantize or self.out_in or cut or (outputs % 8 and inputs * outputs >= _LARGE_MATRIX):
            return Matrix((outputs, inputs), self.dtype, self.format, bias, cut)
        return nnx.Linear(inputs, outputs, use_bias=bias, param_dtype=self.dtype, rngs=self.rngs)

    def column_parallel(self, inputs: int, *outputs: Part, bias: bool = False) -> nnx.Linear | Matrix:
        """Gives each device its share of each part, in their order."""
        return self.linear(inputs, sum(part.length for part in outputs), bias, self.cut("outputs", *outputs))

    def row_parallel(self, inputs: Part, outputs: int, bias: bool = False) -> nnx.Linear | Matrix:
        """Takes each device's share of the inputs, and gives them all the whole result."""
        return self.linear(inputs.length, outputs, bias, self.cut("inputs", inputs))

    def gathering(self, inputs: int, outputs: int) -> nnx.Linear | Matrix:
        """Each device computes some outputs, and gets them all."""
        return self.linear(inputs, outputs, cut=self.cut("gathered", Part("outputs", outputs)))

    def stack(self, count: int, inputs: int, outputs: int, cut: Cut | None = None) -> Matrix:
        return Matrix((count, outputs, inputs), self.dtype, self.format, cut=cut)

    def embedding(self, rows: int, width: int, is_head: bool = False) -> Table:
        """Only a table that is also the head is quantised: of any other, a step reads just a row."""
        cut = self.cut("gathered", Part("rows", rows))
        if self.quantize and is_head:
            return Matrix((rows, width), self.dtype, self.format, cut=cut)
        table = nnx.Embed(rows, width, param_dtype=self.dtype, rngs=self.rngs)
        table.embedding = split_parameter(table.embedding, cut, -2)
        return table


def look_up(table: Table, rows: jax.Array) -> jax.Array:
    if (cut := _cut_of(table)) is None:
        return _rows_of(table, rows)
    own = rows.clip(0, cut.whole - 1) - jax.lax.axis_index(AXIS) * cut.length
    is_here = (own >= 0) & (own < cut.length)
    return jax.lax.psum(jnp.where(is_here[..., None], _rows_of(table, own), 0), AXIS)


def as_head(table: Table, x: jax.Array) -> jax.Array:
    """The product of x [B, T, width] with every row."""
    if isinstance(table, Matrix):
        return table(x)
    return gathered(jnp.einsum("btd,vd->btv", x, table.embedding[...]), _cut_of(table))


def _cut_of(table: Table) -> Cut | None:
    split = split_of(table.weight if isinstance(table, Matrix) else table.embedding)
    return split.cut if split else None


def _rows_of(table: Table, rows: jax.Array) -> jax.Array:
    if isinstance(table, Matrix):
        return table.rows(rows)
    return jnp.take(table.embedding[...], rows, axis=0, mode="clip")


def gate_halves(activation: str, both: jax.Array) -> jax.Array:
    """A gated MLP's hidden layer, where one matrix gives the gates and then the ups."""
    gate, up = jnp.split(both, 2, axis=-1)
    return ACTIVATIONS[activation](gate) * up


def scaled(x: jax.Array, factor: float | jax.Array) -> jax.Array:
    """x times a factor that is not first rounded to x's dtype."""
    return (x.astype(jnp.float32) * factor).astype(x.dtype)


def normalise(x: jax.Array, epsilon: float) -> jax.Array:
    """x over the root mean square of its last axis, in float32."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + epsilon)


class RMSNorm(nnx.Module):
    """Multiplies by offset + scale after normalising. Gemma stores its scales less one."""

    def __init__(self, size: int, epsilon: float, make: Factory, offset: float = 0.0) -> None:
        self.scale = nnx.Param(jnp.full(size, 1 - offset, make.dtype))
        self.epsilon = epsilon
        self.offset = offset

    def unit(self, x: jax.Array) -> jax.Array:
        return normalise(x, self.epsilon)

    def __call__(self, x: jax.Array) -> jax.Array:
        unit, scale = self.unit(x), self.scale[...].astype(jnp.float32)
        return (unit * (scale + self.offset if self.offset else scale)).astype(x.dtype)


class LayerNorm(nnx.Module):
    def __init__(self, size: int, epsilon: float, make: Factory) -> None:
        self.scale = nnx.Param(jnp.ones(size, make.dtype))
        self.bias = nnx.Param(jnp.zeros(size, make.dtype))
        self.epsilon = epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        centred = wide - jnp.mean(wide, -1, keepdims=True)
        unit = centred * jax.lax.rsqrt(jnp.mean(centred * centred, -1, keepdims=True) + self.epsilon)
        return (unit * self.scale[...] + self.bias[...]).astype(x.dtype)
