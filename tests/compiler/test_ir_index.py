"""The index simplifier against brute force."""

import math
import random

import numpy as np
import pytest
from support.interpreter import Evaluator, grid

from jax_mpk.compiler.ir.index import constant, flatten, indices_of, unflatten, variables
from jax_mpk.compiler.ir.rewrite import Rewriter

VARS = variables("i", (6, 8, 5))
SHAPES = [(240,), (6, 40), (40, 6), (16, 15), (2, 3, 40), (10, 4, 6), (5, 1, 48), (3, 5, 2, 8)]


def random_index(chooser, depth, values=None):
    """An index, and its value at every point, worked out with no simplification."""
    if depth == 0:
        var, number = chooser.choice(VARS), chooser.randint(-9, 9)
        return (
            (var.index, grid(VARS)[var])
            if chooser.random() < 0.85
            else (constant(number), np.asarray(number))
        )
    index, truth = random_index(chooser, depth - 1)
    other, other_truth = random_index(chooser, chooser.randrange(depth))
    n = chooser.choice([1, 2, 2, 3, 4, 4, 5, 6, 8, 12, 16])
    return chooser.choice(
        [
            (index * n + other, truth * n + other_truth),
            (index - other, truth - other_truth),
            (n - index, n - truth),
            (index // n, truth // n),
            (index % n, truth % n),
        ]
    )


def assert_equal_everywhere(index, truth):
    # The evaluator also checks the index's bounds, and that nothing negative is divided.
    got = Evaluator(VARS).index(index)
    assert (got == truth).all(), index


@pytest.mark.parametrize("seed", range(4))
def test_arithmetic_keeps_values_and_bounds(seed):
    chooser = random.Random(seed)
    for _ in range(400):
        assert_equal_everywhere(*random_index(chooser, chooser.randint(1, 6)))


@pytest.mark.parametrize("seed", range(2))
def test_substitution_is_composition_and_never_widens_bounds(seed):
    chooser = random.Random(seed)
    for _ in range(300):
        outer, table = random_index(chooser, 4)
        inner = [random_index(chooser, 3) for _ in VARS]
        moved = Rewriter({var: index % var.size for var, (index, _) in zip(VARS, inner, strict=True)}).index(
            outer
        )
        where = tuple(truth % var.size for var, (_, truth) in zip(VARS, inner, strict=True))
        assert_equal_everywhere(moved, np.broadcast_to(table, [var.size for var in VARS])[where])
        assert outer.lo <= moved.lo and moved.hi <= outer.hi, (outer, moved)


def test_flatten_keeps_values_and_stays_in_range():
    chooser = random.Random(0)
    for _ in range(500):
        shape = chooser.choice(SHAPES)
        index, truth = random_index(chooser, 4)
        order = chooser.sample(range(len(shape)), len(shape)) if chooser.random() < 0.3 else range(len(shape))
        parts, true_parts = unflatten(index % 240, shape), np.unravel_index(truth % 240, shape)
        moved = [shape[axis] for axis in order]
        flat = flatten([parts[axis] for axis in order], moved)
        assert_equal_everywhere(flat, np.ravel_multi_index([true_parts[axis] for axis in order], moved))
        assert flat.lo >= 0 and flat.hi < math.prod(shape), flat


@pytest.mark.parametrize("shape", SHAPES)
def test_a_reshape_and_its_inverse_leave_no_division(shape):
    own = indices_of(VARS)
    sizes = [var.size for var in VARS]
    assert unflatten(flatten(unflatten(flatten(own, sizes), shape), shape), sizes) == own


def test_equal_indices_are_one_object():
    a, b, _ = indices_of(VARS)
    assert a * 8 + b - 3 is b - 3 + a * 8
    assert (a * 8 + b) // 8 is a and (a * 8 + b) % 8 is b
    assert a - a is constant(0)
