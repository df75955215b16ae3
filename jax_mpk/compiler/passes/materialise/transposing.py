"""Passes a load through shared memory where it runs along another axis than the store that it feeds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_mpk.compiler.formats.streams import CHUNK_BYTES
from jax_mpk.compiler.ir.bits import is_stored_bits
from jax_mpk.compiler.ir.expr import Expr, load
from jax_mpk.compiler.ir.index import Var, indices_of, sizes_of
from jax_mpk.compiler.ir.layout import locate, runs_along, stored_type
from jax_mpk.compiler.ir.rewrite import Rewriter, Transform
from jax_mpk.compiler.ir.tasks import Local
from jax_mpk.compiler.loops import MAX_VECTOR
from jax_mpk.compiler.passes.materialise.builder import TaskBuilder
from jax_mpk.compiler.target import Target

_MIN_ELEMENTS = 4  # for each thread
_SHORT_COLUMNS = 8, 16


def transposed_bytes(target: Target) -> int:
    return min(target.tuning.transposed_bytes, target.local_bytes // 2)


class Transposed(NamedTuple):
    value: Expr
    vars: list[Var]  # of the loop that stores it
    move: Rewriter  # from the box's variables to those


def transposed(task: TaskBuilder, box: Sequence[Var], value: Expr) -> Transposed:
    """`value` is stored along the box's last axis."""
    vars = [var for var in box if var.size > 1]
    columns: list[Var] = []

    def through_a_tile(part: Expr) -> Expr | None:
        access = part.args[0] if is_stored_bits(part) else part
        if access.op != "load":
            return None if part.reads else part
        if isinstance(access.attr, Local) or (row := vars[-1]) not in access.vars:
            return part
        address = locate(access.attr, access.indices)[0]
        column = next((var for var in reversed(vars) if runs_along(address, var)), row)
        order = [*(var for var in vars[:-1] if var in access.vars and var is not column), row, column]
        dtype, size = stored_type(access.attr) if access is part else part.dtype, math.prod(sizes_of(order))
        is_small = size < _MIN_ELEMENTS * task.target.threads
        if column is row or is_small or size * dtype.itemsize + CHUNK_BYTES > task.spare_bytes:
            return part
        # The rows of one thread's vector turn alike, so neighbouring threads find theirs in different banks.
        turn = row.index // MAX_VECTOR * MAX_VECTOR * (column.size % MAX_VECTOR == 0)
        indices = *indices_of(order[:-1]), (column.index + turn) % column.size
        if row.size % MAX_VECTOR == 0 and column.size in _SHORT_COLUMNS:  # which have no room to turn
            vector = row.index // MAX_VECTOR
            indices = *indices[:-2], vector * MAX_VECTOR + (row.index + vector) % MAX_VECTOR, column.index
        tile = task.local(f"tile{len(columns)}", sizes_of(order), dtype)
        task.assign(order, tile, indices, part)
        columns.append(column)
        return load(tile, indices)

    value = Transform(through_a_tile)(value) if len(vars) > 1 else value
    if not columns or (column := columns[0]).size >= MAX_VECTOR or (row := vars[-1]).size % MAX_VECTOR:
        return Transposed(value, list(box), Rewriter({}))
    # Such a tile cannot turn, and the vectors of one column would meet in a few banks.
    vector, lane = Var("vector", row.size // MAX_VECTOR), Var("inside", MAX_VECTOR)
    others = [var for var in vars[:-1] if var is not column]
    return Transposed(
        value, [*others, vector, column, lane], Rewriter({row: vector.index * MAX_VECTOR + lane.index})
    )
