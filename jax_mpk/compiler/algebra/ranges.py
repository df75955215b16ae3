"""Proves that a value is a small integer, so that it neither wraps nor rounds."""

import jax.numpy as jnp
import numpy as np

from jax_mpk.compiler.ir.dtypes import DType, is_integer
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import Expr

Range = tuple[int, int]  # both ends belong to it
_MAX_STEPS = 64


def holds(dtype: DType, found: Range | None) -> bool:
    """Whether a type has every integer in a range."""
    if found is None or dtype.kind == "b":
        return False
    lowest, highest = _whole(dtype)
    return lowest <= found[0] and found[1] <= highest


def integer_range(editor: Editor, expr: Expr) -> Range | None:
    """None if the value may not be an integer."""
    return _Search(editor).range_of(expr)


def unwrapped_range(editor: Editor, expr: Expr) -> Range | None:
    """The same, were the last operation's type wide enough."""
    return _Search(editor).unwrapped(expr)


def _whole(dtype: DType) -> Range:
    if is_integer(dtype):
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    largest = 2 << int(jnp.finfo(dtype).nmant)
    return -largest, largest


class _Search:
    def __init__(self, editor: Editor) -> None:
        self._editor, self._steps = editor, 0

    def range_of(self, expr: Expr) -> Range | None:
        self._steps += 1
        dtype = expr.attr.dtype if expr.op == "load" else expr.attr if expr.op == "round" else expr.dtype
        found = self.unwrapped(expr) if self._steps <= _MAX_STEPS else None
        return found if holds(dtype, found) else _whole(dtype) if is_integer(dtype) else None

    def unwrapped(self, expr: Expr) -> Range | None:
        if expr.op == "const":
            return (int(expr.value),) * 2 if float(expr.value).is_integer() else None
        if expr.op == "load":
            opened = self._editor.open(expr)
            return self.range_of(opened) if opened else None
        if expr.op == "and" and is_integer(expr.dtype):
            masks = [arg.value for arg in expr.args if arg.op == "const" and arg.value >= 0]
            return (0, min(masks)) if masks else None
        operands = [arg for arg in expr.args[expr.op == "select" :] if arg.op != "undefined"]
        ranges = [found for arg in operands if (found := self.range_of(arg))]
        if not ranges or len(ranges) < len(operands):
            return None
        (lo, hi), (other_lo, other_hi) = ranges[0], ranges[-1]
        match expr.op:
            case "cast" | "round" | "select":
                return min(lo, other_lo), max(hi, other_hi)
            case "add":
                return lo + other_lo, hi + other_hi
            case "sub":
                return lo - other_hi, hi - other_lo
            case "neg":
                return -hi, -lo
            case "shift_right_arithmetic" if other_lo >= 0 and hi < 1 << 8 * expr.dtype.itemsize - 1:
                return min(lo >> other_lo, 0), max(hi >> other_lo, 0)
            case "shift_right_logical" if min(lo, other_lo) >= 0:
                return 0, hi >> other_lo
        return None
