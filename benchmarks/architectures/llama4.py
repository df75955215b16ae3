"""Llama 4: chunked attention, layers with no rotation, and one expert whose gate scales its input."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.decoder.draws import Arrays

from . import ring
from .architecture import Architecture, gain, lookup_table, matrix
from .experts import apply_experts, expert_weights
from .parts import gated_mlp, mlp_weights, rms_norm, rotary_angles, rotate_neighbours


@dataclasses.dataclass(frozen=True, kw_only=True)
class Llama4(Architecture):
    """The defaults are one period of Scout."""

    layers: int = 4
    width: int = 5120
    vocabulary: int = 202_048
    heads: int = 40
    kv_heads: int = 8
    head_size: int = 128
    experts: int = 16
    mlp_width: int = 8192
    chunk: int = 8192
    global_every: int = 4

    TINY: ClassVar = {
        **{"layers": 2, "heads": 6, "kv_heads": 2, "head_size": 16},
        **{"experts": 4, "mlp_width": 112, "chunk": 8, "global_every": 2},
    }

    def weights(self) -> Arrays:
        layer = ring.head_weights(self.width, self.heads, self.kv_heads, self.head_size) | {
            "mix_norm": gain(self.width),
            "mlp_norm": gain(self.width),
            "router": matrix(self.width, self.experts),
            "experts": expert_weights(self.width, self.mlp_width, self.experts, 1, self.batch),
            "shared": mlp_weights(self.width, self.mlp_width),
        }
        return {
            "embedding": lookup_table(self.vocabulary, self.width),
            "layers": [layer] * self.layers,
            "norm": gain(self.width),
            "head": matrix(self.width, self.vocabulary),
        }

    def state(self) -> Any:
        cache = self.cache(self.batch, self.kv_heads, self.capacity, self.head_size)
        layers = [{"k": cache, "v": cache}] * self.layers
        return {"ring": ring.ring_at(self.position, self.batch, self.capacity), "layers": layers}

    def step(self, weights: Arrays, state: Any, tokens: Array) -> tuple[Array, Any]:
        x, updated = weights["embedding"][tokens], []
        positions = ring.held(state["ring"], self.capacity)[:, None]
        angles = rotary_angles(positions, self.head_size, 5e5)
        moved, ages = ring.advanced(state["ring"], self.capacity, tokens)
        for number, (layer, cache) in enumerate(zip(weights["layers"], state["layers"], strict=True)):
            h, visible = rms_norm(x, layer["mix_norm"]), ages >= 0
            q, k, v = (ring.to_heads(h, layer[name]) for name in "qkv")
            if (number + 1) % self.global_every:
                q, k = (rms_norm(rotate_neighbours(heads, angles)) for heads in (q, k))
                visible &= (positions - ages) // self.chunk == positions // self.chunk
            k, v = ring.written(cache["k"], k, state["ring"]), ring.written(cache["v"], v, state["ring"])
            x = x + ring.from_heads(
                ring.grouped_attention(q, k, v, visible, self.head_size**-0.5), layer["out"]
            )
            x = x + self._experts(rms_norm(x, layer["mlp_norm"]), layer)
            updated.append({"k": k, "v": v})
        return rms_norm(x, weights["norm"]) @ weights["head"], {"ring": moved, "layers": updated}

    def _experts(self, x: Array, weights: Arrays) -> Array:
        score, choice = jax.lax.top_k((x @ weights["router"]).astype(jnp.float32), 1)
        routed = apply_experts((x * jax.nn.sigmoid(score)).astype(x.dtype), weights["experts"], choice)
        return routed.sum(2) + gated_mlp(x, weights["shared"])
