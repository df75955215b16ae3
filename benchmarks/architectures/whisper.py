"""Whisper's decoder: layer norms, biases and learned positions."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.decoder.draws import Arrays

from .architecture import bias, gain, lookup_table, matrix
from .encoder_decoder import EncoderDecoder, row_at
from .parts import layer_norm, linear


@dataclasses.dataclass(frozen=True, kw_only=True)
class Whisper(EncoderDecoder):
    """The defaults are half of the large model's layers."""

    layers: int = 16
    width: int = 1280
    vocabulary: int = 51_866
    heads: int = 20
    mlp_width: int = 5120
    encoded_rows: int = 1500

    TINY: ClassVar = {"layers": 2, "heads": 5, "mlp_width": 112, "encoded_rows": 150}

    def weights(self) -> Arrays:
        width = self.width
        norm = {"gain": gain(width), "bias": bias(width)}
        attention = self.attention_weights() | {f"{name}_bias": bias(width) for name in ("q", "v", "out")}
        layer = self.layer_weights(norm, attention)
        return {
            "encoded": self.encoded(),
            "embedding": matrix(self.vocabulary, width, inputs=width),
            "positions": lookup_table(self.capacity, width),
            "layers": [layer] * self.layers,
            "norm": norm,
        }

    def step(self, weights: Arrays, state: Any, tokens: Array) -> tuple[Array, Any]:
        x = jnp.take(weights["embedding"], tokens, 0) + row_at(weights["positions"], state[0]["cursor"])
        updated = []
        for layer, cache in zip(weights["layers"], state, strict=True):
            causal = self.causal_bias(cache["cursor"], x.dtype)
            mixed, cache = self.self_attention(
                layer_norm(x, layer["self_norm"]), layer["self"], cache, causal
            )
            x = x + mixed
            x = x + self.cross_attention(
                layer_norm(x, layer["cross_norm"]), layer["cross"], weights["encoded"]
            )
            hidden = linear(layer_norm(x, layer["mlp_norm"]), layer, "up")
            x = x + linear(jax.nn.gelu(hidden, approximate=False), layer, "down")
            updated.append(cache)
        return layer_norm(x, weights["norm"]) @ weights["embedding"].T, updated
