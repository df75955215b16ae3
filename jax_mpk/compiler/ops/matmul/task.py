"""A product's task: a prologue that prepares its small operand, and an epilogue for each round."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

from jax_mpk.compiler.formats.streams import CHUNK_BYTES
from jax_mpk.compiler.integers import ceil_div, round_up
from jax_mpk.compiler.ir.dtypes import F32, DType
from jax_mpk.compiler.ir.expr import Expr, apply, load
from jax_mpk.compiler.ir.index import ZERO, Index, Var
from jax_mpk.compiler.ir.relabel import tile_start
from jax_mpk.compiler.ir.rewrite import substitute
from jax_mpk.compiler.ops.base import Anchor
from jax_mpk.compiler.ops.matmul.call import Grouping, NarrowCall, ProductCall, WideCall
from jax_mpk.compiler.ops.matmul.cost import ProductTiling
from jax_mpk.compiler.ops.matmul.wide_cost import WideTiling

if TYPE_CHECKING:
    from jax_mpk.compiler.ops.matmul.node import Product
    from jax_mpk.compiler.passes.materialise.builder import TaskBuilder


class Rows(NamedTuple):
    """The part of a product that one task has, but for its columns."""

    group: Index  # whose weights it reads
    bindings: dict[Var, Index]  # the product's g and m, for each of the task's rows
    owned: Expr  # whether a row is this task's to store
    strip: Index
    grouping: Grouping | None = None


def build_task(product: Product, anchor: Anchor, tiling: ProductTiling, task: TaskBuilder) -> ProductCall:
    format, branches = product.format, [cast("Product", branch) for branch, _ in anchor.branches]
    tiles = ceil_div(anchor.column.size, tiling.columns)
    m, n, k = Var("m", tiling.rows), Var("n", tiling.columns), product.k
    round = Var("round", ceil_div(tiles, tiling.strips))
    group, bindings, owns_row, strip, grouping = product.rows(tiling, m, task)
    # Neighbouring tasks take neighbouring columns at the same time, which keeps DRAM pages open.
    first_column, owns_column = tile_start(round.index * tiling.strips + strip, n, anchor.column.size)

    if isinstance(tiling, WideTiling):
        x, sums = None, task.local("sums", tiling.sums_shape, F32)
    else:
        pitch = round_up(k.size, format.block) + CHUNK_BYTES // format.x_dtype.itemsize
        x = task.local("x", (m.size, pitch), format.x_dtype)
        sums = task.local("sums", (m.size, len(branches), tiling.padded_width), F32, task.target.tuning.warps)
    scales = None
    if format.scale_span:
        plane = format.scale_pitch(k.size)
        shape = round.size, len(branches), tiling.padded_width, plane * format.planes
        dtype = _common_type([branch.group_scale for branch in branches])
        scales = task.local("scales", shape, dtype if format.scale_dtype is None else format.scale_dtype)
    operand = task.inline(substitute(product.x, bindings))
    if x:
        task.assign((m, k), x, (m.index, k.index), operand)

    column = Var("column", tiling.columns * anchor.stride)
    starts = [first_column * anchor.stride + first for _, first in anchor.branches]
    unit_n, unit_k = format.stored_unit
    stored_n, stored_k = Var("column", column.size // unit_n), Var("k", k.size // unit_k)
    weights = []
    for number, (branch, start) in enumerate(zip(branches, starts, strict=True)):
        at = {branch.n: start + stored_n.index * unit_n, k: stored_k.index * unit_k}
        weights.append(branch.weight.at({branch.g: group} | at).mapped(task.for_loaders))
        if scales:
            run = Var("run", k.size // format.scale_span)
            at = {branch.g: group, branch.n: start + column.index, k: run.index * format.scale_span}
            order = (round, column, run) if format.k_major else (round, run, column)
            for first, value in ((0, branch.group_scale), (plane, branch.zero))[: format.planes]:
                into = round.index, ZERO + number, column.index, run.index + first
                task.assign(order, scales, into, task.inline(substitute(value, at)))

    def read_sums(access: Expr) -> Expr:
        for number, (branch, start) in enumerate(zip(branches, starts, strict=True)):
            if access.attr is branch and (at := access.indices[2] - start).lo >= 0 and at.hi < column.size:
                place = (ZERO + number, at) if x else (at + number * tiling.padded_width,)
                total = load(sums, (m.index, *place))
                scale = substitute(branch.scale, bindings | {branch.n: access.indices[2]})
                return total if scale.op == "const" and scale.value == 1 else apply("mul", total, scale)
        return access

    owned = apply("and", owns_row, owns_column)
    task.add_epilogue(anchor, (m, n), bindings | {anchor.column: first_column + n.index}, read_sums, owned)
    call: Callable[..., ProductCall] = (
        partial(NarrowCall, x=x) if x else partial(WideCall, x=operand, m=m, along=k)
    )
    return call(
        whole=product.cost_shape(anchor),
        parts=product.parts,
        tiling=tiling,
        round=round,
        rounds=(tiles + tiling.strips - 1 - strip) // tiling.strips,
        column=stored_n,
        k=stored_k,
        weights=tuple(weights),
        sums=sums,
        scales=scales,
        grouping=grouping,
    )


def _common_type(exprs: list[Expr]) -> DType:
    """A type that holds all of these floats as the jaxpr has them."""
    declared = {expr.attr.dtype if expr.op == "load" else F32 for expr in exprs}
    return declared.pop() if len(declared) == 1 else F32
