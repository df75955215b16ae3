"""Runs a decoding on the host, and finds which bits of a stored word it can depend on."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_mpk.compiler.ir.dtypes import BF16, F8_E4M3, F16, is_float, is_integer
from jax_mpk.compiler.ir.expr import Expr
from jax_mpk.compiler.ir.index import Clamp, Div, Division, Index
from jax_mpk.compiler.ir.rewrite import walk

Values = NDArray[Any]


def _shifted(shift: Callable[[Values, Values], Values], kind: str) -> Callable[[Values, Values], Values]:
    def apply(x: Values, count: Values) -> Values:
        if ((count < 0) | (count >= 8 * x.itemsize)).any():
            raise KeyError("a shift by the whole width")
        word = np.dtype(f"{kind}{x.itemsize}")
        return shift(x.astype(word), count.astype(word))

    return apply


_OPERATIONS: dict[str, Callable[..., Values]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "max": np.maximum,
    "min": np.minimum,
    "sign": np.sign,
    "div": lambda a, b: a / b if is_float(a.dtype) else np.trunc(a / b),
    "rem": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "select": np.where,
    "cast": lambda x: x,
    "shift_left": _shifted(np.left_shift, "u"),
    "shift_right_logical": _shifted(np.right_shift, "u"),
    "shift_right_arithmetic": _shifted(np.right_shift, "i"),
    "bf16_from_bits": lambda bits: bits.view(BF16),
    "f16_from_bits": lambda bits: bits.view(F16),
    "f8e4m3_from_bits": lambda bits: bits.view(F8_E4M3),
}


def evaluate(
    decode: Expr, elements: Values, functions: dict[str, Callable[..., Values]] | None = None
) -> Values:
    """Raises KeyError for what only the compiled code can be trusted with, unless it is in `functions`."""
    operations = _OPERATIONS | (functions or {})
    values: dict[Expr, Values] = {}

    def number(index: Index) -> Values:
        total = np.full(elements.shape, index.offset)
        for atom, scale in index.terms:
            if isinstance(atom, Clamp):
                total += scale * values[atom.value].astype(np.float64).clip(atom.lo, atom.hi).astype(int)
            elif isinstance(atom, Division):
                total += scale * np.divmod(number(atom.base), atom.by)[not isinstance(atom, Div)]
            else:
                raise KeyError("a position")
        return total

    for expr in walk(decode):
        args = [values[arg] for arg in expr.args]
        if expr.op == "symbol":
            value = elements
        elif expr.op in ("const", "undefined"):
            value = np.full(elements.shape, expr.value if expr.op == "const" else 0)
        elif expr.op in ("index", "within"):
            value = number(expr.indices[0])
            value = value if expr.op == "index" else (value >= 0) & (value < expr.attr)
        elif expr.op == "round":
            value = args[0].astype(expr.attr)
        elif expr.op == "bitcast":
            value = args[0].view(expr.dtype)
        elif expr.op == "cast" and is_float(args[0].dtype) and not is_float(expr.dtype):
            raise KeyError("a conversion that saturates")
        else:
            value = operations[expr.op](*args)
        values[expr] = value.astype(expr.dtype)
    return values[decode].astype(np.float64)


def bits_read(decode: Expr) -> int:
    """A mask of the element's bits. No other bit can change the result."""
    # For each bit of each value, from the lowest up, the element's bits that can reach it.
    reach: dict[Expr, list[int]] = {}
    for expr in walk(decode):
        width = 8 * expr.dtype.itemsize
        anything = reduce(operator.or_, (mask for part in expr.operands for mask in reach[part]), 0)
        moved = _moved_bits(expr, reach) if is_integer(expr.dtype) else None
        reach[expr] = [anything] * width if moved is None else moved[:width]
    return reduce(operator.or_, reach[decode])


def _moved_bits(expr: Expr, reach: dict[Expr, list[int]]) -> list[int] | None:
    """For the operations that only move or clear bits. The list may be longer than the value."""
    if expr.op == "symbol":
        return [1 << bit for bit in range(64)]
    if not expr.args or not is_integer(expr.args[0].dtype):
        return None
    first, last = expr.args[0], expr.args[-1]
    own = reach[first]
    if expr.op == "cast":
        return own + [own[-1] * (first.dtype.kind == "i")] * 64
    if expr.op == "and" and "const" in (first.op, last.op):
        mask, other = (first, last) if first.op == "const" else (last, first)
        return [bits * (mask.value >> at & 1) for at, bits in enumerate(reach[other])]
    if last.op != "const" or not 0 <= last.value < len(own):
        return None
    match expr.op:
        case "shift_left":
            return [0] * last.value + own
        case "shift_right_logical" | "shift_right_arithmetic":
            return own[last.value :] + [own[-1] * (expr.op == "shift_right_arithmetic")] * last.value
    return None
