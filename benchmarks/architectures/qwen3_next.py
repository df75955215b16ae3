"""Qwen3-Next: three gated delta nets to each gated attention, and experts whose rows are padded to a tile."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.decoder.draws import Arrays

from .architecture import Architecture, Random, bias, gain, lookup_table, matrix
from .experts import apply_experts, expert_weights, weighted_sum
from .parts import gated_mlp, mlp_weights, rms_norm, rotary_angles, rotate_halves, short_convolution
from .ring import from_heads, head_weights, to_heads

TAPS = 4
ATTENTION_EVERY = 4


def centred_norm(x: Array, offset: Array) -> Array:
    return rms_norm(x, 1 + offset.astype(jnp.float32))


def unit_length(x: Array) -> Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)


def delta_rule(q: Array, k: Array, v: Array, decay: Array, rate: Array, state: Array) -> tuple[Array, Array]:
    """Moves what the decayed `[batch, heads, keys, values]` state recalls for `k` towards `v`."""

    def recalled(key: Array) -> Array:
        return jnp.matmul((key * decay)[..., None, :], state, precision="highest")[..., 0, :]

    change = v * rate - recalled(k * rate)
    learned = jnp.matmul(k[..., None], change[..., None, :], precision="highest")
    return recalled(q) + (q * k).sum(-1, keepdims=True) * change, state * decay[..., None] + learned


def partial_attention(q: Array, cache: Arrays) -> tuple[Array, Array, Array]:
    """Over one `[slots, heads, batch, features]` cache: the result not yet divided, its peak and its sum."""
    scores = jnp.einsum("bkgd,skbd->bkgs", q, cache["k"]).astype(jnp.float32)
    scores = jnp.where(cache["filled"][:, None, None] == 1, scores, -0.7 * np.finfo(np.float32).max)
    peak = scores.max(-1, keepdims=True)
    shares = jnp.exp(scores - peak)
    return jnp.einsum("bkgs,skbd->bkgd", shares, cache["v"]), peak, shares.sum(-1, keepdims=True)


def merged_attention(q: Array, caches: list[Arrays]) -> Array:
    results, peaks, sums = zip(*(partial_attention(q, cache) for cache in caches), strict=True)
    scales = [jnp.exp(peak - jnp.maximum(*peaks)) for peak in peaks]
    total = sum(scale * part for scale, part in zip(scales, sums, strict=True))
    first, second = (scale / total * result for scale, result in zip(scales, results, strict=True))
    return (first + second).astype(q.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen3Next(Architecture):
    """The defaults are one period of the 80B model. The prompt's keys lie apart from the decoded ones."""

    layers: int = 4
    width: int = 2048
    vocabulary: int = 151_936
    heads: int = 16
    kv_heads: int = 2
    head_size: int = 256
    key_heads: int = 16  # of the delta net, which has twice as many for its values
    key_size: int = 128
    experts: int = 512
    chosen: int = 10
    mlp_width: int = 512
    tile: int = 512

    TINY: ClassVar = {
        **{"heads": 6, "head_size": 32, "key_heads": 3, "key_size": 16},
        **{"experts": 12, "chosen": 3, "mlp_width": 48, "tile": 32},
    }

    def _attends(self) -> list[bool]:
        return [(layer + 1) % ATTENTION_EVERY == 0 for layer in range(self.layers)]

    def weights(self) -> Arrays:
        width, keys, value_heads = self.width, self.key_heads * self.key_size, 2 * self.key_heads
        delta_net = {
            "qkvz": matrix(width, 6 * keys),
            "rates": matrix(width, 2 * value_heads),
            "taps": matrix(TAPS, 1, 4 * keys),
            "log_decay": bias(value_heads),
            "dt_bias": gain(value_heads, mean=-2),
            "out_norm": gain(self.key_size),
            "out": matrix(2 * keys, width),
        }
        attention = head_weights(width, self.heads, self.kv_heads, self.head_size) | {
            "q": matrix(width, self.heads, 2 * self.head_size),
            "q_norm": bias(self.head_size),
            "k_norm": bias(self.head_size),
        }
        common = {
            "mix_norm": bias(width),
            "mlp_norm": bias(width),
            "router": matrix(width, self.experts),
            "experts": expert_weights(width, self.mlp_width, self.experts, self.chosen, self.batch),
            "shared": mlp_weights(width, self.mlp_width),
            "shared_gate": matrix(width, 1),
        }
        return {
            "embedding": lookup_table(self.vocabulary, width),
            "layers": [common | (attention if attends else delta_net) for attends in self._attends()],
            "norm": bias(width),
            "head": matrix(width, self.vocabulary),
        }

    def state(self) -> Any:
        def cache(slots: int, filled: int) -> Arrays:
            array = Random((slots, self.kv_heads, self.batch, self.head_size), traffic=filled)
            return {"k": array, "v": array, "filled": np.full((self.batch, slots), filled, np.int32)}

        attention: Arrays = {"prompt": cache(self.position, 1), "decoded": cache(self.spare_slots, 0)}
        attention["cursor"] = np.int32(0)
        matrices = self.batch, 2 * self.key_heads, self.key_size, self.key_size
        delta_net = {
            "window": Random((self.batch, TAPS - 1, 4 * self.key_heads * self.key_size), traffic=2),
            "memory": Random(matrices, spread=0.1, traffic=2, dtype=jnp.float32),
        }
        layers = [attention if attends else delta_net for attends in self._attends()]
        return {"positions": np.full((self.batch, 1), self.position, np.int32), "layers": layers}

    def step(self, weights: Arrays, state: Any, tokens: Array) -> tuple[Array, Any]:
        x, updated = weights["embedding"][tokens], []
        angles = rotary_angles(state["positions"], self.head_size // 4, 1e7)
        for attends, layer, held in zip(self._attends(), weights["layers"], state["layers"], strict=True):
            h = centred_norm(x, layer["mix_norm"])
            mixed, held = self._attend(h, layer, held, angles) if attends else self._recall(h, layer, held)
            x = x + mixed
            x = x + self._experts(centred_norm(x, layer["mlp_norm"]), layer)
            updated.append(held)
        logits = centred_norm(x, weights["norm"]) @ weights["head"]
        return logits, {"positions": state["positions"] + 1, "layers": updated}

    def _recall(self, x: Array, weights: Arrays, state: Arrays) -> tuple[Array, Arrays]:
        batch, size, keys = self.batch, self.key_size, self.key_heads * self.key_size
        by_head = (x @ weights["qkvz"]).reshape(batch, 1, self.key_heads, -1)
        *qkv, gate = (
            part.reshape(batch, 1, -1) for part in jnp.split(by_head, [size, 2 * size, 4 * size], -1)
        )
        rates = (x @ weights["rates"]).reshape(batch, self.key_heads, -1).astype(jnp.float32)
        rate, dt = (part.reshape(batch, -1) for part in jnp.split(rates, 2, -1))
        mixed, window = short_convolution(jnp.concatenate(qkv, -1), state["window"], weights["taps"])
        q, k, v = (p.reshape(batch, -1, size) for p in jnp.split(jax.nn.silu(mixed), [keys, 2 * keys], -1))
        q, k = (jnp.repeat(unit_length(part), 2, 1) for part in (q, k))
        decay = jnp.exp(-jnp.exp(weights["log_decay"]) * jax.nn.softplus(dt + weights["dt_bias"]))
        y, memory = delta_rule(
            q * size**-0.5, k, v, decay[..., None], jax.nn.sigmoid(rate)[..., None], state["memory"]
        )
        y = rms_norm(y.astype(x.dtype), weights["out_norm"]).reshape(gate.shape) * jax.nn.silu(gate)
        return y @ weights["out"], {"window": window, "memory": memory}

    def _attend(self, x: Array, weights: Arrays, state: Arrays, angles: Array) -> tuple[Array, Arrays]:
        def placed(heads: Array, offset: Array) -> Array:
            turned, kept = jnp.split(centred_norm(heads, offset), [self.head_size // 4], -1)
            return jnp.concatenate([rotate_halves(turned, angles), kept], -1)

        def written(cache: Array, new: Array, axis: int = 0) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(cache, new, state["cursor"], axis)

        q, gate = jnp.split(to_heads(x, weights["q"]), 2, -1)
        new = {"k": placed(to_heads(x, weights["k"]), weights["k_norm"]), "v": to_heads(x, weights["v"])}
        decoded = {name: written(state["decoded"][name], new[name].transpose(2, 1, 0, 3)) for name in new}
        decoded["filled"] = written(state["decoded"]["filled"], jnp.ones((self.batch, 1), jnp.int32), 1)
        q = placed(q, weights["q_norm"]).reshape(self.batch, self.kv_heads, -1, self.head_size)
        mixed = merged_attention(q * self.head_size**-0.5, [state["prompt"], decoded]).reshape(gate.shape)
        state = state | {"decoded": decoded, "cursor": (state["cursor"] + 1) % self.spare_slots}
        return from_heads(mixed * jax.nn.sigmoid(gate), weights["out"]), state

    def _experts(self, x: Array, weights: Arrays) -> Array:
        scores, choices = jax.lax.top_k(x @ weights["router"], self.chosen)
        results = apply_experts(x, weights["experts"], choices, self.tile)
        shared = jax.nn.sigmoid(x @ weights["shared_gate"]) * gated_mlp(x, weights["shared"])
        return weighted_sum(results, jax.nn.softmax(scores.astype(jnp.float32))) + shared
