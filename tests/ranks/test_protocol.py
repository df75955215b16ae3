"""The exchange's slots and tags: under the thread sanitizer, and before the verifier."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from meshes import mixed, mixing, mixing_states
from support.harnesses import assert_passes, build
from support.tiers import slow_but_for

import jax_mpk
from benchmarks.shared_card import on_axis
from jax_mpk import runtime
from jax_mpk.compiler.passes import verify
from jax_mpk.compiler.pipeline import program_of
from jax_mpk.errors import PlanError

STEPS = 200


def plan_for(ranks, workers=3, size=1000):
    target = replace(runtime.resolve_target("h100"), workers=workers)
    (plan,) = jax_mpk.explain(on_axis(mixing, "r", ranks), mixing_states(ranks, size)[0], target=target).plans
    return plan


@pytest.mark.parametrize("ranks", slow_but_for([2, 4, 8], quick=[4]))
def test_skewed_ranks_are_clean_under_the_thread_sanitizer(ranks, tmp_path):
    program, states = program_of(plan_for(ranks)), mixing_states(ranks)
    (tmp_path / "step.cc").write_text(program.source)
    sources = ["tests/ranks/exchange_harness.cc", "ffi/step.cc", tmp_path / "step.cc"]
    flags = ["-O1", "-fsanitize=thread", "-fno-strict-aliasing", "-Icsrc"]
    (table,), files = program.constants, [tmp_path / "table", tmp_path / "states"]
    table.tofile(files[0])
    states.tofile(files[1])
    numbers = map(str, (ranks, STEPS, program.arena_bytes, program.mailbox_bytes))
    assert_passes(build(tmp_path / "harness", *flags, *sources), *numbers, *files)
    np.testing.assert_array_equal(np.fromfile(files[1], np.uint32), mixed(states, STEPS).ravel())


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"ranks": 2}, "trades with 4 of 2 ranks"),
        ({"slot_bytes": 128}, "overruns its slot"),
        ({"mailbox_bytes": 4096}, "slots outside"),
    ],
)
def test_the_verifier_rejects_mailboxes_that_do_not_serve_every_rank(change, fault):
    plan = plan_for(4)
    with pytest.raises(PlanError, match=f"The exchange at .*{fault}"):
        verify.verify(
            plan.schedule, replace(plan.memory, peers=plan.memory.peers._replace(**change)), plan.target
        )


def test_more_exchanges_than_there_are_tags_are_refused():
    with pytest.raises(PlanError, match="past 65,535 exchanges"):
        target = replace(runtime.resolve_target("h100"), workers=1)
        jax_mpk.explain(on_axis(mixing, "r", 8), jax.ShapeDtypeStruct((12 << 20,), np.uint32), target=target)


def test_a_large_exchange_among_many_ranks_is_warned_of():
    assert not program_of(plan_for(8, 132, 1 << 16)).warnings
    (warning, *_) = program_of(plan_for(8, 132, 1 << 19)).warnings
    assert "each rank pushes" in warning and "fallback=True" in warning
