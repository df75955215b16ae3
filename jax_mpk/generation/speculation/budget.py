"""Shares a step's rows among the requests' trees, by what each node is likely to gain."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_LEAST_NODES = 4  # that one request may get in a large batch


class TreeShape(NamedTuple):
    nodes: int  # the most in one request's tree
    rows: int  # of the step. With fewer than all the trees have nodes, they are ragged


class NodeBudget(NamedTuple):
    tree_size: int
    rows: int  # that a step may take, or two for each request if that is more
    largest_batch: int  # that speculates
    is_even: bool = False  # recurrent layers need as many rows for each request

    def shape_for(self, batch: int) -> TreeShape | None:
        if batch > self.largest_batch:
            return None
        rows = min(batch * self.tree_size, max(self.rows, 2 * batch))
        nodes = (
            rows // batch if self.is_even else min(self.tree_size, max(3 * rows // (2 * batch), _LEAST_NODES))
        )
        return TreeShape(nodes, min(rows, batch * nodes))


class Rows(NamedTuple):
    """Where the trees' nodes lie in a step. A request has its tree's first few, side by side."""

    counts: Any  # [B]: of each request's nodes that count
    offsets: Any  # [B]: its first row
    owners: Any  # [N]: each row's request, or B for padding
    nodes: Any  # [N]

    def of_owners(self, by_request: Any) -> Any:
        return jax.tree.map(lambda array: jnp.take(array, self.owners, 0, mode="clip"), by_request)

    def of_nodes(self, by_node: jax.Array) -> jax.Array:
        return by_node.at[self.owners, self.nodes].get(mode="clip")

    def by_node(self, by_row: Any, nodes: Any) -> Any:
        """For these nodes [B or 1, M] of each request."""
        rows = self.offsets[:, None] + nodes
        return jax.tree.map(lambda array: jnp.take(array, rows, 0, mode="clip"), by_row)


def share_rows(gains: jax.Array, wanted: jax.Array, rows: int) -> Rows:
    """For trees with these gains [B, T], of which only the first so many [B] are wanted."""
    (batch, size), row = gains.shape, np.arange(rows, dtype=np.int32)
    if rows == batch * size:
        return Rows(jnp.minimum(wanted, size), row[::size], row // size, row % size)
    nodes = np.arange(size)
    is_wanted = nodes < wanted[:, None]
    # Each request needs its first row, and must not starve the others of theirs.
    merits = jnp.where(is_wanted, jnp.where(nodes == 0, jnp.inf, gains), -jnp.inf)
    best = jax.lax.top_k(merits.ravel(), rows)[1]
    won = (best // size == np.arange(batch)[:, None]).sum(-1, dtype=jnp.int32)
    counts = jnp.minimum(won, wanted)
    ends = jnp.cumsum(counts)
    owners = (row[:, None] >= ends).sum(-1, dtype=jnp.int32)
    offsets = ends - counts
    return Rows(counts, offsets, owners, row - jnp.take(offsets, owners, mode="clip"))
