"""What a draft learns from: its target's layers and distributions, over whole texts."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_mpk.generation.runner.adapter import adapter_of
from jax_mpk.generation.served import Served, run_model, weights_of
from jax_mpk.models import Span
from jax_mpk.models.drafts.targets import offer_of
from jax_mpk.models.layers.embedding import head_rows
from jax_mpk.models.parallel import WHOLE, Devices, first_devices, shard_shape

from .corpus import Text, padded

_LIKELIEST = 16  # tokens that stand for a distribution. XLA has a quick kernel for no more
_TEMPERATURE = 0.6  # between greedy decoding and sampling, since the draft must serve both
_TAP_DEPTHS = (0.05, 0.4, 0.75, 1.0)
_LOGITS = 1 << 29  # in one forward pass


class Batch(NamedTuple):
    """B texts, padded to L tokens."""

    tokens: Any  # [B, L]
    prompt_lengths: Any  # [B]
    lengths: Any  # [B]
    tapped: Any  # [B, L, taps * width]
    likeliest: Any  # [B, L, K]: the target's likeliest tokens after each position,
    shares: Any  # [B, L, K]: and their probabilities among themselves


class Teacher:
    def __init__(self, model: Served, rows: int, length: int, dtype: jnp.dtype) -> None:
        leaves, structure = jax.tree.flatten(model)
        self._weights = weights_of(model, leaves)
        self._adapter = adapter_of(self._weights, structure)
        self._rows, self._length, self._dtype = rows, length, dtype
        self.offer = offer_of(model)
        offered = self.offer.taps
        self.taps = tuple(sorted({offered[round(depth * (len(offered) - 1))] for depth in _TAP_DEPTHS}))
        self._read = self._jit(self._read_texts)

    @property
    def batch_bytes(self) -> int:
        return (
            self._rows
            * self._length
            * (len(self.taps) * self.offer.width * self._dtype.itemsize + 8 * _LIKELIEST)
        )

    def fingerprint(self) -> str:
        """Of its shapes and a sample of its weights."""
        digest = hashlib.sha256(
            repr([(weight.shape, weight.dtype.name) for weight in self._weights]).encode()
        )
        for weight in self._weights[:: max(len(self._weights) // 7, 1)]:
            digest.update(np.asarray(weight).tobytes()[: 1 << 16])
        return digest.hexdigest()

    def read(self, texts: Sequence[Text]) -> Batch:
        tokens, *lengths = padded(texts, self._rows, self._length)
        return Batch(*_on_one_device((tokens, *lengths, *self._read(self._weights, tokens))))

    def tables(self, kept: np.ndarray) -> tuple[jax.Array, jax.Array] | None:
        """The whole embedding and those rows of the head, if the model offers them."""

        def tables(model: Any, kept: jax.Array) -> tuple[jax.Array, jax.Array]:
            every = jnp.arange(self.offer.vocabulary)
            return head_rows(model.token_table, every, self._dtype), head_rows(model.head, kept, jnp.float32)

        return _on_one_device(self._jit(tables)(self._weights, kept)) if self.offer.has_tables else None

    def _jit(self, fn: Any) -> Any:
        adapter = self._adapter
        return Devices(adapter.devices).jit(
            lambda weights, given: fn(adapter.structure.unflatten(weights), given),
            (adapter.weight_specs, WHOLE),
            WHOLE,
        )

    def _read_texts(self, model: Served, tokens: jax.Array) -> tuple[jax.Array, ...]:
        adapter, length = self._adapter, self._length
        rows = math.gcd(self._rows, 1 << (_LOGITS // (length * self.offer.vocabulary) | 1).bit_length() - 1)

        def read(tokens: jax.Array) -> tuple[jax.Array, ...]:
            heard: dict[int, jax.Array] = {}
            span = Span.causal(jnp.zeros(rows, jnp.int32), length, length)._replace(
                listener=heard.__setitem__
            )
            cache = jax.tree.map(
                lambda whole: jnp.zeros_like(shard_shape(whole, 1, adapter.devices)),
                adapter.pool(rows, length, states=rows),
            )
            logits = run_model(model, tokens, span, cache)[0].reshape(rows * length, -1)
            # In 16 bits, XLA would sort them all on a CPU.
            scores, likeliest = jax.lax.top_k(logits.astype(self._dtype), min(_LIKELIEST, logits.shape[1]))
            tapped = jnp.concatenate([heard[tap] for tap in self.taps], -1).astype(self._dtype)
            shares = jax.nn.softmax(scores.astype(jnp.float32) / _TEMPERATURE)
            return tapped.reshape(rows * length, -1), likeliest, shares

        results = jax.lax.map(read, tokens.reshape(-1, rows, length))
        return tuple(result.reshape(*tokens.shape, -1) for result in results)


def _on_one_device(tree: Any) -> Any:
    """A draft is trained on the first, however many share its target."""
    return jax.device_put(tree, first_devices(1)[0])
