"""Prefill for a `StepModel`: pieces of exactly one size, side by side. Padding would move its cursor."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jax_mpk.models import Span

from ..sampling.logprobs import prompt_logprobs
from ..step import Weights
from .inputs import NO_SLOT, Packing
from .prefill import Pass, Prefill, Prefilled


class StepPrefill(Prefill):
    def packing(self, shape: Pass) -> Packing:
        return Packing(self._geometry, 0, shape.pieces, shape.pieces * shape.size)

    def _run_whole(self, shape: Pass, weights: Weights, pool: Any, packed: jax.Array) -> tuple[Any, Any, Any]:
        inputs = self.packing(shape).unpack(packed)
        slots, tokens = inputs.request_slots, inputs.tokens.reshape(shape.pieces, shape.size)
        caches = jax.tree.map(lambda rows: rows.at[slots].get(mode="clip"), pool)
        model = self._adapter.structure.unflatten(weights)
        logits, caches = model.forward(tokens, Span.causal(inputs.starts, shape.size, 1), caches)
        pool = jax.tree.map(lambda rows, own: rows.at[slots].set(own, mode="drop"), pool, caches)
        # A NaN stays in its request's own cache, where a decode step finds it.
        if not self._scores:
            return pool, Prefilled(jnp.ones((), bool)), []
        following = jnp.concatenate([tokens[:, 1:], inputs.last_tokens[:, None]], 1)
        rated = prompt_logprobs(logits.reshape(tokens.size, -1), following.ravel())
        is_spoilt = jnp.isnan(rated.chosen.reshape(tokens.shape)) & (slots != NO_SLOT)[:, None]
        return pool, Prefilled(~is_spoilt.any(), rated), []
