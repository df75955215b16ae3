"""Proposes draft tokens: by looking a text's end up in the text itself, or by asking a smaller model."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mpk.models import Cache

from ..sampling import Controls
from ..sampling.sampler import scores_of
from ..step import Weights, Wrapper, full_precision
from .trees import Tree, ancestors_of

LONGEST_MATCH = 8  # tokens; among matches as long as this, the latest wins

# Takes its own models' weights and pools, the texts [B, capacity], their lengths, their Controls and their
# pages. Gives a tree under each text's last token, and the new pools. It runs in the device's loop.
Proposer = Callable[
    [list[Weights], list[Cache], jax.Array, jax.Array, Controls, Any], tuple[Tree, list[Cache]]
]


def chain_length(size: int, has_draft: bool) -> int:
    """The draft tokens on a tree's first and longest branch."""
    return size // 2 if has_draft else size - 1 - size // 4


def look_up(text: jax.Array, length: jax.Array, size: int) -> Tree:
    """What followed the best earlier match of the end of text[:length], and the best rival to that."""
    slots = jnp.arange(len(text), dtype=jnp.int32)
    # matched[s] counts the tokens before slot s that equal those at the text's end.
    matched, unbroken = jnp.zeros_like(slots), slots < length
    for back in range(1, LONGEST_MATCH + 1):
        unbroken &= (slots >= back) & (jnp.roll(text, back) == text[length - back])
        matched += unbroken

    def continuation(merit: jax.Array, count: int) -> jax.Array:
        start = jnp.where((merit == merit.max()) & (slots < length), slots, 0).max()
        return text[start + jnp.arange(count) % (length - start)]  # one that reaches the end repeats

    first = continuation(matched, chain_length(size, has_draft=False))
    second = continuation(jnp.where(text == first[0], -1, matched), size - 1 - len(first))
    parents = [0 if node == len(first) else node for node in range(size - 1)]
    return Tree(jnp.concatenate([text[length - 1][None], first, second]), jnp.asarray(ancestors_of(parents)))


def lookup_proposer(size: int) -> Proposer:
    """It is left to XLA, since it would nearly double the time that the model's kernel takes to compile."""

    def propose(weights: Any, pools: Any, texts: jax.Array, lengths: jax.Array, *_: Any) -> tuple[Tree, Any]:
        return jax.vmap(partial(look_up, size=size))(texts, lengths), pools

    return propose


def draft_proposer(structure: Any, size: int, as_kernel: Wrapper) -> Proposer:
    """For a flattened draft model: a chain of its best tokens, each with its runner-up beside it."""
    depth = chain_length(size, has_draft=True)

    @as_kernel
    def draft_step(
        weights: Weights, cache: Cache, pairs: jax.Array, positions: jax.Array, controls: Controls, pages: Any
    ) -> tuple[Cache, jax.Array]:
        """Its cache lacks at most a text's last two tokens, so one kernel both catches up and drafts."""
        model, is_first = structure.unflatten(weights), positions[:, None] == 0
        tokens = jnp.where(is_first, pairs[:, 1:], pairs)
        with full_precision(model.dtype):
            logits, cache = model(tokens, jnp.maximum(positions - 1, 0), cache, pages)
        # With the noise that the main model will get at this position, the two tend to draw the same token.
        scores = scores_of(jnp.where(is_first, logits[:, 0], logits[:, 1]), controls, positions)
        return cache, jax.lax.top_k(scores, 2)[1]

    def propose(
        weights: Any, pools: Any, texts: jax.Array, lengths: jax.Array, controls: Controls, pages: Any
    ) -> tuple[Tree, Any]:
        def deepen(state: tuple[Cache, jax.Array], positions: jax.Array) -> tuple[Any, jax.Array]:
            cache, best = draft_step(weights[0], *state, positions, controls, pages)
            return (cache, jnp.stack([state[1][:, 1], best[:, 0]], 1)), best

        pairs = jnp.take_along_axis(
            texts, jnp.maximum(lengths[:, None] - np.array([2, 1], np.int32), 0), 1, mode="clip"
        )
        positions = lengths - 1 + jnp.arange(depth, dtype=jnp.int32)[:, None]
        (cache, _), best = jax.lax.scan(deepen, (pools[0], pairs), positions)
        tokens = jnp.concatenate([pairs[:, 1:], best[..., 0].T, best[..., 1].T], 1)[:, :size]
        return Tree(tokens, jnp.broadcast_to(ancestors_of(2 * list(range(depth)))[:size], tokens.shape)), [
            cache
        ]

    return propose
