"""Float32 activations that meet narrow weights as three rows of bfloat16."""

import jax.numpy as jnp
import numpy as np
import pytest
from support.engines import compiled
from support.plans import card

import jax_mpk
from benchmarks.tuning import retuned

DEPTH, COLUMNS = 256, 64


def by_channel(x, codes, scales, zeros):
    return (x @ codes.astype(x.dtype)) * scales[0]


def by_group(x, codes, scales, zeros):
    groups = codes.astype(x.dtype).reshape(len(scales), -1, COLUMNS)
    return x @ ((groups - zeros[:, None]) * scales[:, None]).reshape(codes.shape)


def on_tensor_cores(step, *arrays):
    target = retuned(card(), hop=0)
    assert not jax_mpk.explain(step, *arrays, target=target).slow_paths
    return np.asarray(compiled(step, target=target)(*arrays))


@pytest.mark.parametrize(("step", "rows"), [(by_channel, 1), (by_group, 3)])
def test_the_result_has_float32s_precision(step, rows):
    random = np.random.default_rng(0)
    x, scales, zeros = (random.normal(size=s) for s in [(rows, DEPTH), (2, COLUMNS), (2, COLUMNS)])
    x, scales, zeros = (array.astype(np.float32) for array in (x, scales, zeros))
    codes = random.integers(-128, 128, (DEPTH, COLUMNS), np.int8)
    exact = step(x.astype(np.float64), codes, scales, zeros)
    error = on_tensor_cores(step, x, codes, scales, zeros) - exact
    assert np.linalg.norm(error) < 2e-6 * np.linalg.norm(exact)


def test_the_ends_of_the_range_pass_through():
    x = np.zeros((4, DEPTH), np.float32)
    x[:, 0] = np.finfo(np.float32).max, -np.inf, np.nan, 1 + 2**-23
    codes = np.ones((DEPTH, COLUMNS), np.int8)
    results = on_tensor_cores(lambda x, codes: x @ codes.astype(jnp.float32), x, codes)
    np.testing.assert_array_equal(results[:, 5], x[:, 0])


def test_plain_weights_take_terms_for_several_rows():
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(6, DEPTH)), random.normal(size=(DEPTH, COLUMNS)).astype(jnp.bfloat16)
    exact = x.astype(np.float32) @ weights.astype(np.float64)
    error = on_tensor_cores(jnp.matmul, x.astype(np.float32), weights) - exact
    assert np.linalg.norm(error) < 2e-6 * np.linalg.norm(exact)
