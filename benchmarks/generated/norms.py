"""Norms over a row, or over each group of its features."""

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.architectures.architecture import bias, gain
from benchmarks.architectures.parts import normalized
from benchmarks.decoder.draws import Arrays

KINDS = "rms", "rms", "rms_narrow", "layer", "layer_by_moments"


def norm_weights(kind: str, width: int) -> Arrays:
    return {"gain": gain(width)} | ({"bias": bias(width)} if kind.startswith("layer") else {})


def norm(kind: str, weights: Arrays, x: Array, groups: int = 1) -> Array:
    y = x if kind == "rms_narrow" else x.astype(jnp.float32)
    y = y.reshape(len(x), groups, -1) if groups > 1 else y
    y = _standardized(kind, y) if kind.startswith("layer") else normalized(y)
    y = y.reshape(x.shape) * weights["gain"]
    return (y + weights["bias"] if "bias" in weights else y).astype(x.dtype)


def _standardized(kind: str, x: Array) -> Array:
    if kind == "layer_by_moments":
        return jax.nn.standardize(x)
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
