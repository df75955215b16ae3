"""Griffin: gated linear recurrences, and local attention over one KV head in every third layer."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.decoder.draws import Arrays

from .architecture import Architecture, Random, bias, matrix
from .parts import MASKED, linear, normalized, soft_cap

TAPS = 4


def dense(name: str, inputs: int, outputs: int) -> Arrays:
    return {name: matrix(inputs, outputs), f"{name}_bias": bias(outputs)}


def norm(x: Array, gain: Array) -> Array:
    return normalized(x) * (gain + 1)


def rotate_first_half(x: Array, positions: Array) -> Array:
    turned, kept = jnp.split(x, 2, -1)
    first, second = jnp.split(turned, 2, -1)
    pairs = first.shape[-1]
    angles = positions[..., None, None] * (1 / 10_000 ** (jnp.arange(pairs) / pairs))
    sin, cos = jnp.sin(angles).astype(x.dtype), jnp.cos(angles).astype(x.dtype)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, kept], -1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Griffin(Architecture):
    """The defaults are RecurrentGemma 2B."""

    layers: int = 26
    width: int = 2560
    vocabulary: int = 256_000
    heads: int = 10
    mlp_width: int = 7680
    window: int = 2048

    TINY: ClassVar = {"layers": 3, "heads": 5, "mlp_width": 112, "window": 24}

    def _by_layer(self, recurrent: Arrays, attending: Arrays) -> list[Arrays]:
        return [attending if number % 3 == 2 else recurrent for number in range(self.layers)]

    def weights(self) -> Arrays:
        width, size = self.width, self.width // self.heads
        common = {
            **dict.fromkeys(("mix_norm", "mlp_norm"), bias(width)),
            **dense("out", width, width),
            **dense("down", self.mlp_width, width),
            "up": matrix(2, width, self.mlp_width, inputs=width),
            "up_bias": bias(2, 1, 1, self.mlp_width),
        }
        blocks = {"matrices": matrix(self.heads, size, size, inputs=size), "bias": bias(self.heads, size)}
        recurrent = {
            **dense("x", width, width),
            **dense("gate", width, width),
            **dense("taps", TAPS, width),
            **dict.fromkeys(("input_gate", "decay_gate"), blocks),
            "decay": Random((width,), -4),
        }
        attending = {"q": matrix(width, width), **dict.fromkeys("kv", matrix(width, size))}
        return {
            "embedding": matrix(self.vocabulary, width, inputs=width),
            "layers": self._by_layer(common | recurrent, common | attending),
            "norm": bias(width),
        }

    def state(self) -> Any:
        seen = np.full(self.batch, self.position, np.int32)
        cache = self.cache(self.batch, self.window, 1, self.width // self.heads, slots=self.window)
        recurrent = {
            "hidden": Random((self.batch, self.width), traffic=2, dtype=jnp.float32),
            "earlier": Random((self.batch, TAPS - 1, self.width), traffic=2),
        }
        return {"seen": seen, "layers": self._by_layer(recurrent, {"k": cache, "v": cache, "seen": seen})}

    def step(self, weights: Arrays, state: Any, tokens: Array) -> tuple[Array, Any]:
        x, positions, updated = weights["embedding"][tokens] * self.width**0.5, state["seen"][:, None], []
        for layer, own in zip(weights["layers"], state["layers"], strict=True):
            mix = self._attention if "q" in layer else self._recurrence
            mixed, own = mix(norm(x, layer["mix_norm"]), layer, own, positions)
            x = linear(mixed, layer, "out") + x
            both = jnp.einsum("btm,cmf->cbtf", norm(x, layer["mlp_norm"]), layer["up"]) + layer["up_bias"]
            x = linear(jax.nn.gelu(both[0]) * both[1], layer, "down") + x
            updated.append(own)
        logits = soft_cap(norm(x, weights["norm"]) @ weights["embedding"].T, 30)
        return logits, {"seen": state["seen"] + 1, "layers": updated}

    def _recurrence(self, x: Array, weights: Arrays, state: Arrays, positions: Array) -> tuple[Array, Arrays]:
        window = jnp.concatenate([state["earlier"], linear(x, weights, "x")], 1)
        terms = (window[:, tap : tap + 1] * weights["taps"][tap] for tap in reversed(range(TAPS)))
        mixed = sum(terms) + weights["taps_bias"]

        def gate(blocks: Arrays) -> Array:
            heads = jnp.einsum("bthi,hij->bthj", mixed.reshape(len(x), 1, self.heads, -1), blocks["matrices"])
            return jax.nn.sigmoid((heads + blocks["bias"]).reshape(x.shape))

        log_decay = -8 * gate(weights["decay_gate"]) * jax.nn.softplus(weights["decay"])
        starts = (positions == 0).astype(x.dtype)[..., None]
        share = starts + (1 - starts) * jnp.sqrt(1 - jnp.exp(2 * log_decay))
        added, decay = mixed * gate(weights["input_gate"]) * share, jnp.exp(log_decay) * (1 - starts)
        hidden = decay.astype(jnp.float32) * state["hidden"][:, None] + added.astype(jnp.float32)
        gated = hidden.astype(x.dtype) * jax.nn.gelu(linear(x, weights, "gate"))
        return gated, {"hidden": hidden[:, -1], "earlier": window[:, 1:]}

    def _attention(self, x: Array, weights: Arrays, cache: Arrays, positions: Array) -> tuple[Array, Arrays]:
        """Attends to the old ring buffer with the new row appended, and writes that row separately."""
        size, seen, slots = self.width // self.heads, cache["seen"][:, None], jnp.arange(self.window)
        q, k, v = (linear(x, weights, name).reshape(len(x), 1, -1, size) for name in "qkv")
        q, new = rotate_first_half(q, positions), {"k": rotate_first_half(k, positions), "v": v}
        keys, values = (jnp.concatenate([cache[name], new[name]], 1) for name in "kv")
        this_lap, last_lap = (slots + (seen // self.window - back) * self.window for back in (0, 1))
        filled = this_lap < seen
        held = jnp.concatenate([filled * this_lap + (1 - filled) * last_lap, seen], 1)
        visible = (held >= 0) & (seen >= held) & (seen <= held + self.window)
        scores = jnp.einsum("bthd,bshd->bhts", q, keys) * size**-0.5
        shares = jax.nn.softmax(jnp.where(visible[:, None, None], scores, MASKED).astype(jnp.float32))
        mixed = jnp.einsum("bhts,bshd->bthd", shares.astype(x.dtype), values)
        place = jnp.arange(len(x)), cache["seen"] % self.window
        written = {name: cache[name].at[place].set(new[name][:, 0]) for name in "kv"}
        return mixed.reshape(x.shape), written | {"seen": cache["seen"] + 1}
