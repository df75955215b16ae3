"""RWKV-7: a scan over layers, under `vmap`, with all of a row's state packed in one array."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.decoder.draws import Arrays

from .architecture import Architecture, Random, bias, gain, lookup_table, matrix, stacked_layers


def standardized(x: Array, epsilon: float) -> Array:
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + epsilon)


def layer_norm(x: Array, weights: Arrays) -> Array:
    return standardized(x, 1e-5) * weights["gain"] + weights["bias"]


def token_shift(x: Array, last: Array, starts: Array) -> Array:
    """The way from each token to the one before it, which is zero where a text starts."""
    return jnp.where(starts[:, None], 0, jnp.concatenate([last, x[:-1]])) - x


@dataclasses.dataclass(frozen=True, kw_only=True)
class RWKV7(Architecture):
    """The defaults are the 1.5B model.

    A layer's state has `2 + head_size` rows: the MLP's last input, the time mix's, and the heads' matrices.
    """

    layers: int = 24
    width: int = 2048
    vocabulary: int = 65_536
    head_size: int = 64
    mlp_width: int = 8192
    rank: int = 96  # of the decay and of the learning rate
    value_rank: int = 64
    gate_rank: int = 256

    TINY: ClassVar = {
        **{"layers": 2, "head_size": 16, "mlp_width": 112},
        **{"rank": 12, "value_rank": 8, "gate_rank": 24},
    }

    def weights(self) -> Arrays:
        width = self.width
        norm = {"gain": gain(width), "bias": bias(width)}
        ranks = {"decay": self.rank, "rate": self.rank, "first": self.value_rank, "gate": self.gate_rank}
        layer = {
            **dict.fromkeys(("mix_norm", "head_norm", "mlp_norm"), norm),
            **dict.fromkeys(("r", "k", "v", "out"), matrix(width, width)),
            **{name: (matrix(width, rank), matrix(rank, width)) for name, rank in ranks.items()},
            **dict.fromkeys(("decay_bias", "rate_bias", "first_bias"), bias(width)),
            **dict.fromkeys(("erase_gain", "rate_gain"), gain(width)),
            "shifts": dict.fromkeys(("r", "k", "v", "decay", "rate", "gate", "mlp"), gain(width, mean=0.5)),
            "bonus": bias(width // self.head_size, self.head_size),
            "up": matrix(self.mlp_width, width, inputs=width),
            "down": matrix(width, self.mlp_width, inputs=self.mlp_width),
        }
        return {
            "embedding": lookup_table(self.vocabulary, width),
            "first_norm": norm,
            "layers": stacked_layers(layer, self.layers),
            "norm": norm,
            "head": matrix(self.vocabulary, width, inputs=width),
        }

    def state(self) -> Any:
        return Random((self.batch, self.layers, 2 + self.head_size, self.width), traffic=2)

    def step(self, weights: Arrays, state: Any, tokens: Array) -> tuple[Array, Any]:
        return jax.vmap(self._row, (None, 0, 0))(weights, state, tokens)

    def _row(self, weights: Arrays, state: Array, tokens: Array) -> tuple[Array, Array]:
        starts = jnp.zeros(tokens.shape, bool)

        @jax.checkpoint
        def layer(carried: tuple[Array, Array], own: Any) -> Any:
            (x, first_value), (weights, state, number) = carried, own
            mixed, rest, first_value = self._time_mix(
                layer_norm(x, weights["mix_norm"]), weights, state[1:], first_value, number, starts
            )
            x, state = x + mixed, state.at[1:].set(rest)
            h = layer_norm(x, weights["mlp_norm"])
            shifted = h + token_shift(h, state[:1], starts) * weights["shifts"]["mlp"]
            x = x + jnp.square(jax.nn.relu(shifted @ weights["up"].T)) @ weights["down"].T
            return (x, first_value), state.at[0].set(h[0])

        x = layer_norm(weights["embedding"][tokens], weights["first_norm"])
        (x, _), state = jax.lax.scan(layer, (x, x), (weights["layers"], state, jnp.arange(self.layers)))
        return layer_norm(x, weights["norm"]) @ weights["head"].T, state

    def _time_mix(
        self, x: Array, weights: Arrays, state: Array, first_value: Array, number: Array, starts: Array
    ) -> tuple[Array, Array, Array]:
        shift = token_shift(x, state[:1], starts)
        inputs = {name: x + shift * share for name, share in weights["shifts"].items()}

        def low_rank(name: str, source: str, between: Any = lambda x: x) -> Array:
            return between(inputs[source] @ weights[name][0]) @ weights[name][1]

        def heads(x: Array) -> Array:
            return x.reshape(-1, self.head_size)

        r, k, v = (inputs[name] @ weights[name].T for name in "rkv")
        decay = -jax.nn.softplus(-(weights["decay_bias"] + low_rank("decay", "decay", jnp.tanh))) - 0.5
        rate = jax.nn.sigmoid(weights["rate_bias"] + low_rank("rate", "rate"))
        first_value = jnp.where(number == 0, v, first_value)
        toward_first = jax.nn.sigmoid(weights["first_bias"] + low_rank("first", "v"))
        v = heads(jnp.where(number == 0, v, v + (first_value - v) * toward_first))
        erased = heads(k * weights["erase_gain"])
        erased = erased / jnp.maximum(jnp.linalg.norm(erased, axis=-1, keepdims=True), 1e-12)
        r, k = heads(r), heads(k * (1 + (rate - 1) * weights["rate_gain"]))

        state = state.at[0].set(x[0])
        old = state[1:].reshape(-1, self.head_size, self.head_size)
        kept = jax.lax.select(starts[0], jnp.zeros_like(old), old)
        new = kept * jnp.exp(-jnp.exp(heads(decay)))[:, None] + v[..., None] @ k[:, None]
        new = new + (kept @ -erased[..., None]) @ (erased * heads(rate))[:, None]
        state = state.at[1:].set(jax.lax.select(True, new, old).reshape(self.head_size, -1))

        read = standardized((new @ r[..., None])[..., 0], 64e-5).reshape(x.shape)
        read = weights["head_norm"]["gain"] * read + weights["head_norm"]["bias"]
        read = read + ((r * k * weights["bonus"]).sum(-1, keepdims=True) * v).reshape(x.shape)
        return (read * low_rank("gate", "gate", jax.nn.sigmoid)) @ weights["out"].T, state, first_value
