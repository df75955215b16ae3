"""Planning needs no more stack for a longer program, and what it makes of one is right."""

import gc
import inspect
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from small_programs import H100, array
from support.comparison import assert_correct, under_xla
from support.engines import compiled
from support.plans import card, plan_of

from benchmarks import long_programs
from benchmarks.long_programs import PROGRAMS
from jax_mpk.compiler.ir.traversal import Memo, post_order
from jax_mpk.compiler.pipeline import program_of
from jax_mpk.errors import UnsupportedError

SMALL = [name for name in PROGRAMS if name not in ("decoder", "stacked_cache")]


@pytest.mark.parametrize("length", [120, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SMALL)
def test_planning_fits_in_a_small_stack(name, length):
    step, args = PROGRAMS[name](length)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 500)
    try:
        assert program_of(plan_of(step, *args, target=H100)).results
    finally:
        sys.setrecursionlimit(limit)


@pytest.mark.backend
@pytest.mark.parametrize(
    "name", [n if n in ("views", "updates") else pytest.param(n, marks=pytest.mark.slow) for n in SMALL]
)
def test_a_long_program_gives_xlas_results(name):
    (step, shapes), generator = PROGRAMS[name](70), np.random.default_rng(0)
    args = [generator.normal(0, 4 if s.dtype.kind == "i" else 1, s.shape).astype(s.dtype) for s in shapes]
    assert_correct(compiled(step, target=card())(*args), under_xla(step)(*args))


@pytest.mark.backend
def test_a_depth_with_a_large_prime_factor_is_cut_unevenly():
    def product(x, w, scales):
        return x @ (w.astype(x.dtype) * scales).reshape(x.shape[1], -1)

    generator = np.random.default_rng(0)
    x, scales = (generator.normal(size=shape).astype(np.float32) for shape in [(2, 211 * 128), (211, 1, 32)])
    args, target = (x, generator.integers(-99, 99, (211, 128, 32), np.int8), scales), card()
    shapes = [stage.call.shape for stage in plan_of(product, *args, target=target).tasks.stages if stage.call]
    assert sorted(shapes) == [f"{19 * 128}x32", f"{192 * 128}x32"]
    assert_correct(compiled(product, target=target)(*args), under_xla(product)(*args))


@pytest.mark.backend
def test_many_updates_in_place_land_in_order():
    def step(cache, rows, places):
        for at, (row, place) in enumerate(zip(rows, places, strict=True)):
            cache = jax.lax.dynamic_update_slice(cache, row[None, None], (at % 3, place, 0))
        return cache, cache[1] @ rows[0], cache[3] @ rows[0]

    generator = np.random.default_rng(0)
    cache, rows = (generator.normal(size=shape).astype(np.float32) for shape in [(4, 16, 64), (12, 64)])
    args = cache, rows, generator.integers(0, 3, 12, np.int32)
    assert program_of(plan_of(step, *args)).aliases
    assert_correct(compiled(step, target=card())(*args), under_xla(step)(*args))


def test_waits_between_two_stages_of_many_tasks_are_found_without_a_matrix_of_them():
    def product(x, w, scales):
        return x @ (w.astype(x.dtype) * scales).reshape(x.shape[1], -1)

    shapes = array(16, 28672, dtype="bfloat16"), array(448, 64, 2**18, dtype=jnp.int4)
    tracemalloc.start()
    try:
        plan = plan_of(product, *shapes, array(448, 1, 2**18, dtype="bfloat16"), target=H100)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < np.prod([stage.tasks for stage in plan.tasks.stages])


def test_a_memo_goes_to_any_depth_and_finishes_each_key_once():
    finished = []

    def ways(n):
        count = 1 if n < 2 else (memo(n - 1) + memo(n - 2)) % 1009
        finished.append(n)
        return count

    memo, (a, b) = Memo(ways), (1, 1)
    for _ in range(4999):
        a, b = b, (a + b) % 1009
    assert memo(5000) == b and sorted(finished) == list(range(5001))
    assert post_order([5000], lambda n: range(max(n - 2, 0), n)) == list(range(5001))


def test_the_benchmark_times_each_length(capsys):
    long_programs.main(["stacked_cache", "--lengths", "1", "2"])
    assert capsys.readouterr().out.startswith("stacked_cache: ")


@pytest.mark.parametrize("is_collecting", [True, False])
def test_the_cycle_collector_is_left_as_it_was_even_by_a_refusal(is_collecting):
    try:
        gc.enable() if is_collecting else gc.disable()
        program_of(plan_of(jnp.tanh, array(8), target=H100))
        assert gc.isenabled() == is_collecting
        with pytest.raises(UnsupportedError):
            plan_of(jnp.fft.fft, array(8), target=H100)
        assert gc.isenabled() == is_collecting
    finally:
        gc.enable()
