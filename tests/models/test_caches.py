"""Paged, fp8 and int8 caches hold what a plain one holds, up to their rounding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny_checkpoints import CONFIG

from jax_mpk.models import abstract_model, caches, random_cache
from jax_mpk.models.quantisation import cache_dtypes


@pytest.mark.parametrize("name", [None, "fp8", "int8"])
@pytest.mark.parametrize("paged", [False, True])
def test_what_is_stored_is_read_back_from_its_slots(paged, name):
    new = np.random.default_rng(0).standard_normal((2, 5, 3, 8), np.float32)
    new[0, 1] = 0  # has no scale to divide by
    new[1, 2, 0, :3] = 470, -1e6, 1e-3
    first_slots, pages = np.array([3, 7]), np.array([[6, 0, 3], [2, 5, 1]]) if paged else None
    shapes = cache_dtypes.abstract((7, 3, 4, 8) if paged else (2, 3, 12, 8), jnp.float32, name)

    @jax.jit
    def stored_and_read():
        empty = jax.tree.map(jnp.zeros_like, shapes)
        return caches.read(caches.store(empty, new, first_slots, pages), pages, jnp.float32)

    expected = np.zeros((2, 3, 12, 8), np.float32)
    expected[0, :, 3:8], expected[1, :, 7:] = new.swapaxes(1, 2)
    if name == "fp8":
        expected = expected.clip(-448, 448).astype(jnp.float8_e4m3fn).astype(np.float32)
    half_a_level = np.abs(expected).max(-1, keepdims=True) / 253
    assert (np.abs(stored_and_read() - expected) <= (name == "int8") * half_a_level).all()


def test_a_models_caches_take_a_dtype_by_name():
    model = abstract_model(CONFIG, "bfloat16", num_hidden_layers=1)

    def dtypes(cache):
        return [leaf.dtype.name for leaf in jax.tree.leaves(cache[0][0])]

    for name, expected in {
        "auto": ["bfloat16"],
        "fp8": ["float8_e4m3fn"],
        "int8": ["int8", "bfloat16"],
    }.items():
        drawn = random_cache(model, 1, 8, kv_cache_dtype=name)
        assert dtypes(model.empty_cache(1, 8, kv_cache_dtype=name)) == dtypes(drawn) == expected
        assert 0.8 < np.asarray(cache_dtypes.decoded(drawn[0][0], jnp.float32), np.float32).std() < 1.2
    assert dtypes(random_cache(model, 1, 8, int8=True)) == ["int8", "bfloat16"]
    with pytest.raises(ValueError, match="one of auto, fp8, int8, not 'fp4'"):
        model.empty_cache(1, 8, "fp4")
    with pytest.raises(ValueError, match="both int8 and fp8"):
        random_cache(model, 1, 8, int8=True, kv_cache_dtype="fp8")
