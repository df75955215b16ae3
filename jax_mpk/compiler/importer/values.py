"""What the rules compute with: array types, values, and the site of one equation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from jax_mpk.compiler.ir.bits import from_bits
from jax_mpk.compiler.ir.dtypes import BF16, C_NAMES, F8_E4M3, F16, F32, F64, I32, U16, U32, DType, is_float
from jax_mpk.compiler.ir.expr import Expr, apply, cast, const, from_index, round_to, select
from jax_mpk.compiler.ir.graph import GraphBuilder, Input, Map, axes
from jax_mpk.compiler.ir.index import Index, Var, indices_of
from jax_mpk.compiler.ir.rewrite import substitute

Shape = tuple[int, ...]
I64, U8 = np.dtype(np.int64), np.dtype(np.uint8)

# Elements that are a pair of scalars, and the type of each half.
_PAIRS: dict[str, DType] = {"complex64": F32, "complex128": F64, "key<fry>": U32}
# Elements that the kernel only decodes, and a type that holds each of their values.
_PACKED: dict[str, DType] = {
    "int4": np.dtype(np.int8),
    "uint4": U8,
    "float4_e2m1fn": F8_E4M3,
    "float8_e8m0fnu": BF16,
}


class ArrayType(NamedTuple):
    shape: Shape
    dtype: DType  # of each half, if the elements are pairs
    is_pair: bool = False
    is_packed: bool = False  # stored in half the bits of `dtype`; of two nibbles in a byte, the first is low

    @property
    def has_nibbles(self) -> bool:
        return self.is_packed and self.dtype.itemsize == 1

    @property
    def stored_shape(self) -> Shape:
        if self.has_nibbles:
            is_even = self.shape and self.shape[-1] % 2 == 0
            return (*self.shape[:-1], self.shape[-1] // 2) if is_even else ((math.prod(self.shape) + 1) // 2,)
        return (*self.shape, 2) if self.is_pair else self.shape


def array_type(aval: Any) -> ArrayType | None:
    """None for anything that the IR cannot hold."""
    return _array_type(aval.shape, aval.dtype) if hasattr(aval, "dtype") else None


@lru_cache(maxsize=1 << 12)
def _array_type(shape: Shape, dtype: Any) -> ArrayType | None:
    if not all(isinstance(size, int) for size in shape):
        return None
    if str(dtype) in _PAIRS:
        return ArrayType(shape, _PAIRS[str(dtype)], True)
    if str(dtype) in _PACKED:
        return ArrayType(shape, _PACKED[str(dtype)], is_packed=True)
    return ArrayType(shape, dtype) if dtype in C_NAMES else None


@lru_cache(maxsize=1 << 12)
def axis_vars(shape: Shape) -> tuple[Var, ...]:
    return axes(shape)


@lru_cache(maxsize=1 << 12)
def axis_indices(shape: Shape) -> tuple[Index, ...]:
    return indices_of(axis_vars(shape))


class Value(NamedTuple):
    """An array whose element at `axes(shape)` is `expr`.

    An axis of size 1 has no variable, so `expr` is also right for any shape that it broadcasts to.
    """

    shape: Shape
    dtype: DType
    expr: Expr
    second: Expr | None = None  # a complex number's imaginary part, or a PRNG key's second word

    def at(self, indices: Sequence[Index]) -> Expr:
        return substitute(self.expr, dict(zip(axis_vars(self.shape), indices, strict=True)))

    def half(self, which: int) -> Value:
        """One half of each pair. An array of scalars is both of its own halves."""
        if self.second is None:
            return self
        return Value(self.shape, self.dtype, self.second if which else self.expr)

    def paired_with(self, second: Value) -> Value:
        return self._replace(second=second.expr)

    @property
    def rounded(self) -> Value:
        """Without excess precision, for work that depends on the exact bits."""
        return self._replace(expr=rounded(self.expr, self.dtype))


@dataclass
class Site:
    """One equation, as its rule sees it."""

    graph: GraphBuilder
    source: str
    params: dict[str, Any]
    results: Sequence[ArrayType]
    chained_rows: int  # a scatter of up to so many is a chain of selects, and of more a keyed reduction

    @property
    def shape(self) -> Shape:
        return self.results[0].shape

    @property
    def dtype(self) -> DType:
        return self.results[0].dtype

    @property
    def indices(self) -> tuple[Index, ...]:
        return axis_indices(self.shape)

    def map(self, body: Expr, shape: Shape | None = None, dtype: DType | None = None) -> Value:
        """An array of `body`. Its shape and type default to those of the equation's result."""
        shape, dtype = self._type(shape, dtype)
        return Value(shape, dtype, self.graph.map(axis_vars(shape), body, dtype, self.source))

    def reduce(
        self, op: str, over: Sequence[Var], body: Expr, shape: Shape | None = None, dtype: DType | None = None
    ) -> Value:
        shape, dtype = self._type(shape, dtype)
        return Value(shape, dtype, self.graph.reduce(op, axis_vars(shape), over, body, dtype, self.source))

    def _type(self, shape: Shape | None, dtype: DType | None) -> tuple[Shape, DType]:
        return self.shape if shape is None else shape, self.dtype if dtype is None else dtype


def rounded(expr: Expr, dtype: DType) -> Expr:
    is_stored = expr.op == "load" and isinstance(expr.attr, Input) and expr.attr.dtype == dtype
    return expr if is_stored else round_to(expr, dtype)


def opened(expr: Expr) -> Expr:
    """What a load of a map computes; any other expression as it is."""
    if expr.op != "load" or not isinstance(expr.attr, Map):
        return expr
    return substitute(expr.attr.body, dict(zip(axis_vars(expr.attr.shape), expr.indices, strict=True)))


def index_value(index: Index, dtype: DType) -> Expr:
    """An index as a value of any type. It wraps or rounds where the type cannot hold it."""
    return cast(from_index(index, I32 if index.lo > -(2**31) and index.hi < 2**31 else I64), dtype)


def nibble_of(bits: Expr, position: Index, dtype: DType) -> Expr:
    """One nibble of `bits`, counted from the lowest, as a signed or unsigned byte, or as a float4_e2m1fn."""
    if is_float(dtype):
        nibble = cast(nibble_of(bits, position, U8), U16)
        half = apply("shift_left", apply("and", nibble, const(7, U16)), const(9, U16))
        size = apply("mul", from_bits(half, F16), const(2**14, F32))
        return select(apply("lt", nibble, const(8, U16)), size, apply("neg", size))
    low = cast(apply("shift_right_logical", bits, index_value(position * 4, bits.dtype)), dtype)
    extend = "shift_right_arithmetic" if dtype.kind == "i" else "shift_right_logical"
    return apply(extend, apply("shift_left", low, const(4, dtype)), const(4, dtype))


def power_of_two(byte: Expr) -> Expr:
    """A float8_e8m0fnu, from its bits."""
    bits = apply("shift_left", cast(byte, U16), const(7, U16))
    is_end = apply("or", *(apply("eq", byte, const(end, byte.dtype)) for end in (0, 255)))
    # The mantissa's top bit makes 2^-127 of the first pattern, and NaN of the last.
    return from_bits(select(is_end, apply("or", bits, const(64, U16)), bits), BF16)


def replaced(items: Sequence[Any], position: int, *new: Any) -> tuple[Any, ...]:
    return (*items[:position], *new, *items[position + 1 :])


def inserted(items: Sequence[Any], position: int, new: Any) -> tuple[Any, ...]:
    return (*items[:position], new, *items[position:])
