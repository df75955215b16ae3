"""What a speculative step costs, drafting included, in plain steps."""

from __future__ import annotations

import bisect
import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from jax_mpk.runtime import cache_get, cache_put

from ..runner.adapter import ModelAdapter
from .proposers import chain_length

_MOST_ROUNDS, _AGREEING, _SPREAD = 12, 3, 1.08
_LEAST_COST = 1.1  # a tree holds a plain step's work, so less is noise
_GPU_NODE_COST, _CPU_NODE_COST = 0.09, 0.3  # of each further token in a step


class Measured(NamedTuple):
    cost: float
    is_steady: bool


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


def estimated_cost(adapters: Sequence[ModelAdapter], tree_size: int) -> float:
    """From the models' shapes alone. It suits small models, where a tree costs most."""
    model, *drafts = adapters
    node_cost = _CPU_NODE_COST if jax.default_backend() == "cpu" else _GPU_NODE_COST

    def cost_of(each: ModelAdapter, tokens: int) -> float:
        read = each.bytes_per_step([0], tokens) / model.bytes_per_step([0])
        layers = len(each.kinds) / len(model.kinds)
        return max(read, layers) * (1 + node_cost * (tokens - 1))

    drafting = sum(chain_length(tree_size, has_draft=True) * cost_of(draft, 2) for draft in drafts)
    return round(cost_of(model, tree_size) + drafting, 1)
