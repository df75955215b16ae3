"""Finds work that is the same for a block of neighbouring rows, as the terms of a prefix sum are."""

from collections.abc import Iterator
from typing import NamedTuple

from jax_mpk.compiler.ir.expr import Expr, clamp, from_index
from jax_mpk.compiler.ir.index import Atom, Div, Division, Index, Var
from jax_mpk.compiler.ir.rewrite import substitute, walk

_MIN_BLOCK = 16


class Blockwise(NamedTuple):
    value: Expr  # over `block`, in the row's place
    block: Var
    block_of_row: Index


def blockwise(expr: Expr, row: Var) -> Blockwise | None:
    """If `row` enters `expr` only as `(start + row) // size`, forward or backward, from any start."""
    uses = {atom for part in walk(expr) for index in part.indices for atom in _innermost(index, row)}
    if len(uses) != 1 or not isinstance(quotient := uses.pop(), Div):
        return None
    is_reversed = quotient.base.scale_of(row) < 0

    def turned(index: Index) -> Index:
        return index * -1 + (row.size - 1) if is_reversed else index

    start, size = quotient.base - turned(row.index), quotient.by
    if row in start.vars or start.reads or not _MIN_BLOCK <= size <= row.size:
        return None
    block = Var("block", (row.size + size - 2) // size + 1)
    member = clamp(from_index(block.index * size - start % size), 0, row.size - 1)
    block_of_row = (start % size + turned(row.index)) // size
    return Blockwise(substitute(expr, {row: turned(member)}), block, block_of_row)


def _innermost(index: Index, row: Var) -> Iterator[Atom]:
    """The divisions that have `row` as a summand, or else `row` itself."""
    for atom, _ in index.terms:
        if atom is row or (isinstance(atom, Division) and atom.base.scale_of(row)):
            yield atom
        elif isinstance(atom, Division):
            yield from _innermost(atom.base, row)
