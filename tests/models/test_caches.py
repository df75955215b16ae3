"""Paged and int8 caches hold what a plain one holds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_mpk.models import caches


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("paged", [False, True])
def test_what_is_stored_is_read_back_from_its_slots(paged, int8):
    new = np.random.default_rng(0).standard_normal((2, 5, 3, 8), np.float32)
    new[0, 1] = 0  # has no scale to divide by
    first_slots, pages = np.array([3, 7]), np.array([[6, 0, 3], [2, 5, 1]]) if paged else None
    shapes = caches.abstract((7, 3, 4, 8) if paged else (2, 3, 12, 8), jnp.float32, int8)

    @jax.jit
    def stored_and_read():
        empty = jax.tree.map(jnp.zeros_like, shapes)
        return caches.read(caches.store(empty, new, first_slots, pages), pages)

    expected = np.zeros((2, 3, 12, 8), np.float32)
    expected[0, :, 3:8], expected[1, :, 7:] = new.swapaxes(1, 2)
    half_a_level = np.abs(expected).max(-1, keepdims=True) / 253
    assert (np.abs(stored_and_read() - expected) <= int8 * half_a_level).all()
