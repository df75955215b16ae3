"""Verifies trees of draft tokens in one step, and accepts the paths that were right.

The model chooses a token after every node, exactly as plain decoding would at that position, and a draft
token counts only if it equals that choice. So drafts change the speed, and never the text.

Nothing in the KV cache is moved. Accepted tokens that lie in the wrong slots are fed again, at the top of the
next tree. Recurrent state takes in only the nodes that are known to be right, so there every accepted token
is fed again. With the text `a b c`, of which `a` is computed, and draft tokens x, y and z:

    b - c - x - z      root = 1     If the model chooses y after c, and then w, the text is `a b c y w`.
          \\ y                      y lies in x's neighbour's slot, so the next tree begins `y - w`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..sampling import Controls
from ..sampling.bans import banned_tokens
from ..sampling.logprobs import LogprobArrays
from ..sampling.penalties import counted
from ..served import Served
from ..step import Extras, Layout
from .budget import Rows, share_rows
from .trees import Tree, confirmed_path, depths_of, graft, hidden_words, in_words, parents_of

NOTHING = -2  # fills the rest of a step's row of new tokens


class Texts(NamedTuple):
    """For one request, or with a row for each."""

    tokens: Any  # [capacity]: the prompt and what has been accepted, then junk
    position: Any  # of the last of them
    computed: Any  # how many lie in their own slots of the model's cache

    @property
    def root(self) -> Any:
        """The last token's node, after those that are fed again."""
        return self.position - self.computed


class Accepted(NamedTuple):
    """What a step added to each text, [B, M, ...], and what the model gave on the way to each token."""

    tokens: Any
    logprobs: LogprobArrays | None
    tapped: Any


class Proposal(NamedTuple):
    """The trees that a step verifies, each under the tokens that are fed again."""

    trees: Tree
    rows: Rows

    def for_host(self, texts: Texts) -> jax.Array:
        """For each request: its first row, its nodes that count, its root, their tokens and their parents."""
        header = jnp.stack([self.rows.offsets, self.rows.counts, texts.root], 1)
        return jnp.concatenate([header, self.trees.tokens, parents_of(self.trees.ancestors)], 1)


class Verifier(NamedTuple):
    model: Served
    rows: int
    most_tokens: int
    is_recurrent: bool

    def proposal(self, texts: Texts, drafted: Tree, allowed: jax.Array) -> Proposal:
        """Each request may verify so many drafted nodes. A whole tree must fit after its last position."""
        trees = jax.vmap(_grafted)(texts, drafted)
        return Proposal(
            trees, share_rows(trees.gains, jnp.where(allowed > 0, texts.root + allowed, 0), self.rows)
        )

    def arguments(
        self, texts: Texts, proposal: Proposal, controls: Controls, layout: Layout
    ) -> tuple[jax.Array, jax.Array, Controls, Layout]:
        """What the model's step takes, after its weights and its cache."""
        trees, rows = proposal
        if self.rows == trees.tokens.size:
            fed = trees.tokens, texts.computed
            own = layout._replace(ancestors=in_words(trees.ancestors), kept=_known(texts, rows))
        else:
            fed = rows.of_nodes(trees.tokens), rows.of_owners(texts.computed) + rows.nodes
            own = layout._replace(
                owners=rows.owners, hidden=hidden_words(rows.of_nodes(trees.ancestors), rows.nodes)
            )
        return *fed, self._by_row(controls, texts, trees, rows), own._replace(last_positions=None)

    def accept(
        self, texts: Texts, proposal: Proposal, chosen: jax.Array, extras: Extras, last_positions: jax.Array
    ) -> tuple[Texts, Accepted]:
        trees, rows = proposal
        chosen = rows.by_node(chosen.ravel(), jnp.arange(trees.tokens.shape[1]))
        paths = jax.vmap(confirmed_path)(trees, chosen, texts.root, rows.counts)
        in_place = _known(texts, rows) if self.is_recurrent else jnp.cumprod(paths, 1).sum(1, dtype=jnp.int32)
        texts, nodes, new = jax.vmap(self._accept)(texts, paths, chosen, last_positions, in_place)
        return texts, Accepted(new, *rows.by_node((extras.logprobs, extras.tapped), nodes))

    def _accept(
        self, text: Texts, path: jax.Array, chosen: jax.Array, last: jax.Array, in_place: jax.Array
    ) -> tuple[Texts, jax.Array, jax.Array]:
        """Appends the model's choice after each node of the path, from the text's last token on."""
        places = jnp.arange(self.most_tokens, dtype=jnp.int32)
        is_at = path & (jnp.cumsum(path) - 1 - text.root == places[:, None])
        nodes, is_new = is_at.argmax(-1), is_at.any(-1) & (text.position + places < last)
        new = jnp.where(is_new, chosen[nodes], NOTHING)
        reached = text.position + is_new.sum(dtype=jnp.int32)
        tokens = jax.lax.dynamic_update_slice_in_dim(text.tokens, new, text.position + 1, 0)
        return Texts(tokens, reached, jnp.minimum(text.computed + in_place, reached)), nodes, new

    def _by_row(self, controls: Controls, texts: Texts, trees: Tree, rows: Rows) -> Controls:
        """Penalties and bans count the draft tokens that lead to each row."""
        own: Controls = rows.of_owners(controls._replace(counts=None))
        ancestors, (tokens, text) = rows.of_nodes(trees.ancestors), rows.of_owners((trees.tokens, texts))
        nodes, every = jnp.arange(tokens.shape[1]), jnp.arange(self.rows, dtype=jnp.int32)
        if controls.counts is not None:
            drafted = jnp.where(ancestors & (nodes > text.root[:, None]), tokens, NOTHING)
            counts = counted(jnp.take(controls.counts, own.request_slots, 0, mode="clip"), every, drafted)
            own = own._replace(counts=counts, request_slots=every)
        if own.prompt_lengths is not None:
            places = jnp.where(ancestors, text.computed[:, None] + jnp.cumsum(ancestors, 1) - 1, 2**30)
            written = text.tokens.at[every[:, None], places].set(tokens, mode="drop")
            positions = text.computed + depths_of(ancestors)
            own = own._replace(banned=banned_tokens(self.model, written, positions, own.prompt_lengths))
        return own


def _grafted(text: Texts, drafted: Tree) -> Tree:
    return graft(
        jax.lax.dynamic_slice_in_dim(text.tokens, text.computed, len(drafted.tokens)), text.root, drafted
    )


def _known(texts: Texts, rows: Rows) -> jax.Array:
    return jnp.minimum(texts.root + 1, rows.counts)
