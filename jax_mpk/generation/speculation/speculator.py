"""Gives each request its speculation policy, at a cost that is given, measured or estimated."""

from __future__ import annotations

from functools import partial

import jax
import numpy as np

from ..config import RunOptions
from ..request import Request
from ..runner.programs import Variant
from ..runner.runner import Runner
from .cost import Measured, estimated_cost, measured_cost, remembered_cost
from .policy import SpeculationPolicy
from .proposers import chain_length
from .replay import LookupReplay

_TIMED_LENGTH = 256  # of the text on which the two kinds of step are compared


def policy_for(request: Request, options: RunOptions, runner: Runner) -> SpeculationPolicy:
    """Compiles what the request needs, unless that has been done."""
    programs, size, has_draft = runner.programs, options.tree_nodes, options.draft is not None
    variant = runner.catalog.step_for(Variant(1, request.features))
    if options.guess_cost is not None:
        cost = float(options.guess_cost)
    elif request.has_own_seed and programs.adapters[0].dtype != np.float32:
        cost = estimated_cost(programs.adapters, size)  # a seed's text must not hang on any timing
    else:
        cost = cost_on_device(runner, variant)
    replay = None if has_draft else LookupReplay(size)
    policy = SpeculationPolicy(cost, 1 + chain_length(size, has_draft), programs.lengths, replay)
    if jax.default_backend() != "cpu":  # a try's single steps wait for the host, which takes several steps
        policy.consider_prompt(len(request.prompt))
    return policy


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
    model = programs.adapters[0].model
    length = min(_TIMED_LENGTH, min(programs.geometry.capacity - programs.tree_size, model.context) // 2)
    runner.set_idle_text(both[1], [token % min(length // 2 + 1, model.vocabulary) for token in range(length)])
    plain, speculative = (
        partial(runner.run_idle, kind, max(programs.chunks[kind]), max(length - 1, 0)) for kind in both
    )
    return measured_cost(plain, speculative)
