"""T5's decoder: a bias by buckets of distance, and a mask on the encoder's rows."""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.decoder.draws import Arrays

from .architecture import gain, lookup_table, matrix
from .encoder_decoder import EncoderDecoder, row_at
from .parts import gated_mlp, mlp_weights, rms_norm

BUCKETS = 32
FARTHEST = 128


def distance_biases(table: Array, slots: int) -> Array:
    """`[heads, slots, slots]`. Half of the buckets hold one distance each, and the others grow wider."""
    exact, distances = BUCKETS // 2, jnp.maximum(jnp.arange(slots)[:, None] - jnp.arange(slots), 0)
    # The small addend keeps a distance on a bucket's edge from depending on how log rounds.
    far = exact + jnp.log(distances / exact) / math.log(FARTHEST / exact) * exact + 1e-3
    buckets = jnp.where(distances < exact, distances, jnp.minimum(far, BUCKETS - 1)).astype(jnp.int32)
    return jnp.take(table, buckets, 0).transpose(2, 0, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5(EncoderDecoder):
    """The defaults are half of the layers of version 1.1's XL."""

    layers: int = 12
    width: int = 2048
    vocabulary: int = 32_128
    heads: int = 32
    mlp_width: int = 5120
    encoded_rows: int = 512

    TINY: ClassVar = {"layers": 2, "heads": 5, "mlp_width": 112, "encoded_rows": 96}

    def weights(self) -> Arrays:
        layer: Arrays = dict.fromkeys(("self", "cross"), self.attention_weights())
        layer |= dict.fromkeys(("self_norm", "cross_norm", "mlp_norm"), gain(self.width))
        layer["mlp"] = mlp_weights(self.width, self.mlp_width)
        return {
            "encoded": self.encoded(),
            "encoded_mask": np.ones((self.batch, self.encoded_rows), np.int32),
            "embedding": lookup_table(self.vocabulary, self.width),
            "buckets": lookup_table(BUCKETS, self.heads),
            "layers": [layer] * self.layers,
            "norm": gain(self.width),
            "head": matrix(self.width, self.vocabulary),
        }

    def step(self, weights: Arrays, state: Any, tokens: Array) -> tuple[Array, Any]:
        x, cursor, updated = jnp.take(weights["embedding"], tokens, 0), state[0]["cursor"], []
        own_bias = row_at(distance_biases(weights["buckets"], self.capacity), cursor)
        own_bias += self.causal_bias(cursor, x.dtype)
        padding = jnp.where(weights["encoded_mask"] > 0, 0, jnp.finfo(x.dtype).min).astype(x.dtype)
        for layer, cache in zip(weights["layers"], state, strict=True):
            mixed, cache = self.self_attention(
                rms_norm(x, layer["self_norm"]), layer["self"], cache, own_bias
            )
            x = x + mixed
            h = rms_norm(x, layer["cross_norm"])
            x = x + self.cross_attention(h, layer["cross"], weights["encoded"], padding[:, None, None])
            x = x + gated_mlp(rms_norm(x, layer["mlp_norm"]), layer["mlp"], jax.nn.gelu)
            updated.append(cache)
        return rms_norm(x, weights["norm"]) @ weights["head"], updated
