"""A kernel always ends: after a broken event, and on any bits in its arrays."""

import dataclasses
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.errors import JaxRuntimeError
from support.engines import compiled
from support.plans import arguments, bits, card, decode_step, plan_of, run_shared_step, shared_program

import jax_mpk
from jax_mpk import runtime
from jax_mpk.compiler.emit import emit
from jax_mpk.compiler.pipeline import program_of

# All ones is the arena's mark for a slot that is not written yet.
BFLOAT16_PATTERNS = {"nan": 0x7FC0, "infinity": 0x7F80, "minus infinity": 0xFF80, "sentinel": 0xFFFF}


@functools.cache
def deadlocked_step():
    """The stages run backwards, so the first waits for an event that never fires."""
    plan = plan_of(decode_step, *arguments())
    backwards = dataclasses.replace(plan.schedule, stages=plan.schedule.stages[::-1])
    (source, table), sound = emit(backwards, plan.memory, plan.target), program_of(plan)
    constants = *sound.constants[:-1], table
    program = dataclasses.replace(sound, source=source, constants=constants, labels=sound.labels[::-1])
    flat = jax.tree.leaves(arguments())
    return functools.partial(jax.jit(functools.partial(runtime.call, program)).lower(*flat).compile(), *flat)


def test_a_broken_event_names_its_task_and_a_fresh_call_works():
    expected = bits(run_shared_step())
    task = r"timed out: the task of stage \d+ \(\w+ at .*\.py:\d+\) on worker \d+"
    with runtime.options(timeout_ms=100), pytest.raises(JaxRuntimeError, match=task):
        jax_mpk.check(deadlocked_step()())
    jax_mpk.check()
    assert bits(run_shared_step()) == expected


@pytest.mark.gpu
def test_by_default_a_broken_event_ends_within_5_seconds_and_poisons_the_results():
    step, start = deadlocked_step(), time.monotonic()
    logits, token, *_ = jax.block_until_ready(step())
    seconds = time.monotonic() - start
    with pytest.raises(JaxRuntimeError, match="timed out"):
        jax_mpk.check()
    assert seconds < 5
    assert jnp.isnan(logits).all() and (token == -1).all()


@functools.cache
def breakable_step():
    """A step that takes its table as an argument, a sound table, and one whose first stage has no task."""
    program, flat = shared_program(), jax.tree.leaves(arguments())
    *constants, sound = program.constants
    operands = *program.operands, *range(len(flat), len(flat) + len(program.constants))
    program = dataclasses.replace(program, operands=operands, constants=())
    broken = np.array(sound)
    broken[2] = 0
    return lambda table: runtime.call(program, *flat, *constants, table), np.array(sound), broken


def is_poisoned(array):
    return (np.asarray(array).reshape(-1).view(np.uint8) == 0xFF).all()


@pytest.mark.gpu
def test_in_a_graph_a_python_loop_raises_and_gives_no_token_after_the_fault():
    step, sound, broken = breakable_step()
    step = jax.jit(step, compiler_options={"xla_gpu_graph_min_graph_size": 1})
    expected = [bits(step(sound)) for _ in range(3)][-1]
    tables, were_poisoned = jax.block_until_ready(jax.device_put([broken, sound, sound])), []
    with pytest.raises(JaxRuntimeError, match=r"earlier call.*timed out: the task of stage"):
        for results in [step(table) for table in tables]:  # all are queued before the first ends
            were_poisoned += map(is_poisoned, results)
        jax.block_until_ready(step(sound))
    assert were_poisoned and all(were_poisoned)
    assert [bits(step(sound)) for _ in range(2)] == [expected] * 2
    jax_mpk.check()


@pytest.mark.gpu
def test_in_a_graph_a_scan_gives_no_token_after_the_fault_and_waits_only_once():
    step, sound, broken = breakable_step()
    loop = jax.jit(
        lambda tables: jax.lax.map(lambda table: step(table)[1], tables),
        compiler_options={"xla_gpu_graph_min_graph_size": 1},
    )
    expected = np.asarray(loop(np.stack([sound] * 12)))
    start = time.monotonic()
    tokens = np.asarray(loop(np.stack([sound] * 2 + [broken, sound] * 5)))
    seconds = time.monotonic() - start
    with pytest.raises(JaxRuntimeError, match=r"earlier call.*timed out: the task of stage"):
        jax.block_until_ready(loop(np.stack([sound] * 12)))
    assert (tokens[:2] == expected[:2]).all() and (tokens[2:] == -1).all() and seconds < 8
    np.testing.assert_array_equal(loop(np.stack([sound] * 12)), expected)
    jax_mpk.check()


@pytest.mark.parametrize("pattern", BFLOAT16_PATTERNS)
def test_special_values_in_any_array_never_hang(pattern):
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(arguments()[:2])]
    for which, path in enumerate(paths):
        args = arguments()
        jax.tree.leaves(args[:2])[which].view(np.uint16)[...] = BFLOAT16_PATTERNS[pattern]
        (logits, token), _ = run_shared_step(*args)
        assert not jnp.isfinite(logits).any(), path
        assert token == np.asarray(logits, np.float32).argmax(-1), path


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16, jnp.int32])
def test_an_activation_with_the_sentinels_bits_passes_between_stages(dtype):
    def relay(x, weight):
        y = x @ weight
        chosen = jnp.where(y[:, :1] > 1e3, y, x)
        return chosen.T @ (chosen @ weight), y.max(-1)

    x = np.full((2, 512 * np.dtype(dtype).itemsize), 0xFF, np.uint8).view(dtype)
    weight = np.ones((512, 512), dtype)
    for ours, xla in zip(compiled(relay, target=card())(x, weight), jax.jit(relay)(x, weight), strict=True):
        np.testing.assert_array_equal(np.asarray(ours, np.float64), np.asarray(xla, np.float64))


@pytest.mark.parametrize("position", [-(2**31), -1, 2048, 2**31 - 1])
def test_a_position_out_of_range_writes_the_slot_that_xla_writes(position):
    args = arguments(position)
    (_, ours), (_, xla) = run_shared_step(*args), jax.jit(decode_step)(*args)
    for got, want, old in zip(*map(jax.tree.leaves, (ours, xla, args[1])), strict=True):
        np.testing.assert_array_equal((np.asarray(got) != old).any(-1), (np.asarray(want) != old).any(-1))


@pytest.mark.gpu
def test_more_workers_than_sms_are_refused():
    too_many = card(workers=card().workers + 1)
    with pytest.raises(JaxRuntimeError, match="resident at once"):
        compiled(jnp.tanh, target=too_many)(jnp.ones(8))
