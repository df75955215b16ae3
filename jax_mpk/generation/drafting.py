"""Guesses how a text goes on: by looking its end up in the text itself, or by asking a smaller model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mpk.models import Cache

from .sampling import Controls, scores_of
from .step import Weights, full_precision
from .trees import Tree, ancestors_of

LONGEST_MATCH = 8  # tokens; among matches as long as this, the latest wins


def chain_length(size: int, has_draft: bool) -> int:
    """The guesses on a tree's first and longest branch."""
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


def draft_function(structure: Any) -> Callable[..., tuple[Cache, jax.Array]]:
    """For a flattened draft model: gives its two best tokens after the one at a position.

    It is fed the token before that one too. After a step of the main model, its cache lacks at most these
    two, so one kernel both catches up and drafts.
    """

    def draft_step(
        weights: Weights, cache: Cache, pair: jax.Array, position: jax.Array, controls: Controls, pages: Any
    ) -> tuple[Cache, jax.Array]:
        model, first = structure.unflatten(weights), jnp.maximum(position - 1, 0)
        with full_precision(model.dtype):
            logits, cache = model(jnp.where(position == 0, pair[1], pair)[None], first[None], cache, pages)
        # With the noise that the main model will get at this position, the two tend to draw the same token.
        scores = scores_of(jnp.where(position == 0, logits[:, 0], logits[:, 1]), controls, position)
        return cache, jax.lax.top_k(scores[0], 2)[1]

    return draft_step


def ask(
    draft_step: Callable[[Cache, jax.Array, jax.Array], tuple[Cache, jax.Array]],
    cache: Cache,
    text: jax.Array,
    length: jax.Array,
    size: int,
) -> tuple[Tree, Cache]:
    """A chain of the draft model's best tokens, each with its runner-up beside it."""
    depth = chain_length(size, has_draft=True)

    def deepen(state: tuple[Cache, jax.Array], position: jax.Array) -> tuple[Any, jax.Array]:
        cache, best = draft_step(*state, position)
        return (cache, jnp.stack([state[1][1], best[0]])), best

    pair = text[jnp.maximum(length - np.array([2, 1], np.int32), 0)]
    (cache, _), best = jax.lax.scan(deepen, (cache, pair), length - 1 + jnp.arange(depth, dtype=jnp.int32))
    tokens = jnp.concatenate([pair[1:], best[:, 0], best[:, 1]])
    return Tree(tokens[:size], jnp.asarray(ancestors_of(2 * list(range(depth)))[:size])), cache
