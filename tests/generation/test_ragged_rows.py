"""Under vmap, `ragged_dot` gives each request what it gives that request alone."""

import jax
import numpy as np
import pytest

import jax_mpk
from jax_mpk.api.unsharding import evaluate_unsharded
from jax_mpk.generation.own.ragged import with_vmap_rule

SIZES = np.array([[2, 0, 4], [0, 1, 0], [0, 0, 0], [5, 5, 5]], np.int32)  # too few rows, and too many


def plain(x, weights, sizes):
    return jax.jit(jax.lax.ragged_dot)(x, weights, sizes)


def rows_last(x, weights, sizes):
    numbers = jax.lax.RaggedDotDimensionNumbers((([0], [1]), ([], [])), [1], [0])
    return jax.lax.ragged_dot_general(x.T, weights, sizes, numbers)


def ragged_sums(x, weights, sizes):
    numbers = jax.lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
    return jax.lax.ragged_dot_general(x, x * weights[0, :, 0], sizes, numbers)


def check(product, axes, wrap):
    draw = np.random.default_rng(0)
    arrays = draw.normal(size=(4, 6, 8)).astype("f4"), draw.normal(size=(4, 3, 8, 5)).astype("f4"), SIZES
    rows = [
        [each[0 if axis is None else row] for each, axis in zip(arrays, axes, strict=True)]
        for row in range(4)
    ]
    given = [each[0] if axis is None else each for each, axis in zip(arrays, axes, strict=True)]
    with jax.default_matmul_precision("highest"):
        closed = jax.make_jaxpr(product)(*rows[0])
        (found,) = wrap(jax.vmap(lambda *own: evaluate_unsharded(closed, with_vmap_rule, *own), axes))(*given)
        np.testing.assert_allclose(found, [product(*row) for row in rows], atol=1e-5)


@pytest.mark.parametrize("axes", [(0, None, 0), (None, None, 0), (0, None, None), (0, 0, 0), (0, 0, None)])
def test_any_operand_may_be_shared(axes):
    check(plain, axes, jax.jit)


@pytest.mark.parametrize("product", [rows_last, ragged_sums])
def test_other_dimension_numbers(product):
    check(product, (0, None, 0), jax.jit)


def test_it_is_one_kernel():
    check(plain, (0, None, 0), lambda step: jax.jit(jax_mpk.megakernel(step)))
