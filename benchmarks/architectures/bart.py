"""One turn of beam search on BART's decoder, after which each beam takes its parent's KV cache."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.decoder.draws import Arrays

from .architecture import Random, bias, gain, lookup_table, matrix
from .encoder_decoder import EncoderDecoder
from .parts import layer_norm, linear

END_TOKEN = 0
EXCLUDED = -1e7
FORCE = 256  # far more than the beams' scores differ by


def of_beams(tree: Any, chosen: Array) -> Any:
    """Indexes the second axis of each `[batch, beams, ...]` array."""
    rows = (jnp.arange(chosen.size) // chosen.shape[1]).reshape(chosen.shape)
    return jax.tree.map(lambda array: array[rows, chosen], tree)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BartBeams(EncoderDecoder):
    """The defaults are the large model. The logits are those of each row's first beam."""

    layers: int = 12
    width: int = 1024
    vocabulary: int = 50_265
    heads: int = 16
    mlp_width: int = 4096
    encoded_rows: int = 256
    beams: int = 4

    TINY: ClassVar = {"layers": 2, "heads": 5, "mlp_width": 112, "encoded_rows": 150, "beams": 3}

    @property
    def rows(self) -> int:
        return self.batch * self.beams

    def weights(self) -> Arrays:
        width = self.width
        norm = {"gain": gain(width), "bias": bias(width)}
        attention = self.attention_weights() | {
            f"{name}_bias": bias(width) for name in ("q", "k", "v", "out")
        }
        return {
            "encoded": self.encoded(),
            "encoded_mask": np.ones((self.rows, self.encoded_rows), np.int32),
            "embedding": matrix(self.vocabulary, width, inputs=width),
            "positions": lookup_table(self.capacity + 2, width),
            "first_norm": norm,
            "layers": [self.layer_weights(norm, attention)] * self.layers,
            "logit_bias": bias(self.vocabulary),
        }

    def state(self) -> Any:
        beams = self.batch, self.beams
        texts, scores = np.ones((*beams, self.capacity), np.int32), Random(beams, -100, dtype=jnp.float32)
        return {
            "layers": super().state(),
            "running": (texts, scores),
            "best": (texts, dataclasses.replace(scores, mean=2 * EXCLUDED), np.zeros(beams, bool)),
        }

    def step(self, weights: Arrays, state: Any, tokens: Array) -> tuple[Array, Any]:
        cursor, (texts, scores) = state["layers"][0]["cursor"], state["running"]
        logits, caches = self._decode(weights, state["layers"], texts[..., cursor].reshape(-1, 1))
        logits = logits.reshape(self.batch, self.beams, -1)

        totals = jax.nn.log_softmax(logits) + scores[..., None] + self._forcing(tokens)
        scores, places = jax.lax.top_k(totals.reshape(self.batch, -1), 2 * self.beams)
        scores -= FORCE * jnp.maximum(self.beams - jnp.arange(2 * self.beams), 0)
        parents, added = places // self.vocabulary, places % self.vocabulary
        texts = jax.lax.dynamic_update_slice_in_dim(of_beams(texts, parents), added[..., None], cursor + 1, 2)
        ended = added == END_TOKEN

        # Ranks stand in for the scores, from which the forcing is gone.
        ranks = -jnp.arange(2.0 * self.beams)
        _, going_on = jax.lax.top_k(ranks + ended * EXCLUDED, self.beams)
        candidates = texts, scores / (cursor + 1) + ~ended * EXCLUDED, ended
        merged = tuple(jnp.concatenate(pair, 1) for pair in zip(state["best"], candidates, strict=True))
        best = of_beams(merged, jax.lax.top_k(merged[1], self.beams)[1])

        def inherited(cache: Array) -> Array:
            by_beam = cache.reshape(self.batch, self.beams, *cache.shape[1:])
            return of_beams(by_beam, of_beams(parents, going_on)).reshape(cache.shape)

        caches = [cache | {name: inherited(cache[name]) for name in "kv"} for cache in caches]
        return logits[:, :1], {"layers": caches, "running": of_beams((texts, scores), going_on), "best": best}

    def _forcing(self, tokens: Array) -> Array:
        """Lets the given tokens decide which beams go on, and in what order, so that no rounding can."""
        favoured = tokens + jnp.arange(self.beams)
        bonus = FORCE * (1 + favoured % self.beams)
        return jax.nn.one_hot(favoured % (self.vocabulary - 1) + 1, self.vocabulary) * bonus[..., None]

    def _decode(self, weights: Arrays, caches: Any, tokens: Array) -> tuple[Array, Any]:
        x = jnp.take(weights["embedding"], tokens, 0) + jnp.take(
            weights["positions"], caches[0]["cursor"] + 2, 0
        )
        x, updated = layer_norm(x, weights["first_norm"]), []
        padding = jnp.where(weights["encoded_mask"] > 0, 0, jnp.finfo(x.dtype).min).astype(x.dtype)
        for layer, cache in zip(weights["layers"], caches, strict=True):
            mixed, cache = self.self_attention(
                x, layer["self"], cache, self.causal_bias(cache["cursor"], x.dtype)
            )
            x = layer_norm(x + mixed, layer["self_norm"])
            mixed = self.cross_attention(x, layer["cross"], weights["encoded"], padding[:, None, None])
            x = layer_norm(x + mixed, layer["cross_norm"])
            hidden = jax.nn.gelu(linear(x, layer, "up"), approximate=False)
            x = layer_norm(x + linear(hidden, layer, "down"), layer["mlp_norm"])
            updated.append(cache)
        return x @ weights["embedding"].T + weights["logit_bias"], updated
