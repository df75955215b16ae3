"""Trains a block draft on many anchors of each text in one pass, and measures its acceptance."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_mpk.models import Span
from jax_mpk.models.drafts.dflash import DFlash

from .corpus import Text
from .student import Constants, Parameters, Student
from .teacher import Batch

_PEAK_RATE, _WEIGHT_DECAY = 0.01, 0.05
_WARM_UP_STEPS, _DECAY_SHARE = 30, 0.7
_LEAST_REACH = 0.5  # what a slot that the draft gets wrong leaves of the next one's weight in the loss


class State(NamedTuple):
    parameters: Parameters
    optimiser: Any


def block_logits(draft: DFlash, tokens: jax.Array, tapped: jax.Array, anchors: jax.Array) -> jax.Array:
    """For texts [B, L] and the positions [B, A] of anchors, logits [B, A, depth, V] as if each were alone.

    The blocks lie after the text in one cache, and each sees itself and the context before its anchor:

        slots     0 1 2 3 4 5 | a a a | b b b
        anchor 2  x x . . . . | x x x | . . .
        anchor 5  x x x x x . | . . . | x x x
    """
    config, (rows, length), size = draft.config, tokens.shape, draft.config.block_size
    assert config.anchored_window is not None
    blocks = np.arange(anchors.shape[1] * size) // size
    capacity, starts = length + len(blocks), jnp.zeros(rows, jnp.int32)
    features, cache = draft.fuse(None, [tapped]), draft.empty_cache(rows, capacity)
    cache = draft.store(None, features, tokens, Span.causal(starts, length, capacity), cache)

    positions = anchors[..., None] + jnp.arange(size)
    back = jnp.repeat(anchors, size, 1)[..., None] - jnp.arange(length)
    own = jnp.broadcast_to(blocks[:, None] == blocks, (rows, len(blocks), len(blocks)))
    visible = jnp.concatenate([(back > 0) & (back <= config.anchored_window), own], -1)
    span = Span(starts + length, positions.reshape(rows, -1), visible)
    spans = {kind: span.seen_by(replace(kind, window=None)) for kind in set(draft.kinds)}
    hidden, _ = draft.run_blocks(None, _at(tokens, anchors), spans, cache)
    bias = draft.transition(_at(tokens, positions))
    assert bias is not None
    return draft.logits(None, hidden) + bias


def _at(values: jax.Array, positions: jax.Array) -> jax.Array:
    """values [B, L, ...] at each row's own positions."""
    return jax.vmap(lambda row, at: jnp.take(row, at, axis=0, mode="clip"))(values, positions)


class Distiller:
    def __init__(self, student: Student, anchors: int) -> None:
        self._student, self._anchors = student, anchors
        # Muon learns much more than Adam from a few minutes, but is only for the layers' matrices.
        kinds = {
            "muon": optax.contrib.muon(1.0, weight_decay=_WEIGHT_DECAY),
            "adam": optax.adam(1.0, b2=0.99),
        }
        by_kind = optax.partition(kinds, Parameters("muon", "adam"))
        self._optimiser = optax.chain(optax.clip_by_global_norm(1.0), by_kind)
        # Nothing is donated, so that a state is there to be saved whenever an interruption comes.
        self._step, self._hits = jax.jit(self._take_step), jax.jit(self._find_hits)

    def initial(self, parameters: Parameters) -> State:
        return State(parameters, jax.jit(self._optimiser.init)(parameters))

    def step(
        self, state: State, constants: Constants, batch: Batch, steps: int, progress: float, seed: int
    ) -> tuple[State, jax.Array]:
        """One update after so many others, and its loss. `progress` goes from 0 to 1 in a whole training."""
        rate = _PEAK_RATE * min((steps + 1) / _WARM_UP_STEPS, 1) * min((1 - progress) / _DECAY_SHARE, 1)
        draws = np.random.default_rng([seed, steps]).random(
            (len(batch.tokens), 1 + self._anchors), np.float32
        )
        return self._step(state, constants, batch, draws, np.float32(rate))

    def tokens_per_round(
        self, state: State, constants: Constants, batch: Batch, texts: Sequence[Text]
    ) -> float:
        """What a greedy chain would keep of greedy texts, with the token that each round gives anyway.

        Up to its first miss a chain's tokens are the text's own, so all anchors can be tried beforehand.
        """
        firsts = range(0, max(len(text.tokens) for text in texts), self._anchors)
        hits = np.concatenate([self._hits(state.parameters, constants, batch, first) for first in firsts], 1)
        rounds = 0
        for text, accepted in zip(texts, hits.cumprod(-1).sum(-1), strict=False):
            anchor = text.prompt_length - 1
            while anchor < len(text.tokens) - 1:
                anchor, rounds = anchor + 1 + accepted[anchor], rounds + 1
        return sum(len(text.answer) for text in texts) / rounds if rounds else 1.0

    def _find_hits(self, parameters: Parameters, constants: Constants, batch: Batch, first: int) -> jax.Array:
        draft = self._student.draft(parameters, constants)
        anchors = jnp.broadcast_to(first + jnp.arange(self._anchors), (len(batch.tokens), self._anchors))
        drafted = draft.token_ids(block_logits(draft, batch.tokens, batch.tapped, anchors).argmax(-1))
        return drafted == _at(batch.tokens, anchors[..., None] + 1 + jnp.arange(draft.depth))

    def _take_step(
        self, state: State, constants: Constants, batch: Batch, draws: jax.Array, rate: jax.Array
    ) -> tuple[State, jax.Array]:
        loss, gradients = jax.value_and_grad(self._loss)(state.parameters, constants, *_drawn(batch, draws))
        updates, optimiser = self._optimiser.update(gradients, state.optimiser, state.parameters)
        return State(
            jax.tree.map(lambda old, update: old + rate * update, state.parameters, updates), optimiser
        ), loss

    def _loss(
        self, parameters: Parameters, constants: Constants, batch: Batch, anchors: jax.Array
    ) -> jax.Array:
        """The cross-entropy with the target's distribution, weighted by a round's chance to get so far."""
        draft = self._student.draft(parameters, constants)
        logits = block_logits(draft, batch.tokens, batch.tapped, anchors)
        positions = anchors[..., None] + jnp.arange(draft.depth)
        rows = constants.rows[_at(batch.likeliest, positions)]
        shares = jnp.where(rows >= 0, _at(batch.shares, positions), 0)
        total = jax.nn.logsumexp(logits.astype(jnp.float32), -1, keepdims=True)
        logprobs = jnp.take_along_axis(logits, rows.clip(0), -1, mode="clip") - total

        agreement = jax.lax.stop_gradient(jnp.minimum(shares, jnp.exp(logprobs)).sum(-1))
        kept = _LEAST_REACH + (1 - _LEAST_REACH) * agreement
        weights = jnp.cumprod(kept, -1) / kept * (positions < batch.lengths[:, None, None])
        return -(weights * (shares * logprobs).sum(-1)).sum() / weights.sum()


def _drawn(batch: Batch, draws: jax.Array) -> tuple[Batch, jax.Array]:
    """Texts in proportion to their answers, and anchors [B, A] spread over each, from uniform draws."""

    def spread(draws: jax.Array) -> jax.Array:
        return (jnp.arange(draws.shape[-1]) + draws) / draws.shape[-1]

    ends = jnp.cumsum(batch.lengths - batch.prompt_lengths + 1)
    chosen = (spread(draws[:, 0])[:, None] * ends[-1] >= ends[:-1]).sum(-1)
    batch = jax.tree.map(lambda array: array[chosen], batch)
    first, last = batch.prompt_lengths[:, None] - 1, batch.lengths[:, None] - 1
    return batch, jnp.minimum(first + (spread(draws[:, 1:]) * (last + 1 - first)).astype(jnp.int32), last)
