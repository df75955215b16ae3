"""Primitives that look at the bits of their operands."""

from functools import reduce

import numpy as np

from jax_mpk.compiler.importer.steps import Step
from jax_mpk.compiler.importer.table import rule
from jax_mpk.compiler.importer.values import Site, Value, index_value, nibble_of, rounded
from jax_mpk.compiler.ir.dtypes import BF16, BOOL, C_NAMES, F32, NARROW_FLOATS, U32, U64, DType
from jax_mpk.compiler.ir.expr import Expr, apply, cast, const, select
from jax_mpk.compiler.ir.index import constant


def unsigned(dtype: DType) -> DType:
    return np.dtype(f"uint{8 * dtype.itemsize}")


def with_const(op: str, x: Expr, value: int) -> Expr:
    return apply(op, x, const(value, x.dtype))


def pack(high: Expr, low: Expr) -> Expr:
    """Two 32-bit words as one of 64."""
    return apply("or", with_const("shift_left", cast(high, U64), 32), cast(low, U64))


def high_word(x: Expr) -> Expr:
    return cast(with_const("shift_right_logical", x, 32), U32)


def to_bits(x: Expr, dtype: DType) -> Expr:
    """The unsigned integer that a value of type `dtype` is stored as."""
    if dtype == BF16:
        return cast(with_const("shift_right_logical", to_bits(rounded(x, BF16), F32), 16), unsigned(dtype))
    if dtype in NARROW_FLOATS:
        return apply(f"{C_NAMES[dtype]}_to_bits", x, dtype=unsigned(dtype))
    return apply("bitcast", x, dtype=unsigned(dtype)) if dtype.kind == "f" else cast(x, unsigned(dtype))


def from_bits(bits: Expr, dtype: DType) -> Expr:
    if dtype == BF16:
        return from_bits(with_const("shift_left", cast(bits, U32), 16), F32)
    if dtype in NARROW_FLOATS:
        return apply(f"{C_NAMES[dtype]}_from_bits", bits, dtype=F32)
    return apply("bitcast", bits, dtype=dtype) if dtype.kind == "f" else cast(bits, dtype)


@rule("bitcast_convert_type")
def _bitcast(site: Site, x: Value) -> Value:
    if site.results[0].is_packed:
        return site.map(nibble_of(to_bits(x.expr, x.dtype), site.indices[-1], site.dtype))
    if x.dtype == site.dtype or site.dtype == BOOL:
        return x
    old, new, target = 8 * x.dtype.itemsize, 8 * site.dtype.itemsize, unsigned(site.dtype)
    if new > old:
        parts = [to_bits(x.at((*site.indices, constant(n))), x.dtype) for n in range(new // old)]
        shifted = [with_const("shift_left", cast(part, target), n * old) for n, part in enumerate(parts)]
        bits = reduce(lambda a, b: apply("or", a, b), shifted)
    else:
        bits = to_bits(x.expr, x.dtype)
        if new < old:
            shift = index_value(site.indices[-1] * new, bits.dtype)
            bits = cast(apply("shift_right_logical", bits, shift), target)
    return site.map(from_bits(bits, site.dtype))


@rule("reduce_precision")
def _reduce_precision(site: Site, x: Value) -> Value:
    value = x.rounded.expr
    dtype, info = value.dtype, np.finfo(value.dtype)
    result, dropped = value, info.nmant - site.params["mantissa_bits"]
    if dropped > 0:
        bits = to_bits(value, dtype)
        is_odd = with_const("and", with_const("shift_right_logical", bits, dropped), 1)
        bits = apply("add", with_const("add", bits, (1 << dropped - 1) - 1), is_odd)
        result = from_bits(with_const("and", bits, (1 << info.bits) - (1 << dropped)), dtype)
    if site.params["exponent_bits"] < info.nexp:
        bias, magnitude = (1 << site.params["exponent_bits"] - 1) - 1, apply("abs", result)
        too_small = apply("lt", magnitude, const(2.0 ** (1 - bias), dtype))
        too_large = apply("le", const(2.0 ** (bias + 1), dtype), magnitude)
        scale = select(too_large, const(np.inf, dtype), select(too_small, const(0, dtype), const(1, dtype)))
        result = apply("mul", result, scale)
    return site.map(select(apply("ne", value, value), value, result))


def _wide_floats_only(step: Step) -> str | None:
    return "it needs float32 or float64" if step.outputs[0].aval.dtype in NARROW_FLOATS else None


@rule("nextafter", limit=_wide_floats_only)
def _next_after(site: Site, x: Value, toward: Value) -> Value:
    return site.map(apply("nextafter", x.expr, toward.expr))
