"""The program for a batch that decodes: it unpacks inputs, runs the loop, and keeps each request's progress.

That stays on the device, so a batch can be sent before the last one's tokens have come back.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_mpk.models.caches import capacity_of

from ..sampling import Controls
from ..step import Layout, Weights
from .adapter import ModelAdapter
from .decode_loop import DecodeLoop, Fed, Masks, Progress, Round, Tokens
from .inputs import ON_DEVICE, Inputs, Packing
from .lanes import parted, states_of, with_states
from .prefill import stored_finite


class Returned(NamedTuple):
    tokens: Tokens
    computed: Any  # for each lane, with speculation
    is_finite: Any  # all that a mixed step prefilled


class Chunk(NamedTuple):
    adapter: ModelAdapter
    loop: DecodeLoop
    packing: Packing

    def decode_chunk(
        self, weights: list[Weights], pools: list[Any], kept: Progress, packed: jax.Array, masks: Masks | None
    ) -> tuple[list[Any], Progress, Returned]:
        slots, now = self._unpack(kept, packed, masks)
        pools, progress, tokens = self.loop(weights, pools, now)
        is_finite = self._prefilled_finite(pools[0], now)
        return pools, _keep(kept, slots, progress), Returned(tokens, progress.computed, is_finite)

    def _unpack(self, kept: Progress, packed: jax.Array, masks: Masks | None) -> tuple[jax.Array, Round]:
        """With each lane's request slot."""
        inputs, features = self.packing.unpack(packed), self.loop.features
        lanes = jax.tree.map(lambda column: column[: self.packing.lanes], inputs)
        slots = lanes.request_slots
        held = jax.tree.map(lambda rows: rows.at[slots].get(mode="clip"), kept._replace(counts=None))

        def unless_given(given: Any, own: Any) -> Any:
            return None if own is None else jnp.where(lanes.last_tokens == ON_DEVICE, own.T, given).T

        given = lanes.last_tokens, lanes.starts, lanes.starts, 0
        progress = Progress._make([*map(unless_given, given, held), held.texts, kept.counts])
        controls = Controls.of(lanes.controls, features)._replace(
            prompt_lengths=lanes.prompt_lengths if self.adapter.bans else None,
            request_slots=slots if features.penalties else None,
            bias_rows=masks and masks.words[1:],
        )
        layout, fed = Layout(None, inputs.pages, inputs.window_pages, lanes.last_positions), None
        if self.packing.size:
            layout, fed = _mixed(inputs, progress, layout)
        return slots, Round(progress, controls, layout, fed, lanes.counts, masks)

    def _prefilled_finite(self, pool: Any, now: Round) -> jax.Array | None:
        if not now.fed:
            return None
        layout = now.layout
        span = layout.span(now.fed.positions, capacity_of(pool, layout.pages))
        is_prefilled = (layout.owners >= self.packing.lanes) & (layout.owners < len(layout.pages))
        prefilled = with_states(pool, parted(states_of(pool))[1])
        span = span._replace(request_slots=jnp.zeros(1, jnp.int32))
        return stored_finite(self.adapter, prefilled, self.adapter.kinds, span, is_prefilled)


def _keep(kept: Progress, slots: jax.Array, progress: Progress) -> Progress:
    by_slot, by_lane = kept._replace(counts=None), progress._replace(counts=None)
    by_slot = jax.tree.map(lambda rows, own: rows.at[slots].set(own, mode="drop"), by_slot, by_lane)
    return by_slot._replace(counts=progress.counts)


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
