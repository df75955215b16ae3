"""Grok-1: every int8 expert runs on every row, and a one-hot picks among the results."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.decoder.draws import Arrays

from .architecture import Architecture, Random, gain, matrix
from .experts import share_used
from .parts import rms_norm, soft_cap

CODE_SPREAD = 24


def quantized(*shape: int, traffic: float = 1) -> Arrays:
    scale = shape[-2] ** -0.5 / CODE_SPREAD
    return {
        "codes": Random(shape, spread=CODE_SPREAD, traffic=traffic, dtype=jnp.int8),
        "scales": Random((*shape[:-2], 1, shape[-1]), scale, scale / 10, traffic),
    }


def linear(x: Array, weights: Arrays) -> Array:
    return x @ (weights["codes"].astype(weights["scales"].dtype) * weights["scales"])


def picked(rows: Array, weights: Arrays, choices: Array) -> Array:
    """The one-hot is float32, and so the result is too."""
    results = jnp.einsum("rk,ekn->ern", rows, weights["codes"] * weights["scales"])
    return jnp.einsum("er,ern->rn", jax.nn.one_hot(choices.ravel(), len(results), axis=0), results)


def rotate(x: Array, positions: Array) -> Array:
    size = x.shape[-1]
    frequencies = 1 / 10_000 ** (jnp.arange(0, size, 2, dtype=jnp.float32) / size)
    angles = jnp.einsum("bt,f->btf", positions[:, None].astype(jnp.float32), frequencies)
    angles = jnp.tile(angles, 2)[:, :, None]
    first, second = jnp.split(x, 2, -1)
    return (x * jnp.cos(angles) + jnp.concatenate([-second, first], -1) * jnp.sin(angles)).astype(x.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grok(Architecture):
    """The defaults are one of the 64 layers, with the whole vocabulary."""

    layers: int = 1
    width: int = 6144
    vocabulary: int = 131_072
    heads: int = 48
    kv_heads: int = 8
    head_size: int = 128
    experts: int = 8
    chosen: int = 2
    mlp_width: int = 32_768

    TINY: ClassVar = {"heads": 6, "kv_heads": 2, "head_size": 16, "mlp_width": 112}

    def weights(self) -> Arrays:
        width, used = self.width, share_used(self.experts, self.chosen, self.batch)
        layer = {
            **dict.fromkeys(("mix_norm", "mixed_norm", "mlp_norm", "routed_norm"), gain(width)),
            **dict.fromkeys("kv", quantized(width, self.kv_heads * self.head_size)),
            **dict.fromkeys(("gate", "up"), quantized(self.experts, width, self.mlp_width, traffic=used)),
            "q": quantized(width, self.heads * self.head_size),
            "out": quantized(self.heads * self.head_size, width),
            "router": matrix(width, self.experts),
            "down": quantized(self.experts, self.mlp_width, width, traffic=used),
        }
        embedding = matrix(self.vocabulary, width, inputs=width)
        return {"embedding": embedding, "layers": [layer] * self.layers, "norm": gain(width)}

    def state(self) -> Any:
        cache = self.cache(self.batch, self.capacity, self.kv_heads, self.head_size)
        return [{"k": cache, "v": cache, "seen": np.full(self.batch, self.position, np.int32)}] * self.layers

    def step(self, weights: Arrays, state: Any, tokens: Array) -> tuple[Array, Any]:
        x, updated = weights["embedding"][tokens] * self.width**0.5, []
        for layer, cache in zip(weights["layers"], state, strict=True):
            mixed, cache = self._attention(rms_norm(x, layer["mix_norm"]), layer, cache, tokens > 0)
            x = x + rms_norm(mixed, layer["mixed_norm"])
            x = x + rms_norm(self._experts(rms_norm(x, layer["mlp_norm"]), layer), layer["routed_norm"])
            updated.append(cache)
        return rms_norm(x, weights["norm"]) @ weights["embedding"].T * 3**-0.5, updated

    def _attention(self, x: Array, weights: Arrays, cache: Arrays, real: Array) -> tuple[Array, Arrays]:
        seen = cache["seen"]
        q, k, v = (linear(x[:, 0], weights[name]).reshape(len(x), 1, -1, self.head_size) for name in "qkv")
        write = jax.vmap(lambda rows, new, slot: jax.lax.dynamic_update_slice_in_dim(rows, new, slot, 0))
        k, v = write(cache["k"], rotate(k, seen), seen), write(cache["v"], v, seen)
        q = rotate(q, seen).reshape(len(x), 1, self.kv_heads, -1, self.head_size)
        scores = jnp.einsum("btkgd,bskd->bkgts", q, k).astype(jnp.float32) * self.head_size**-0.5
        visible = (jnp.arange(self.capacity) < seen[:, None] + 1) * real.astype(x.dtype)
        scores = jnp.where(visible[:, None, None, None], soft_cap(scores, 30), -1e30)
        mixed = jnp.einsum("bkgts,bskd->btkgd", jax.nn.softmax(scores).astype(x.dtype), v)
        mixed = linear(mixed.reshape(len(x), -1), weights["out"])[:, None]
        return mixed, {"k": k, "v": v, "seen": seen + 1}

    def _experts(self, x: Array, weights: Arrays) -> Array:
        scores = x.astype(jnp.float32) @ weights["router"].astype(jnp.float32)
        shares, choices = jax.lax.top_k(jax.nn.softmax(scores), self.chosen)
        rows = jnp.tile(x, (1, self.chosen, 1)).reshape(-1, self.width)
        hidden = picked(rows, weights["up"], choices) * jax.nn.gelu(picked(rows, weights["gate"], choices))
        results = picked(hidden, weights["down"], choices).reshape(*choices.shape, -1)
        return (shares[..., None].astype(x.dtype) * results).sum(2).astype(x.dtype)
