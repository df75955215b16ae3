"""Trees of draft tokens: their masks, and which of their paths the model confirms."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_mpk.models import Span

_WORD = 32  # nodes that one int32 of a mask holds


class Tree(NamedTuple):
    """Nodes come after their parents. Node 0 is the root. A batch has a row for each request."""

    tokens: jax.Array  # [T]
    ancestors: jax.Array  # [T]: bit u is set if node u is this node, or lies between it and the root


def ancestor_words(parents: list[int]) -> np.ndarray:
    """[T, W], for a root followed by a node under each of these parents. Node u is in word u // 32."""
    size = len(parents) + 1
    is_ancestor = np.eye(size, size + -size % _WORD, dtype=bool)
    for node, parent in enumerate(parents, 1):
        is_ancestor[node] |= is_ancestor[parent]
    return np.packbits(is_ancestor, axis=1, bitorder="little").view("<i4")


def ancestors_of(parents: list[int]) -> np.ndarray:
    """The same for a Tree, whose masks fit one word."""
    return ancestor_words(parents).squeeze(1)


def depths_of(ancestors: Any) -> jax.Array:
    return jax.lax.population_count(ancestors) - 1


def tree_positions(first_slots: jax.Array, words: jax.Array) -> jax.Array:
    """[B, T], for trees with these ancestor words [B, T, W]."""
    return sum(map(jax.lax.population_count, jnp.unstack(words, axis=-1)), first_slots[:, None] - 1)


def tree_span(first_slots: jax.Array, words: jax.Array, capacity: int, pages: jax.Array | None) -> Span:
    """For such trees in consecutive slots. A node sees its ancestors, and all that precedes the tree."""
    node = jnp.arange(capacity, dtype=jnp.int32) - first_slots[:, None, None]
    word = words[..., :1]
    for number in range(1, words.shape[-1]):  # cheaper than a gather for each slot
        word = jnp.where(node < number * _WORD, word, words[..., number, None])
    is_ancestor = (node < words.shape[1]) & ((word >> (node & _WORD - 1)) & 1 == 1)
    return Span(first_slots, tree_positions(first_slots, words), (node < 0) | is_ancestor, pages)


def graft(known: jax.Array, root: jax.Array, drafted: Tree) -> Tree:
    """The chain known[:root], with a tree hung from its end, whose last nodes make room for it."""
    nodes = jnp.arange(len(known), dtype=jnp.int32)
    own = jnp.maximum(nodes - root, 0)
    below = drafted.ancestors[own] << root | (1 << root) - 1
    is_known = nodes < root
    return Tree(jnp.where(is_known, known, drafted.tokens[own]), jnp.where(is_known, (2 << nodes) - 1, below))


def confirmed_path(tree: Tree, chosen: jax.Array, root: jax.Array) -> jax.Array:
    """The ancestors of the deepest node to which the model's own choices [T] lead from node root."""
    nodes = jnp.arange(len(chosen), dtype=jnp.int32)
    parents = 31 - jax.lax.clz(tree.ancestors ^ 1 << nodes)
    is_right = (nodes <= root) | (tree.tokens == chosen[parents])
    wrong = jnp.where(is_right, 0, 1 << nodes).sum(dtype=jnp.int32)
    return tree.ancestors[jnp.where(tree.ancestors & wrong == 0, depths_of(tree.ancestors), -1).argmax()]
