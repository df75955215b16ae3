"""A matrix that `jax_mpk.pack` made: one element of it, and its stream of blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from jax_mpk.compiler.formats.streams import Stream, element
from jax_mpk.compiler.ir.bits import from_bits
from jax_mpk.compiler.ir.dtypes import BF16, U16, U32, DType
from jax_mpk.compiler.ir.expr import FALSE, Expr, apply, as_index, cast, clamp, from_index, load, undefined
from jax_mpk.compiler.ir.graph import Change, Input
from jax_mpk.compiler.ir.index import ZERO, Index, Var, flatten
from jax_mpk.compiler.ir.rewrite import Bindings, Rewriter
from jax_mpk.packing import BLOCK

_OP = "unpacked"


class Sides(NamedTuple):
    """The loads that go with a load of a matrix's words."""

    escapes: Expr
    row_scales: Expr
    column_scales: Expr
    spilled: Expr


def packed_element(words: Sequence[Expr], sides: Sides, row: Index, column: Index) -> Expr:
    """From its word in each of the three planes."""
    operands = (*words, *sides, from_index(row), from_index(column))
    return from_bits(apply(_OP, *(cast(operand, U32) for operand in operands), dtype=U16), BF16)


def is_packed_element(expr: Expr) -> bool:
    return len(expr.args) == 1 and expr.args[0].op == _OP and expr is from_bits(expr.args[0], BF16)


@dataclass(frozen=True)
class LosslessStream(Stream):
    """Its loads are of the starts of an element's block."""

    sides: Sides
    row: Index
    column: Index

    @staticmethod
    def of(expr: Expr) -> "LosslessStream | None":
        """For a packed element, if all of its arrays lie in memory as they were packed."""
        *operands, row, column = expr.args[0].args
        words, _, _, *sides = loads = [each.args[0] if each.op == "cast" else each for each in operands]
        at_row, at_column = as_index(row), as_index(column)
        if not all(each.op == "load" and isinstance(each.attr, Input) for each in loads):
            return None
        if at_row is None or at_column is None:
            return None
        starts = Sides(*map(_start, sides, (0, 1, 1, 3)))
        head = _start(words, 1), FALSE, undefined(BF16), element(BF16)
        return LosslessStream(*head, starts, at_row, at_column)

    @property
    def dtype(self) -> DType:
        return BF16

    @property
    def loads(self) -> tuple[Expr, ...]:
        return self.raw, *self.sides

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return *super().exprs, *self.sides, from_index(self.row), from_index(self.column)

    @property
    def address(self) -> Index:
        """As if it were not packed."""
        *stack, rows, columns, _ = self.raw.attr.shape
        return flatten(
            (*self.raw.indices[:-3], self.row, self.column), (*stack, rows * BLOCK, columns * BLOCK)
        )

    @property
    def stack_vars(self) -> frozenset[Var]:
        stacks = (each.indices[:-own] for each, own in zip(self.loads, (3, 2, 2, 2, 3), strict=True))
        return frozenset().union(*(index.vars for stack in stacks for index in stack))

    def at(self, bindings: Bindings) -> "LosslessStream":
        move = Rewriter(bindings)
        return replace(self.mapped(move), decode=move(self.decode))

    def mapped(self, change: Change) -> "LosslessStream":
        row, column = (change(from_index(index)) for index in (self.row, self.column))
        return LosslessStream(
            change(self.raw),
            change(self.changed),
            change(self.fresh),
            self.decode,
            Sides(*map(change, self.sides)),
            as_index(row) or clamp(row, self.row.lo, self.row.hi),
            as_index(column) or clamp(column, self.column.lo, self.column.hi),
        )

    def runs_along(self, rows: Var, columns: Var) -> bool:
        """Whether these run through whole blocks of one matrix, the first down it and the second across."""
        if (
            not self.stack_vars.isdisjoint((rows, columns))
            or rows in self.column.vars
            or columns in self.row.vars
        ):
            return False
        return _runs_through_blocks(self.row, rows) and _runs_through_blocks(self.column, columns)

    def spilled_at(self, slot: Var) -> Expr:
        """The start of a spilled block. A damaged slot stays within the array."""
        array, stack = self.sides.spilled.attr, self.sides.spilled.indices[:-3]
        return load(array, (*stack, clamp(from_index(slot.index), 0, array.shape[-3] - 1), ZERO, ZERO))


def _start(access: Expr, axes: int) -> Expr:
    return load(access.attr, (*access.indices[: len(access.indices) - axes], *[ZERO] * axes))


def _runs_through_blocks(index: Index, var: Var) -> bool:
    if var.size % BLOCK:
        return False
    block, inside = Var("block", var.size // BLOCK), Var("inside", BLOCK)
    start = Rewriter({var: block.index * BLOCK + inside.index}).index(index) - inside.index
    return inside not in start.vars and start.is_multiple_of(BLOCK)
