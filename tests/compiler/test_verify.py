"""The verifier rejects a plan that has been broken."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from support.plans import arguments, decode_step, plan_of

from jax_mpk.compiler.target import named_target
from jax_mpk.compiler.verify import verify
from jax_mpk.errors import PlanError


@pytest.fixture(scope="module", params=["h100", "cpu"])
def schedule(request):
    return plan_of(decode_step, *arguments(), target=named_target(request.param)).schedule


def each_wait(schedule):
    edges = [(stage, wait) for stage, waits in schedule.waits.items() for wait in waits if wait.events]
    assert len(edges) >= 10
    return edges


def assert_rejected(schedule, stage, old, *new):
    waits = [wait for wait in schedule.waits[stage] if wait is not old] + list(new)
    with pytest.raises(PlanError, match=f"The {stage.kind} at "):
        verify(dataclasses.replace(schedule, waits=schedule.waits | {stage: waits}))


def test_deleting_any_edge_fails(schedule):
    verify(schedule)
    for stage, wait in each_wait(schedule):
        assert_rejected(schedule, stage, wait)


def test_one_task_that_waits_for_one_task_too_few_fails(schedule):
    for stage, wait in each_wait(schedule):
        ranges = wait.ranges.copy()
        ranges[(ranges[:, 0] < ranges[:, 1]).argmax(), 1] -= 1
        assert_rejected(schedule, stage, wait, dataclasses.replace(wait, ranges=ranges))


def test_a_wait_that_could_be_circular_fails(schedule):
    with pytest.raises(PlanError, match="waits for a later stage"):
        verify(dataclasses.replace(schedule, stages=schedule.stages[::-1]))


def test_a_plan_over_the_shared_memory_budget_fails(schedule):
    shared = dataclasses.replace(schedule.shared, local_bytes=schedule.machine.target.shared_bytes)
    with pytest.raises(PlanError, match="shared memory"):
        verify(dataclasses.replace(schedule, shared=shared))
    with pytest.raises(PlanError, match="overruns its shared memory"):
        verify(dataclasses.replace(schedule, shared=dataclasses.replace(shared, local_bytes=0)))


def test_a_write_in_place_must_wait_for_the_readers_of_the_old_value():
    def update(state, x, position):
        return x @ state, state.at[position].set(x)

    shapes = [((512, 512), jnp.float32), ((512,), jnp.float32), ((), jnp.int32)]
    args = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
    schedule = plan_of(update, *args, target=named_target("h100")).schedule
    (writer,) = (stage for stage in schedule.stages if stage.kind == "write")
    with pytest.raises(PlanError, match="may overwrite what the product"):
        verify(dataclasses.replace(schedule, waits=schedule.waits | {writer: []}))
