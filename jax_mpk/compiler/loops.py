"""Maps one step's phases onto threads: which share a loop, how wide its vectors are, what it fetches."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby

from jax_mpk.compiler.formats.streams import CHUNK_BYTES
from jax_mpk.compiler.integers import ceil_div
from jax_mpk.compiler.ir.expr import Expr, all_of, apply, from_index, within
from jax_mpk.compiler.ir.index import Index, Var, sizes_of, unflatten
from jax_mpk.compiler.ir.layout import element_bytes, locate
from jax_mpk.compiler.ir.rewrite import Rewriter, Transform, distinct, loads, walk
from jax_mpk.compiler.ir.tasks import Buffer, Local, Mailbox, Phase, Spread
from jax_mpk.compiler.target import WARP, Target

MAX_VECTOR = 8
LONG_LOOP = 32  # terms for each thread, from which a loop is bound by throughput and not by latency
MIN_SHARING = 8  # terms for each value of a part of them, from which that part belongs in a table
_MAX_UNROLLED_OPS = 2048
_MAX_UNROLLED_JOINS = 16
_MAX_WAVES = 2
_MAX_GUARDS = 4


@dataclass(frozen=True)
class Loop:
    """Phases over `row`, `step` and `lane`. A team of threads shares a row; a thread's step is one vector.

    The vector's lanes are terms of one row, or else, if it `is_across`, one term of as many rows.
    """

    row: Var
    step: Var
    lane: Var
    phases: tuple[Phase, ...]  # a reduction is here once for each row of a thread's block
    # Loads from memory that are issued together, before any is used. A wave may give the next its addresses.
    waves: tuple[tuple[Expr, ...], ...]
    guards: Mapping[Expr, Expr]  # of those that only some steps need, as a cache's new rows are
    team: int
    unroll: int
    registers: int
    is_resident: bool  # whether one batch of fetches covers the whole loop
    is_across: bool

    @property
    def threads(self) -> int:
        return ceil_div(self.row.size * self.team, WARP) * WARP


def vector_start(array: Buffer, indices: Sequence[Index], lane: Var) -> Index | None:
    """Where the lanes' elements start, if they are neighbours and aligned."""
    index, offset = locate(array, indices)
    start = index - lane.index
    unit = min(lane.size, CHUNK_BYTES // element_bytes(array))  # no instruction moves more
    aligned = start.is_multiple_of(unit) and offset % unit == 0
    return start if aligned and lane not in start.vars else None


def plan_loops(phases: Sequence[Phase], target: Target) -> list[Loop]:
    keys = {p: (math.prod(sizes_of(p.vars)), p.over.size, p.spread) for p in phases if p.over}
    plain = [key for key in keys.values() if key[2] and not key[2].across and key[2].block == 1]
    groups: dict[tuple[int, int, Spread | None, bool], list[Phase]] = {}
    for phase in phases:
        size = math.prod(sizes_of(phase.vars))
        # In a reduction's loop, a phase of the same size usually shares its loads.
        alike = (key for key in plain if key[0] * key[1] == size and not phase.is_keyed)
        key = keys.get(phase) or next(alike, (1, size, None))
        groups.setdefault((*key, phase.is_keyed), []).append(phase)
    elements = sum(rows * length for rows, length, *_ in groups)
    return [_loop(*key[:3], members, target, elements) for key, members in groups.items()]


def _loop(
    rows: int, length: int, spread: Spread | None, phases: list[Phase], target: Target, elements: int
) -> Loop:
    threads, budget = target.threads, target.tuning.fetch_registers
    team, across, block = spread or Spread(threads)
    is_long = rows * length >= LONG_LOOP * threads and not phases[0].is_keyed
    # The narrowest vectors that give each thread one step finish soonest.
    wanted = ceil_div(length, team) if spread else min(ceil_div(elements, threads), ceil_div(length, WARP))
    width = across or math.gcd(min(MAX_VECTOR, 1 << (wanted - 1).bit_length()), length)
    while True:
        row, lane = Var("row", rows // block // max(across, 1)), Var("lane", width)
        step = Var("step", length if across else length // width)
        moved = tuple(_move(p, row, step, lane, member) for p in phases for member in range(block))
        exprs = [expr for phase in moved for expr in phase.exprs]
        wave_of = _waves(exprs, is_long)
        scattered = [a for a in wave_of if lane in a.vars and vector_start(a.attr, a.indices, lane) is None]
        polled = [access for access in wave_of if isinstance(access.attr, Mailbox)]
        fits = sum(_registers(access, lane) for access in polled) <= budget
        # Only vectors are fetched, so a long loop must narrow them to whatever its large loads allow.
        is_large = partial(_is_large, loop=(row, step, lane))
        is_hindered = any(access in polled or (is_long and is_large(access)) for access in scattered)
        mailboxes = (a.attr for a in polled if lane in a.vars), (phase.buffer for phase in phases)
        cell = max((element_bytes(box) for box in chain(*mailboxes) if isinstance(box, Mailbox)), default=1)
        if width == 1 or across or (fits and not is_hindered and width * cell <= target.tuning.vector_bytes):
            break
        width //= 2
    if not spread:
        team = min(threads, 1 << (step.size - 1).bit_length())
    steps = ceil_div(step.size, team)
    registers = partial(_registers, lane=lane)
    fetches = [a for a in wave_of if a not in scattered and (steps <= 4 or step in a.vars)]
    fetches.sort(key=wave_of.__getitem__)
    budget -= width * block // 2 * bool(across)  # for its totals
    while sum(map(registers, fetches)) > budget:
        fetches.pop()
    per_step = sum(map(registers, fetches))
    operations = _MAX_UNROLLED_OPS if wave_of or is_long else target.tuning.unrolled_ops
    most = min(budget // max(per_step, 1), operations // (width * len(walk(*exprs))))
    most = min(most, _MAX_UNROLLED_JOINS // width if phases[0].is_keyed else 32 if is_long else 16)
    unroll = ceil_div(steps, ceil_div(steps, max(most, 1)))
    waves = tuple(tuple(wave) for _, wave in groupby(fetches, wave_of.__getitem__))
    resident = unroll == steps and row.size * team <= threads and len(waves) <= 1
    guards = _guards(exprs, lane) if is_long else {}
    return Loop(
        row, step, lane, moved, waves, guards, team, unroll, unroll * per_step, resident, bool(across)
    )


def _waves(exprs: Sequence[Expr], is_long: bool) -> dict[Expr, int]:
    """The loads from memory that can be fetched, each with the trips there that its address takes."""
    found: dict[Expr, int] = {}
    for access in (access for access in loads(*exprs) if not isinstance(access.attr, Local)):
        needed = loads(*(from_index(index) for index in access.indices if index.reads))
        trips = max(
            (found.get(a, _MAX_WAVES) + 1 for a in needed if not isinstance(a.attr, Local)), default=0
        )
        if trips < (_MAX_WAVES if is_long else 1):
            found[access] = trips
    return found


def _guards(exprs: Sequence[Expr], lane: Var) -> dict[Expr, Expr]:
    """For each load under selects, those of their conditions that are known before any fetch."""
    under: dict[Expr, tuple[Expr, ...]] = dict.fromkeys(exprs, ())
    for part in reversed(walk(*exprs)):
        test = part.args[0] if part.op == "select" and lane not in part.args[0].vars else None
        is_known = test is not None and all(isinstance(access.attr, Local) for access in loads(test))
        for at, operand in enumerate(part.operands):
            own = under[part]
            if test and is_known and at and len(own) < _MAX_GUARDS:
                own = (*own, test if at == 1 else apply("not", test))
            under[operand] = tuple(each for each in under.get(operand, own) if each in own)
    return {part: all_of(tests) for part, tests in under.items() if part.op == "load" and tests}


def _is_large(access: Expr, loop: Sequence[Var]) -> bool:
    """Whether few of a loop's terms share an element of it."""
    return MIN_SHARING * distinct(access) > math.prod(sizes_of(loop))


def _registers(access: Expr, lane: Var) -> int:
    """What one load in flight holds. Narrow polls are strided, and often keep an address each."""
    width = lane.size if lane in access.vars else 1
    data = ceil_div(element_bytes(access.attr) * width, 4)
    return data + (isinstance(access.attr, Mailbox) and width < 4) * min(data, 2)


def _move(phase: Phase, row: Var, step: Var, lane: Var, member: int) -> Phase:
    along = step.index * lane.size + lane.index
    if phase.over and phase.spread and phase.spread.across:
        flat, bindings = (row.index + member * row.size) * lane.size + lane.index, {phase.over: step.index}
    elif phase.over:
        flat, bindings = row.index + member * row.size, {phase.over: along}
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
