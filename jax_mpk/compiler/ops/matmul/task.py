"""A product's task: a prologue that prepares its small operand, and an epilogue for each round."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, cast

from jax_mpk.compiler.formats.streams import CHUNK_BYTES
from jax_mpk.compiler.integers import ceil_div, round_up
from jax_mpk.compiler.ir.dtypes import F32, DType
from jax_mpk.compiler.ir.expr import Expr, apply, load
from jax_mpk.compiler.ir.index import ZERO, Var, unflatten
from jax_mpk.compiler.ir.relabel import tile_start
from jax_mpk.compiler.ir.rewrite import substitute
from jax_mpk.compiler.ops.base import Anchor
from jax_mpk.compiler.ops.matmul.call import ProductCall
from jax_mpk.compiler.ops.matmul.cost import SCALE_PADDING, ProductTiling

if TYPE_CHECKING:
    from jax_mpk.compiler.ops.matmul.node import Product
    from jax_mpk.compiler.passes.materialise.builder import TaskBuilder


def build_task(product: Product, anchor: Anchor, tiling: ProductTiling, task: TaskBuilder) -> ProductCall:
    format, branches = product.format, [cast("Product", branch) for branch, _ in anchor.branches]
    row_tiles, tiles = ceil_div(product.m.size, tiling.rows), ceil_div(anchor.column.size, tiling.columns)
    group, row_tile, strip = unflatten(task.number.index, (product.g.size, row_tiles, tiling.strips))
    m, n, k = Var("m", tiling.rows), Var("n", tiling.columns), product.k
    round = Var("round", ceil_div(tiles, tiling.strips))
    first_row, owns_row = tile_start(row_tile, m, product.m.size)
    # Neighbouring tasks take neighbouring columns at the same time, which keeps DRAM pages open.
    first_column, owns_column = tile_start(round.index * tiling.strips + strip, n, anchor.column.size)
    bindings = {product.g: group, product.m: first_row + m.index}

    pitch = round_up(k.size, format.block) + CHUNK_BYTES // format.x_dtype.itemsize
    x = task.local("x", (m.size, pitch), format.x_dtype)
    sums = task.local("sums", (m.size, len(branches), tiling.padded_width), F32, task.target.tuning.warps)
    scales = None
    if format.scale_span:
        shape = round.size, len(branches), tiling.padded_width, k.size // format.scale_span + SCALE_PADDING
        scales = task.local("scales", shape, _common_type([branch.group_scale for branch in branches]))
    task.assign((m, k), x, (m.index, k.index), task.inline(substitute(product.x, bindings)))

    column = Var("column", tiling.columns * anchor.stride)
    starts = [first_column * anchor.stride + first for _, first in anchor.branches]
    # Loaders count stored elements, which may each hold two weights.
    stored_n, stored_k = Var("column", column.size // format.packed_n), Var("k", k.size // format.packed_k)
    weights = []
    for number, (branch, start) in enumerate(zip(branches, starts, strict=True)):
        at = {branch.n: start + stored_n.index * format.packed_n, k: stored_k.index * format.packed_k}
        weight = branch.weight.at({branch.g: group} | at)
        weights.append(replace(weight, raw=task.for_loaders(weight.raw)))
        if scales:
            run = Var("run", k.size // format.scale_span)
            at = {branch.g: group, branch.n: start + column.index, k: run.index * format.scale_span}
            value = task.inline(substitute(branch.group_scale, at))
            order = (round, column, run) if format.k_major else (round, run, column)
            task.assign(order, scales, (round.index, ZERO + number, column.index, run.index), value)

    def read_sums(access: Expr) -> Expr:
        for number, (branch, start) in enumerate(zip(branches, starts, strict=True)):
            if access.attr is branch and (at := access.indices[2] - start).lo >= 0 and at.hi < column.size:
                total = load(sums, (m.index, ZERO + number, at))
                scale = substitute(branch.scale, bindings | {branch.n: access.indices[2]})
                return total if scale.op == "const" and scale.value == 1 else apply("mul", total, scale)
        return access

    owned = apply("and", owns_row, owns_column)
    task.add_epilogue(anchor, (m, n), bindings | {anchor.column: first_column + n.index}, read_sums, owned)
    return ProductCall(
        whole=product.cost_shape(anchor),
        parts=product.parts,
        tiling=tiling,
        round=round,
        rounds=(tiles + tiling.strips - 1 - strip) // tiling.strips,
        column=stored_n,
        k=stored_k,
        weights=tuple(weights),
        x=x,
        sums=sums,
        scales=scales,
    )


def _common_type(exprs: list[Expr]) -> DType:
    """A type that holds all of these floats as the jaxpr has them."""
    declared = {expr.attr.dtype if expr.op == "load" else F32 for expr in exprs}
    return declared.pop() if len(declared) == 1 else F32
