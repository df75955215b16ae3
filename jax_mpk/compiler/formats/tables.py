"""Constants so small that a decoding may look numbers up in them."""

from dataclasses import dataclass, field

import numpy as np

from jax_mpk.compiler.ir.dtypes import DType
from jax_mpk.compiler.ir.expr import Expr, const, select, within
from jax_mpk.compiler.ir.graph import Input
from jax_mpk.compiler.ir.index import Index

LONGEST_TABLE = 16  # an entry for each nibble


@dataclass(frozen=True, eq=False, repr=False)
class Table(Input):
    """It lies in memory like any constant, but the compiler knows its entries too."""

    entries: np.ndarray = field(kw_only=True)

    @classmethod
    def of(cls, node: Input, array: np.ndarray) -> "Table":
        head = node.number, node.shape, node.dtype, node.source
        return cls(*head, node.position, node.is_argument, entries=array.ravel())

    def entry(self, position: Index) -> Expr:
        """As a choice among literals, which reads no memory."""
        return _choice(self.entries, position, 0, self.dtype)


def _choice(entries: np.ndarray, position: Index, first: int, dtype: DType) -> Expr:
    if len(entries) == 1:
        return const(entries[0], dtype)
    half = len(entries) // 2
    low, high = (
        _choice(entries[:half], position, first, dtype),
        _choice(entries[half:], position, first + half, dtype),
    )
    return select(within(position, first + half), low, high)
