"""The general path: a stage that computes any node, or any write, a box of elements to a task."""

import math
from collections.abc import Sequence

from jax_mpk.compiler.fuse.flow import nodes_read
from jax_mpk.compiler.fuse.writes import Write
from jax_mpk.compiler.ir.expr import Expr, all_of, apply, load
from jax_mpk.compiler.ir.graph import Node, Reduce, axes
from jax_mpk.compiler.ir.index import Index, Var, indices_of, sizes_of, unflatten
from jax_mpk.compiler.ir.rewrite import Rewriter, loads
from jax_mpk.compiler.machine import ceil_div, round_up
from jax_mpk.compiler.tile.context import Context, cut
from jax_mpk.compiler.tile.stage import Stage

_MIN_TASK_WORK = 2048  # terms: one vector for each thread
_MAX_REDUCED_OUTPUTS = 1024  # a task's reductions pass through shared memory
_VECTOR = 8


def node_stage(context: Context, node: Node, level: int) -> Stage:
    vars = axes(node.shape)
    stage, inside, bindings, owned = _boxes(
        context, "light", node.source, level, vars, _work(context, [node], node)
    )
    builder = context.builder(stage)
    builder.own = node
    indices = tuple(Rewriter(bindings).index(index) for index in indices_of(vars))
    value = builder.inline(load(node, indices))
    for array, at, stored in context.destinations(node, indices, value):
        builder.assign(inside, array, at, stored, owned)
    return stage


def write_stage(context: Context, write: Write, level: int) -> Stage:
    work = _work(context, nodes_read(write.value), None, write.size)
    kind = "write" if write.output.alias else "light"
    stage, inside, bindings, owned = _boxes(context, kind, write.source, level, write.vars, work)
    builder = context.builder(stage)
    write = write.rewritten(Rewriter(bindings))
    indices = builder.inline(load(write.output, write.indices)).indices
    guard = apply("and", owned, builder.inline(write.guard))
    builder.assign(inside, write.output, indices, builder.inline(write.value), guard)
    return stage


def _work(context: Context, nodes: Sequence[Node], own: Node | None, size: int = 0) -> int:
    """Roughly how many terms one element takes: its longest own reduction, or its number of loads."""
    flow, size = context.fusion.flow, own.size if own else size
    longest, pending, seen = 1, list(nodes), set(nodes)
    while pending and len(seen) < 256:
        node = pending.pop()
        if node.size < size or (node is not own and (node in flow.stored or node in context.anchored)):
            continue
        if (body := flow.body(node)) is not None:
            longest = max(longest, sum(access.attr in context.anchored for access in loads(body)))
            pending += [operand for operand in flow.operands(node) if operand not in seen]
            seen.update(flow.operands(node))
        elif isinstance(node, Reduce):
            longest = max(longest, math.prod(sizes_of(node.over)))
    return longest


def _boxes(
    context: Context, kind: str, source: str, level: int, vars: Sequence[Var], work: int
) -> tuple[Stage, list[Var], dict[Var, Index], Expr]:
    """A stage whose tasks cover `vars`; the variables within a task; `vars` from those; what a task owns."""
    workers = context.machine.workers
    # One piece of a long reduction keeps a task busy.
    fewest = 1 if work >= _MIN_TASK_WORK // 2 else ceil_div(_MIN_TASK_WORK, work)
    remaining = max(ceil_div(math.prod(sizes_of(vars)), workers), fewest)
    if work > 1:
        remaining = min(remaining, _MAX_REDUCED_OUTPUTS)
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
        start, own = cut(tile, within, var.size)
        bindings[var] = start + within.index
        owned.append(own)
    return Stage(kind, source, level, task, workers=min(workers, task.size)), inside, bindings, all_of(owned)
