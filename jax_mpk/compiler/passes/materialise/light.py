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
from jax_mpk.compiler.passes.tile import Tiled
from jax_mpk.compiler.target import Target

_VECTOR = 8
_MAX_SURVEYED_NODES = 256


class _Boxes(NamedTuple):
    task: Var
    inside: list[Var]  # the variables within a task
    bindings: dict[Var, Index]  # the old variables, from those and the task
    owned: Expr  # whether an element is this task's to store


def node_stage(tiled: Tiled, homes: Homes, target: Target, node: Node, level: int) -> Stage:
    vars = axes(node.shape)
    boxes = _boxes(vars, _terms(tiled, homes, [node], node, node.size), target)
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


def _terms(tiled: Tiled, homes: Homes, nodes: Sequence[Node], own: Node | None, size: int) -> int:
    """Roughly how many terms one element takes: its longest own reduction, or its number of loads."""
    longest, pending, seen = 1, list(nodes), set(nodes)
    while pending and len(seen) < _MAX_SURVEYED_NODES:
        node = pending.pop()
        if node.size < size or (node is not own and homes[node] is Home.STAGE):
            continue
        if isinstance(node, Map):
            longest = max(longest, sum(access.attr in tiled.grids for access in loads(node.body)))
            pending += [operand for operand in node.operands if operand not in seen]
            seen.update(node.operands)
        elif isinstance(node, Reduce):
            longest = max(longest, node.length)
    return longest


def _boxes(vars: Sequence[Var], terms: int, target: Target) -> _Boxes:
    """Tasks that cover `vars`, whose elements take so many terms each."""
    least = target.tuning.task_terms
    fewest = 1 if terms >= least // 2 else ceil_div(least, terms)  # a piece of a long reduction fills a task
    remaining = max(ceil_div(math.prod(sizes_of(vars)), target.workers), fewest)
    if terms > 1:
        remaining = min(remaining, target.tuning.reduced_outputs)
    extents: list[int] = []
    for var in reversed(vars):
        extent = min(var.size, remaining if extents or remaining < _VECTOR else round_up(remaining, _VECTOR))
        extents.insert(0, extent)
        remaining = ceil_div(remaining, extent)
    counts = [ceil_div(var.size, extent) for var, extent in zip(vars, extents, strict=True)]
    task = Var("task", math.prod(counts))
    inside = [Var(f"b{d}", extent) for d, extent in enumerate(extents)]
    bindings, owned = {}, []
    for var, tile, within in zip(vars, unflatten(task.index, counts), inside, strict=True):
        start, own = tile_start(tile, within, var.size)
        bindings[var] = start + within.index
        owned.append(own)
    return _Boxes(task, inside, bindings, all_of(owned))
