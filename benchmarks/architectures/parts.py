"""Norms, rotations, gated MLPs and short convolutions."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.decoder.draws import Arrays

from .architecture import matrix

MASKED = -2.3819763e38  # the fill of Google's Gemma code


def linear(x: Array, weights: Arrays, name: str) -> Array:
    y = x @ weights[name]
    return y + weights[f"{name}_bias"] if f"{name}_bias" in weights else y


def soft_cap(x: Array, cap: Array | float) -> Array:
    return jnp.tanh(x / cap) * cap


def normalized(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)


def rms_norm(x: Array, gain: Array | float = 1) -> Array:
    return (normalized(x.astype(jnp.float32)) * gain).astype(x.dtype)


def layer_norm(x: Array, weights: Arrays) -> Array:
    return (jax.nn.standardize(x.astype(jnp.float32)) * weights["gain"] + weights["bias"]).astype(x.dtype)


def rotary_angles(positions: Array, features: int, base: float, turned: float = 1) -> Array:
    """`[batch, 1, features / 2]`. The pairs past the share `turned` have the angle zero."""
    pairs = int(turned * features) // 2
    frequencies = 1 / base ** (jnp.arange(pairs, dtype=jnp.float32) * 2 / features)
    frequencies = jnp.concatenate([frequencies, jnp.zeros(features // 2 - pairs)])
    return jnp.einsum("bt,f->btf", positions, frequencies, precision="highest")


def _turned(first: Array, second: Array, angles: Array) -> list[Array]:
    sin, cos = (wave(angles).astype(first.dtype)[:, None] for wave in (jnp.sin, jnp.cos))
    return [first * cos - second * sin, second * cos + first * sin]


def rotate_halves(x: Array, angles: Array) -> Array:
    half = x.shape[-1] // 2
    return jnp.concatenate(_turned(x[..., :half], x[..., half:], angles), -1)


def rotate_neighbours(x: Array, angles: Array) -> Array:
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    return jnp.stack(_turned(pairs[..., 0], pairs[..., 1], angles), -1).reshape(x.shape)


def rotate_in_float32(x: Array, positions: Array) -> Array:
    """The halves of `[batch, 1, ..., features]`, by angles that come from a division."""
    first, second = jnp.split(x, 2, -1)
    pairs = first.shape[-1]
    angles = jnp.expand_dims(positions, range(2, x.ndim)) / 10_000 ** (jnp.arange(pairs) / pairs)
    sin, cos = jnp.sin(angles), jnp.cos(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def mlp_weights(width: int, hidden: int) -> Arrays:
    return {"gate": matrix(width, hidden), "up": matrix(width, hidden), "down": matrix(hidden, width)}


def gated_mlp(x: Array, weights: Arrays, activation: Callable[[Array], Array] = jax.nn.silu) -> Array:
    return (activation(x @ weights["gate"]) * (x @ weights["up"])) @ weights["down"]


def short_convolution(x: Array, earlier: Array, taps: Array) -> tuple[Array, Array]:
    """Each channel of `[batch, 1, channels]` on its own. Also gives the inputs that the next step needs."""
    window = jnp.concatenate([earlier, x], 1)
    mixed = jax.lax.conv_general_dilated(
        window,
        taps.astype(window.dtype),
        window_strides=(1,),
        padding="VALID",
        dimension_numbers=("NWC", "WIO", "NWC"),
        feature_group_count=x.shape[-1],
    )
    return mixed, window[:, 1:]
