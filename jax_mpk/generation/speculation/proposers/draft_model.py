"""Asks a smaller language model for a chain of its best tokens, each with its runner-up beside it."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mpk.models import Cache

from ...sampling import Controls
from ...step import Weights, Wrapper, full_precision
from ..trees import Tree, ancestors_of
from ..verification import Texts
from .base import Choices, Drafting, Proposer, likeliest


class DraftModelProposer(Proposer):
    lag = 1

    def __init__(self, structure: Any, as_kernel: Wrapper) -> None:
        self._structure, self._kernel = structure, as_kernel(self._step)

    def depth(self, size: int) -> int:
        return size // 2

    def passes(self, size: int) -> list[int]:
        return [2] * self.depth(size)

    def propose(
        self, weights: list[Weights], held: Drafting, texts: Texts, controls: Controls, pages: Any, size: int
    ) -> tuple[Tree, Drafting]:
        depth = self.depth(size)

        def deepen(state: tuple[Cache, jax.Array], positions: jax.Array) -> tuple[Any, Choices]:
            cache, best = self._kernel(weights[1], *state, positions, controls, pages)
            return (cache, jnp.concatenate([state[1][:, 1:], best.tokens[..., 0]], 1)), best

        slots = jnp.maximum(texts.position[:, None] - np.array([1, 0], np.int32), 0)
        pairs = jnp.take_along_axis(texts.tokens, slots, 1, mode="clip")
        positions = texts.position + jnp.arange(depth, dtype=jnp.int32)[:, None]
        (cache, _), best = jax.lax.scan(deepen, (held.pool, pairs), positions)
        (chain, rivals), (logprobs, rival_logprobs) = (array[:, :, 0].T for array in best)
        gains = jnp.cumsum(logprobs, 1)
        gains = jnp.concatenate([0 * gains[:, :1], gains, gains - logprobs + rival_logprobs], 1)[:, :size]
        tokens = jnp.concatenate([pairs[:, 1:], chain, rivals], 1)[:, :size]
        ancestors = jnp.tile(ancestors_of(2 * list(range(depth)))[:size, :size], (len(tokens), 1, 1))
        return Tree(tokens, ancestors, jax.lax.cummin(gains, 1)), Drafting(cache)

    def _step(
        self,
        weights: Weights,
        cache: Cache,
        pairs: jax.Array,
        positions: jax.Array,
        controls: Controls,
        pages: Any,
    ) -> tuple[Cache, Choices]:
        """Its cache lacks at most a text's last two tokens, so one kernel both catches up and drafts."""
        model, is_first = self._structure.unflatten(weights), positions[:, None] == 0
        tokens = jnp.where(is_first, pairs[:, 1:], pairs)
        with full_precision(model.dtype):
            logits, cache = model(tokens, jnp.maximum(positions - 1, 0), cache, pages)
        logits = jnp.where(is_first, logits[:, 0], logits[:, 1])
        return cache, likeliest(logits[:, None], positions[:, None], controls, 2)
