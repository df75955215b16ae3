"""What a speculative step costs, drafting included, in plain steps: given, measured or estimated."""

from __future__ import annotations

import bisect
import math
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jax_mpk.runtime import cache_get, cache_put

from ..request import Request
from ..runner.adapter import ModelAdapter
from ..runner.programs import Programs, Variant
from ..runner.runner import Runner
from ..runner.setup import gpu_costs

_MOST_ROUNDS, _AGREEING, _SPREAD = 12, 3, 1.08
_LEAST_COST = 1.1  # a tree holds a plain step's work, so less is noise
_CPU_ROW_COST = 0.3  # of each further token in a step
_GPU_TREE_SECONDS = 150e-6  # to grow trees, mask them and accept from them
_TIMED_LENGTH = 256  # of the text on which the two kinds of step are compared


class Measured(NamedTuple):
    cost: float
    is_steady: bool


def cost_of(runner: Runner, given: float | None, requests: Sequence[Request]) -> float:
    """For the program that these requests will run, which is compiled unless that has been done."""
    programs = runner.programs
    if not programs.tree_shape(variant := runner.variant_for(requests)):
        return math.inf
    if given is not None:
        return float(given)
    if variant.is_masked:  # whose steps wait for masks that idle lanes do not need
        return estimated_cost(programs, variant)
    if programs.adapters[0].dtype != np.float32 and all(request.has_own_seed for request in requests):
        return estimated_cost(programs, variant)  # a seed's text must not hang on any timing
    return cost_on_device(runner, variant)


def cost_on_device(runner: Runner, variant: Variant) -> float:
    costs, both = runner.programs.guess_costs, [variant._replace(speculates=kind) for kind in (False, True)]
    if variant not in costs:
        with runner.catalog.compiling():
            digests = " ".join(runner.programs.digests[kind] for kind in both)
            costs[variant] = remembered_cost(digests, partial(_time, runner, both))
    return costs[variant]


def _time(runner: Runner, both: list[Variant]) -> Measured:
    """On a made-up text, whose draft tokens differ so as to reach many experts."""
    programs = runner.programs
    length = min(_TIMED_LENGTH, min(programs.geometry.capacity, programs.adapters[0].model.context) // 2)
    tokens = min(length // 2 + 1, programs.adapters[0].model.vocabulary)
    runner.set_idle_text(both[1], [token % tokens for token in range(length)])
    plain, speculative = (
        partial(runner.run_idle, kind, max(programs.chunks[kind]), max(length - 1, 0)) for kind in both
    )
    return measured_cost(plain, speculative)


def measured_cost(
    plain: Callable[[], int], speculative: Callable[[], int], clock: Callable[[], float] = time.perf_counter
) -> Measured:
    """Each function runs a chunk, waits for it, and gives its number of steps.

    They take turns, so that a slow spell meets both, until the best few times of each agree. The very best
    counts, since a first run and a busy host only ever add to it.
    """
    plains, trees, is_steady = list[float](), list[float](), False
    while not is_steady and len(plains) < _MOST_ROUNDS:
        for run, times in ((plain, plains), (speculative, trees)):
            began, steps = clock(), run()
            bisect.insort(times, (clock() - began) / steps)
        is_steady = len(plains) > _AGREEING and all(
            times[_AGREEING - 1] <= _SPREAD * times[0] for times in (plains, trees)
        )
    return Measured(max(_LEAST_COST, round(trees[0] / plains[0], 1)), is_steady)


def remembered_cost(programs: str, measure: Callable[[], Measured]) -> float:
    """Measured once for these programs and this device, so that every process switches at the same tokens."""
    device = jax.local_devices()[0]
    cores = len(os.sched_getaffinity(0)) if device.platform == "cpu" else 0
    key = f"guess cost {jax.__version__} {device.device_kind} {cores} {programs}"
    if (kept := cache_get(key)) is not None:
        return float(kept)
    cost, is_steady = measure()
    if is_steady:  # or a busy spell would be remembered for ever
        cache_put(key, repr(cost).encode())
    return cost


def estimated_cost(programs: Programs, variant: Variant) -> float:
    """From the models' shapes alone."""
    (model, *drafts), shape, batch = programs.adapters, programs.tree_shape(variant), variant.batch
    assert shape and programs.proposer
    is_cpu = jax.default_backend() == "cpu"

    def step(adapter: ModelAdapter, rows: int) -> float:
        if is_cpu:
            return adapter.weight_bytes(rows) * (1 + _CPU_ROW_COST * (rows - 1))
        return gpu_costs(adapter).step(rows)

    drafting = sum(step(drafts[0], batch * tokens) for tokens in programs.proposer.passes(shape.nodes))
    total = step(model, shape.rows) + drafting + (0 if is_cpu else _GPU_TREE_SECONDS)
    return max(_LEAST_COST, round(total / step(model, batch), 1))
