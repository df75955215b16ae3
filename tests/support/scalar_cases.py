"""Every scalar operation, on the edge values of every type."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from support.case import Case, case

CASES = []

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32"]
NARROW = [jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2]
_SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan]
_ORDINARY = [1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 0.49999997, 3, -7.25, 0.1, 1e-3, 0.9, 20, -20]
_AT_LIMITS = [127.5, 128, -129, 255.9, 256, 32768, 65504, 65520, 2**31, -(2**31), 2**32, 1e19, -1e19, 3e38]


def edge_integers(dtype):
    info = np.iinfo(dtype)
    values = [0, 1, 2, 7, info.bits - 1, info.bits, 100, info.max - 1, info.max, info.max // 2 + 1]
    return np.asarray(values + ([-1, -2, -7, info.min, info.min + 1] if info.min else []), dtype)


def floats(values, dtype="float32"):
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(dtype)


def _on_pairs(ops, x):
    a, b = jnp.broadcast_arrays(x[:, None], x[None, :])
    return {op.__name__: op(a, b) for op in ops}


def _on_each(ops, x):
    return {op.__name__: op(x) for op in ops}


ARITHMETIC = [lax.add, lax.sub, lax.mul, lax.div, lax.rem]
ROUNDINGS = [lax.floor, lax.ceil, lax.round, jnp.rint, lax.is_finite]
FLOAT_FUNCTIONS = [
    *(lax.exp, lax.exp2, lax.expm1, lax.log, lax.log1p, lax.logistic, lax.sqrt, lax.rsqrt, lax.cbrt),
    *(lax.sin, lax.cos, lax.tan, lax.asin, lax.acos, lax.atan, lax.sinh, lax.cosh, lax.tanh, jnp.log2),
    *(lax.asinh, lax.acosh, lax.atanh, lax.erf, lax.erfc, lax.erf_inv),
]
COMPARISONS = [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge, lax.max, lax.min]
BITWISE = [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor]
SHIFTS = [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]


def _integer_ops(*arrays):
    def of(x):
        unary = [lax.neg, lax.sign, lax.bitwise_not, lax.clz, lax.population_count, lax.square]
        binary = [*ARITHMETIC, *COMPARISONS, *BITWISE, *SHIFTS]
        others = {"abs": jnp.abs(x), "cube": x**3, "floor": x // 3, "clamp": lax.clamp(x[2], x, x[3])}
        return _on_pairs(binary, x) | _on_each(unary, x) | others

    return {str(x.dtype): of(x) for x in arrays}


def _exact_float_ops(*arrays):
    def of(x):
        unary = [lax.neg, lax.abs, lax.sign, *ROUNDINGS]
        return _on_pairs(COMPARISONS[:6], x) | _on_each(unary, x)

    return {str(x.dtype): of(x) for x in arrays}


def _float_arithmetic(*arrays):
    def of(x):
        powers = {f"x**{n}": x**n for n in (0, 1, 2, 5, -1, -2, 0.5, -0.5, 2.0, -1.0)}
        return _on_pairs([*ARITHMETIC, lax.max, lax.min], x) | powers

    return {str(x.dtype): of(x) for x in arrays}


def _float_functions(x):
    return (
        _on_each(FLOAT_FUNCTIONS, x) | _on_pairs([lax.atan2, lax.pow], x) | {"lgamma": lax.lgamma(abs(x) + 3)}
    )


def _conversions(targets):
    return lambda *arrays: {f"{x.dtype} to {np.dtype(t)}": x.astype(t) for x in arrays for t in targets}


_EDGES = _SPECIAL + _ORDINARY
_WIDE_INTEGERS = (edge_integers("int64"), edge_integers("uint64"))
CASES += [
    Case("small_integers", _integer_ops, (edge_integers("int8"), edge_integers("uint16"))),
    Case("integers", _integer_ops, (edge_integers("int32"), edge_integers("uint32"))),
    Case("wide_integers", _integer_ops, _WIDE_INTEGERS, x64=True),
    Case("exact_floats", _exact_float_ops, (floats(_EDGES + _AT_LIMITS), floats(_EDGES, jnp.bfloat16))),
    Case("float_arithmetic", _float_arithmetic, (floats(_EDGES),), ulps=4),
    Case("float_functions", _float_functions, (floats(_EDGES),), ulps=32),
    Case("double_functions", _float_functions, (floats(_EDGES, "float64"),), ulps=256, x64=True),
    Case(
        "conversions",
        _conversions([bool, *INTEGERS, "float32", *NARROW]),
        (floats(_EDGES + _AT_LIMITS), edge_integers("int8"), np.asarray([True, False])),
    ),
    Case(
        "narrow_conversions",
        _conversions(["int32", "float32", *NARROW[:2]]),
        (*(floats(_EDGES + _AT_LIMITS, dtype) for dtype in NARROW), edge_integers("uint32")),
    ),
    Case(
        "wide_conversions",
        _conversions(["int32", "int64", "uint64", "float32", "float64"]),
        (floats(_EDGES + _AT_LIMITS), floats(_EDGES + _AT_LIMITS, "float64"), *_WIDE_INTEGERS),
        x64=True,
    ),
]


@case(CASES, np.asarray([True, False]))
def booleans(x):
    ops = [*COMPARISONS, *BITWISE, jnp.add, jnp.multiply]
    return (
        _on_pairs(ops, x),
        ~x,
        x == np.True_,
        x != np.True_,
        x.any(),
        x.all(),
        x.max(),
        x[None] @ x[:, None],
    )


@case(CASES, floats([1e4, 4096.5, 131071, 1e6, -3e7]), ulps=4)
def large_angles(x):
    return jnp.sin(x), jnp.cos(x)


@case(
    CASES,
    floats([*_SPECIAL[:4], *_ORDINARY, 1e-6, 65519, 65520, 3e38]),
    edge_integers("uint32"),
    xla_on_cpu=True,
)
def bit_patterns(x, words):
    cast = lax.bitcast_convert_type
    # No float result is a NaN or a subnormal, whose bits XLA need not keep.
    safe = words & 0x3F3F3F3F | 0x20202020
    return (
        [cast(x, t) for t in ("int32", "uint16", "int8")],
        [cast(x.astype(t), f"int{8 * np.dtype(t).itemsize}") for t in NARROW[:2]],
        [cast(jnp.clip(x, -9, 9).astype(t), "uint8") for t in NARROW[2:]],
        [cast(safe, t) for t in ("float32", *NARROW)],
        cast(words.astype("int8")[:8].reshape(2, 4), "int32"),
        [lax.reduce_precision(x, *bits) for bits in ((8, 7), (5, 10), (4, 3), (8, 23))],
        lax.nextafter(x[4:], x[:-4]),
    )


@case(
    CASES, (floats(_ORDINARY) + 1j * floats(_ORDINARY[::-1])).astype("complex64"), floats(_ORDINARY), ulps=16
)
def complex_numbers(z, x):
    table = np.exp(1j * np.arange(15)).astype("complex64")
    return (
        (z, z + z[::-1], z - x, -z, z * table, z * 2j, z / table, z / x, z**2, z**-3, z.conj(), abs(z)),
        (z.real, z.imag, lax.complex(x, -x), jnp.exp(1j * x), jnp.exp(z / 8), z == z[3], z != z[3]),
        (z.sum(), z @ table, jnp.where(x > 0, z, 1j), z.at[2].set(3j), jnp.stack([z, table]).T),
        z.at[(x * 4).astype(int)].get(mode="fill", fill_value=1 + 2j),
    )
