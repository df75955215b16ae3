"""Large light work: threads follow memory, whichever axis it runs along."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.case import whole_numbers
from support.comparison import assert_correct, assert_elements_match, in_float32, under_xla
from support.engines import compiled
from support.plans import card, plan_of
from support.tiers import slow, slow_but_for

import jax_mpk
from benchmarks import light
from jax_mpk.compiler.loops import plan_loops


def loops_of(fn, *args):
    stages = plan_of(fn, *args).schedule.stages
    return [loop for s in stages for phase in s.prologue for loop in plan_loops([phase], card())]


@pytest.mark.parametrize("name", slow_but_for(light.CASES, quick=("transpose", "gather_rows", "sum_first")))
def test_the_benchmarks_cases(name):
    step, like = light.abstract_case(name, megabytes=1, arrays=1)
    operands = light.drawn(like)
    run = under_xla(step)
    assert_correct(compiled(step, target=card())(operands), run(operands), run(in_float32(operands)))


@pytest.mark.host
@pytest.mark.parametrize("name", light.CASES)
def test_large_light_work_fills_the_card_and_fetches_its_loads(name):
    step, like = light.abstract_case(name, megabytes=4, arrays=1)
    first = plan_of(step, like).schedule.stages[0]
    assert first.workers > 0.9 * card().workers
    loop = next(
        loop for loop in loops_of(step, like) if loop.row.size * loop.step.size >= 1024 and loop.waves
    )
    is_scattered = name in ("slice_odd", "reverse", "gather_columns")
    assert loop.lane.size == 8 or is_scattered
    assert loop.unroll >= 4


def drawn_work(seed):
    """A transposed array, perhaps patched and times a smaller one, and perhaps reduced along any axes."""
    generator = np.random.default_rng(seed)
    sizes = [1, 3, 4, 8, 24, 33, 64, 100, 128, 257, 1000, 1024]
    shape = ()
    while not 1 << 18 <= math.prod(shape) <= 1 << 21:
        shape = tuple(generator.choice(sizes, generator.integers(2, 5)).tolist())
    order, rows = generator.permutation(len(shape)).tolist(), int(generator.choice([0, 0, 2, 6]))
    reduced = tuple(np.flatnonzero(generator.random(len(shape)) < 0.4).tolist())
    dtype, patched = generator.choice(["bfloat16", "float32", "int8"]), generator.integers(-2, len(shape))
    combine = generator.choice([jnp.sum, jnp.max])
    shared = [size if generator.random() < 0.5 else 1 for size in np.array(shape)[order]]

    def work(x, y, place):
        if patched >= 0:
            x = jax.lax.dynamic_update_index_in_dim(x, x.take(0, patched) + 1, place, patched)
        x = x.transpose(order)
        if rows and reduced:
            return combine(x.astype(jnp.float32) * y, tuple(axis + 1 for axis in reduced))
        return combine(x.astype(jnp.float32), reduced) if reduced else x

    x, y = whole_numbers(*shape, dtype=jnp.dtype(dtype), limit=2), whole_numbers(rows or 1, *shared, limit=2)
    return work, (x, y, np.int32(2))


@pytest.mark.parametrize("seed", slow_but_for(range(60), quick=(0, 1, 2)))
def test_random_layouts_are_exact(seed):
    work, args = drawn_work(seed)
    ours = compiled(work, target=card() if seed % 4 else None)(*args)
    assert_elements_match(ours, under_xla(work)(*args))


@pytest.mark.parametrize("heads", [2, slow(5), slow(8), slow(16)])
def test_a_transpose_of_a_short_last_axis_is_exact(heads):
    x = np.random.default_rng(0).normal(size=(301, 64, heads)).astype(jnp.bfloat16)
    moved = compiled(lambda x: x.transpose(2, 0, 1), target=card())(x)
    np.testing.assert_array_equal(moved, x.transpose(2, 0, 1))


def test_a_transpose_keeps_every_bit():
    bits = np.random.default_rng(0).integers(0, 1 << 16, (520, 384), np.uint16)
    moved = compiled(jnp.transpose, target=card())(bits.view(jnp.bfloat16))
    np.testing.assert_array_equal(np.asarray(moved).view(np.uint16), bits.T)


def filled_row_by_row(x, rows):
    table = jnp.zeros((rows, *x.shape), x.dtype)
    for row in range(rows):
        table = table.at[row].set(x * row + table[row // 2])
    return table


def test_a_chain_of_updates_gives_each_row():
    x = whole_numbers(2048)
    step = lambda x: filled_row_by_row(x, 24)  # noqa: E731
    assert_elements_match(compiled(step, target=card())(x), under_xla(step)(x))


@pytest.mark.host
def test_a_chain_of_updates_costs_in_proportion_to_its_length():
    def operations(rows):
        plan = plan_of(lambda x: filled_row_by_row(x, rows), np.zeros(2048, np.float32))
        return sum(own.operations for own in plan.costs.stages.values())

    assert operations(256) < 6 * operations(64)


@pytest.mark.host
def test_costly_work_on_many_rows_gets_a_stage_and_on_one_row_does_not():
    def step(x, before, gain, weight):
        x = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain
        return jnp.tanh(x + (before - x) * gain).astype(weight.dtype) @ weight

    def kinds(rows):
        shapes = (rows, 2048), (rows, 2048), (2048,)
        args = *(np.zeros(shape, np.float32) for shape in shapes), np.zeros((2048, 2048), jnp.bfloat16)
        return [stage.kind for stage in jax_mpk.explain(step, *args, target="h100").stage_list]

    assert kinds(1) == ["product"] and kinds(6) == ["light", "product"]
