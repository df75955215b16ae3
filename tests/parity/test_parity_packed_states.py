"""Large states that are packed with others, updated in parts or gathered by beam, in their own memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.comparison import assert_correct, under_xla
from support.engines import compiled
from support.plans import card, plan_of
from support.tiers import slow, slow_but_for

BATCH, LAYERS, WIDTH, HEAD = 3, 3, 640, 64


def packed(contraction, state, x):
    """Row 0 of a layer is its last input. The rest is a matrix for each head, whose rows straddle those."""

    def layer(x, own):
        k = jnp.tanh(x + own[0]).reshape(-1, HEAD)
        new = own[1:].reshape(-1, HEAD, HEAD) * 0.9 + k[:, None] * x.reshape(-1, HEAD, 1)
        read = jnp.einsum(contraction, new, k).reshape(WIDTH)
        return jnp.tanh(x + read), own.at[0].set(x).at[1:].set(new.reshape(HEAD, WIDTH))

    return jax.vmap(lambda state, x: jax.lax.scan(layer, x, state))(state, x)


def summed_both_ways(state, x):
    """No task can own a row and a column, so the sums come first, and the update after them all."""
    new = 0.5 * state + state.mean(2, keepdims=True) * x[:, None, None]
    return jnp.tanh(new.sum((1, 2)) + new.sum((1, 3))[:, :1]), new


def decayed_but_for_a_row(state, x):
    return x + state[:, 0, 0], state.at[:, 1:].multiply(0.5).at[:, 0, 3].add(x)


def by_beam(state, x):
    parents, slot = jnp.argsort(x[:, 0]).at[0].set(1), jnp.argmax(x[0, :HEAD])
    state = jax.lax.dynamic_update_index_in_dim(state, jnp.stack([x] * LAYERS, 1), slot, 2)
    return jnp.sin(x * 3 + state[:, 0].sum(1)), jnp.take(state, parents, 0)


def shifted(state, x):
    return jnp.tanh(x + state.sum((1, 2))), jnp.concatenate([state[:, 1:], state[:, :1] * 0.5], 1)


STEPS = {
    "rows": functools.partial(packed, "hij,hj->hi"),
    "columns": functools.partial(packed, "hij,hi->hj"),
    "summed_both_ways": summed_both_ways,
    "decayed_but_for_a_row": decayed_but_for_a_row,
    "by_beam": by_beam,
    "shifted": shifted,
}


def arguments():
    generator = np.random.default_rng(0)
    shapes = (BATCH, LAYERS, 1 + HEAD, WIDTH), (BATCH, WIDTH)
    return [0.1 * generator.standard_normal(shape, np.float32) for shape in shapes]


@pytest.mark.parametrize("name", slow_but_for(STEPS, quick=("rows", "by_beam", "summed_both_ways")))
@pytest.mark.parametrize("on_card", [True, slow(False)])
def test_three_steps_give_xlas_results(name, on_card):
    ours, xla = compiled(STEPS[name], target=card() if on_card else None), under_xla(STEPS[name])
    state, x = arguments()
    for _ in range(3):
        expected = xla(state, x)
        assert_correct(ours(state, x), expected)
        x, state = jax.device_get(expected)


@pytest.mark.host
@pytest.mark.parametrize("name", ["rows", "columns", "summed_both_ways", "decayed_but_for_a_row", "by_beam"])
def test_the_state_is_written_in_place_and_never_through_scratch(name):
    state, x = arguments()
    plan = plan_of(STEPS[name], state, x)
    assert plan.tasks.results[1].alias and not plan.tasks.notes
    assert sum(mailbox.nbytes for mailbox in plan.tasks.mailboxes) < state.nbytes / 2


@pytest.mark.host
def test_a_packed_state_is_read_once():
    state, x = arguments()
    plan = plan_of(STEPS["rows"], state, x)
    assert [stage.kind for stage in plan.schedule.stages].count("recurrence") == LAYERS
    assert sum(own.bytes_read for own in plan.costs.stages.values()) < 1.1 * state.nbytes
