"""DeepSeek: latent attention, and routed experts beside shared ones."""

import dataclasses
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.decoder.draws import Arrays

from . import ring
from .architecture import Architecture, gain, lookup_table, matrix
from .experts import apply_experts, expert_weights, weighted_sum
from .parts import gated_mlp, mlp_weights, rms_norm, rotary_angles, rotate_neighbours


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeepSeek(Architecture):
    """The defaults are V2-Lite's first 8 layers, of which the first is dense."""

    # "absorbed" carries the queries into the latent space, and "expanded" the whole cache out of it in every
    # step. "per_head" caches each head's keys and values in the latent's place.
    cached: Literal["absorbed", "expanded", "per_head"]
    layers: int = 8
    width: int = 2048
    vocabulary: int = 102_400
    heads: int = 16
    head_size: int = 128
    rotary_size: int = 64
    latent: int = 512
    dense_width: int = 10_944
    experts: int = 64
    chosen: int = 6
    mlp_width: int = 1408

    TINY: ClassVar = {
        **{"layers": 2, "heads": 6, "head_size": 16, "rotary_size": 8, "latent": 32},
        **{"dense_width": 112, "experts": 8, "chosen": 2, "mlp_width": 48},
    }

    def weights(self) -> Arrays:
        width, heads, size = self.width, self.heads, self.head_size
        attention = {
            "mix_norm": gain(width),
            "q": matrix(width, heads, size + self.rotary_size),
            "compress": matrix(width, self.latent + self.rotary_size),
            "latent_norm": gain(self.latent),
            "k": matrix(self.latent, heads, size),
            "v": matrix(self.latent, heads, size),
            "out": matrix(heads, size, width, inputs=heads * size),
            "mlp_norm": gain(width),
        }
        dense = attention | {"shared": mlp_weights(width, self.dense_width)}
        sparse = attention | {
            "router": matrix(width, self.experts),
            "experts": expert_weights(width, self.mlp_width, self.experts, self.chosen, self.batch),
            "shared": mlp_weights(width, 2 * self.mlp_width),
        }
        return {
            "embedding": lookup_table(self.vocabulary, width),
            "layers": [dense] + [sparse] * (self.layers - 1),
            "norm": gain(width),
            "head": matrix(width, self.vocabulary),
        }

    def state(self) -> Any:
        layer = {"rotary": self.cache(self.batch, 1, self.capacity, self.rotary_size)}
        if self.cached == "per_head":
            layer |= dict.fromkeys("kv", self.cache(self.batch, self.heads, self.capacity, self.head_size))
        else:
            layer["latent"] = self.cache(self.batch, 1, self.capacity, self.latent)
        return {
            "ring": ring.ring_at(self.position, self.batch, self.capacity),
            "layers": [layer] * self.layers,
        }

    def step(self, weights: Arrays, state: Any, tokens: Array) -> tuple[Array, Any]:
        x, updated = weights["embedding"][tokens], []
        angles = rotary_angles(ring.held(state["ring"], self.capacity)[:, None], self.rotary_size, 1e4)
        moved, ages = ring.advanced(state["ring"], self.capacity, tokens)
        for layer, cache in zip(weights["layers"], state["layers"], strict=True):
            h = rms_norm(x, layer["mix_norm"])
            new = self._entries(h, layer, angles)
            updated.append({name: ring.written(cache[name], new[name], state["ring"]) for name in cache})
            x = x + ring.from_heads(self._attend(h, layer, updated[-1], angles, ages >= 0), layer["out"])
            x = x + self._mlp(rms_norm(x, layer["mlp_norm"]), layer)
        return rms_norm(x, weights["norm"]) @ weights["head"], {"ring": moved, "layers": updated}

    def _entries(self, x: Array, weights: Arrays, angles: Array) -> Arrays:
        latent, rotary = jnp.split(x @ weights["compress"], [self.latent], -1)
        latent = rms_norm(latent, weights["latent_norm"])
        entries = {"rotary": rotate_neighbours(rotary[:, None], angles)}
        if self.cached == "per_head":
            return entries | {name: ring.to_heads(latent, weights[name]) for name in "kv"}
        return entries | {"latent": latent[:, None]}

    def _attend(self, x: Array, weights: Arrays, cache: Arrays, angles: Array, visible: Array) -> Array:
        q, q_rotary = jnp.split(ring.to_heads(x, weights["q"]), [self.head_size], -1)
        rotary_scores = jnp.einsum(
            "bhtr,bsr->bhts", rotate_neighbours(q_rotary, angles), cache["rotary"][:, 0]
        )

        def shares(scores: Array) -> Array:
            scale = (self.head_size + self.rotary_size) ** -0.5
            return ring.masked_softmax((scores + rotary_scores) * scale, visible).astype(x.dtype)

        if self.cached == "absorbed":
            latent = cache["latent"][:, 0]
            scores = jnp.einsum("bhtc,bsc->bhts", jnp.einsum("bhtd,chd->bhtc", q, weights["k"]), latent)
            mixed = jnp.einsum("bhts,bsc->bhtc", shares(scores), latent)
            return jnp.einsum("bhtc,chd->bhtd", mixed, weights["v"])
        if self.cached == "expanded":
            cache = {name: ring.to_heads(cache["latent"][:, 0], weights[name]) for name in "kv"}
        return jnp.einsum("bhts,bhsd->bhtd", shares(jnp.einsum("bhtd,bhsd->bhts", q, cache["k"])), cache["v"])

    def _mlp(self, x: Array, weights: Arrays) -> Array:
        shared = gated_mlp(x, weights["shared"])
        if "router" not in weights:
            return shared
        shares, choices = jax.lax.top_k(
            jax.nn.softmax((x @ weights["router"]).astype(jnp.float32)), self.chosen
        )
        return shared + weighted_sum(apply_experts(x, weights["experts"], choices), shares)
