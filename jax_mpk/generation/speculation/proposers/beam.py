"""Grows the likeliest tree from a draft's probabilities: a beam search, of which the best nodes are kept."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..trees import Tree
from .base import Choices


class Beam(NamedTuple):
    """The likeliest nodes of one depth, [B, width]. All depths' nodes are numbered together, in order."""

    tokens: jax.Array
    gains: jax.Array
    parents: jax.Array  # in the beam before
    ancestors: jax.Array  # [B, width, depth * width]


# For a state, a beam and its number: the new state, and what may follow each node, [B, width or 1, width].
Expand = Callable[[Any, Beam, jax.Array], tuple[Any, Choices]]


def beam_width(size: int, depth: int) -> int:
    """Enough to fill the tree, and for most of its widest level."""
    return max(size // 3, -(-(size - 1) // depth))


def grow(
    roots: jax.Array, first: Choices, expand: Expand, state: Any, depth: int, size: int, unroll: bool = False
) -> tuple[Tree, Any]:
    """The trees under these tokens [B], after which the first choices [B, 1, width] follow."""
    batch, _, width = first.tokens.shape
    rows, numbers = np.arange(batch)[:, None], np.arange(depth * width)

    def own_bits(level: Any) -> jax.Array:
        return jnp.broadcast_to(
            numbers == level * width + np.arange(width)[:, None], (batch, width, len(numbers))
        )

    def deepen(carried: tuple[Any, Beam], level: jax.Array) -> tuple[Any, Beam]:
        state, beam = carried
        state, choices = expand(state, beam, level)
        gains, best = jax.lax.top_k((beam.gains[..., None] + choices.logprobs).reshape(batch, -1), width)
        parents = best // width
        tokens = choices.tokens.at[rows, parents, best % width].get(mode="clip")
        beam = Beam(tokens, gains, parents, beam.ancestors[rows, parents] | own_bits(level + 1))
        return (state, beam), beam

    top = Beam(first.tokens[:, 0], first.logprobs[:, 0], jnp.zeros((batch, width), jnp.int32), own_bits(0))
    levels = jnp.arange(depth - 1, dtype=jnp.int32)
    (state, _), below = jax.lax.scan(deepen, (state, top), levels, unroll=unroll)
    every = jax.tree.map(lambda one, more: jnp.concatenate([one, *more], 1), top, below)
    gains, kept = jax.lax.top_k(every.gains, size - 1)
    ancestors = every.ancestors[rows[..., None], kept[..., None], kept[:, None]]
    ancestors = jnp.pad(ancestors, ((0, 0), (1, 0), (1, 0))) | (np.arange(size) == 0)
    tokens = jnp.concatenate([roots[:, None], every.tokens[rows, kept]], 1)
    return Tree(tokens, ancestors, jnp.pad(gains, ((0, 0), (1, 0)))), state
