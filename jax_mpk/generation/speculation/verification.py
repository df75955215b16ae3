"""Verifies a tree of draft tokens in one step, and accepts the path that was right.

The model chooses a token after every node, exactly as plain decoding would at that position, and a draft
token counts only if it equals that choice. So drafts change the speed, and never the text.

Nothing in the KV cache is moved. Where the right path leaves the tree's first branch, its tokens lie in the
wrong slots, so they are fed again at the top of the next tree.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_mpk.models import Cache

from ..sampling import Controls
from ..sampling.bans import banned_tokens, bans_of
from ..served import Served
from ..step import Layout, Step, Weights, step_function
from .trees import Tree, confirmed_path, depths_of, graft

NOTHING = -2  # fills the rest of a step's row of new tokens


class Texts(NamedTuple):
    """For one request, or with a row for each."""

    tokens: Any  # [capacity]: the prompt and what has been accepted, then junk
    position: Any  # of the last of them
    computed: Any  # how many lie in their own slots of the model's cache


def verify_function(structure: Any) -> Step:
    """For a flattened model: gives the new cache and texts, and the tokens [B, T] that were added to them.

    Accepting is part of the step, since under XLA each small piece of it would be a launch. A whole tree
    must fit after each last position.
    """
    step = step_function(structure)

    def grafted(text: Texts, drafted: Tree) -> Tree:
        known = jax.lax.dynamic_slice_in_dim(text.tokens, text.computed, len(drafted.tokens))
        return graft(known, text.position - text.computed, drafted)

    def verify_step(
        weights: Weights, cache: Cache, texts: Texts, drafted: Tree, controls: Controls, layout: Layout
    ) -> tuple[Cache, Texts, jax.Array]:
        trees = jax.vmap(grafted)(texts, drafted)
        layout = layout._replace(ancestors=trees.ancestors[..., None])
        cache, chosen, _ = step(weights, cache, trees.tokens, texts.computed, controls, layout)
        return cache, *jax.vmap(_accept)(texts, trees, chosen, layout.last_positions)

    return verify_step


def _accept(text: Texts, tree: Tree, chosen: jax.Array, last: jax.Array) -> tuple[Texts, jax.Array]:
    """Appends the model's choice after each node of the right path, from the text's last token on."""
    tokens, position, computed = text
    nodes, path = jnp.arange(len(chosen), dtype=jnp.int32), confirmed_path(tree, chosen, position - computed)
    places = computed + depths_of(tree.ancestors) - position
    is_at = ((path >> nodes) & 1 == 1) & (places == nodes[:, None]) & (position + places < last)
    new = jnp.where(is_at, chosen, NOTHING).max(-1)
    reached = position + (new != NOTHING).sum(dtype=jnp.int32)
    in_place = jax.lax.population_count(path & ~(path + 1))  # the path's unbroken run of nodes from 0
    tokens = jax.lax.dynamic_update_slice_in_dim(tokens, new, position + 1, 0)
    return Texts(tokens, reached, jnp.minimum(computed + in_place, reached)), new


def banned_in_trees(model: Served, texts: Texts, drafted: Tree, prompt_lengths: Any) -> Any:
    """The mask [B, T or 1, V] that follows each node that a step feeds, or None for no bans."""

    def banned_in_tree(text: Texts, tree: Tree, prompt_length: jax.Array) -> jax.Array:
        nodes, depths = jnp.arange(len(tree.tokens), dtype=jnp.int32), depths_of(tree.ancestors)
        is_on_path = ((tree.ancestors[:, None] >> nodes) & 1 == 1)[:, None] & (depths == nodes[:, None])
        paths = jnp.where(is_on_path, tree.tokens, 0).sum(-1, dtype=text.tokens.dtype)
        write = jax.vmap(
            lambda path: jax.lax.dynamic_update_slice_in_dim(text.tokens, path, text.position, 0)
        )
        banned = banned_tokens(model, write(paths), text.position + depths, prompt_length)
        # The tree will follow the tokens that are fed again.
        return banned[jnp.maximum(nodes - (text.position - text.computed), 0)] if len(banned) > 1 else banned

    return jax.vmap(banned_in_tree)(texts, drafted, prompt_lengths) if bans_of(model) else None
