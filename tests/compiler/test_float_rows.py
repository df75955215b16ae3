"""Float32 activations that meet narrow weights as three rows of bfloat16."""

import jax.numpy as jnp
import numpy as np
import pytest
from support.engines import compiled
from support.plans import always_wide, card, on_warpgroups
from support.tiers import in_cuda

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


@pytest.mark.parametrize("x_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("rows", "is_out_in", "retune"),
    [
        in_cuda(9, False, on_warpgroups),
        in_cuda(32, True, on_warpgroups),
        in_cuda(20, False, always_wide),
        in_cuda(11, True, always_wide, is_slow=True),
        in_cuda(70, False, on_warpgroups, is_slow=True),
    ],
)
def test_float32_weights_keep_their_precision_on_tensor_cores(rows, is_out_in, retune, x_dtype):
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(rows, 1024)), random.normal(size=(1024, 160)).astype(np.float32)
    x, weights[7] = x.astype(jnp.dtype(x_dtype)), np.sign(weights[7])
    x[0, 7] = np.inf
    stored = weights.T.copy() if is_out_in else weights

    def step(x, stored):
        return x @ (stored.T if is_out_in else stored)

    target = retune(card(workers=3))
    assert not any(
        "tensor cores" in note.text for note in jax_mpk.explain(step, x, stored, target=target).slow_paths
    )
    results, exact = np.asarray(compiled(step, target=target)(x, stored)), x[1:].astype(np.float64) @ weights
    np.testing.assert_array_equal(results[0], np.inf * weights[7])
    assert np.linalg.norm(results[1:] - exact) < 1e-6 * np.linalg.norm(exact)


@pytest.mark.parametrize("is_out_in", [in_cuda(False), in_cuda(True, is_slow=True)])
def test_float32_weights_that_the_step_rounds_are_read_once_by_many_rows(is_out_in):
    random = np.random.default_rng(0)
    x = random.normal(size=(100, DEPTH)).astype(jnp.bfloat16)
    stored = random.normal(size=(DEPTH, DEPTH)).astype(np.float32)

    def step(x, stored):
        weights = (stored.T if is_out_in else stored).astype(x.dtype)
        return jnp.matmul(x, weights, preferred_element_type=jnp.float32)

    target = on_warpgroups(card(workers=2))
    assert not jax_mpk.explain(step, x, stored, target=target).slow_paths
    np.testing.assert_allclose(compiled(step, target=target)(x, stored), step(x, stored), atol=1e-4)


def test_plain_weights_take_terms_for_several_rows():
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(6, DEPTH)), random.normal(size=(DEPTH, COLUMNS)).astype(jnp.bfloat16)
    exact = x.astype(np.float32) @ weights.astype(np.float64)
    error = on_tensor_cores(jnp.matmul, x.astype(np.float32), weights) - exact
    assert np.linalg.norm(error) < 2e-6 * np.linalg.norm(exact)
