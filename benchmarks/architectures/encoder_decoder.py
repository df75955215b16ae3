"""A decoder that projects the encoder's output to keys and values again in every step."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.decoder.draws import Arrays

from .architecture import Architecture, Random, bias, matrix
from .parts import linear


def row_at(table: Array, cursor: Array) -> Array:
    return jax.lax.dynamic_slice_in_dim(table, cursor, 1, -2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderDecoder(Architecture):
    """Each layer counts its own tokens. The encoder's output lies among the weights."""

    heads: int
    mlp_width: int
    encoded_rows: int

    @property
    def rows(self) -> int:
        return self.batch

    def encoded(self) -> Random:
        return Random((self.rows, self.encoded_rows, self.width))

    def attention_weights(self) -> Arrays:
        return dict.fromkeys(("q", "k", "v", "out"), matrix(self.width, self.width))

    def layer_weights(self, norm: Arrays, attention: Arrays) -> Arrays:
        """With biases in the MLP."""
        return dict.fromkeys(("self_norm", "cross_norm", "mlp_norm"), norm) | {
            "self": attention,
            "cross": attention,
            "up": matrix(self.width, self.mlp_width),
            "up_bias": bias(self.mlp_width),
            "down": matrix(self.mlp_width, self.width),
            "down_bias": bias(self.width),
        }

    def state(self) -> Any:
        cache = self.cache(self.rows, self.capacity, self.heads, self.width // self.heads)
        return [{"k": cache, "v": cache, "cursor": np.int32(self.position)}] * self.layers

    def causal_bias(self, cursor: Array, dtype: Any) -> Array:
        """A row of the whole triangle, as a bias."""
        slots = jnp.arange(self.capacity)
        visible = row_at(slots[:, None] >= slots, cursor) & (slots < cursor + 1)
        return jnp.where(visible, 0, jnp.finfo(dtype).min).astype(dtype)

    def self_attention(self, x: Array, weights: Arrays, cache: Arrays, bias: Array) -> tuple[Array, Arrays]:
        k, v = (
            jax.lax.dynamic_update_slice_in_dim(
                cache[name], self._heads(x, weights, name), cache["cursor"], 1
            )
            for name in "kv"
        )
        return self._attend(x, weights, k, v, bias), {"k": k, "v": v, "cursor": cache["cursor"] + 1}

    def cross_attention(self, x: Array, weights: Arrays, encoded: Array, bias: Array | None = None) -> Array:
        k, v = (self._heads(encoded, weights, name) for name in "kv")
        return self._attend(x, weights, k, v, bias)

    def _heads(self, x: Array, weights: Arrays, name: str) -> Array:
        return linear(x, weights, name).reshape(*x.shape[:2], self.heads, -1)

    def _attend(self, x: Array, weights: Arrays, k: Array, v: Array, bias: Array | None) -> Array:
        scores = jnp.einsum("bthd,bshd->bhts", self._heads(x, weights, "q") / k.shape[-1] ** 0.5, k)
        shares = jax.nn.softmax(scores if bias is None else scores + bias)
        return linear(jnp.einsum("bhts,bshd->bthd", shares, v).reshape(x.shape), weights, "out")
