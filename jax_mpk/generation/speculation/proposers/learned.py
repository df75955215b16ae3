"""Asks a draft that reads the model's hidden states: DFlash and DSpark, or EAGLE-3 and an MTP head.

Its keys and values follow from those states alone, so every step and every prefill stores them, and it never
has to catch up.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mpk.models import Span
from jax_mpk.models.caches import capacity_of

from ...runner.adapter import ModelAdapter
from ...sampling import Controls
from ...step import Layout, Weights, Wrapper, full_precision
from ..trees import HOPELESS, Tree, in_words, tree_span
from ..verification import Texts
from .base import Choices, Drafting, Proposer, likeliest
from .beam import Beam, beam_width, grow

_MOST_PASSES = 7  # of an autoregressive draft, each of which reads its weights and its head again
_WHOLE_BLOCK_ROWS = 128  # beyond these, a batch's blocks are cut to the depth of its trees


class _LearnedProposer(Proposer):
    def __init__(self, adapters: Sequence[ModelAdapter], as_kernel: Wrapper) -> None:
        self._draft, self.taps = adapters[1].model, adapters[1].model.taps

        @as_kernel
        def draft_step(function: Callable[..., Any], weights: list[Weights], *arguments: Any) -> Any:
            """Calls function(model, draft, *arguments)."""
            models = (each.structure.unflatten(own) for each, own in zip(adapters, weights, strict=True))
            with full_precision(adapters[1].dtype):
                return function(*models, *arguments)

        self._run = draft_step

    def commit(
        self,
        weights: list[Weights],
        held: Drafting,
        tapped: Any,
        following: jax.Array,
        slots: jax.Array,
        layout: Layout,
    ) -> Drafting:
        where = slots, Layout(pages=layout.pages, owners=layout.owners)
        pool, features = self._run(_store, weights, held.pool, tapped, following, *where)
        if held.memory is None:
            return Drafting(pool)
        count = (following >= 0).sum(-1, keepdims=True)
        latest = jnp.take_along_axis(features, jnp.maximum(count - 1, 0)[..., None], 1)[:, 0]
        return Drafting(pool, jnp.where(count > 0, latest.astype(held.memory.dtype), held.memory))


class BlockProposer(_LearnedProposer):
    """One pass gives the logits of every depth."""

    def depth(self, size: int) -> int:
        return int(min(self._draft.depth, size - 1))

    def slots(self, size: int) -> int:
        return int(max(size, self._draft.depth + 1))

    def passes(self, size: int) -> list[int]:
        return [self._draft.depth + 1]

    def propose(
        self, weights: list[Weights], held: Drafting, texts: Texts, controls: Controls, pages: Any, size: int
    ) -> tuple[Tree, Drafting]:
        depth, roots = self.depth(size), _last_tokens(texts)
        width, positions = beam_width(size, depth), texts.position[:, None] + np.arange(depth, dtype=np.int32)
        pool, logits = self._run(_block, weights, held.pool, roots, texts.position, pages, depth)
        has_transition = jax.eval_shape(lambda draft: draft.transition(roots), self._draft) is not None
        every = None if has_transition else self._run(_choose, weights, logits, positions, controls, width)

        def choices(level: Any, after: jax.Array) -> Any:
            def at_level(arrays: Any) -> Any:
                return jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, level, 1, 1), arrays)

            if every is not None:
                return at_level(every)
            return self._run(_choose, weights, *at_level((logits, positions)), controls, width, after)

        def expand(state: None, beam: Beam, level: jax.Array) -> tuple[None, Choices]:
            return state, choices(level + 1, beam.tokens)

        # On a GPU a loop's own copies take longer than a level that runs no kernel of ours.
        unroll = not has_transition and jax.default_backend() != "cpu"
        return grow(roots, choices(0, roots[:, None]), expand, None, depth, size, unroll)[0], Drafting(pool)


class AutoregressiveProposer(_LearnedProposer):
    """A pass for each depth. Its memory is the features of the token before the text's last."""

    def __init__(self, adapters: Sequence[ModelAdapter], as_kernel: Wrapper) -> None:
        super().__init__(adapters, as_kernel)
        self.memory = jax.ShapeDtypeStruct((self._draft.config.width,), adapters[1].dtype)

    def depth(self, size: int) -> int:
        return min(size // 2, _MOST_PASSES)

    def slots(self, size: int) -> int:
        return max(size, 1 + sum(self.passes(size)))

    def passes(self, size: int) -> list[int]:
        return [1] + [beam_width(size, self.depth(size))] * (self.depth(size) - 1)

    def propose(
        self, weights: list[Weights], held: Drafting, texts: Texts, controls: Controls, pages: Any, size: int
    ) -> tuple[Tree, Drafting]:
        depth, roots, remembers = self.depth(size), _last_tokens(texts), (held.memory != 0).any(-1)
        width = beam_width(size, depth)

        def expand(state: Any, beam: Beam, level: jax.Array) -> tuple[Any, Choices]:
            features = jnp.take_along_axis(state[1], beam.parents[..., None], 1)
            where = texts.position, pages, in_words(beam.ancestors), level, depth * width
            pool, features, logits = self._run(_advance, weights, state[0], features, beam.tokens, *where)
            positions = texts.position[:, None] + level + 1
            return (pool, features), self._run(_choose, weights, logits, positions, controls, width)

        # With nothing remembered, the first pass must not spoil the slot that prefill wrote.
        fed = held.memory[:, None], roots[:, None], texts.position - remembers
        pool, features, logits = self._run(_advance, weights, held.pool, *fed, pages)
        first = self._run(_choose, weights, logits, texts.position[:, None], controls, width)
        tree, (pool, _) = grow(roots, first, expand, (pool, jnp.repeat(features, width, 1)), depth, size)
        gains = tree.gains + jnp.where(remembers[:, None] | (np.arange(size) == 0), 0, HOPELESS)
        return tree._replace(gains=gains), held._replace(pool=pool)


def _last_tokens(texts: Texts) -> jax.Array:
    return jnp.take_along_axis(texts.tokens, texts.position[:, None], 1, mode="clip")[:, 0]


def _store(
    model: Any, draft: Any, pool: Any, tapped: Any, following: jax.Array, slots: jax.Array, layout: Layout
) -> tuple[Any, jax.Array]:
    span = layout.span(slots, capacity_of(pool, layout.pages), following.shape[1])
    features = draft.fuse(model, tapped)
    return draft.store(model, features, jnp.maximum(following, 0), span, pool), features


def _block(
    model: Any, draft: Any, pool: Any, roots: jax.Array, positions: jax.Array, pages: jax.Array, depth: int
) -> tuple[Any, jax.Array]:
    draft = draft if len(roots) * draft.depth <= _WHOLE_BLOCK_ROWS else draft.with_depth(depth)
    hidden, pool = draft(model, roots, positions, pool, pages)
    return pool, draft.logits(model, hidden[:, :depth])


def _advance(
    model: Any,
    draft: Any,
    pool: Any,
    features: jax.Array,
    tokens: jax.Array,
    slots: jax.Array,
    pages: jax.Array,
    ancestors: jax.Array | None = None,
    level: Any = 0,
    nodes: int = 1,
) -> tuple[Any, jax.Array, jax.Array]:
    """One token, or one level of a beam whose nodes fill so many slots."""
    span = Span.causal(slots, 1, capacity := capacity_of(pool, pages), pages)
    if ancestors is not None:
        span = tree_span(slots, ancestors, nodes, capacity, pages)
        span = span._replace(first_slots=slots + level * tokens.shape[1])
    features, hidden, pool = draft(model, features, tokens, span, pool)
    return pool, features, draft.logits(model, hidden)


def _choose(
    model: Any,
    draft: Any,
    logits: jax.Array,
    positions: Any,
    controls: Controls,
    count: int,
    after: Any = None,
) -> Choices:
    """A kernel of its own, so that the draft is compiled once, however its requests sample."""
    logits, size = logits if after is None else logits + draft.transition(after), logits.shape[-1]
    ids = None if size == model.vocabulary else draft.token_ids(jnp.arange(size, dtype=jnp.int32))
    positions = jnp.broadcast_to(positions, logits.shape[:2])
    return likeliest(logits, positions, controls, count, ids, model.vocabulary)
