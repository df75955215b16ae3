"""Ranks that are late, absent or broken, and calls that run at the same time."""

import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.errors import JaxRuntimeError
from meshes import mesh_of, mixed, mixing, mixing_states, on_each_rank

import jax_mpk
from jax_mpk import megakernel, runtime
from jax_mpk.api import meshes

RANKS = 4
STATES = mixing_states(RANKS)
fast_mixing = megakernel(mixing)


def test_a_rank_that_never_arrives_is_named_and_the_next_call_works():
    step = on_each_rank(lambda x, takes_part: lax.cond(takes_part, fast_mixing, jnp.copy, x), mesh_of(RANKS))
    everyone = np.ones(RANKS, bool)
    step(STATES, everyone).block_until_ready()
    absence = r"timed out: rank 2 never reached stage \d+ \(exchange at .*meshes.py:\d+\)"
    with runtime.options(timeout_ms=300), pytest.raises(JaxRuntimeError, match=absence):
        jax_mpk.check(step(STATES, np.arange(RANKS) != 2))
    np.testing.assert_array_equal(step(STATES, everyone), mixed(STATES, 1))


def test_a_late_rank_is_waited_for_up_to_the_bound():
    def after_a_pause(x, seconds):
        return fast_mixing(jax.pure_callback(lambda x, s: (time.sleep(float(s)), x)[1], x, x, seconds))

    step, pauses = on_each_rank(after_a_pause, mesh_of(RANKS)), np.float32([0, 1, 0, 0])
    np.testing.assert_array_equal(step(STATES, pauses / 4), mixed(STATES, 1))
    with runtime.options(timeout_ms=300), pytest.raises(JaxRuntimeError, match="rank 1 never reached"):
        jax_mpk.check(step(STATES, pauses))
    np.testing.assert_array_equal(step(STATES, pauses * 0), mixed(STATES, 1))


def test_calls_of_one_step_from_threads_on_meshes_and_within_a_program_never_mix():
    def twice(x, y):
        return lax.fori_loop(0, 10, lambda _, both: (fast_mixing(both[0]), fast_mixing(both[1])), (x, y))

    halves = np.reshape(jax.devices("cpu"), (2, RANKS))
    steps = [on_each_rank(twice, jax.sharding.Mesh(devices, ("r",))) for devices in halves]

    def call(number):
        states = STATES + np.uint32(number), STATES * np.uint32(number)
        np.testing.assert_array_equal(steps[number % 2](*states), [mixed(each, 10) for each in states])

    with ThreadPoolExecutor(4) as threads, runtime.options(chaos_seed=3):
        list(threads.map(call, range(16)))


def test_the_self_test_passes_and_names_the_option_when_it_fails(monkeypatch):
    devices = jax.devices("cpu")[:3]
    meshes.check_exchange(devices)
    monkeypatch.setattr("jax_mpk.api.wrapper.megakernel", lambda step: lambda x: step(x) + 1)
    with pytest.raises(RuntimeError, match=r"devices 0, 1, 2 gave other sums.*fallback=True"):
        meshes.check_exchange(devices)


def test_the_first_use_of_a_mesh_runs_the_self_test(monkeypatch):
    tested, check = [], meshes.check_exchange
    monkeypatch.setattr("jax_mpk.api.primitive.SELF_TESTED", ["cpu"])
    monkeypatch.setattr(meshes, "_passed", set())
    monkeypatch.setattr(
        meshes, "check_exchange", lambda devices: (tested.append(len(devices)), check(devices))
    )
    for ranks, size in [(3, 10), (3, 11), (2, 10)]:
        states = mixing_states(ranks, size)
        np.testing.assert_array_equal(on_each_rank(fast_mixing, mesh_of(ranks))(states), mixed(states, 1))
    assert tested == [3, 2]
