"""The same inputs give the same bits, whatever the timing."""

import dataclasses
import os

import jax
import jax.numpy as jnp
import pytest
from support.comparison import assert_correct, in_float32, under_xla
from support.plans import arguments, bits, card, decode_step, run_program, run_shared_step, shared_program

import jax_mpk
from jax_mpk import runtime


@pytest.mark.parametrize("position", [0, 300, 1900])
def test_delays_and_adversarial_orders_change_no_bit(position):
    expected = bits(run_shared_step(*arguments(position)))
    for seed in range(20):
        with runtime.options(chaos_seed=seed):
            assert bits(run_shared_step(*arguments(position))) == expected, f"chaos seed {seed}"


def test_profiling_changes_no_bit():
    results = run_program(shared_program(profile=True), *arguments())
    jax_mpk.check()
    assert bits(results) == bits(run_shared_step())


@pytest.mark.host
def test_planning_again_gives_the_same_program():
    first, second = shared_program(), shared_program()
    assert first.source == second.source and bits(first.constants) == bits(second.constants)


@pytest.mark.gpu
def test_the_sm_80_path_runs_on_a_newer_card():
    program, args = shared_program(), arguments()
    results = run_program(
        dataclasses.replace(program, source="#define MPK_SM80_PATH\n" + program.source), *args
    )
    jax_mpk.check()
    (logits, _), cache = jax.tree.structure(run_shared_step()).unflatten(results)
    xla, wide = (under_xla(decode_step)(*each) for each in (args, in_float32(args)))
    assert_correct((logits, cache), (xla[0][0], xla[1]), (wide[0][0], wide[1]), before=(None, args[1]))


def resident_bytes():
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.gpu
@pytest.mark.slow
def test_200_000_steps_give_identical_bits_and_flat_memory():
    step, (weights, *start) = jax_mpk.megakernel(decode_step, target=card()), jax.device_put(arguments(0))

    @jax.jit
    def generation(weights, cache, inputs):
        def advance(state, _):
            (logits, token), cache = step(weights, *state)
            checksum = jax.lax.bitcast_convert_type(logits, jnp.uint16).sum(dtype=jnp.uint32)
            return (cache, {"token": token, "position": state[1]["position"] + 1}), checksum

        return jax.lax.scan(advance, (cache, inputs), length=2000)

    expected, usage = bits(generation(weights, *start)), []
    for _ in range(100):
        assert bits(generation(weights, *start)) == expected
        usage.append((jax.local_devices()[0].memory_stats()["bytes_in_use"], resident_bytes()))
    jax_mpk.check()
    (device_early, host_early), (device_late, host_late) = usage[9], usage[-1]
    assert device_late <= device_early + 2**20 and host_late <= host_early + 32 * 2**20
