"""Trees of draft tokens: their masks, and which of their paths the model confirms."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_mpk.models import Span

_WORD = 32  # nodes that one int32 of a mask holds
HOPELESS = -1e3  # the gain of a node that is not worth a row


class Tree(NamedTuple):
    """Node 0 is the root, and likelier nodes come first. So the first few nodes are a tree too.

    A batch has a row for each request.
    """

    tokens: Any  # [T]
    ancestors: Any  # [T, T]: whether node u is node t, or lies between it and the root
    gains: Any  # [T], never rising: the log of each node's chance to be accepted


def ancestors_of(parents: list[int]) -> np.ndarray:
    """[T, T], for a root followed by a node under each of these parents."""
    ancestors = np.eye(len(parents) + 1, dtype=bool)
    for node, parent in enumerate(parents, 1):
        ancestors[node] |= ancestors[parent]
    return ancestors


def in_words(mask: Any) -> Any:
    """A mask [..., T] as a kernel takes it, [..., W]: node u is a bit of word u // 32."""
    nodes = np.arange(mask.shape[-1])
    bits = (np.int32(1) << (nodes % _WORD).astype(np.int32))[:, None]
    return (mask[..., None] * bits * (nodes[:, None] // _WORD == nodes[::_WORD] // _WORD)).sum(-2, np.int32)


def depths_of(ancestors: jax.Array) -> jax.Array:
    return ancestors.sum(-1, dtype=jnp.int32) - 1


def parents_of(ancestors: jax.Array) -> jax.Array:
    nodes = jnp.arange(ancestors.shape[-1], dtype=jnp.int32)
    return jnp.where(ancestors & (nodes < nodes[:, None]), nodes, 0).max(-1)


def _has_bit(words: jax.Array, node: jax.Array) -> jax.Array:
    word = words[..., :1]
    for number in range(1, words.shape[-1]):  # cheaper than a gather for each slot
        word = jnp.where(node < number * _WORD, word, words[..., number, None])
    return (word >> (node & _WORD - 1)) & 1 == 1


def tree_span(first_slots: jax.Array, words: jax.Array, size: int, capacity: int, pages: Any) -> Span:
    """For nodes with these ancestors [B, T, W], of trees that fill so many consecutive slots.

    A node sees its ancestors, and all that precedes the tree.
    """
    node = jnp.arange(capacity, dtype=jnp.int32) - first_slots[:, None, None]
    positions = sum(map(jax.lax.population_count, jnp.unstack(words, axis=-1)), first_slots[:, None] - 1)
    span = Span(first_slots, positions, (node < 0) | (node < size) & _has_bit(words, node), pages)
    return span._replace(ancestors=_has_bit(words, jnp.arange(size, dtype=jnp.int32)))


def hidden_words(ancestors: jax.Array, nodes: jax.Array) -> jax.Array:
    """What `Span.ragged` takes, for rows that hold these nodes [N], with these ancestors [N, T]."""
    earlier = nodes[:, None] - jnp.arange(ancestors.shape[-1], dtype=jnp.int32)
    return in_words((earlier >= 0) & ~jnp.take_along_axis(ancestors, jnp.maximum(earlier, 0), 1))


def graft(known: jax.Array, root: jax.Array, drafted: Tree) -> Tree:
    """The chain known[:root], with a tree hung from its end, whose last nodes make room for it."""
    nodes = jnp.arange(len(known), dtype=jnp.int32)
    own, is_known = jnp.maximum(nodes - root, 0), nodes < root
    return Tree(
        jnp.where(is_known, known, drafted.tokens[own]),
        (nodes <= nodes[:, None]) & (is_known | drafted.ancestors[own[:, None], own]),
        drafted.gains[own],
    )


def confirmed_path(tree: Tree, chosen: jax.Array, root: jax.Array, count: jax.Array) -> jax.Array:
    """Which nodes lead to the deepest that the model's own choices [T] reach, among the first so many."""
    nodes = jnp.arange(len(chosen), dtype=jnp.int32)
    is_right = ((nodes <= root) | (tree.tokens == chosen[parents_of(tree.ancestors)])) & (nodes < count)
    is_reached = (is_right | ~tree.ancestors).all(-1)
    return tree.ancestors[jnp.where(is_reached, depths_of(tree.ancestors), -1).argmax()]
