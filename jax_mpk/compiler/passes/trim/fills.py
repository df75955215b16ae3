"""What scalar operations make of padding. A fill is an expression of constants alone."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from jax_mpk.compiler.formats.evaluation import Values, evaluate
from jax_mpk.compiler.ir.dtypes import is_float
from jax_mpk.compiler.ir.expr import Expr, apply, const, rebuild

_MAX_DEPTH = 64


def _by_nonzero(divide: Callable[[Values, Values], Values]) -> Callable[[Values, Values], Values]:
    def divided(a: Values, b: Values) -> Values:
        if not is_float(b.dtype) and b == 0:
            raise KeyError("an integer divided by zero")
        return divide(a, b)

    return divided


_IN_NUMPY = (
    "exp",
    "exp2",
    "expm1",
    "log",
    "log2",
    "log1p",
    "sqrt",
    "cbrt",
    "sin",
    "cos",
    "tanh",
    "floor",
    "ceil",
)
_FUNCTIONS: dict[str, Callable[..., Values]] = {
    **{name: getattr(np, name) for name in _IN_NUMPY},
    "div": _by_nonzero(np.divide),
    "rem": _by_nonzero(np.fmod),
    "pow": np.float_power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "round_to_even": np.rint,
}


@lru_cache(maxsize=1 << 10)
def value_of(fill: Expr) -> float:
    """To within a few ulps, so it only tells zeros and finite numbers from others. NaN if it is not known."""
    try:
        with np.errstate(all="ignore"):
            return float(evaluate(fill, np.zeros(()), _FUNCTIONS))
    except KeyError:
        return math.nan


def applied(expr: Expr, fills: Sequence[Expr]) -> Expr | None:
    """The fill of an operation on fills. Only a zero is folded, so others keep the kernel's own rounding."""
    fill = rebuild(expr, fills, ())
    value = value_of(fills[0] if expr.op == "cast" and value_of(fills[0]) == 0 else fill)
    if value != 0:
        return fill if fill.depth <= _MAX_DEPTH else None
    zero = const(0, expr.dtype)
    return apply("neg", zero) if is_float(expr.dtype) and math.copysign(1, value) < 0 else zero


def are_alike(a: Expr, b: Expr) -> bool:
    """Whether one may stand for the other. A zero's sign counts only if it is moved, and not computed."""
    return a is b or (value_of(a) == value_of(b) == 0 and not a.op == b.op == "const")
