"""The one decode loop: propose, forward, sample, accept, commit. A plain step has nothing to propose."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..sampling import Controls, Features
from ..sampling.bans import banned_tokens
from ..sampling.logprobs import LogprobArrays
from ..sampling.penalties import counted
from ..served import Served
from ..speculation.budget import TreeShape
from ..speculation.proposers.base import Drafting, Proposer
from ..speculation.verification import Texts, Verifier
from ..step import Layout, Step, Weights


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


class DecodeLoop(NamedTuple):
    """Takes weights and pools as lists, with any draft's second. With a shape for trees, it speculates."""

    model: Served
    step: Step
    steps: int
    features: Features
    proposer: Proposer | None = None
    shape: TreeShape | None = None
    is_recurrent: bool = False

    def __call__(
        self,
        weights: list[Weights],
        pools: list[Any],
        progress: Progress,
        controls: Controls,
        layout: Layout,
        fed: Fed | None = None,
        allowed: Any = None,
    ) -> tuple[list[Any], Progress, Tokens]:
        """A mixed step runs alone, and is given its rows. With trees, each lane is allowed so many nodes."""

        def advance(carried: tuple[list[Any], Progress], _: None) -> tuple[Any, Tokens]:
            (pool, *drafts), before = carried
            held, own = (
                Drafting(drafts[0] if drafts else None, before.memory),
                controls._replace(counts=before.counts),
            )
            if self.shape:
                pool, held, after, given = self._speculate(weights, pool, held, before, own, layout, allowed)
            else:
                pool, held, after, given = self._decode(weights, pool, held, before, own, layout, fed)
            if before.counts is not None:
                chosen = given.chosen.reshape(len(given.chosen), -1)
                after = after._replace(counts=counted(before.counts, controls.request_slots, chosen))
            return ([pool, held.pool][: len(pools)], after._replace(memory=held.memory)), given

        (pools, progress), given = jax.lax.scan(advance, (pools, progress), length=self.steps)
        return pools, progress, given

    def _decode(
        self,
        weights: list[Weights],
        pool: Any,
        held: Drafting,
        progress: Progress,
        controls: Controls,
        layout: Layout,
        fed: Fed | None,
    ) -> tuple[Any, Drafting, Progress, Tokens]:
        texts, rows = progress.texts, fed or Fed(progress.tokens, progress.positions)
        if controls.prompt_lengths is not None:
            banned = banned_tokens(self.model, texts, progress.positions, controls.prompt_lengths)
            controls = controls._replace(banned=banned)
        pool, chosen, extras = self.step(weights[0], pool, *rows[:2], controls, layout, self.features)
        if texts is not None:  # left to XLA, since in the kernel each row's write would be compiled apart
            texts = texts.at[jnp.arange(len(texts)), extras.positions].set(chosen)
        if self.proposer and self.proposer.taps:
            following = chosen
            if fed:
                following = jnp.where(fed.following < 0, jnp.resize(chosen, fed.tokens.shape), fed.following)
            tapped = [each[:, None] for each in extras.tapped]
            held = self.proposer.commit(weights, held, tapped, following[:, None], rows.positions, layout)
        progress = progress._replace(tokens=chosen, positions=extras.positions, texts=texts)
        return pool, held, progress, Tokens(chosen, extras.logprobs)

    def _speculate(
        self,
        weights: list[Weights],
        pool: Any,
        held: Drafting,
        progress: Progress,
        controls: Controls,
        layout: Layout,
        allowed: jax.Array,
    ) -> tuple[Any, Drafting, Progress, Tokens]:
        assert self.proposer and self.shape
        (size, rows), before = self.shape, Texts(progress.texts, progress.positions, progress.computed)
        most_tokens = 1 + self.proposer.depth(size)
        verify = Verifier(self.model, self.step, self.features, rows, most_tokens, self.is_recurrent)
        trees, held = self.proposer.propose(weights, held, before, controls, layout.pages, size)
        pool, after, accepted = verify(weights[0], pool, before, trees, allowed, controls, layout)
        held = self.proposer.commit(weights, held, accepted.tapped, accepted.tokens, before.position, layout)
        progress = progress._replace(positions=after.position, computed=after.computed, texts=after.tokens)
        return pool, held, progress, Tokens(accepted.tokens, accepted.logprobs)
