"""How long one task takes over its generated code, were device memory no limit."""

import math
from collections.abc import Sequence
from itertools import groupby

from jax_mpk.compiler.integers import ceil_div
from jax_mpk.compiler.ir.expr import Expr
from jax_mpk.compiler.ir.graph import Input
from jax_mpk.compiler.ir.index import Var
from jax_mpk.compiler.ir.layout import element_bytes, locate, runs_along
from jax_mpk.compiler.ir.rewrite import distinct, loads, operations_of, walk
from jax_mpk.compiler.ir.tasks import Local, Mailbox, Phase
from jax_mpk.compiler.loops import LONG_LOOP, Loop, plan_loops
from jax_mpk.compiler.target import WARP, Target

_MAX_DRAWN_KEYS = 16  # csrc/cuda/sort.h finds so few without merging
_SECTOR_BYTES = 32
_ADDRESS_OPERATIONS = 3  # of an element that is loaded or stored alone


def operations(phase: Phase) -> int:
    """Work that does not vary within the phase is hoisted out of its loop."""
    varying = {*phase.vars, phase.over}
    return phase.terms + sum(
        (operations_of(part) + (part.op == "load")) * (1 if varying.isdisjoint(part.vars) else phase.terms)
        for part in walk(*phase.exprs)
    )


def steps_time(phases: Sequence[Phase], task: Var, target: Target) -> float:
    in_order = sorted(phases, key=lambda phase: phase.step)
    return sum(_step_time(list(own), task, target) for _, own in groupby(in_order, lambda phase: phase.step))


def _step_time(phases: Sequence[Phase], task: Var, target: Target) -> float:
    tuning = target.tuning
    long = [p for p in phases if p.terms >= LONG_LOOP * target.threads and not (p.sorts or p.is_keyed)]
    short = [phase for phase in phases if phase not in long]
    moved = {access: min(distinct(access, task), p.terms) for p in short for access in loads(*p.exprs)}
    nbytes = sum(n * element_bytes(a.attr) for a, n in moved.items() if not isinstance(a.attr, Local))
    time = tuning.barrier + len(phases) * tuning.phase_time + nbytes / tuning.poll_rate
    time += sum(map(operations, phases)) / tuning.operation_rate + sum(_latency(p, target) for p in short)
    return time + sum(_memory_time(loop, task, target) for loop in plan_loops(long, target))


def _memory_time(loop: Loop, task: Var, target: Target) -> float:
    """A long loop waits for each batch of its loads, and for each one that it cannot fetch."""
    tuning, fetched = target.tuning, {access for wave in loop.waves for access in wave}
    exprs = [expr for phase in loop.phases for expr in phase.exprs]
    accesses = [a for a in loads(*exprs) if not isinstance(a.attr, Local) and loop.step in a.vars]
    passes, steps = ceil_div(loop.row.size * loop.team, target.threads), ceil_div(loop.step.size, loop.team)
    lanes, vectors = loop.lane.size, loop.row.size * loop.step.size
    neighbour = loop.row if loop.is_across or loop.team == 1 else loop.step
    trips, nbytes, alone = ceil_div(steps, loop.unroll) * len(loop.waves), 0.0, 0
    for access in accesses:
        address, each = locate(access.attr, access.indices)[0], element_bytes(access.attr)
        is_near = isinstance(access.attr, Input) and distinct(access, task) * each <= tuning.table_bytes
        if loop.lane in access.vars:
            each = lanes * (each if runs_along(address, loop.lane) else _SECTOR_BYTES)
        elif lanes > 1 or not (runs_along(address, neighbour) or _permutes_a_row(access, neighbour, target)):
            each = _SECTOR_BYTES // (1 if neighbour in access.vars else WARP)
        nbytes += 0 if is_near else vectors * each
        trips += 0 if is_near or access in fetched else steps
        alone += vectors * (lanes == 1)
    waiting = max(passes * trips * tuning.batch_latency - tuning.batch_latency, nbytes / tuning.load_rate)
    return waiting + alone * _ADDRESS_OPERATIONS / tuning.operation_rate


def _permutes_a_row(access: Expr, var: Var, target: Target) -> bool:
    """As a reversal or a gather does. L1 then keeps each sector until all of it is used."""
    last, row_bytes = access.indices[-1], access.attr.shape[-1] * element_bytes(access.attr)
    is_gathered = last.reads and var in last.vars and row_bytes <= target.tuning.table_bytes
    return is_gathered or runs_along(-locate(access.attr, access.indices)[0], var)


def _latency(phase: Phase, target: Target) -> float:
    """Of work that a thread can only do in turn: a sort's rounds, a warp's joins, and a search's polls."""
    tuning = target.tuning
    if phase.over and phase.sorts:
        each, (fixed, per_key) = ceil_div(phase.over.size, target.threads), tuning.merge_round
        is_drawn = phase.vars[0].size <= _MAX_DRAWN_KEYS and phase.over.size >= target.threads
        return (2 if is_drawn else ((phase.over.size - 1) // each).bit_length()) * (fixed + per_key * each)
    polls: dict[Expr, int] = {}
    for part in walk(*phase.exprs):
        polls[part] = max(map(polls.__getitem__, part.operands), default=0) + isinstance(part.attr, Mailbox)
    is_ordered = phase.is_keyed and isinstance(phase.buffer, Local) and phase.buffer.parts > 1
    turns = math.ceil(phase.terms / target.threads)
    return turns * tuning.ordered_join * is_ordered + max(max(polls.values()) - 1, 0) * tuning.poll_latency
