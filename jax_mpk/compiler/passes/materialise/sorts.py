"""The stage of a `Sorted` node: a task gathers one row's keys in shared memory, and sorts them there."""

import math

from jax_mpk.compiler.ir.dtypes import BOOL
from jax_mpk.compiler.ir.expr import Expr, load
from jax_mpk.compiler.ir.graph import Sorted, axes
from jax_mpk.compiler.ir.index import Var, flatten, indices_of, sizes_of, unflatten
from jax_mpk.compiler.ir.rewrite import Transform, substitute
from jax_mpk.compiler.ir.tasks import Stage
from jax_mpk.compiler.passes.materialise.builder import TaskBuilder
from jax_mpk.compiler.passes.materialise.homes import Homes
from jax_mpk.compiler.target import Target


def sorted_stage(homes: Homes, target: Target, node: Sorted, level: int) -> Stage:
    (*rows, rank), over = axes(node.shape), node.over
    number, length = Var("task", math.prod(sizes_of(rows))), math.prod(sizes_of(over))
    task, row = (
        TaskBuilder(homes, target, number, level, node.source, node),
        unflatten(number.index, sizes_of(rows)),
    )
    keys = task.local("keys", (length,), node.dtype)
    ordered = task.local("sorted", (length,), node.dtype, op="sort", node=node)

    def once_for_each_block(part: Expr) -> Expr | None:
        """With their addresses in shared memory, the keys' loads are all in flight at once."""
        if not part.reads or part.vars.isdisjoint(over):
            return part
        return None if over[-1] in part.vars or part.dtype == BOOL else task.tabulate(part)

    key = task.inline(substitute(node.body, dict(zip(rows, row, strict=True))))
    task.assign(over, keys, [flatten(indices_of(over), sizes_of(over))], Transform(once_for_each_block)(key))
    task.sort(keys, ordered, node.first + rank.size)
    found = load(ordered, [rank.index + node.first])
    for buffer, at, stored in homes.destinations(node, (*row, rank.index), found):
        task.assign([rank], buffer, at, stored)
    return task.finish("light", min(target.workers, number.size))
