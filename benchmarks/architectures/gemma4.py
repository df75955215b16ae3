"""Gemma 4: local layers with ring buffers, and global ones whose heads are twice as wide."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.decoder.draws import Arrays

from . import ring
from .architecture import Architecture, gain, lookup_table, matrix
from .parts import gated_mlp, mlp_weights, normalized, rotary_angles, rotate_halves

LOGIT_CAP = 30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma4(Architecture):
    """The defaults are one period of the 31B model. Its norms compute in bfloat16."""

    layers: int = 6
    width: int = 5376
    vocabulary: int = 262_144
    heads: int = 32
    local_kv_heads: int = 16
    global_kv_heads: int = 4
    head_size: int = 256  # of a local layer
    mlp_width: int = 21_504
    window: int = 1024
    global_every: int = 6
    keys_are_values: bool = True  # a global layer projects once for both
    own_caches: int = 0  # if set, layers past these read the last cache of their kind, and have a double MLP
    layer_input: int = 0  # the features of a token's embedding for each layer

    TINY: ClassVar = {
        **{"layers": 4, "heads": 4, "local_kv_heads": 2, "global_kv_heads": 1, "head_size": 16},
        **{"mlp_width": 112, "window": 16, "global_every": 2, "own_caches": 2, "layer_input": 24},
    }

    def _is_global(self, layer: int) -> bool:
        return (layer + 1) % self.global_every == 0

    def _cached_layers(self) -> range:
        return range(min(self.layers, self.own_caches or self.layers))

    def _cache_shape(self, layer: int) -> tuple[int, int, int]:
        if self._is_global(layer):
            return self.global_kv_heads, self.capacity, 2 * self.head_size
        return self.local_kv_heads, min(self.window, self.capacity), self.head_size

    def _layer_weights(self, layer: int) -> Arrays:
        (kv_heads, _, size), cached = self._cache_shape(layer), layer in self._cached_layers()
        weights = ring.head_weights(self.width, self.heads, kv_heads, size)
        # Scores are not scaled, so the gains keep them small.
        weights |= {"q_norm": gain(size, mean=0.25), "k_norm": gain(size, mean=0.25), "scale": gain(1)}
        weights |= {name: gain(self.width) for name in ("pre_mix", "post_mix", "pre_mlp", "post_mlp")}
        weights["mlp"] = mlp_weights(self.width, self.mlp_width * (1 if cached else 2))
        if not cached:
            del weights["k"], weights["v"], weights["k_norm"]
        elif self.keys_are_values and self._is_global(layer):
            del weights["v"]
        if self.layer_input:
            weights["input_gate"] = matrix(self.width, self.layer_input)
            weights |= {"input_out": matrix(self.layer_input, self.width), "post_input": gain(self.width)}
        return weights

    def weights(self) -> Arrays:
        weights = {
            "embedding": matrix(self.vocabulary, self.width, inputs=self.width),
            "layers": [self._layer_weights(layer) for layer in range(self.layers)],
            "norm": gain(self.width),
        }
        if features := self.layers * self.layer_input:
            weights["input_embedding"] = lookup_table(self.vocabulary, features)
            weights |= {
                "input_projection": matrix(self.width, features),
                "input_norm": gain(self.layer_input),
            }
        return weights

    def state(self) -> Any:
        def layer_state(heads: int, slots: int, size: int) -> Arrays:
            cache = self.cache(self.batch, heads, slots, size, slots=slots)
            return {"k": cache, "v": cache, "ring": ring.ring_at(self.position, self.batch, slots)}

        layers = [layer_state(*self._cache_shape(layer)) for layer in self._cached_layers()]
        return {"ring": ring.ring_at(self.position, self.batch, self.capacity), "layers": layers}

    def step(self, weights: Arrays, state: Any, tokens: Array) -> tuple[Array, Any]:
        x = weights["embedding"][tokens] * self.width**0.5
        layer_inputs = self._layer_inputs(x, weights, tokens) if self.layer_input else None
        positions = ring.held(state["ring"], self.capacity)[:, None]
        angles = {
            False: rotary_angles(positions, self.head_size, 1e4),
            True: rotary_angles(positions, 2 * self.head_size, 1e6, turned=0.25),
        }
        updated, latest = [], {}
        for number, layer in enumerate(weights["layers"]):
            kind, h = self._is_global(number), normalized(x) * layer["pre_mix"]
            if number in self._cached_layers():
                latest[kind] = self._append(h, layer, state["layers"][number], angles[kind], tokens)
                updated.append(latest[kind][0])
            cache, ages = latest[kind]
            visible = ages >= 0 if kind else (ages >= 0) & (ages < self.window)
            q = rotate_halves(normalized(ring.to_heads(h, layer["q"])) * layer["q_norm"], angles[kind])
            mixed = ring.from_heads(
                ring.grouped_attention(q, cache["k"], cache["v"], visible, 1), layer["out"]
            )
            x = x + normalized(mixed) * layer["post_mix"]
            mixed = gated_mlp(normalized(x) * layer["pre_mlp"], layer["mlp"], jax.nn.gelu)
            x = x + normalized(mixed) * layer["post_mlp"]
            if layer_inputs is not None:
                mixed = (jax.nn.gelu(x @ layer["input_gate"]) * layer_inputs[:, :, number]) @ layer[
                    "input_out"
                ]
                x = x + normalized(mixed) * layer["post_input"]
            x = x * layer["scale"]
        logits = (normalized(x) * weights["norm"]) @ weights["embedding"].T
        state = {"ring": ring.advanced(state["ring"], self.capacity, tokens)[0], "layers": updated}
        return jnp.tanh(logits / LOGIT_CAP) * LOGIT_CAP, state

    def _layer_inputs(self, x: Array, weights: Arrays, tokens: Array) -> Array:
        shape = self.batch, 1, self.layers, self.layer_input
        projected = normalized((x @ weights["input_projection"]).reshape(shape)) * weights["input_norm"]
        return (projected + weights["input_embedding"][tokens].reshape(shape)) * 0.5**0.5

    def _append(
        self, x: Array, weights: Arrays, cache: Arrays, angles: Array, tokens: Array
    ) -> tuple[Arrays, Array]:
        k = ring.to_heads(x, weights["k"])
        v = normalized(ring.to_heads(x, weights["v"]) if "v" in weights else k)
        k = rotate_halves(normalized(k) * weights["k_norm"], angles)
        k, v = ring.written(cache["k"], k, cache["ring"]), ring.written(cache["v"], v, cache["ring"])
        moved, ages = ring.advanced(cache["ring"], k.shape[2], tokens)
        return {"k": k, "v": v, "ring": moved}, ages


# 16 of its 35 layers.
GEMMA4_E2B = Gemma4(
    layers=16,
    width=1536,
    heads=8,
    local_kv_heads=1,
    global_kv_heads=1,
    mlp_width=6144,
    window=512,
    global_every=5,
    keys_are_values=False,
    own_caches=10,
    layer_input=256,
)
