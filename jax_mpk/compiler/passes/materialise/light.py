"""The general path: a stage that computes any node, or any write, a box of elements to a task."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_mpk.compiler.integers import ceil_div, round_up
from jax_mpk.compiler.ir.dataflow import Write
from jax_mpk.compiler.ir.expr import Expr, all_of, apply, load
from jax_mpk.compiler.ir.graph import Map, Node, Reduce, axes, nodes_read
from jax_mpk.compiler.ir.index import Index, Var, indices_of, sizes_of, unflatten
from jax_mpk.compiler.ir.relabel import tile_start
from jax_mpk.compiler.ir.rewrite import Rewriter, loads
from jax_mpk.compiler.ir.tasks import Stage
from jax_mpk.compiler.passes.materialise.builder import TaskBuilder
from jax_mpk.compiler.passes.materialise.homes import Home, Homes
from jax_mpk.compiler.passes.materialise.keyed import is_worth_keys, keyed_extents
from jax_mpk.compiler.passes.tile import Tiled
from jax_mpk.compiler.target import Target

_VECTOR = 8
_MAX_SURVEYED_NODES = 256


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
    boxes = _boxes(vars, _terms(tiled, homes, [node], node, node.size), target, by_rows)
    task = TaskBuilder(homes, target, boxes.task, level, node.source, own=node)
    indices = tuple(map(Rewriter(boxes.bindings).index, indices_of(vars)))
    for buffer, at, stored in homes.destinations(node, indices, task.inline(load(node, indices))):
        task.assign(boxes.inside, buffer, at, stored, boxes.owned)
    return task.finish("light", min(target.workers, boxes.task.size))


def write_stage(tiled: Tiled, homes: Homes, target: Target, write: Write, level: int) -> Stage:
    boxes = _boxes(write.vars, _terms(tiled, homes, nodes_read(write.value), None, write.size), target)
    task = TaskBuilder(homes, target, boxes.task, level, write.source)
    write = write.rewritten(Rewriter(boxes.bindings))
    indices = task.inline(load(write.result, write.indices)).indices
    guard = apply("and", boxes.owned, task.inline(write.guard))
    task.assign(boxes.inside, write.result, indices, task.inline(write.value), guard)
    return task.finish("write" if write.result.alias else "light", min(target.workers, boxes.task.size))


def _terms(tiled: Tiled, homes: Homes, nodes: Sequence[Node], own: Node | None, size: int) -> _Terms:
    longest, parts, pending, seen = 1, 1, list(nodes), set(nodes)
    by_keys: list[Reduce] = []
    while pending and len(seen) < _MAX_SURVEYED_NODES:
        node = pending.pop()
        if node.size < size or (node is not own and homes[node] is Home.STAGE):
            continue
        if isinstance(node, Map):
            parts = max(parts, sum(access.attr in tiled.grids for access in loads(node.body)))
            pending += [operand for operand in node.operands if operand not in seen]
            seen.update(node.operands)
        elif isinstance(node, Reduce):
            longest = max(longest, node.length)
            by_keys += [node] * (node.size == size and is_worth_keys(node))
    return _Terms(max(longest, parts), longest > 1, tuple(by_keys))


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


def _extents(vars: Sequence[Var], work: _Terms, target: Target, by_rows: bool) -> list[int]:
    if work.keyed and not by_rows:
        return keyed_extents(vars, work.keyed, target)
    least, terms = target.tuning.task_terms, work.each
    fewest = 1 if terms >= least // 2 else ceil_div(least, terms)  # a piece of a long reduction fills a task
    remaining = max(ceil_div(math.prod(sizes_of(vars)), target.workers), fewest)
    if work.reduces:
        remaining = min(remaining, target.tuning.reduced_outputs)
    if by_rows:
        remaining = max(remaining, vars[-1].size)
    extents: list[int] = []
    for var in reversed(vars):
        extent = min(var.size, remaining if extents or remaining < _VECTOR else round_up(remaining, _VECTOR))
        extents.insert(0, extent)
        remaining = ceil_div(remaining, extent)
    return extents


def _boxes(vars: Sequence[Var], work: _Terms, target: Target, by_rows: bool = False) -> _Boxes:
    """Tasks that cover `vars`."""
    extents = _extents(vars, work, target, by_rows)
    counts = [ceil_div(var.size, extent) for var, extent in zip(vars, extents, strict=True)]
    task = Var("task", math.prod(counts))
    inside = [Var(f"b{d}", extent) for d, extent in enumerate(extents)]
    bindings, owned = {}, []
    for var, tile, within in zip(vars, unflatten(task.index, counts), inside, strict=True):
        start, own = tile_start(tile, within, var.size)
        bindings[var] = start + within.index
        owned.append(own)
    return _Boxes(task, inside, bindings, all_of(owned))
