"""Products whose weights are not aligned, or whose operands must be converted for tensor cores."""

import jax.numpy as jnp
import numpy as np
import pytest
from support.comparison import assert_correct, assert_elements_match, under_xla
from support.engines import compiled
from support.plans import card, plan_of
from support.tiers import each_once_by_default, slow


def small_integers(*shape, dtype):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(jnp.dtype(dtype))


def products_in(fn, *args):
    return [stage.call for stage in plan_of(fn, *args).schedule.stages if stage.kind == "product"]


def sums(x, weight):
    return jnp.dot(x, weight.astype(x.dtype), preferred_element_type=jnp.float32)


UNALIGNED = {
    "odd_width": (sums, (256, 1031), "bfloat16"),
    "odd_depth": (lambda x, w: sums(x, w.T), (1040, 257), "bfloat16"),
    "bytes": (sums, (272, 1000), "int8"),
    "bytes_along_k": (lambda x, w: sums(x, w.T), (272, 1000), "int8"),
    "sliced": (lambda x, w: sums(x, w[1, :, 3:1030]), (2, 256, 1032), "bfloat16"),
}


@pytest.mark.parametrize(("name", "rows"), each_once_by_default(UNALIGNED, [1, 16, 3]))
def test_an_unaligned_matrix_is_streamed_and_its_neighbours_never_count(name, rows):
    product, shape, dtype = UNALIGNED[name]
    weight = small_integers(*shape, dtype=dtype)
    if dtype != "int8":
        weight[..., 5, -1] = weight[..., 9, 0] = np.nan
    x = small_integers(rows, shape[-1 if name in ("odd_depth", "bytes_along_k") else -2], dtype="bfloat16")
    assert len(products_in(product, x, weight)) == 1
    assert_elements_match(compiled(product, target=card())(x, weight), under_xla(product)(x, weight), ulps=1)


@pytest.mark.parametrize("rows", [12, slow(32)])
def test_many_float32_rows_use_tensor_cores_and_lose_no_bit(rows):
    generator = np.random.default_rng(0)
    x, picks = generator.standard_normal((rows, 512), np.float32), generator.permutation(512)
    x[1, 7] = np.inf
    weight = np.eye(512, dtype=jnp.bfloat16)[:, picks]
    assert all(call.whole.format.uses_mma for call in products_in(jnp.dot, x, weight))
    result = np.asarray(compiled(jnp.dot, target=card())(x, weight))
    np.testing.assert_array_equal(np.delete(result, 1, 0), np.delete(x, 1, 0)[:, picks])
    assert result[1, picks == 7] == np.inf


@pytest.mark.parametrize(("is_transposed", "rows"), each_once_by_default([False, True], [32, 2]))
def test_float32_weights_are_rounded_on_their_way_to_tensor_cores(is_transposed, rows):
    def product(x, weight):
        return sums(x, weight.T if is_transposed else weight)

    x = small_integers(rows, 768, dtype="bfloat16")
    weight = small_integers(768, 768, dtype="float32") * np.float32(1.001)
    assert all(call.whole.format.uses_mma for call in products_in(product, x, weight))
    expected = product(x, weight.round())
    assert_elements_match(compiled(product, target=card())(x, weight), expected, ulps=1)


@pytest.mark.parametrize(("is_transposed", "rows"), each_once_by_default([False, True], [12, 40]))
def test_weights_that_are_scaled_and_rounded_use_tensor_cores_for_many_rows(is_transposed, rows):
    def weights(levels, scales):
        scaled = (levels.astype(jnp.float32) * scales).astype(jnp.bfloat16)
        return scaled.T if is_transposed else scaled

    def product(x, levels, scales):
        return sums(x, weights(levels, scales))

    generator = np.random.default_rng(0)
    levels = generator.integers(-127, 128, (768, 768), np.int8)
    scales = generator.uniform(0.5, 2, (768, 1) if is_transposed else (1, 768)).astype(np.float32)
    x = small_integers(rows, 768, dtype="bfloat16")
    assert all(call.whole.format.uses_mma for call in products_in(product, x, levels, scales))
    expected = x.astype(np.float32) @ np.asarray(weights(levels, scales), np.float32)
    assert_correct(compiled(product, target=card())(x, levels, scales), expected)
