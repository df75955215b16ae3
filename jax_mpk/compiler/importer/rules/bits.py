"""Primitives that look at the bits of their operands."""

from functools import reduce

import numpy as np

from jax_mpk.compiler.importer.steps import Step
from jax_mpk.compiler.importer.table import rule
from jax_mpk.compiler.importer.values import U8, Site, Value, index_value, nibble_of, power_of_two
from jax_mpk.compiler.ir.bits import exact_bits, from_bits, to_bits, unsigned
from jax_mpk.compiler.ir.dtypes import BOOL, NARROW_FLOATS, U32, U64
from jax_mpk.compiler.ir.expr import Expr, apply, cast, const, select
from jax_mpk.compiler.ir.index import constant


def with_const(op: str, x: Expr, value: int) -> Expr:
    return apply(op, x, const(value, x.dtype))


def pack(high: Expr, low: Expr) -> Expr:
    """Two 32-bit words as one of 64."""
    return apply("or", with_const("shift_left", cast(high, U64), 32), cast(low, U64))


def high_word(x: Expr) -> Expr:
    return cast(with_const("shift_right_logical", x, 32), U32)


@rule("bitcast_convert_type")
def _bitcast(site: Site, x: Value) -> Value:
    if site.results[0].is_packed:
        stored = exact_bits(site.graph, x.expr, x.dtype)
        if site.results[0].has_nibbles:
            return site.map(nibble_of(stored, site.indices[-1], site.dtype))
        if x.dtype.itemsize > 1:
            shift = index_value(site.indices[-1] * 8, stored.dtype)
            stored = cast(apply("shift_right_logical", stored, shift), U8)
        return site.map(power_of_two(stored))
    if x.dtype == site.dtype or site.dtype == BOOL:
        return x
    old, new, target = 8 * x.dtype.itemsize, 8 * site.dtype.itemsize, unsigned(site.dtype)
    if new > old:
        parts = [
            exact_bits(site.graph, x.at((*site.indices, constant(n))), x.dtype) for n in range(new // old)
        ]
        shifted = [with_const("shift_left", cast(part, target), n * old) for n, part in enumerate(parts)]
        bits = reduce(lambda a, b: apply("or", a, b), shifted)
    else:
        bits = exact_bits(site.graph, x.expr, x.dtype)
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
