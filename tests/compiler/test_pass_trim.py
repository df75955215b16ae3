"""What trim knows of padding is what each scalar operation really makes of it."""

import itertools

import numpy as np
import pytest
from support.interpreter import Evaluator
from support.scalar_ops import FUNCTIONS

from jax_mpk.compiler.ir.dtypes import BF16, BOOL, F32, I32, U32
from jax_mpk.compiler.ir.expr import apply, cast, const, load, select, within
from jax_mpk.compiler.ir.graph import GraphBuilder
from jax_mpk.compiler.ir.index import Var
from jax_mpk.compiler.passes.trim.fills import value_of
from jax_mpk.compiler.passes.trim.support import Supports

VALUES = {
    F32: [0.0, -0.0, 1, -1, 0.5, 200, -200, np.inf, -np.inf, np.nan],
    I32: [0, 1, -1, 3, 32, -(2**31)],
    U32: [0, 1, 33, 2**32 - 1],
    BOOL: [False, True],
}
ON_INTEGERS = {"shift_left", "shift_right_logical", "shift_right_arithmetic", "population_count", "clz"}
LOGIC = {"and", "or", "xor", "not"}
COMPARISONS = {"eq", "ne", "lt", "le"}
ON_NUMBERS = {"add", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", *COMPARISONS}
BINARY = {*ON_NUMBERS, *LOGIC, *ON_INTEGERS, "pow", "atan2", "hypot", "nextafter"}
BINARY -= {"neg", "abs", "sign", "not", "population_count", "clz"}
# The rest have types of their own, and are checked as conversions or not known to trim.
PLAIN = [op for op in FUNCTIONS if not op.endswith("_bits") and op not in ("threefry", "unpacked")]
AT = Var("i0", 20)


def operands(dtype, position, arrays):
    """Data, then each value as a constant, and as padding that begins later for a later operand."""
    array = GraphBuilder().argument(position, (AT.size,), dtype)
    arrays[array] = np.resize(np.roll(np.asarray(VALUES[dtype], dtype), position), AT.size)
    data, constants = load(array, [AT.index]), [const(value, dtype) for value in VALUES[dtype]]
    return [data, *constants, *(select(within(AT.index, 2 + 5 * position), data, c) for c in constants)]


def assert_known_rightly(expr, arrays):
    """Returns whether anything is known."""
    found = Supports(()).within(expr).get(expr)
    if found is None:
        return False
    evaluate = Evaluator([AT], arrays)
    is_padding = np.ones(AT.size, bool)
    if found.ranges is not None:
        is_padding[found.ranges[AT][0] : found.ranges[AT][1] + 1] = False
    if (
        expr.op == "mul" and expr.dtype == F32
    ):  # the documented difference: zeros hide data that is not finite
        for arg in expr.args:
            own = Supports(()).within(arg).get(arg)
            end = AT.size if own is None else 0 if own.ranges is None else own.ranges[AT][1] + 1
            is_padding[:end] &= np.isfinite(np.broadcast_to(evaluate(arg), AT.size))[:end]
    values, fill = np.broadcast_to(evaluate(expr), AT.size)[is_padding], evaluate(found.fill)
    np.testing.assert_array_equal(values, fill, f"{expr} is not {found.fill}")
    if not np.isnan(estimate := value_of(found.fill)):
        assert (estimate == 0, np.isfinite(estimate)) == (fill == 0, np.isfinite(fill)), expr
    if expr.op == "neg":
        assert (np.signbit(values) == np.signbit(fill))[values == 0].all(), expr
    return True


@pytest.mark.parametrize("op", PLAIN)
def test_an_operation_on_padding(op):
    dtypes = [F32] * (op not in ON_INTEGERS | LOGIC) + [BOOL] * (op in LOGIC | COMPARISONS)
    dtypes += [I32, U32] * (op in ON_INTEGERS | LOGIC | ON_NUMBERS)
    for dtype in dtypes:
        arrays = {}
        choices = itertools.product(*(operands(dtype, at, arrays) for at in range(1 + (op in BINARY))))
        known = [assert_known_rightly(apply(op, *args), arrays) for args in choices]
        assert any(known) and not known[0]


@pytest.mark.parametrize(
    ("source", "target"), list(itertools.product(VALUES, [F32, BF16, I32, U32])), ids=str
)
def test_a_conversion_of_padding(source, target):
    arrays = {}
    assert sum(assert_known_rightly(cast(x, target), arrays) for x in operands(source, 0, arrays)) > 1


def test_a_choice_between_padded_values():
    arrays = {}
    conditions = [within(AT.index, 4), *operands(BOOL, 2, arrays)]
    choices = itertools.product(conditions, *(operands(F32, at, arrays) for at in range(2)))
    assert sum(assert_known_rightly(select(*args), arrays) for args in choices) > 1000
