"""The one decode loop: propose, forward, sample, accept, commit. A plain step has nothing to propose."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..sampling import Controls, Features
from ..sampling.bans import banned_tokens
from ..sampling.logprobs import LogprobArrays
from ..sampling.penalties import counted
from ..served import Served
from ..speculation.proposers import Proposer
from ..speculation.verification import Texts, banned_in_trees
from ..step import Layout, Step, Weights


class Progress(NamedTuple):
    """What passes from step to step, for each lane; and from batch to batch, for each request slot."""

    tokens: Any  # the one to feed next
    positions: Any
    computed: Any = None  # as in Texts, with speculation
    texts: Any = None  # [.., capacity], for speculation, or where the model's bans depend on them
    counts: Any = None  # [request slots, V] even within a step, where anything is penalised


class Tokens(NamedTuple):
    """What a chunk gives the host."""

    chosen: Any  # [steps, B], or [steps, B, T] for trees
    logprobs: LogprobArrays | None


def decode_loop(
    model: Served, step: Step, steps: int, features: Features, propose: Proposer | None = None
) -> Callable[..., tuple[list[Any], Progress, Tokens]]:
    """Takes weights and pools as lists, with any draft model's second. With a proposer, the step verifies.

    A mixed step runs alone, and is also given all the tokens and positions that it feeds.
    """

    def run(
        weights: list[Weights],
        pools: list[Any],
        progress: Progress,
        controls: Controls,
        layout: Layout,
        fed: tuple[jax.Array, jax.Array] | None = None,
    ) -> tuple[list[Any], Progress, Tokens]:
        def advance(carried: tuple[list[Any], Progress], _: None) -> tuple[Any, Tokens]:
            (pool, *drafts), (tokens, positions, computed, texts, counts) = carried
            own, lengths = controls._replace(counts=counts), controls.prompt_lengths
            if propose:
                trees, drafts = propose(weights[1:], drafts, texts, positions + 1, own, layout.pages)
                known = Texts(texts, positions, computed)
                own = own._replace(banned=banned_in_trees(model, known, trees, lengths))
                pool, (texts, positions, computed), chosen = step(weights[0], pool, known, trees, own, layout)
                logprobs = None
            else:
                if lengths is not None:
                    own = own._replace(banned=banned_tokens(model, texts, positions, lengths)[:, None])
                inputs = fed or (tokens, positions)
                pool, chosen, (positions, logprobs) = step(weights[0], pool, *inputs, own, layout, features)
                # Left to XLA, since in the kernel each row's write would be compiled apart.
                texts = None if texts is None else texts.at[jnp.arange(len(texts)), positions].set(chosen)
                counts = None if counts is None else counted(counts, controls.request_slots, chosen)
                tokens = chosen
            progress = Progress(tokens, positions, computed, texts, counts)
            return ([pool, *drafts], progress), Tokens(chosen, logprobs)

        (pools, progress), given = jax.lax.scan(advance, (pools, progress), length=steps)
        return pools, progress, given

    return run
