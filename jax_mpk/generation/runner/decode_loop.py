"""The one decode loop: propose, forward, sample, accept, commit. A plain step has nothing to propose."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_mpk.runtime import host_call

from ..sampling import Controls, Features
from ..sampling.bans import banned_tokens
from ..sampling.logprobs import LogprobArrays
from ..sampling.masks import words_for
from ..sampling.penalties import counted
from ..served import Served
from ..speculation.budget import TreeShape
from ..speculation.proposers.base import Drafting, Proposer
from ..speculation.verification import Proposal, Texts, Verifier
from ..step import Extras, Layout, ModelStep, Weights


class Progress(NamedTuple):
    """What passes from step to step, for each lane; and from batch to batch, for each request slot."""

    tokens: Any  # the one to feed next
    positions: Any
    computed: Any = None  # as in Texts, with speculation
    memory: Any = None  # as in Drafting
    texts: Any = None  # [.., capacity], for speculation, or where the model's bans depend on them
    counts: Any = None  # [request slots, V] even within a step, where anything is penalised


class Tokens(NamedTuple):
    """What a chunk gives the host."""

    chosen: Any  # [steps, B], or [steps, B, T] for trees
    logprobs: LogprobArrays | None


class Fed(NamedTuple):
    """All rows of a mixed step."""

    tokens: Any
    positions: Any
    following: Any = None  # in the rows of prompts, each one's next token; in the others, a negative number


class Masks(NamedTuple):
    """What a batch takes if the host has a say in its tokens."""

    words: Any  # [1 + B]: the number of its answerer, and then each lane's row of the biases
    biases: Any  # as in Controls


class Round(NamedTuple):
    """What one step takes, beside weights and pools."""

    progress: Progress
    controls: Controls
    layout: Layout
    fed: Fed | None = None  # for a mixed step, which runs alone
    allowed: Any = None  # [B]: the nodes of each lane's tree
    masks: Masks | None = None

    @property
    def texts(self) -> Texts:
        return Texts(self.progress.texts, self.progress.positions, self.progress.computed)

    @property
    def rows(self) -> Fed:
        return self.fed or Fed(self.progress.tokens, self.progress.positions)


class DecodeLoop(NamedTuple):
    """Takes weights and pools as lists, with any draft's second. With a shape for trees, it speculates."""

    model: Served
    step: ModelStep
    steps: int
    features: Features
    proposer: Proposer | None = None
    shape: TreeShape | None = None
    is_recurrent: bool = False
    stores_at_end: bool = False  # a learned draft's keys and values, which plain steps never read

    def __call__(
        self, weights: list[Weights], pools: list[Any], first: Round
    ) -> tuple[list[Any], Progress, Tokens]:
        def advance(carried: tuple[list[Any], Progress], _: None) -> tuple[Any, Any]:
            (pool, *drafts), now = carried[0], first._replace(progress=carried[1])
            held, proposal = self._propose(weights, drafts[0] if drafts else None, now)
            pool, chosen, extras = self._step(weights[0], pool, now, proposal)
            draft_pool, progress, given = self._commit(weights, held, now, proposal, chosen, extras)
            tapped = jnp.stack(extras.tapped, 1) if self.stores_at_end else None
            return ([pool, draft_pool][: len(pools)], progress), (given, tapped)

        (pools, progress), (given, tapped) = jax.lax.scan(advance, (pools, first.progress), length=self.steps)
        if tapped is not None:
            pools[1] = self._stored(weights, pools[1], first, given.chosen, tapped)
        return pools, progress, given

    def _stored(
        self, weights: list[Weights], draft_pool: Any, first: Round, chosen: jax.Array, tapped: jax.Array
    ) -> Any:
        """For all steps at once, from their tokens [steps, B] and tapped outputs [steps, B, taps, width]."""
        assert self.proposer
        steps, lanes = jnp.indices(chosen.shape, jnp.int32)
        slots = jnp.minimum(first.progress.positions + steps, first.layout.last_positions).ravel()
        by_tap = jnp.unstack(tapped.reshape(chosen.size, 1, *tapped.shape[2:]), axis=2)
        layout = first.layout._replace(owners=lanes.ravel())
        return self.proposer.commit(
            weights, Drafting(draft_pool), by_tap, chosen.reshape(-1, 1), slots, layout
        ).pool

    def _propose(
        self, weights: list[Weights], draft_pool: Any, now: Round
    ) -> tuple[Drafting, Proposal | None]:
        held = Drafting(draft_pool, now.progress.memory)
        if not (self.proposer and self.shape):
            return held, None
        trees, held = self.proposer.propose(
            weights, held, now.texts, now.controls, now.layout.pages, self.shape.nodes
        )
        return held, self._verifier.proposal(now.texts, trees, now.allowed)

    def _step(
        self, weights: Weights, pool: Any, now: Round, proposal: Proposal | None
    ) -> tuple[Any, jax.Array, Extras]:
        """The host works out any masks while the device runs the model."""
        tokens, positions, controls, layout = self._arguments(now, proposal)
        if not now.masks:
            return self.step(weights, pool, tokens, positions, controls, layout, self.features)
        masks = jax.ShapeDtypeStruct((len(controls.bias_rows), words_for(self.model.vocabulary)), jnp.uint32)
        posted, positions = host_call.post(now.masks.words[0], self._message(now, proposal), masks, positions)
        pool, scored, extras = self.step.forward(weights, pool, tokens, positions, controls, layout)
        controls = controls._replace(allowed=posted.collect(scored.logits), biases=now.masks.biases)
        return pool, *self.step.sample(scored, extras, controls, self.features)

    def _message(self, now: Round, proposal: Proposal | None) -> jax.Array:
        """For each lane: its position, how many of its latest tokens follow, those, and then any tree."""
        positions, latest, trees = now.progress.positions[:, None], now.progress.tokens[:, None], []
        if proposal:
            places = positions - jnp.arange(self._verifier.most_tokens, dtype=jnp.int32)[::-1]
            latest = jnp.take_along_axis(now.texts.tokens, places, 1, mode="clip")
            trees = [proposal.for_host(now.texts)]
        return jnp.concatenate([positions, jnp.full_like(positions, latest.shape[1]), latest, *trees], 1)

    def _arguments(
        self, now: Round, proposal: Proposal | None
    ) -> tuple[jax.Array, jax.Array, Controls, Layout]:
        """What the model's step takes, after its weights and its cache."""
        progress, controls = now.progress, now.controls._replace(counts=now.progress.counts)
        if proposal:
            return self._verifier.arguments(now.texts, proposal, controls, now.layout)
        if controls.prompt_lengths is not None:
            banned = banned_tokens(self.model, progress.texts, progress.positions, controls.prompt_lengths)
            controls = controls._replace(banned=banned)
        return now.rows.tokens, now.rows.positions, controls, now.layout

    def _commit(
        self,
        weights: list[Weights],
        held: Drafting,
        now: Round,
        proposal: Proposal | None,
        chosen: jax.Array,
        extras: Extras,
    ) -> tuple[Any, Progress, Tokens]:
        """Accepts what the step chose. Gives the draft's pool first."""
        before, layout, fed = now.progress, now.layout, now.fed
        if proposal:
            assert self.proposer
            texts, accepted = self._verifier.accept(
                now.texts, proposal, chosen, extras, layout.last_positions
            )
            held = self.proposer.commit(
                weights, held, accepted.tapped, accepted.tokens, before.positions, layout
            )
            after = before._replace(positions=texts.position, computed=texts.computed, texts=texts.tokens)
            given = Tokens(accepted.tokens, accepted.logprobs)
        else:
            after, given = (
                before._replace(tokens=chosen, positions=extras.positions),
                Tokens(chosen, extras.logprobs),
            )
            if before.texts is not None:  # left to XLA: a kernel would compile each row's write apart
                after = after._replace(
                    texts=before.texts.at[jnp.arange(len(chosen)), extras.positions].set(chosen)
                )
            if self.proposer and self.proposer.taps and not self.stores_at_end:
                if fed:
                    chosen = jnp.where(fed.following < 0, jnp.resize(chosen, fed.tokens.shape), fed.following)
                tapped = [each[:, None] for each in extras.tapped]
                held = self.proposer.commit(
                    weights, held, tapped, chosen[:, None], now.rows.positions, layout
                )
        if before.counts is not None:
            new = given.chosen.reshape(len(given.chosen), -1)
            after = after._replace(counts=counted(before.counts, now.controls.request_slots, new))
        return held.pool, after._replace(memory=held.memory), given

    @property
    def _verifier(self) -> Verifier:
        assert self.proposer and self.shape
        return Verifier(
            self.model, self.shape.rows, 1 + self.proposer.depth(self.shape.nodes), self.is_recurrent
        )
