"""Trees of guessed tokens: their masks, and which of their paths the model confirms."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_mpk.models import Span

MAX_TREE_SIZE = 16


class Tree(NamedTuple):
    """Nodes come after their parents. Node 0 is the root."""

    tokens: jax.Array  # [T]
    ancestors: jax.Array  # [T]: bit u is set if node u is this node, or lies between it and the root


def ancestors_of(parents: list[int]) -> np.ndarray:
    """For a root, followed by a node under each of these parents."""
    ancestors = [1]
    for node, parent in enumerate(parents, 1):
        ancestors.append(ancestors[parent] | 1 << node)
    return np.array(ancestors, np.int32)


def depths_of(ancestors: Any) -> jax.Array:
    return jax.lax.population_count(ancestors) - 1


def tree_span(first_slots: jax.Array, ancestors: jax.Array, capacity: int, pages: jax.Array | None) -> Span:
    """For trees [B, T] in consecutive slots. A node sees its ancestors, and all that precedes the tree."""
    node = jnp.arange(capacity, dtype=jnp.int32) - first_slots[:, None, None]
    is_ancestor = (ancestors[..., None] >> node.clip(0, MAX_TREE_SIZE)) & 1 == 1
    return Span(first_slots, first_slots[:, None] + depths_of(ancestors), (node < 0) | is_ancestor, pages)


def graft(known: jax.Array, root: jax.Array, guesses: Tree) -> Tree:
    """The chain known[:root], with guesses hung from its end. The last guesses make room for it."""
    nodes = jnp.arange(len(known), dtype=jnp.int32)
    own = jnp.maximum(nodes - root, 0)
    below = guesses.ancestors[own] << root | (1 << root) - 1
    is_known = nodes < root
    return Tree(jnp.where(is_known, known, guesses.tokens[own]), jnp.where(is_known, (2 << nodes) - 1, below))


def confirmed_path(tree: Tree, chosen: jax.Array, root: jax.Array) -> jax.Array:
    """The ancestors of the deepest node to which the model's own choices [T] lead from node root."""
    nodes = jnp.arange(len(chosen), dtype=jnp.int32)
    parents = 31 - jax.lax.clz(tree.ancestors ^ 1 << nodes)
    is_right = (nodes <= root) | (tree.tokens == chosen[parents])
    wrong = jnp.where(is_right, 0, 1 << nodes).sum(dtype=jnp.int32)
    return tree.ancestors[jnp.where(tree.ancestors & wrong == 0, depths_of(tree.ancestors), -1).argmax()]
