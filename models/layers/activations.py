"""Activations, and other pointwise steps that several families share."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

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


def gate_halves(activation: str, both: jax.Array) -> jax.Array:
    """A gated MLP's hidden layer, where one matrix gives the gates and then the ups."""
    gate, up = jnp.split(both, 2, axis=-1)
    return ACTIVATIONS[activation](gate) * up


def scaled(x: jax.Array, factor: float | jax.Array) -> jax.Array:
    """x times a factor that is not first rounded to x's dtype."""
    return (x.astype(jnp.float32) * factor).astype(x.dtype)
