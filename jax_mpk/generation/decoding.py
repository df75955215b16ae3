"""Chunks of decode steps on a pool of pages. Which rows they hold, and how each samples, is data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .bans import banned_tokens, without_banned
from .sampling import MAX_LOGPROBS, Controls, choose, counted
from .served import Served
from .step import Layout, Weights, logits_of, split_pages

# The columns of a chunk's table, before each row's pages. Those of its windowed layers may follow.
SEAT, FRESH_TOKEN, POSITION, LAST_POSITION, PAGES = range(5)
NOT_FRESH = -1


class Seated(NamedTuple):
    """What stays on the device for each seat, so that a chunk can be sent before the last has been read."""

    tokens: Any  # [seats]: the one to feed next
    counts: Any  # [seats, V], as `counted` keeps them; None where nothing is penalised
    texts: Any = None  # [seats, capacity], where the model's bans depend on them


def row_step(structure: Any, width: int) -> Callable[..., tuple[Any, ...]]:
    def decode_step(
        weights: Weights, state: tuple[Any, ...], counts: Any, table: jax.Array, controls: Controls
    ) -> tuple[tuple[Any, ...], jax.Array]:
        pool, tokens, positions = state
        layout = Layout(None, *split_pages(table[:, PAGES:], width))
        logits, pool = logits_of(structure, weights, pool, tokens, positions, layout)
        own = None if counts is None else counts.at[table[:, SEAT]].get(mode="clip")
        chosen = choose(without_banned(logits[:, 0], controls.banned), controls, positions, own)
        # A row that has ended stays on its last slot, which no token needs.
        return (pool, chosen, jnp.minimum(positions + 1, table[:, LAST_POSITION])), logits[:, 0]

    return decode_step


def chunk_function(model: Served, step: Callable[..., Any], steps: int) -> Callable[..., tuple[Any, ...]]:
    """Gives the pool, the seats, the tokens [steps, B], and for a single step its logits."""

    def decode_chunk(
        weights: Weights, pool: Any, seated: Seated, table: jax.Array, controls: Controls
    ) -> Any:
        seats, fresh = table[:, SEAT], table[:, FRESH_TOKEN]

        def advance(carried: tuple[Any, Any, Any], _: None) -> tuple[Any, Any]:
            state, counts, texts = carried
            tokens, positions = state[1:]
            if texts is not None:
                texts = texts.at[jnp.arange(len(seats)), positions].set(tokens)
            banned = banned_tokens(model, texts, positions, controls.prompt_lengths)
            state, logits = step(weights, state, counts, table, controls._replace(banned=banned))
            # Left to XLA, since in the kernel each row's write would be compiled apart.
            counts = None if counts is None else counted(counts, seats, state[1])
            return (state, counts, texts), (state[1], logits if steps == 1 else None)

        first = pool, jnp.where(fresh == NOT_FRESH, seated.tokens[seats], fresh), table[:, POSITION]
        texts = None if seated.texts is None else seated.texts[seats]
        ((pool, last, _), counts, texts), (chosen, logits) = jax.lax.scan(
            advance, (first, seated.counts, texts), length=steps
        )
        texts = None if texts is None else seated.texts.at[seats].set(texts)
        return pool, Seated(seated.tokens.at[seats].set(last), counts, texts), chosen, logits

    return decode_chunk


def log_probabilities(logits: jax.Array, chosen: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For a single step: the chosen and then the best tokens, and their log-probabilities [B, 1 + N]."""
    wide = logits[0].astype(jnp.float32)
    best = jax.lax.top_k(logits[0], min(MAX_LOGPROBS, wide.shape[-1]))[1]
    tokens = jnp.concatenate([chosen[0][:, None], best], 1)
    return tokens, jnp.take_along_axis(wide, tokens, 1, mode="clip") - jax.nn.logsumexp(
        wide, 1, keepdims=True
    )
