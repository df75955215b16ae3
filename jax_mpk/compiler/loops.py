"""Maps one step's phases onto threads: which share a loop, how wide its vectors are, what it fetches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from jax_mpk.compiler.integers import ceil_div
from jax_mpk.compiler.ir.expr import Expr, from_index, within
from jax_mpk.compiler.ir.index import Index, Var, sizes_of, unflatten
from jax_mpk.compiler.ir.layout import element_bytes, locate
from jax_mpk.compiler.ir.rewrite import Rewriter, Transform, loads, walk
from jax_mpk.compiler.ir.tasks import Buffer, Local, Mailbox, Phase, team_size
from jax_mpk.compiler.target import WARP, Target

MAX_VECTOR = 8
_MAX_UNROLLED_OPS = 2048
_MAX_UNROLLED_JOINS = 16


@dataclass(frozen=True)
class Loop:
    """Phases over `row`, `step` and `lane`. A team of threads shares a row; a thread's step is one vector."""

    row: Var
    step: Var
    lane: Var
    phases: tuple[Phase, ...]
    fetches: tuple[Expr, ...]  # loads from memory that are issued together, before any is used
    team: int
    unroll: int
    registers: int
    is_resident: bool  # whether one batch of fetches covers the whole loop

    @property
    def threads(self) -> int:
        return ceil_div(self.row.size * self.team, WARP) * WARP


def vector_start(array: Buffer, indices: Sequence[Index], lane: Var) -> Index | None:
    """Where the lanes' elements start, if they are neighbours and aligned."""
    index, offset = locate(array, indices)
    start = index - lane.index
    aligned = start.is_multiple_of(lane.size) and offset % lane.size == 0
    return start if aligned and lane not in start.vars else None


def plan_loops(phases: Sequence[Phase], target: Target) -> list[Loop]:
    reduced = [(math.prod(sizes_of(phase.vars)), phase.over.size) for phase in phases if phase.over]
    groups: dict[tuple[int, int, bool], list[Phase]] = {}
    for phase in phases:
        size = math.prod(sizes_of(phase.vars))
        if phase.over:
            shape = size, phase.over.size
        elif phase.is_keyed:
            shape = 1, size
        else:
            # In a reduction's loop, a phase of the same size usually shares its loads.
            shape = next((shape for shape in reduced if math.prod(shape) == size), (1, size))
        groups.setdefault((*shape, phase.is_keyed), []).append(phase)
    elements = sum(rows * length for rows, length, _ in groups)
    return [_loop(rows, length, members, target, elements) for (rows, length, _), members in groups.items()]


def _loop(rows: int, length: int, phases: list[Phase], target: Target, elements: int) -> Loop:
    threads, budget = target.threads, target.tuning.fetch_registers
    reduces = any(phase.over for phase in phases)
    team = team_size(rows, length, threads) if reduces else threads
    # The narrowest vectors that give each thread one step finish soonest.
    wanted = ceil_div(length, team) if reduces else min(ceil_div(elements, threads), ceil_div(length, WARP))
    width = math.gcd(min(MAX_VECTOR, 1 << (wanted - 1).bit_length()), length)
    while True:
        row, step, lane = Var("row", rows), Var("step", length // width), Var("lane", width)
        moved = tuple(_move(phase, row, step, lane) for phase in phases)
        exprs = [expr for phase in moved for expr in phase.exprs]
        static = [a for a in loads(*exprs) if not isinstance(a.attr, Local) and _is_addressed_early(a)]
        scattered = [a for a in static if lane in a.vars and vector_start(a.attr, a.indices, lane) is None]
        polled = [access for access in static if isinstance(access.attr, Mailbox)]
        fits = sum(_registers(access, lane) for access in polled) <= budget
        if width == 1 or (fits and not any(access in scattered for access in polled)):
            break
        width //= 2
    if not reduces:
        team = min(threads, 1 << (step.size - 1).bit_length())
    steps = ceil_div(step.size, team)
    fetches = [a for a in static if a not in scattered and (steps <= 4 or step in a.vars)]
    registers = partial(_registers, lane=lane)
    while sum(map(registers, fetches)) > budget:
        fetches.pop()
    per_step = sum(map(registers, fetches))
    most = min(budget // max(per_step, 1), _MAX_UNROLLED_OPS // (width * len(walk(*exprs))), 16)
    if phases[0].is_keyed:
        most = min(most, _MAX_UNROLLED_JOINS // width)
    unroll = ceil_div(steps, ceil_div(steps, max(most, 1)))
    resident = unroll == steps and rows * team <= threads
    return Loop(row, step, lane, moved, tuple(fetches), team, unroll, unroll * per_step, resident)


def _registers(access: Expr, lane: Var) -> int:
    """What one load in flight holds. Narrow polls are strided, and often keep an address each."""
    width = lane.size if lane in access.vars else 1
    data = ceil_div(element_bytes(access.attr) * width, 4)
    return data + (isinstance(access.attr, Mailbox) and width < 4) * min(data, 2)


def _is_addressed_early(access: Expr) -> bool:
    """Whether a load's address needs nothing that its own loop fetches."""
    needed = loads(*(from_index(index) for index in access.indices if index.reads))
    return all(isinstance(inner.attr, Local) for inner in needed)


def _move(phase: Phase, row: Var, step: Var, lane: Var) -> Phase:
    along = step.index * lane.size + lane.index
    if phase.over:
        flat, bindings = row.index, {phase.over: along}
    else:
        flat, bindings = row.index * (step.size * lane.size) + along, {}
    move = Rewriter(bindings | dict(zip(phase.vars, unflatten(flat, sizes_of(phase.vars)), strict=True)))

    def same_for_all_lanes(expr: Expr) -> Expr | None:
        if lane not in expr.vars:
            return expr
        if expr.op == "within" and expr.attr % lane.size == 0:
            start = expr.indices[0] - lane.index
            if lane not in start.vars and start.is_multiple_of(lane.size):
                return within(start, expr.attr)
        return None

    tidy = Transform(same_for_all_lanes)
    indices = tuple(map(move.index, phase.indices))
    return replace(phase, indices=indices, value=tidy(move(phase.value)), guard=tidy(move(phase.guard)))
