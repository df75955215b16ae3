"""Asks a draft that reads the model's hidden states: DFlash and DSpark, or EAGLE-3 and an MTP head.

Its keys and values follow from those states alone, so every step and every prefill stores them, and it never
has to catch up.
"""

from __future__ import annotations

from collections.abc import Sequence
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


class _LearnedProposer(Proposer):
    def __init__(self, adapters: Sequence[ModelAdapter], as_kernel: Wrapper) -> None:
        super().__init__(adapters, as_kernel)
        self._draft = adapters[1].model
        self.taps = tuple(self._draft.taps)

    def commit(
        self,
        weights: list[Weights],
        held: Drafting,
        tapped: Any,
        following: jax.Array,
        slots: jax.Array,
        layout: Layout,
    ) -> Drafting:
        stored = jnp.maximum(following, 0), slots, Layout(pages=layout.pages, owners=layout.owners)
        pool, features = self._run(self._store, weights, held.pool, tapped, *stored)
        if held.memory is None:
            return Drafting(pool)
        count = (following >= 0).sum(-1, keepdims=True)
        latest = jnp.take_along_axis(features, jnp.maximum(count - 1, 0)[..., None], 1)[:, 0]
        return Drafting(pool, jnp.where(count > 0, latest.astype(held.memory.dtype), held.memory))

    def _store(
        self,
        model: Any,
        draft: Any,
        pool: Any,
        tapped: Any,
        following: jax.Array,
        slots: jax.Array,
        layout: Layout,
    ) -> tuple[Any, Any]:
        span = layout.span(slots, capacity_of(pool, layout.pages), following.shape[1])
        features = draft.fuse(model, tapped)
        return draft.store(model, features, following, span, pool), features if self.memory else None

    def _run(self, function: Any, weights: list[Weights], *arguments: Any) -> Any:
        """Calls function(model, draft, *arguments) as one kernel."""

        def draft_step(weights: list[Weights], *arguments: Any) -> Any:
            models = (
                each.structure.unflatten(own) for each, own in zip(self._adapters, weights, strict=True)
            )
            with full_precision(self._adapters[1].dtype):
                return function(*models, *arguments)

        return self._as_kernel(draft_step)(weights, *arguments)

    def _likeliest(
        self,
        weights: list[Weights],
        logits: jax.Array,
        positions: Any,
        controls: Controls,
        count: int,
        after: Any = None,
    ) -> Choices:
        """A kernel of its own, so that the draft is compiled once, however its requests sample."""

        def choose(
            model: Any, draft: Any, logits: jax.Array, positions: Any, controls: Controls, after: Any
        ) -> Any:
            logits = logits if after is None else logits + draft.transition(after)
            size = logits.shape[-1]
            ids = None if size == model.vocabulary else draft.token_ids(jnp.arange(size, dtype=jnp.int32))
            positions = jnp.broadcast_to(positions, logits.shape[:2])
            return likeliest(logits, positions, controls, count, ids, model.vocabulary)

        return Choices(*self._run(choose, weights, logits, positions, controls, after))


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

        def block(model: Any, draft: Any, *arguments: Any) -> tuple[Any, jax.Array]:
            hidden, pool = draft(model, *arguments)
            return pool, draft.logits(model, hidden[:, :depth])

        pool, logits = self._run(block, weights, roots, texts.position, held.pool, pages)
        has_transition = jax.eval_shape(lambda draft: draft.transition(roots), self._draft) is not None
        every = None if has_transition else self._likeliest(weights, logits, positions, controls, width)

        def choices(level: Any, after: jax.Array) -> Choices:
            def at_level(arrays: Any) -> Any:
                return jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, level, 1, 1), arrays)

            if every is not None:
                return Choices(*at_level(every))
            return self._likeliest(weights, at_level(logits), at_level(positions), controls, width, after)

        def expand(state: None, beam: Beam, level: jax.Array) -> tuple[None, Choices]:
            return state, choices(level + 1, beam.tokens)

        first = Choices(*(array[:, 0] for array in choices(0, roots[:, None])))
        return grow(roots, first, expand, None, depth, size)[0], Drafting(pool)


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
        depth, roots, capacity = self.depth(size), _last_tokens(texts), capacity_of(held.pool, pages)
        width, remembers = beam_width(size, depth), (held.memory != 0).any(-1)

        def one_pass(pool: Any, features: Any, tokens: Any, slots: Any, words: Any, level: Any) -> Any:
            def advance(model: Any, draft: Any, pool: Any, features: Any, tokens: Any, *where: Any) -> Any:
                slots, words, first_slots, pages = where
                span = Span.causal(slots, 1, capacity, pages)
                if words is not None:
                    span = tree_span(slots, words, (depth - 1) * width, capacity, pages)
                features, hidden, pool = draft(
                    model, features, tokens, span._replace(first_slots=first_slots), pool
                )
                return pool, features, draft.logits(model, hidden)

            first_slots = slots if words is None else slots + level * width
            pool, features, logits = self._run(
                advance, weights, pool, features, tokens, slots, words, first_slots, pages
            )
            positions = texts.position[:, None] + level + 1
            return pool, features, self._likeliest(weights, logits, positions, controls, width)

        def expand(state: Any, beam: Beam, level: jax.Array) -> tuple[Any, Choices]:
            features = jnp.take_along_axis(state[1], beam.parents[..., None], 1)
            words = in_words(beam.ancestors)
            *state, choices = one_pass(state[0], features, beam.tokens, texts.position, words, level)
            return tuple(state), choices

        # With nothing remembered, the first pass must not spoil the slot that prefill wrote.
        slots = texts.position - remembers
        pool, features, first = one_pass(held.pool, held.memory[:, None], roots[:, None], slots, None, -1)
        first = Choices(*(array[:, 0] for array in first))
        tree, (pool, _) = grow(roots, first, expand, (pool, jnp.repeat(features, width, 1)), depth, size)
        gains = tree.gains + jnp.where(remembers[:, None] | (np.arange(size) == 0), 0, HOPELESS)
        return tree._replace(gains=gains), held._replace(pool=pool)


def _last_tokens(texts: Texts) -> jax.Array:
    return jnp.take_along_axis(texts.tokens, texts.position[:, None], 1, mode="clip")[:, 0]
