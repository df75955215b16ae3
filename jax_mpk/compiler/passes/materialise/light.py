"""The general path: a stage that computes any node, or any write, a box of elements to a task."""

import math
from collections.abc import Sequence

from jax_mpk.compiler.ir.dataflow import Write
from jax_mpk.compiler.ir.expr import Expr, apply, load
from jax_mpk.compiler.ir.graph import Map, Node, Reduce, axes, nodes_read
from jax_mpk.compiler.ir.index import flatten, indices_of, sizes_of, unflatten
from jax_mpk.compiler.ir.rewrite import Rewriter, loads, operations_in
from jax_mpk.compiler.ir.tasks import Stage
from jax_mpk.compiler.loops import MIN_SHARING
from jax_mpk.compiler.passes.footprint import Footprint, large_loads
from jax_mpk.compiler.passes.materialise.boxes import Boxes, LightWork, boxes_for, boxes_of, extents_for
from jax_mpk.compiler.passes.materialise.builder import TaskBuilder
from jax_mpk.compiler.passes.materialise.homes import Home, Homes
from jax_mpk.compiler.passes.materialise.in_place import from_own_box, from_own_element, owned_extents
from jax_mpk.compiler.passes.materialise.keyed import is_worth_keys
from jax_mpk.compiler.passes.materialise.transposing import Transposed, transposed
from jax_mpk.compiler.passes.tile import Tiled
from jax_mpk.compiler.target import Target

_MAX_SURVEYED_NODES = 256
_MIN_SURVEYED_TERMS = 1 << 17  # fewer are a few loads for each thread, however they lie
_FEW_SERVED, _MIN_TERMS_BEHIND = 32, 1 << 14
_TERM_OPERATIONS = 24  # that take as long as a load


def node_stage(tiled: Tiled, homes: Homes, target: Target, node: Node, level: int, workers: int) -> Stage:
    vars = axes(node.shape)
    is_operand = bool(node.pin and node.pin.is_operand)
    behind = _recomputed(homes, node, level) if is_operand else []
    by_rows = any(_reduces_rows_of(node, other) for other in behind)
    work = _work(tiled, homes, load(node, indices_of(vars)), node, node.size, level)
    boxes = boxes_for(vars, work._replace(by_rows=by_rows), workers, target)
    task = TaskBuilder(homes, target, boxes.task, level, node.source, own=node)
    indices = tuple(map(Rewriter(boxes.bindings).index, indices_of(vars)))
    # A norm's task has the residual stream at hand, which a stage of its own would load again.
    aside = [
        other for other in behind if by_rows and other.size == node.size and homes.needs_setting_aside(other)
    ]
    for each in (*aside, node):
        own = indices if each is node else unflatten(flatten(indices, node.shape), each.shape)
        value, inside, move = _coalesced(task, boxes, task.inline(load(each, own)))
        for buffer, at, stored in homes.destinations(each, tuple(map(move.index, own)), move(value)):
            task.assign(inside, buffer, at, stored, move(boxes.owned))
    return task.finish("light", min(workers, boxes.task.size))


def write_stage(
    tiled: Tiled, homes: Homes, target: Target, write: Write, level: int, workers: int, kind: str
) -> Stage:
    work = _work(tiled, homes, write.value, None, write.size, level)
    workers = target.workers if work.reduces else workers
    if write.rereads is None:
        boxes = boxes_for(write.vars, work, workers, target)
    else:
        extents = extents_for(write.vars, work, workers, target)
        boxes = boxes_of(write.vars, owned_extents(write, extents, target))
    task = TaskBuilder(homes, target, boxes.task, level, write.source)
    write = write.rewritten(Rewriter(boxes.bindings))
    indices = task.inline(load(write.result, write.indices)).indices
    guard = apply("and", boxes.owned, task.inline(write.guard))
    value = task.inline(write.value)
    if write.rereads:
        value = from_own_box(task, boxes.inside, write, value)
    elif write.rereads is not None:
        value = from_own_element(write, value)
    value, inside, move = _coalesced(task, boxes, value)
    task.assign(inside, write.result, tuple(map(move.index, indices)), move(value), move(guard))
    return task.finish(kind, min(target.workers, boxes.task.size))


def _large_loads(value: Expr, terms: int, homes: Homes, level: int, own: Node | None) -> Sequence[Footprint]:
    def body_of(node: Node) -> Expr | None:
        is_recomputed = isinstance(node, Map | Reduce) and (node is own or not homes.is_loaded(node, level))
        return node.bodies[0] if is_recomputed else None

    large = large_loads(value, body_of) if terms >= _MIN_SURVEYED_TERMS else ()
    return [each for each in large if MIN_SHARING * each.elements >= _MIN_SURVEYED_TERMS]


def _coalesced(task: TaskBuilder, boxes: Boxes, value: Expr) -> Transposed:
    return transposed(task, boxes.inside, task.hoisted(value, math.prod(sizes_of(boxes.inside))))


def _work(tiled: Tiled, homes: Homes, value: Expr, own: Node | None, size: int, level: int) -> LightWork:
    nodes = nodes_read(value)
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
    terms = max(
        longest, parts, operations // _TERM_OPERATIONS, _terms_behind(homes, nodes, own, size) // size
    )
    return LightWork(terms, longest > 1, tuple(by_keys), _large_loads(value, size * terms, homes, level, own))


def _terms_behind(homes: Homes, nodes: Sequence[Node], own: Node | None, size: int) -> int:
    """Of the reductions with fewer elements that each serve a few, as in the top-k of many rows."""
    terms, pending, seen = 0, list(nodes), set(nodes)
    while pending and len(seen) < _MAX_SURVEYED_NODES:
        node = pending.pop()
        if homes[node] is Home.STAGE and node is not own:
            continue
        if isinstance(node, Reduce) and node.size < size <= node.size * _FEW_SERVED:
            terms += node.size * node.length
        pending += [operand for operand in node.operands if operand not in seen]
        seen.update(node.operands)
    return terms if terms > _MIN_TERMS_BEHIND else 0


def _recomputed(homes: Homes, node: Node, level: int) -> list[Node]:
    """The nearest of the nodes that its stage works out on the way."""
    found = [node]
    for each in found:
        if len(found) < _MAX_SURVEYED_NODES:
            found += [
                other for other in each.operands if not homes.is_loaded(other, level) and other not in found
            ]
    return found[1:]


def _reduces_rows_of(node: Node, other: Node) -> bool:
    """Whether it sums each of the node's rows, as a norm does. A task then reads a row once."""
    return (
        isinstance(other, Reduce)
        and (other.length,) == node.shape[-1:]
        and other.size * other.length == node.size
    )
