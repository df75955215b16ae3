"""Rows that belong to requests as data has it give what each request would alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.ragged import draw_rows
from tiny_checkpoints import CONFIG

from jax_mpk.models import Span, abstract_model, random_cache, with_random_weights
from jax_mpk.models.layers.recurrence import gated_delta

ROWS, REQUESTS, PAGES, PAGE_SIZE, POOL = 24, 6, 3, 16, 21


def test_each_row_gets_the_logits_of_its_own_path():
    model, generator = with_random_weights(abstract_model(CONFIG, "float32")), np.random.default_rng(2)
    pool = random_cache(model, POOL, PAGE_SIZE)
    rows, tokens = (
        draw_rows(generator, ROWS, REQUESTS, PAGES, PAGE_SIZE, POOL),
        generator.integers(0, 50, (ROWS, 1)),
    )
    real = np.flatnonzero(rows.owners < REQUESTS)
    assert rows.hidden.any() and len(set(rows.owners[real])) > 2 and len(real) < ROWS

    span = Span.ragged(rows.owners, rows.slots, PAGES * PAGE_SIZE, rows.pages, rows.hidden)
    logits, updated = jax.jit(type(model).forward)(model, tokens, span, pool)

    alone = jax.jit(type(model).__call__)
    hidden = np.unpackbits(rows.hidden.view(np.uint8), axis=1, bitorder="little")
    for row in real:
        earlier = np.flatnonzero(rows.owners[: row + 1] == rows.owners[row])
        cache, pages = pool, rows.pages[rows.owners[row], None]
        for depth, node in enumerate(node for node in earlier if not hidden[row, row - node]):
            expected, cache = alone(model, tokens[node, None], rows.slots[earlier[:1]] + depth, cache, pages)
        np.testing.assert_allclose(logits[row], expected[0], atol=1e-4)
    changed = np.asarray(updated[0][0] != pool[0][0]).any((1, 3))
    assert changed.sum() == len(real), "padding stores nothing"


def test_a_recurrent_layer_refuses_them():
    span = Span.ragged(jnp.zeros(2, int), jnp.arange(2), 16, jnp.zeros((1, 1), int))
    with pytest.raises(ValueError, match="cannot take ragged rows"):
        gated_delta(
            *[jnp.zeros((2, 1, 1, 4))] * 3, *[jnp.zeros((2, 1, 1))] * 2, span, jnp.zeros((2, 1, 4, 4))
        )
