"""Gemma 2 on named axes: operations are under `vmap`, slots come last, and constants are arguments."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.decoder.draws import Arrays

from .architecture import Architecture, Random, gain, matrix
from .parts import MASKED, rotate_in_float32, soft_cap


def constant(value: float) -> Random:
    return Random((), value, 0)


def along_last_axis(function: Callable[..., Array], *arrays: Array) -> Array:
    for _ in arrays[0].shape[:-1]:
        function = jax.vmap(function)
    return function(*arrays)


def written(rows: Array, new: Array, cursor: Array) -> Array:
    return along_last_axis(lambda row, new: jax.lax.dynamic_update_slice(row, new, (cursor,)), rows, new)


def norm(x: Array, weights: Arrays) -> Array:
    """The gain is a product that contracts nothing."""
    normed = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + weights["epsilon"])
    return jnp.einsum("btm,m->btm", normed, weights["gain"])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma2(Architecture):
    """The defaults are the 2B model. Positions are counted from a buffer of tokens, in which 0 is padding."""

    layers: int = 26
    width: int = 2304
    vocabulary: int = 256_128
    kv_heads: int = 4
    group: int = 2
    head_size: int = 256
    mlp_width: int = 9216
    window: int = 4096
    spare_slots: int = 896

    TINY: ClassVar = {"layers": 2, "kv_heads": 3, "head_size": 16, "mlp_width": 112, "window": 20}

    def weights(self) -> Arrays:
        width, heads = self.width, (self.kv_heads, self.group, self.head_size)
        scaled = {"gain": gain(width), "epsilon": constant(1e-6)}
        layer = {
            **dict.fromkeys(("mix_norm", "mixed_norm", "mlp_norm", "fed_norm"), scaled),
            **dict.fromkeys("kv", matrix(width, self.kv_heads, self.head_size)),
            **dict.fromkeys(("gate", "up"), matrix(width, self.mlp_width)),
            "q": matrix(width, *heads),
            "out": matrix(*heads, width, inputs=width),
            "down": matrix(self.mlp_width, width),
            "query_scale": constant(self.head_size**-0.5),
            "cap": constant(50),
            "masked": constant(MASKED),
        }
        windowed = layer | {"window": np.int32(self.window)}
        return {
            "embedding": matrix(self.vocabulary, width, inputs=width),
            "embedding_scale": constant(width**0.5),
            "layers": [layer if number % 2 else windowed for number in range(self.layers)],
            "norm": scaled,
            "cap": constant(30),
        }

    def state(self) -> Any:
        cache = self.cache(self.batch, self.kv_heads, self.head_size, self.capacity)
        tokens = np.tile(np.arange(self.capacity) < self.position, (self.batch, 1)).astype(np.int32)
        return {"cursor": np.int32(self.position), "tokens": tokens, "layers": [(cache, cache)] * self.layers}

    def step(self, weights: Arrays, state: Any, tokens: Array) -> tuple[Array, Any]:
        cursor, updated = state["cursor"], []
        history = written(state["tokens"], tokens, cursor)
        held = jnp.where(history != 0, jnp.cumsum(history != 0, -1) - 1, -1)
        x = weights["embedding"][tokens] * weights["embedding_scale"]
        for layer, caches in zip(weights["layers"], state["layers"], strict=True):
            mixed, caches = self._attention(norm(x, layer["mix_norm"]), layer, caches, held, cursor)
            x = norm(mixed, layer["mixed_norm"]) + x
            h = norm(x, layer["mlp_norm"])
            x = (
                norm((jax.nn.gelu(h @ layer["gate"]) * (h @ layer["up"])) @ layer["down"], layer["fed_norm"])
                + x
            )
            updated.append(caches)
        logits = soft_cap(norm(x, weights["norm"]) @ weights["embedding"].T, weights["cap"])
        return logits, {"cursor": cursor + 1, "tokens": history, "layers": updated}

    def _attention(self, x: Array, weights: Arrays, caches: Any, held: Array, cursor: Array) -> Any:
        positions = along_last_axis(lambda row: jax.lax.dynamic_slice(row, (cursor,), (1,)), held)
        q, k, v = (jnp.tensordot(x, weights[name], 1) for name in "qkv")
        q, k = rotate_in_float32(q, positions) * weights["query_scale"], rotate_in_float32(k, positions)
        k, v = (
            written(old, jnp.moveaxis(new, 1, -1), cursor) for old, new in zip(caches, (k, v), strict=True)
        )
        scores = soft_cap(jnp.einsum("bkds,btkgd->btkgs", k, q), weights["cap"])
        visible = (positions >= held) & (held >= 0)
        if "window" in weights:
            visible &= positions - held < weights["window"]
        shares = jax.nn.softmax(jnp.where(visible[:, None, None, None], scores, weights["masked"]))
        return jnp.tensordot(jnp.einsum("bkds,btkgs->btkgd", v, shares), weights["out"], 3), (k, v)
