"""The program for a batch that decodes: it unpacks inputs, runs the loop, and keeps each request's progress.

That stays on the device, so a batch can be sent before the last one's tokens have come back.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_mpk.models.caches import capacity_of

from ..sampling import Controls
from ..step import Layout, Weights
from .adapter import ModelAdapter
from .decode_loop import DecodeLoop, Fed, Progress, Tokens
from .inputs import ON_DEVICE, Inputs, Packing
from .lanes import parted, states_of, with_states
from .prefill import stored_finite


class Returned(NamedTuple):
    tokens: Tokens
    computed: Any  # for each lane, with speculation
    is_finite: Any  # all that a mixed step prefilled


def chunk_function(
    adapter: ModelAdapter, loop: DecodeLoop, packing: Packing
) -> Callable[..., tuple[list[Any], Progress, Returned]]:
    def decode_chunk(weights: list[Weights], pools: list[Any], kept: Progress, packed: jax.Array) -> Any:
        inputs, features = packing.unpack(packed), loop.features
        lanes = jax.tree.map(lambda column: column[: packing.lanes], inputs)
        slots, by_slot = lanes.request_slots, kept._replace(counts=None)
        held = jax.tree.map(lambda rows: rows.at[slots].get(mode="clip"), by_slot)

        def unless_given(given: Any, own: Any) -> Any:
            return None if own is None else jnp.where(lanes.last_tokens == ON_DEVICE, own.T, given).T

        given = lanes.last_tokens, lanes.starts, lanes.starts, 0
        progress = Progress._make([*map(unless_given, given, held), held.texts, kept.counts])
        controls = Controls.of(lanes.controls, features)._replace(
            prompt_lengths=lanes.prompt_lengths if adapter.bans else None,
            request_slots=slots if features.penalties else None,
        )
        layout, fed, is_finite = (
            Layout(None, inputs.pages, inputs.window_pages, lanes.last_positions),
            None,
            None,
        )
        if packing.size:
            layout, fed = _mixed(inputs, progress, layout)
        pools, progress, tokens = loop(weights, pools, progress, controls, layout, fed, lanes.counts)
        if fed:
            span = layout.span(fed.positions, capacity_of(pools[0], layout.pages))
            is_prefilled = (layout.owners >= packing.lanes) & (layout.owners < len(inputs.pages))
            prefilled = with_states(pools[0], parted(states_of(pools[0]))[1])
            span = span._replace(request_slots=jnp.zeros(1, jnp.int32))
            is_finite = stored_finite(adapter, prefilled, adapter.kinds, span, is_prefilled)
        by_slot = jax.tree.map(
            lambda rows, own: rows.at[slots].set(own, mode="drop"), by_slot, progress._replace(counts=None)
        )
        return pools, by_slot._replace(counts=progress.counts), Returned(tokens, progress.computed, is_finite)

    return decode_chunk


def _mixed(inputs: Inputs, progress: Progress, layout: Layout) -> tuple[Layout, Fed]:
    """Gives each row of the step its owner, its token and its position."""
    lanes, rows = len(progress.tokens), jnp.arange(len(inputs.tokens), dtype=jnp.int32)
    places = rows[:, None] - inputs.offsets
    is_owner = (places >= 0) & (places < inputs.counts)

    def of_owner(column: jax.Array) -> jax.Array:
        return jnp.where(is_owner, column, 0).sum(-1, dtype=jnp.int32)

    owners = jnp.where(is_owner.any(-1), of_owner(jnp.arange(len(inputs.counts))), len(inputs.counts))
    tokens = jnp.where(
        owners < lanes, of_owner(inputs.last_tokens.at[:lanes].set(progress.tokens)), inputs.tokens
    )
    positions = of_owner(inputs.starts.at[:lanes].set(progress.positions) + places)
    lengths = of_owner(inputs.prompt_lengths.at[:lanes].set(0))
    is_last = of_owner(places + 1 - inputs.counts) == 0
    following = jnp.where(is_last, of_owner(inputs.last_tokens), jnp.roll(inputs.tokens, -1))
    fed = Fed(tokens, positions, jnp.where(owners < lanes, -1, following))
    return layout._replace(owners=owners, prompt_lengths=lengths), fed
