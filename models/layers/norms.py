"""Norms. Each computes in float32, and gives the dtype of its input."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from flax import nnx

from .factory import Factory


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
