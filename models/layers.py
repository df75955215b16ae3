"""Layers that several families share. Each computes in the dtype of its input."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from .matrix import Matrix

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

    def linear(self, inputs: int, outputs: int, bias: bool = False) -> nnx.Linear | Matrix:
        # Rows that are not 16-byte aligned are read slowly, and many a vocabulary would give such rows.
        if self.quantize or self.out_in or (outputs % 8 and inputs * outputs >= _LARGE_MATRIX):
            return Matrix((outputs, inputs), self.dtype, self.quantize, bias)
        return nnx.Linear(inputs, outputs, use_bias=bias, param_dtype=self.dtype, rngs=self.rngs)

    def stack(self, count: int, inputs: int, outputs: int) -> Matrix:
        return Matrix((count, outputs, inputs), self.dtype, self.quantize)

    def embedding(self, rows: int, width: int, is_head: bool = False) -> Table:
        """Only a table that is also the head is quantised: of any other, a step reads just a row."""
        if self.quantize and is_head:
            return Matrix((rows, width), self.dtype, self.quantize)
        return nnx.Embed(rows, width, param_dtype=self.dtype, rngs=self.rngs)


def look_up(table: Table, rows: jax.Array) -> jax.Array:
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

    def __call__(self, x: jax.Array) -> jax.Array:
        unit, scale = normalise(x, self.epsilon), self.scale[...].astype(jnp.float32)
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
