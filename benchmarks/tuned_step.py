"""The decode step behind the headline figures, with every advantage that a careful user would give XLA.

Matrices are fused and stored [out, in], the head is the embedding, and the token is chosen on the device.
"""

import itertools
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.decoder import Sizes

Arrays = dict[str, Any]
Cache = list[tuple[Array, Array]]  # each layer's keys and values, [batch, key-value heads, slots, head size]


@dataclass(frozen=True)
class TunedModel:
    sizes: Sizes
    norms_heads: bool = False  # of queries and keys, as Qwen3 does
    has_experts: bool = False

    def step(
        self, weights: Arrays, cache: Cache, token: Array, position: Array
    ) -> tuple[Cache, Array, Array]:
        cache, logits = self.forward(weights, cache, token, position)
        return cache, logits.argmax(-1), position + 1

    def forward(self, weights: Arrays, cache: Cache, token: Array, position: Array) -> tuple[Cache, Array]:
        pairs = self.sizes.head_size // 2
        angles = position * 1e6 ** (-jnp.arange(pairs) / pairs)
        turn = jnp.cos(angles), jnp.sin(angles)
        mlp = self._experts if self.has_experts else _dense
        x, written = weights["embedding"][token], []
        for layer, held in zip(weights["layers"], cache, strict=True):
            attended, held = self._attention(layer, _norm(x, layer["norm_attention"]), held, position, turn)
            x += attended
            x += mlp(layer, _norm(x, layer["norm_ffn"]))
            written.append(held)
        return written, _norm(x, weights["norm"]) @ weights["embedding"].T

    def _attention(
        self, layer: Arrays, x: Array, held: tuple[Array, Array], position: Array, turn: tuple[Array, Array]
    ) -> tuple[Array, tuple[Array, Array]]:
        sizes = self.sizes
        heads = (x @ layer["qkv"].T).reshape(sizes.batch, -1, sizes.head_size)
        q, k, v = jnp.split(heads, [sizes.heads, sizes.heads + sizes.kv_heads], axis=1)
        if self.norms_heads:
            q, k = _norm(q, layer["norm_queries"]), _norm(k, layer["norm_keys"])
        keys = lax.dynamic_update_slice(held[0], _rotated(k, *turn)[:, :, None], (0, 0, position, 0))
        values = lax.dynamic_update_slice(held[1], v[:, :, None], (0, 0, position, 0))
        groups = _rotated(q, *turn).reshape(sizes.batch, sizes.kv_heads, -1, sizes.head_size)
        scores = jnp.einsum("bkgd,bksd->bkgs", groups, keys).astype(jnp.float32)
        visible = jnp.arange(sizes.capacity) <= position
        shares = jax.nn.softmax(jnp.where(visible, scores * sizes.head_size**-0.5, -1e30))
        mixed = jnp.einsum("bkgs,bksd->bkgd", shares.astype(x.dtype), values)
        return mixed.reshape(sizes.batch, -1) @ layer["out"].T, (keys, values)

    def _experts(self, layer: Arrays, x: Array) -> Array:
        """XLA runs gathered experts faster when they are multiplied and summed than in an einsum."""
        best, chosen = lax.top_k((x @ layer["router"].T).astype(jnp.float32), self.sizes.chosen)
        both = (layer["up"][chosen].astype(jnp.float32) * x[:, None, None]).sum(-1)
        hidden = _gated(both.astype(x.dtype)) * jax.nn.softmax(best)[..., None].astype(x.dtype)
        each = (layer["down"][chosen].astype(jnp.float32) * hidden[:, :, None]).sum(-1)
        return each.sum(1).astype(x.dtype)

    def _matrix_shapes(self, experts: int) -> dict[str, tuple[int, ...]]:
        sizes, stack = self.sizes, (experts,) if self.has_experts else ()
        return {
            "qkv": ((sizes.heads + 2 * sizes.kv_heads) * sizes.head_size, sizes.width),
            "out": (sizes.width, sizes.heads * sizes.head_size),
            "up": (*stack, 2 * sizes.mlp_width, sizes.width),
            "down": (*stack, sizes.width, sizes.mlp_width),
        } | ({"router": (sizes.experts, sizes.width)} if self.has_experts else {})

    def weight_bytes(self) -> int:
        """Of the matrices that one token reads."""
        layer = sum(map(math.prod, self._matrix_shapes(self.sizes.chosen).values()))
        return 2 * (self.sizes.layers * layer + self.sizes.vocabulary * self.sizes.width)

    def random_arrays(self, drawn_as: str = "bfloat16") -> tuple[Arrays, Cache]:
        """A draw in bfloat16 takes only 128 values. One in float32 has tiny ones, as trained weights do."""
        sizes, keys = self.sizes, map(jax.random.key, itertools.count())

        def draw(shape: tuple[int, ...], spread: float = 0.02) -> Array:
            return _normal(next(keys), spread, shape, drawn_as)

        def layer() -> Arrays:
            gains = dict.fromkeys(["norm_attention", "norm_ffn"], sizes.width)
            gains |= dict.fromkeys(["norm_queries", "norm_keys"] if self.norms_heads else [], sizes.head_size)
            matrices = {name: draw(shape) for name, shape in self._matrix_shapes(sizes.experts).items()}
            return matrices | {name: 1 + draw((size,)) for name, size in gains.items()}

        weights = {
            "layers": [layer() for _ in range(sizes.layers)],
            "embedding": draw((sizes.vocabulary, sizes.width)),
            "norm": 1 + draw((sizes.width,)),
        }
        slots = (sizes.batch, sizes.kv_heads, sizes.capacity, sizes.head_size)
        return weights, [(draw(slots, 1), draw(slots, 1)) for _ in range(sizes.layers)]


@partial(jax.jit, static_argnums=(2, 3))
def _normal(key: Array, spread: float, shape: tuple[int, ...], drawn_as: str) -> Array:
    return (spread * jax.random.normal(key, shape, drawn_as)).astype(jnp.bfloat16)


def _norm(x: Array, gain: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype) * gain


def _rotated(x: Array, cos: Array, sin: Array) -> Array:
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def _gated(both: Array) -> Array:
    gate, up = jnp.split(both, 2, axis=-1)
    return jax.nn.silu(gate) * up


def _dense(layer: Arrays, x: Array) -> Array:
    return _gated(x @ layer["up"].T) @ layer["down"].T
