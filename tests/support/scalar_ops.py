"""NumPy versions of the functions in csrc/scalar.h."""

import numpy as np
import scipy.special

from jax_mpk.compiler.ir.dtypes import C_NAMES, NARROW_FLOATS


def _unsigned(x):
    return x.view(f"u{x.itemsize}")


def _remainder(a, b):
    if a.dtype.kind == "f":
        return np.fmod(a, b)
    return np.where(b == 0, a, np.fmod(a, np.where((b == 0) | (b == -1), 1, b)))


def _divide(a, b):
    if a.dtype.kind == "f":
        return a / b
    return np.where(b == 0, ~np.zeros_like(a), (a - _remainder(a, b)) // np.where(b == 0, 1, b))


def _shift(function, kind):
    # NumPy shifts every bit out for an oversized count, as XLA does.
    def shift(x, count):
        count = np.minimum(_unsigned(count), 8 * x.itemsize)
        return function(x.view(f"{kind}{x.itemsize}"), count.astype(f"{kind}{x.itemsize}"))

    return shift


def _leading_zeros(x):
    smeared = _unsigned(x).astype(np.uint64)
    for places in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> places
    return 8 * x.itemsize - np.bitwise_count(smeared)


def _threefry(key0, key1, x0, x1):
    keys = [key0, key1, key0 ^ key1 ^ np.uint32(0x1BD11BDA)]
    x0, x1 = x0 + key0, x1 + key1
    for group in range(1, 6):
        for places in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            x0 = x0 + x1
            x1 = (x1 << places | x1 >> 32 - places) ^ x0
        x0, x1 = x0 + keys[group % 3], x1 + keys[(group + 1) % 3] + np.uint32(group)
    return x0.astype(np.uint64) << 32 | x1


def cast(x, dtype):
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    lowest, highest = (np.asarray(limit, dtype) for limit in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    inside = np.where(np.isnan(x), 0, x).astype(dtype)
    return np.where(x >= float(highest), highest, np.where(x <= float(lowest), lowest, inside))


def _unpacked(a, b, c, escapes, row_scale, column_scale, spilled, row, column):
    spread = (a >> 11 & 15) << 7 | (b >> 11 & 15) << 3 | c >> 12 & 7 | (c >> 11 & 1) << 15
    short = np.choose((row // 8 % 2 + column // 8 % 2 * 2).astype(int), [a, b, c, spread]) & 0x87FF
    bits = np.where(short & 0x780, short + row_scale + column_scale - (254 << 7), short)
    for escape in (escapes & 0xFFFF, escapes >> 16):
        bits = bits ^ np.where(escape >> 8 == row % 16 * 16 + column % 16, (escape & 255) << 7, 0)
    return np.where((escapes > 0) & (escapes & 255 == 0), spilled, bits)


_SAME_NAME = (
    "exp exp2 expm1 log log2 log1p sqrt cbrt sin cos tan sinh cosh tanh abs floor ceil hypot nextafter"
)
FUNCTIONS = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
    },
    **{f"{C_NAMES[t]}_to_bits": lambda x, t=t: _unsigned(x.astype(t)) for t in NARROW_FLOATS},
    **{f"{C_NAMES[t]}_from_bits": lambda x, t=t: x.view(t) for t in NARROW_FLOATS},
    "unpacked": _unpacked,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": _remainder,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "pow": np.float_power,
    "sign": lambda x: np.where(x == 0, x, np.sign(x)),
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": _shift(np.left_shift, "u"),
    "shift_right_logical": _shift(np.right_shift, "u"),
    "shift_right_arithmetic": _shift(np.right_shift, "i"),
    "population_count": lambda x: np.bitwise_count(_unsigned(x)),
    "clz": _leading_zeros,
    "round_to_even": np.rint,
    "round_away": lambda x: np.where(abs(x - np.trunc(x)) >= 0.5, np.trunc(x) + np.sign(x), np.trunc(x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": scipy.special.expit,
    "erf": scipy.special.erf,
    "erfc": scipy.special.erfc,
    "erf_inv": scipy.special.erfinv,
    "lgamma": lambda x: np.where(np.isinf(x), np.inf, scipy.special.gammaln(x)),
    "threefry": _threefry,
}
