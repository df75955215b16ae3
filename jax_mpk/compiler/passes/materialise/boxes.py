"""Cuts light work into boxes, one for each task, in shapes that suit how its large loads lie."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_mpk.compiler.integers import ceil_div, floor_power, largest_divisor, round_up
from jax_mpk.compiler.ir.expr import Expr, all_of
from jax_mpk.compiler.ir.graph import Reduce
from jax_mpk.compiler.ir.index import Index, Var, sizes_of, unflatten
from jax_mpk.compiler.ir.relabel import digits, tile_start
from jax_mpk.compiler.ir.rewrite import Rewriter, substitute
from jax_mpk.compiler.loops import MAX_VECTOR
from jax_mpk.compiler.passes.footprint import Footprint
from jax_mpk.compiler.passes.materialise.keyed import keyed_extents
from jax_mpk.compiler.passes.materialise.transposing import transposed_bytes
from jax_mpk.compiler.target import Target

_ODD_RUN = 256
_EVEN_SLACK = 1.07  # by which a box may grow to divide its axis
_SHARING_ROWS = 8  # of a task, where they all read the same large operand


class LightWork(NamedTuple):
    terms: int  # roughly, for one element: its longest own reduction, or its number of loads
    reduces: bool
    keyed: tuple[Reduce, ...]  # those of its own reductions that one pass over the terms can serve
    large: Sequence[Footprint]
    by_rows: bool = False  # whether a task must have whole rows


class Boxes(NamedTuple):
    task: Var
    inside: list[Var]  # the variables within a task
    bindings: dict[Var, Index]  # the old variables, from those and the task
    owned: Expr  # whether an element is this task's to store


class _Growth(NamedTuple):
    """A box grows along each variable in turn, in its units, until it has the elements wanted."""

    order: list[Var]
    units: dict[Var, int]
    wanted: int
    may_exceed: bool  # which it may not where it passes through shared memory


def boxes_for(vars: Sequence[Var], work: LightWork, workers: int, target: Target) -> Boxes:
    """Tasks that cover `vars`."""
    if work.large and not (work.keyed or work.by_rows) and not work.large[0].runs_along(vars[-1:]):
        # A reshape may hide the axis that memory runs along.
        cut = digits([work.large[0].address], vars)
        if len(cut.vars) > sum(var.size > 1 for var in vars):
            finer = [Footprint(substitute(each.access, cut.join), each.elements) for each in work.large]
            boxes = boxes_for(cut.vars, work._replace(large=finer), workers, target)
            place = Rewriter(boxes.bindings)
            return boxes._replace(bindings={var: place.index(index) for var, index in cut.join.items()})
    return boxes_of(vars, extents_for(vars, work, workers, target))


def boxes_of(vars: Sequence[Var], extents: Sequence[int]) -> Boxes:
    counts = [ceil_div(var.size, extent) for var, extent in zip(vars, extents, strict=True)]
    task = Var("task", math.prod(counts))
    inside = [Var(f"b{d}", extent) for d, extent in enumerate(extents)]
    bindings, owned = {}, []
    for var, tile, within in zip(vars, unflatten(task.index, counts), inside, strict=True):
        start, own = tile_start(tile, within, var.size)
        bindings[var] = start + within.index
        owned.append(own)
    return Boxes(task, inside, bindings, all_of(owned))


def extents_for(vars: Sequence[Var], work: LightWork, workers: int, target: Target) -> list[int]:
    if work.keyed and not work.by_rows:
        return keyed_extents(vars, work.keyed, target)
    size, least = math.prod(sizes_of(vars)), target.tuning.task_terms
    # A piece of a long reduction fills a task.
    wanted = max(ceil_div(size, workers), 1 if work.terms >= least // 2 else ceil_div(least, work.terms))
    if work.reduces:
        wanted = min(wanted, target.tuning.reduced_outputs)
    if work.by_rows:
        wanted = max(wanted, vars[-1].size)
    order = [var for var in reversed(vars) if var.size > 1]
    plain = _Growth(order, dict.fromkeys(vars, 1), wanted, not work.reduces)
    if work.reduces and work.large:
        growth = _for_reducing(plain, work.large, target)
    elif work.large and vars:
        growth = _for_transposing(plain, vars[-1], work.large, target) or _for_odd_rows(plain, vars[-1])
    else:
        growth = plain
    return _grown(vars, growth, workers)


def _for_reducing(plain: _Growth, large: Sequence[Footprint], target: Target) -> _Growth:
    order, units = list(plain.order), dict(plain.units)
    for each in large:
        if along := each.runs_along(order):
            units[along] = min(along.size, each.run(target.tuning.run_bytes))
            order.sort(key=lambda var: var is not along)
            break
    if sharing := next((var for var in order if var not in large[0].access.vars), None):
        room = min(_SHARING_ROWS, 2 * plain.wanted // math.prod(units.values()))
        units[sharing] = largest_divisor(sharing.size, room)
    return plain._replace(order=order, units=units)


def _for_transposing(plain: _Growth, last: Var, large: Sequence[Footprint], target: Target) -> _Growth | None:
    runs = ((each, each.runs_along(plain.order)) for each in large)
    crossing = [(each, var) for each, var in runs if var and var is not plain.order[0]]
    if not crossing:
        return None
    held, along = sum(each.access.attr.dtype.itemsize for each, _ in crossing), crossing[0][1]
    wanted = floor_power(min(2 * plain.wanted - 1, transposed_bytes(target) // held))
    side = 1 << (wanted.bit_length() - 1) // 2
    order = sorted(plain.order, key=lambda var: (var is not last, var is not along))
    return _Growth(order, plain.units | {along: min(along.size, side)}, wanted, False)


def _for_odd_rows(plain: _Growth, last: Var) -> _Growth:
    """With no vectors, each element has its own address, which is cheap only in rows of a power of two."""
    if last.size % MAX_VECTOR == 0 or last.size <= _ODD_RUN or len(plain.order) < 2:
        return plain
    return plain._replace(order=[*plain.order[1:], last], units=plain.units | {last: _ODD_RUN})


def _grown(vars: Sequence[Var], growth: _Growth, workers: int) -> list[int]:
    extents = dict(growth.units)
    for var in growth.order:
        remaining = ceil_div(growth.wanted, math.prod(extents.values()) // extents[var])
        is_vector = var is vars[-1] and growth.units[var] == 1 and remaining >= MAX_VECTOR
        unit = MAX_VECTOR if is_vector else growth.units[var]
        extents[var] = min(var.size, round_up(remaining, unit))
        others = math.prod(ceil_div(other.size, extents[other]) for other in vars if other is not var)
        # A few tasks more than workers would take twice as long.
        if (
            growth.may_exceed
            and 1 < remaining < var.size
            and 0 < workers // others < ceil_div(var.size, extents[var])
        ):
            extents[var] = min(var.size, round_up(ceil_div(var.size, workers // others), unit))
        # A box that overlaps its neighbour tests every element.
        roomy = range(extents[var], int(extents[var] * _EVEN_SLACK) + 1, unit) if growth.may_exceed else ()
        extents[var] = next((even for even in roomy if var.size % even == 0), extents[var])
    return [extents[var] for var in vars]
