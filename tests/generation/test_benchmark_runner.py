"""The runner that times many steps, in processes of their own."""

import json
import os
import threading
import time
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.architectures.architecture import Random, matrix
from benchmarks.generated.__main__ import main
from benchmarks.runner import Case, Job, Settings, run
from benchmarks.runner.ranking import ranking
from benchmarks.runner.turns import Turns


def step(weights, state, scale):
    return jnp.tanh(state @ weights) * scale


def case(fn=step):
    return Case(
        fn, (matrix(64, 64), Random((2, 64), traffic=2), np.asarray(2, jnp.bfloat16)), 1, facts={"rows": 2}
    )


def by_name(jobs, **settings):
    lines = list(run([Job(*job) for job in jobs.items()], Settings(**settings)))
    assert sorted(line["name"] for line in lines) == sorted(jobs)
    return {line["name"]: line for line in lines}


def test_a_step_is_timed_beside_one_that_is_refused():
    lines = by_name({"good": case, "refused": partial(case, jnp.fft.fft)})
    good = lines["good"]
    assert good["agrees"] and 0 < good["error"] <= good["allowed"] and "failure" not in good
    assert (good["rows"], good["bytes_needed"]) == (2, 2 * 64 * (64 + 4))
    assert good["speedup"] == pytest.approx(good["xla_us"] / good["mpk_us"], rel=0.1, abs=0.01)
    assert lines["refused"]["failure"].startswith("planning: ")
    assert "1 FAILED" in "".join(ranking(list(lines.values()), 5))


@pytest.mark.slow
def test_a_crash_or_a_hang_costs_only_its_own_step():
    jobs = {"first": case, "crash": partial(os._exit, 3), "hang": partial(time.sleep, 600), "last": case}
    lines = by_name(jobs, step_seconds=20)
    assert lines["first"]["agrees"] and lines["last"]["agrees"]
    assert lines["crash"]["failure"] == "making: its process ended with code 3"
    assert lines["hang"]["failure"] == "making: over 20 seconds"


def test_a_run_ends_when_its_time_is_up():
    lines = by_name({"hang": partial(time.sleep, 600), "other": case}, seconds=1)
    assert {line["failure"] for line in lines.values()} == {"the run was out of time"}


def test_whoever_waits_to_time_goes_before_those_who_would_compile(tmp_path):
    turns, order = Turns(tmp_path), []

    def take(turn):
        with turn():
            order.append(turn.__name__)

    threads = [threading.Thread(target=take, args=[turn]) for turn in (turns.alone, turns.shared)]
    with turns.shared():
        take(turns.shared)
        for thread in threads:
            thread.start()
            thread.join(0.5)
        order.append("released")
    for thread in threads:
        thread.join()
    assert order == ["shared", "released", "alone", "shared"]


@pytest.mark.slow
def test_the_command_lists_plans_and_times(capsys, tmp_path):
    main(["--seeds", "1", "3", "--plan-only"])
    output = capsys.readouterr()
    lines = list(map(json.loads, output.out.splitlines()))
    assert len(lines) == 2 and all(line["estimate_us"] > line["floor_us"] > 0 for line in lines)
    assert "furthest above the floor" in output.err

    main(["2,batch=2", "--tiny", "--cache", str(tmp_path)])
    line = json.loads(capsys.readouterr().out)
    assert line["agrees"] and line["draws"].startswith("batch=2,") and any((tmp_path / "jax_mpk").iterdir())
