"""The verifier rejects a plan that has been broken, in each way that it knows."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from small_programs import H100, POSITION, array
from support.plans import always_wide, arguments, decode_step, plan_of

from jax_mpk.compiler.ir.expr import load
from jax_mpk.compiler.ir.index import Var
from jax_mpk.compiler.ir.tasks import Access, Mailbox
from jax_mpk.compiler.passes.verify import verify
from jax_mpk.compiler.passes.verify.regions import region, waits_for_all_writers
from jax_mpk.compiler.target import named_target
from jax_mpk.errors import PlanError


@pytest.fixture(scope="module", params=["h100", "cpu"])
def plan(request):
    return plan_of(decode_step, *arguments(), target=named_target(request.param))


def check(plan, memory=None, **schedule):
    verify(replace(plan.schedule, **schedule), memory or plan.memory, plan.target)


def each_wait(plan):
    edges = [(stage, wait) for stage, waits in plan.schedule.waits.items() for wait in waits if wait.events]
    assert len(edges) >= 10
    return edges


def assert_rejected(plan, stage, old, *new):
    waits = [wait for wait in plan.schedule.waits[stage] if wait is not old] + list(new)
    with pytest.raises(PlanError, match=f"The {stage.kind} at "):
        check(plan, waits=plan.schedule.waits | {stage: waits})


def test_deleting_any_edge_fails(plan):
    check(plan)
    for stage, wait in each_wait(plan):
        assert_rejected(plan, stage, wait)


@pytest.mark.parametrize("narrowing", [(0, -1), (1, 0)])
def test_one_task_that_waits_for_one_task_too_few_fails(plan, narrowing):
    for stage, wait in each_wait(plan):
        ranges = wait.ranges.astype(int)
        ranges[(ranges[:, 0] < ranges[:, 1]).argmax()] += narrowing
        assert_rejected(plan, stage, wait, replace(wait, ranges=ranges.astype(np.uint32)))


def test_a_local_that_is_read_in_the_step_that_fills_it_fails(plan):
    stage = next(stage for stage in plan.schedule.stages if any(phase.step for phase in stage.prologue))
    at_once = replace(stage, prologue=tuple(replace(phase, step=0) for phase in stage.prologue))
    with pytest.raises(PlanError, match="before it is filled"):
        check(plan, stages=(at_once,))


def test_a_wait_that_could_be_circular_fails(plan):
    with pytest.raises(PlanError, match="waits for a later stage"):
        check(plan, stages=plan.schedule.stages[::-1])


def test_a_plan_over_the_shared_memory_budget_fails(plan):
    shared = replace(plan.memory.shared, local_bytes=plan.target.shared_bytes)
    with pytest.raises(PlanError, match="shared memory"):
        check(plan, replace(plan.memory, shared=shared))
    with pytest.raises(PlanError, match="overruns its shared memory"):
        check(plan, replace(plan.memory, shared=replace(shared, local_bytes=0)))


def test_a_write_in_place_must_wait_for_the_readers_of_the_old_value():
    def update(state, x, position):
        return x @ state, state.at[position].set(x)

    plan = plan_of(update, array(512, 512), array(512), POSITION, target=H100)
    stages, waits = plan.schedule.stages, plan.schedule.waits
    (writer,), (fence,) = ([stage for stage in stages if stage.kind == kind] for kind in ("write", "fence"))
    too_early = fence, *(stage for stage in stages if stage is not fence)
    for broken in ({"waits": waits | {writer: []}}, {"stages": too_early}):
        with pytest.raises(PlanError, match="may overwrite what the product"):
            check(plan, **broken)


@pytest.fixture(scope="module")
def two_products():
    return plan_of(
        lambda x, a, b: jnp.tanh(x @ a) @ b, array(512), array(512, 1024), array(1024, 8192), target=H100
    )


def with_stage(plan, at, **changes):
    """The schedule's fields, with one stage changed."""
    old, schedule = plan.schedule.stages[at], plan.schedule
    new = {stage: stage for stage in schedule.stages} | {old: replace(old, **changes)}
    waits = {new[s]: [replace(w, producer=new[w.producer]) for w in own] for s, own in schedule.waits.items()}
    return {"stages": tuple(new.values()), "waits": waits}


def with_store(plan, **changes):
    return with_stage(plan, 0, epilogue=(replace(plan.schedule.stages[0].epilogue[0], **changes),))


def with_offset(plan, buffer, offset):
    return {"memory": replace(plan.memory, offsets=plan.memory.offsets | {buffer: offset})}


def with_ring(plan, **changes):
    return {"memory": replace(plan.memory, shared=replace(plan.memory.shared, **changes))}


def waiting_for_itself(plan):
    stage = plan.schedule.stages[1]
    (wait,) = plan.schedule.waits[stage]
    return {"waits": plan.schedule.waits | {stage: [wait, replace(wait, producer=stage)]}}


def loading_past_the_end(plan):
    (phase,) = plan.schedule.stages[1].prologue
    value = load(phase.value.attr, [phase.value.indices[0] + 1])
    return with_stage(plan, 1, prologue=(replace(phase, value=value),))


FAULTS = {
    "outside its shape": loading_past_the_end,
    "may access": lambda p: with_store(p, indices=(p.schedule.stages[0].epilogue[0].indices[0] - 1,)),
    "leaves part of": lambda p: with_store(p, vars=()),
    "a second time": lambda p: with_stage(p, 0, epilogue=p.schedule.stages[0].epilogue * 2),
    "which nothing writes": lambda p: with_stage(p, 0, epilogue=()),
    "workers that do not exist": lambda p: with_stage(p, 1, workers=133),
    "waits for itself": waiting_for_itself,
    "over another local": lambda p: with_offset(p, p.schedule.stages[0].locals[1], 16),
    "has sums misaligned": lambda p: with_offset(p, p.schedule.stages[0].locals[1], 2068),
    "over another buffer": lambda p: with_offset(p, p.tasks.mailboxes[0], 0),
    "outside the arena": lambda p: {"memory": replace(p.memory, arena_bytes=p.memory.arena_bytes - 1)},
    "no room for its ring": lambda p: with_ring(p, tiles=1),
    "too large for the ring": lambda p: with_ring(p, tile_bytes=128),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_other_kind_of_error_is_named(two_products, fault):
    check(two_products, **with_stage(two_products, 0))
    with pytest.raises(PlanError, match=fault):
        check(two_products, **FAULTS[fault](two_products))


def test_two_mailboxes_that_overlap_fail(plan):
    first, second = plan.tasks.mailboxes[:2]
    with pytest.raises(PlanError, match="over another buffer"):
        check(plan, **with_offset(plan, second, plan.memory.offsets[first]))


@pytest.fixture(scope="module")
def wide_layers():
    def layers(x, weights):
        for weight in weights:
            x = jnp.tanh(x @ weight)
        return x

    weights = [array(512, 512, dtype="bfloat16")] * 6
    return plan_of(layers, array(32, 512, dtype="bfloat16"), weights, target=always_wide(H100))


def reused(plan):
    """The mailboxes of the workspace, in the order of their writers."""
    return sorted(plan.memory.in_workspace, key=plan.memory.lifetimes.get)


def end_to_end(plan):
    return plan.memory.offsets | {box: at + 1 << 20 for at, box in enumerate(plan.tasks.mailboxes)}


WORKSPACE_FAULTS = {
    "may overwrite": lambda p: with_offset(p, reused(p)[1], p.memory.offsets[reused(p)[0]]),
    "over another buffer": lambda p: with_offset(p, reused(p)[1], p.memory.offsets[reused(p)[0]] + 128),
    "outside the workspace": lambda p: {
        "memory": replace(p.memory, workspace_bytes=p.memory.workspace_bytes - 128)
    },
    "in the wrong buffer": lambda p: {"counted": p.schedule.counted - {p.schedule.stages[0]}},
    "which no counter announces": lambda p: {
        "counted": frozenset(),
        "memory": replace(p.memory, in_workspace=frozenset(), offsets=end_to_end(p), arena_bytes=1 << 30),
    },
}


@pytest.mark.parametrize("fault", WORKSPACE_FAULTS)
def test_each_misuse_of_the_workspace_is_named(wide_layers, fault):
    check(wide_layers)
    assert len({wide_layers.memory.offsets[box] for box in reused(wide_layers)}) < len(reused(wide_layers))
    with pytest.raises(PlanError, match=fault):
        check(wide_layers, **WORKSPACE_FAULTS[fault](wide_layers))


def test_a_reader_of_the_workspace_must_wait_for_the_whole_counter(wide_layers):
    for stage, waits in wide_layers.schedule.waits.items():
        for wait in waits:
            ranges = wait.ranges.copy()
            ranges[0, 1] -= 1
            assert_rejected(wide_layers, stage, wait, replace(wait, ranges=ranges))


def test_the_search_for_a_missed_writer_agrees_with_listing_every_element():
    generator, grid = np.random.default_rng(0), Mailbox("grid", (60, 60), jnp.float32, jnp.float32, "")
    verdicts = set()
    for _ in range(200):
        regions, owners = [], []
        for high, wide in generator.choice([3, 4, 5, 12, 60], (2, 2)).tolist():
            task, across = Var("task", 3600 // (high * wide)), 60 // wide
            row, column = task.index // across * high, task.index % across * wide
            indices = row + Var("i", high).index, column + Var("j", wide).index
            regions.append(region(task, Access(grid, indices)))
            owners.append(np.arange(60)[:, None] // high * across + np.arange(60) // wide)
        needed = [owners[1][owners[0] == reader] for reader in range(regions[0].task.size)]
        exact = np.array([(writers.min(), writers.max() + 1) for writers in needed])
        ranges = exact.copy()
        ranges[generator.integers(len(ranges))] += generator.integers(-1, 2, 2)
        is_safe = bool((ranges[:, 0] <= exact[:, 0]).all() and (ranges[:, 1] >= exact[:, 1]).all())
        assert waits_for_all_writers(*regions, ranges.clip(0).astype(np.uint32).tobytes()) == is_safe
        verdicts.add(is_safe)
    assert verdicts == {True, False}


def test_floats_that_meet_in_one_table_fail():
    plan = plan_of(lambda x, ids: x.at[ids].add(x[:999]), array(9999), array(999, dtype="int32"), target=H100)
    (stage,) = plan.schedule.stages
    (phase,) = (phase for phase in stage.prologue if phase.is_keyed)
    object.__setattr__(phase.buffer, "parts", 1)
    with pytest.raises(PlanError, match="in no fixed order"):
        check(plan)
