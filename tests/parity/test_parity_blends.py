"""A state that arithmetic with a one-hot updates, as T5X and Pax write their KV caches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.comparison import assert_correct, in_float32, under_xla
from support.engines import compiled
from support.plans import card, plan_of
from support.tiers import slow

BATCH, SLOTS, SIZE = 3, 512, 64

BLENDS = {
    "blend": lambda old, new, hot: old * (1 - hot) + new * hot,
    "add": lambda old, new, hot: new * hot + old,
    "lerp": lambda old, new, hot: old + hot * (new - old),
    "take_off": lambda old, new, hot: old - old * hot + hot * new,
    "select": lambda old, new, hot: old * (hot == 0) + jnp.where(hot > 0, new, 0),
    "widened": lambda old, new, hot: (old + new * hot.astype(jnp.float32)).astype(old.dtype),
}


def attend(q, keys, values, positions):
    scores = jnp.einsum("bd,bsd->bs", q, keys.astype(q.dtype)).astype(jnp.float32) / 32
    shares = jax.nn.softmax(jnp.where(jnp.arange(SLOTS) <= positions[:, None], scores, -1e30))
    return jnp.einsum("bs,bsd->bd", shares.astype(q.dtype), values.astype(q.dtype))


def arguments(dtype):
    generator = np.random.default_rng(0)
    caches = tuple(generator.normal(0, 4, (BATCH, SLOTS, SIZE)).astype(jnp.dtype(dtype)) for _ in "kv")
    return caches, generator.normal(0, 2, (BATCH, SIZE)).astype(
        np.float32 if dtype == "float32" else jnp.bfloat16
    )


def check(step, dtype, all_positions):
    args, ours, xla = arguments(dtype), compiled(step, target=card()), under_xla(step)
    for positions in np.int32(all_positions):
        truth = None if dtype == "float32" else xla(*in_float32(args), positions)
        assert_correct(ours(*args, positions), xla(*args, positions), truth)
    return plan_of(step, *args, positions)


def assert_only_rows_move(plan):
    assert len([result for result in plan.tasks.results if result.alias]) == 2
    costs = plan.costs.stages.values()
    assert sum(own.bytes_written + own.scratch_bytes for own in costs) < BATCH * SLOTS * SIZE / 4
    assert [stage.kind for stage in plan.schedule.stages].count("attention") == 1


@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [
        ("blend", "bfloat16"),
        ("add", "float32"),
        slow("blend", "int8"),
        slow("lerp", "float32"),
        slow("take_off", "bfloat16"),
        slow("select", "bfloat16"),
        slow("widened", "bfloat16"),
    ],
)
def test_a_blend_writes_one_slot_in_place(spelling, dtype):
    def step(caches, q, positions):
        hot = jax.nn.one_hot(positions, SLOTS, dtype=dtype)[..., None]
        caches = [BLENDS[spelling](old, q[:, None].astype(dtype), hot) for old in caches]
        return attend(q, *caches, positions), caches

    # A position past the end writes nothing.
    assert_only_rows_move(check(step, dtype, [(0, 77, SLOTS - 1), (SLOTS, 3, SLOTS + 9)]))


def test_several_tokens_may_share_a_slot():
    def step(caches, q, positions):
        hot = jax.nn.one_hot(positions[:, None] + jnp.array([0, 0, -2]), SLOTS)
        new = q[:, None] * jnp.arange(1.0, 4)[:, None]
        caches = [old + jnp.einsum("bts,btd->bsd", hot, new) for old in caches]
        return attend(q, *caches, positions), caches

    assert_only_rows_move(check(step, "float32", [(0, 77, SLOTS - 1), (SLOTS + 1, 2, 1)]))


def test_a_state_that_also_decays_is_written_whole():
    def step(caches, q, positions):
        hot = jax.nn.one_hot(positions, SLOTS)[..., None]
        return [old * (0.5 - hot) + q[:, None] * hot for old in caches], q + 1

    check(step, "float32", [(0, 77, SLOTS - 1)])
