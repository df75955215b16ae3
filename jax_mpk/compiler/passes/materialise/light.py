"""The general path: a stage that computes any node, or any write, a box of elements to a task."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_mpk.compiler.integers import ceil_div, floor_power, largest_divisor, round_up
from jax_mpk.compiler.ir.dataflow import Write
from jax_mpk.compiler.ir.expr import Expr, all_of, apply, load
from jax_mpk.compiler.ir.graph import Map, Node, Reduce, axes, nodes_read
from jax_mpk.compiler.ir.index import Index, Var, indices_of, sizes_of, unflatten
from jax_mpk.compiler.ir.relabel import digits, tile_start
from jax_mpk.compiler.ir.rewrite import Rewriter, loads, operations_in, substitute
from jax_mpk.compiler.ir.tasks import Stage
from jax_mpk.compiler.loops import MIN_SHARING
from jax_mpk.compiler.passes.footprint import Footprint, large_loads
from jax_mpk.compiler.passes.materialise.builder import TaskBuilder
from jax_mpk.compiler.passes.materialise.homes import Home, Homes
from jax_mpk.compiler.passes.materialise.in_place import from_own_box, from_own_element, owned_extents
from jax_mpk.compiler.passes.materialise.keyed import is_worth_keys, keyed_extents
from jax_mpk.compiler.passes.materialise.transposing import transposed, transposed_bytes
from jax_mpk.compiler.passes.tile import Tiled
from jax_mpk.compiler.target import Target

_VECTOR = 8
_MAX_SURVEYED_NODES = 256
_MIN_SURVEYED_TERMS = 1 << 17  # fewer are a few loads for each thread, however they lie
_TERM_OPERATIONS = 24  # that take as long as a load
_ODD_RUN = 256
_SHARING_ROWS = 8  # of a task, where they all read the same large operand


class _Boxes(NamedTuple):
    task: Var
    inside: list[Var]  # the variables within a task
    bindings: dict[Var, Index]  # the old variables, from those and the task
    owned: Expr  # whether an element is this task's to store


class _Terms(NamedTuple):
    each: int  # roughly, for one element: its longest own reduction, or its number of loads
    reduces: bool
    keyed: tuple[Reduce, ...]  # those of its own reductions that one pass over the terms can serve


def node_stage(tiled: Tiled, homes: Homes, target: Target, node: Node, level: int) -> Stage:
    vars = axes(node.shape)
    # A value set aside is cut like the operand that is made from it, so that both run side by side.
    operand = homes.operands.get((level, node.size, node.shape[-1:])) if homes[node] is Home.ASIDE else node
    by_rows = bool(operand and operand.pin and operand.pin.is_operand and _reduces_its_rows(homes, operand))
    work = _terms(tiled, homes, [node], node, node.size)
    large = _large_loads(load(node, indices_of(vars)), node.size * work.each, homes, level, node)
    boxes = _boxes(vars, work, large, target.workers, target, by_rows)
    task = TaskBuilder(homes, target, boxes.task, level, node.source, own=node)
    indices = tuple(map(Rewriter(boxes.bindings).index, indices_of(vars)))
    value = _coalesced(task, boxes, task.inline(load(node, indices)))
    for buffer, at, stored in homes.destinations(node, indices, value):
        task.assign(boxes.inside, buffer, at, stored, boxes.owned)
    return task.finish("light", min(target.workers, boxes.task.size))


def write_stage(tiled: Tiled, homes: Homes, target: Target, write: Write, level: int, workers: int) -> Stage:
    work = _terms(tiled, homes, nodes_read(write.value), None, write.size)
    large = _large_loads(write.value, write.size * work.each, homes, level, None)
    workers = target.workers if work.reduces else workers
    if write.rereads is None:
        boxes = _boxes(write.vars, work, large, workers, target)
    else:
        extents = _extents(write.vars, work, large, workers, target)
        boxes = _boxes_of(write.vars, owned_extents(write, extents, target))
    task = TaskBuilder(homes, target, boxes.task, level, write.source)
    write = write.rewritten(Rewriter(boxes.bindings))
    indices = task.inline(load(write.result, write.indices)).indices
    guard = apply("and", boxes.owned, task.inline(write.guard))
    value = task.inline(write.value)
    if write.rereads:
        value = from_own_box(task, boxes.inside, write, value)
    elif write.rereads is not None:
        value = from_own_element(write, value)
    task.assign(boxes.inside, write.result, indices, _coalesced(task, boxes, value), guard)
    return task.finish("write" if write.result.alias else "light", min(target.workers, boxes.task.size))


def _large_loads(value: Expr, terms: int, homes: Homes, level: int, own: Node | None) -> Sequence[Footprint]:
    def body_of(node: Node) -> Expr | None:
        is_recomputed = isinstance(node, Map | Reduce) and (node is own or not homes.is_loaded(node, level))
        return node.bodies[0] if is_recomputed else None

    large = large_loads(value, body_of) if terms >= _MIN_SURVEYED_TERMS else ()
    return [each for each in large if MIN_SHARING * each.elements >= _MIN_SURVEYED_TERMS]


def _coalesced(task: TaskBuilder, boxes: _Boxes, value: Expr) -> Expr:
    return transposed(task, boxes.inside, task.hoisted(value, math.prod(sizes_of(boxes.inside))))


def _terms(tiled: Tiled, homes: Homes, nodes: Sequence[Node], own: Node | None, size: int) -> _Terms:
    longest, parts, operations, pending, seen = 1, 1, 0, list(nodes), set(nodes)
    by_keys: list[Reduce] = []
    while pending and len(seen) < _MAX_SURVEYED_NODES:
        node = pending.pop()
        if node.size < size or (node is not own and homes[node] is Home.STAGE):
            continue
        if isinstance(node, Map):
            parts = max(parts, sum(access.attr in tiled.grids for access in loads(node.body)))
            operations += operations_in(node.body) * (node.size == size)
            pending += [operand for operand in node.operands if operand not in seen]
            seen.update(node.operands)
        elif isinstance(node, Reduce):
            longest = max(longest, node.length)
            by_keys += [node] * (node.size == size and is_worth_keys(node))
    return _Terms(max(longest, parts, operations // _TERM_OPERATIONS), longest > 1, tuple(by_keys))


def _reduces_its_rows(homes: Homes, node: Node) -> bool:
    """Whether each row needs a reduction over as many terms, as a norm does. A task then reads a row once."""
    pending, seen = list(node.operands), set(node.operands)
    while pending and len(seen) < _MAX_SURVEYED_NODES:
        if homes[other := pending.pop()] is Home.STAGE:
            continue
        if isinstance(other, Reduce) and (other.size * other.length, other.length) == (
            node.size,
            node.shape[-1],
        ):
            return True
        pending += [operand for operand in other.operands if operand not in seen]
        seen.update(other.operands)
    return False


def _extents(
    vars: Sequence[Var],
    work: _Terms,
    large: Sequence[Footprint],
    workers: int,
    target: Target,
    by_rows: bool = False,
) -> list[int]:
    if work.keyed and not by_rows:
        return keyed_extents(vars, work.keyed, target)
    size, least, terms = math.prod(sizes_of(vars)), target.tuning.task_terms, work.each
    fewest = 1 if terms >= least // 2 else ceil_div(least, terms)  # a piece of a long reduction fills a task
    wanted = max(ceil_div(size, workers), fewest)
    if work.reduces:
        wanted = min(wanted, target.tuning.reduced_outputs)
    if by_rows:
        wanted = max(wanted, vars[-1].size)
    order, units = [var for var in reversed(vars) if var.size > 1], dict.fromkeys(vars, 1)
    crossing = [(each, var) for each in large if (var := each.runs_along(order))]
    if work.reduces and large:
        for each, var in crossing[:1]:
            units[var] = min(var.size, each.run(target.tuning.run_bytes))
            order.sort(key=lambda other: other is not var)
        for var in (var for var in order if var not in large[0].access.vars):
            room = min(_SHARING_ROWS, 2 * wanted // math.prod(units.values()))
            units[var] = largest_divisor(var.size, room)
            break
    elif crossing := [(each, var) for each, var in crossing if var is not order[0]]:
        held = sum(each.access.attr.dtype.itemsize for each, _ in crossing)
        wanted = floor_power(min(2 * wanted - 1, transposed_bytes(target) // held))
        side = 1 << (wanted.bit_length() - 1) // 2
        units[crossing[0][1]] = min(crossing[0][1].size, side)
        order.sort(key=lambda var: (var is not vars[-1], var is not crossing[0][1]))
    elif large and vars[-1].size % _VECTOR and vars[-1].size > _ODD_RUN and len(order) > 1:
        # With no vectors, each element has its own address, which is cheap only in rows of a power of two.
        units[order[0]] = _ODD_RUN
        order.append(order.pop(0))
    extents = dict(units)
    for var in order:
        remaining = ceil_div(wanted, math.prod(extents.values()) // extents[var])
        unit = _VECTOR if var is vars[-1] and units[var] == 1 and remaining >= _VECTOR else units[var]
        extents[var] = min(var.size, round_up(remaining, unit))
    return [extents[var] for var in vars]


def _boxes(
    vars: Sequence[Var],
    work: _Terms,
    large: Sequence[Footprint],
    workers: int,
    target: Target,
    by_rows: bool = False,
) -> _Boxes:
    """Tasks that cover `vars`."""
    if large and not (work.keyed or by_rows) and not large[0].runs_along(vars[-1:]):
        # A reshape may hide the axis that memory runs along.
        cut = digits([large[0].address], vars)
        if len(cut.vars) > sum(var.size > 1 for var in vars):
            finer = [Footprint(substitute(each.access, cut.join), each.elements) for each in large]
            boxes = _boxes(cut.vars, work, finer, workers, target)
            place = Rewriter(boxes.bindings)
            return boxes._replace(bindings={var: place.index(index) for var, index in cut.join.items()})
    return _boxes_of(vars, _extents(vars, work, large, workers, target, by_rows))


def _boxes_of(vars: Sequence[Var], extents: Sequence[int]) -> _Boxes:
    counts = [ceil_div(var.size, extent) for var, extent in zip(vars, extents, strict=True)]
    task = Var("task", math.prod(counts))
    inside = [Var(f"b{d}", extent) for d, extent in enumerate(extents)]
    bindings, owned = {}, []
    for var, tile, within in zip(vars, unflatten(task.index, counts), inside, strict=True):
        start, own = tile_start(tile, within, var.size)
        bindings[var] = start + within.index
        owned.append(own)
    return _Boxes(task, inside, bindings, all_of(owned))
