"""The passes `schedule` and `allocate`."""

import dataclasses

import jax.numpy as jnp
from small_programs import H100, POSITION, Passes, array, assert_prints, attend, attention_arguments, mlp

from jax_mpk.compiler.passes.allocate import allocate
from jax_mpk.compiler.target import cpu_target
from jax_mpk.compiler.text.tasks import memory_text, schedule_text

MLP = mlp, array(1024), array(1024, 4096), array(4096, 1024)


def test_a_task_waits_only_for_those_whose_writes_it_reads():
    schedule = Passes(*MLP).schedule
    assert_prints(
        schedule_text(schedule),
        """
        stage 0: 128 workers from 0
        stage 1: 128 workers from 4
          waits for up to 32 of 128 tasks of stage 0
        stage 2: 2 workers from 0
          waits for up to 112 of 128 tasks of stage 1
        """,
    )
    (wait,) = schedule.waits[schedule.stages[1]]
    assert wait.ranges[[0, 31, 32, 127]].tolist() == [[0, 32], [0, 32], [32, 64], [96, 128]]


def test_a_write_in_place_follows_a_fence_only_if_something_reads_what_it_overwrites():
    def kinds(read):
        passes = Passes(lambda x, w: (x @ w[read], w.at[1, 0].set(x)), array(512), array(2, 512, 512))
        return [stage.kind for stage in passes.schedule.stages]

    assert kinds(1)[-2:] == ["fence", "write"] and "fence" not in kinds(0)


def test_the_last_split_of_attention_waits_for_the_others():
    schedule = Passes(attend, *attention_arguments()).schedule
    (stage,) = (stage for stage in schedule.stages if stage.kind == "attention")
    (wait,) = (wait for wait in schedule.waits[stage] if wait.producer is stage)
    each_part = [[[0, 0]] * 11 + [[first, first + 11]] for first in range(0, stage.tasks, 12)]
    assert wait.ranges.reshape(-1, 12, 2).tolist() == each_part


def test_stages_that_run_together_get_different_workers():
    passes = Passes(lambda x, a, b: (x @ a, x @ b), array(512), array(512, 99 * 64), array(512, 33 * 64))
    assert list(passes.schedule.first_worker.values()) == [0, 99]


def test_every_buffer_has_its_place_and_its_lifetime():
    assert_prints(
        memory_text(Passes(*MLP).memory),
        """
        argument0: device float[1024], parameter 0
        argument1: device float[1024, 4096], parameter 1
        argument2: device float[4096, 1024], parameter 2
        result0: device float[1024], parameter 4
        %0: device float[4096], arena + 8704, written by stage 0, read by 1
        %1: device float[4, 1, 1024], arena + 25088, written by stage 1, read by 2
        ring: shared, 13 tiles of 16384 bytes, 3 in flight
        locals: shared, 5248 bytes
        arena: 41472 bytes
        """,
    )


def test_the_ring_takes_what_the_locals_leave_and_a_cpu_has_none():
    small = Passes(*MLP, target=dataclasses.replace(H100, shared_bytes=99 * 1024)).memory.shared
    assert 0 <= 99 * 1024 - small.nbytes < small.tile_bytes
    assert Passes(*MLP, target=cpu_target(4)).memory.shared.tiles == 0


def test_an_unread_argument_is_no_parameter_and_a_profile_is_one_more():
    passes = Passes(lambda x, unread: jnp.tanh(x), array(8), POSITION)
    assert list(map(str, passes.memory.parameters)) == ["argument0", "result0"]
    profiled = allocate(passes.tasks, passes.schedule, H100, profile=True)
    assert (passes.memory.profile, passes.memory.arena, profiled.profile, profiled.arena) == (None, 3, 3, 4)
