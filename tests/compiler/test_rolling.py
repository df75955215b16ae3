"""Loops over the matrices of one array become one product, and loops that only look so stay right."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.comparison import assert_correct, under_xla
from support.engines import compiled
from support.plans import card
from support.tiers import slow

import jax_mpk

TURNS = range(6)


def stacked(x, w):
    return jnp.stack([jnp.tanh(x @ w[e]) for e in TURNS], -1)


def backwards_by_twos(x, w):
    return sum(jnp.tanh(x @ w[e]) * (x.argmax(1)[:, None] % 12 != e) for e in range(11, 0, -2))


def with_other_terms(x, w):
    total = jnp.sin(x)
    for e in TURNS:
        total = total + jnp.tanh(x @ w[e])
        total = x[e % 3] + total
    return total + x


def chosen_for_each_element(x, w):
    result = jnp.sin(x)
    for e in TURNS:
        result = jnp.where(jnp.cos(x * 9 * e) > 0.6, x @ w[e], result)
    return result


def masked_after_stacking(x, w):
    return jnp.where(x > 0, 0, jnp.stack([x @ w[e] for e in TURNS]))


def with_large_integers(x, w):
    bits = x.argmax(1)[:, None].astype(jnp.uint32)
    return jnp.stack([x @ w[e] * ((bits + np.uint32(e * 800_000_000)) >> 28) for e in TURNS])


def looked_up(x, w):
    return jnp.stack([x @ x.ravel()[(w[e] * 400).astype(jnp.int32) % 16] for e in TURNS])


def uneven(x, w):
    return jnp.stack([jnp.tanh(x @ w[e]) for e in (0, 1, 2, 4, 5, 6)])


def scaled_apart(x, w):
    return sum(jnp.tanh(x @ w[e] * 0.9**e) for e in TURNS)


def one_differs(x, w):
    return jnp.stack([(jnp.sin if e == 4 else jnp.tanh)(x @ w[e]) for e in TURNS])


def chained(x, w):
    return jnp.stack([x := jnp.tanh(x @ w[e]) for e in TURNS])


def read_again(x, w):
    products = [x @ w[e] for e in TURNS]
    return sum(jnp.tanh(each) for each in products), products[2]


def with_a_partial_sum_returned(x, w):
    totals = [x]
    for e in TURNS:
        totals.append(totals[-1] + x @ w[e])
    return totals[3], totals[-1]


ROLLED = [stacked, backwards_by_twos, with_other_terms, chosen_for_each_element, masked_after_stacking]
LEFT = [
    with_large_integers,
    uneven,
    scaled_apart,
    one_differs,
    chained,
    read_again,
    with_a_partial_sum_returned,
]


def arguments():
    draw = np.random.default_rng(0)
    return [draw.normal(0, 0.2, shape).astype(np.float32) for shape in ((3, 64), (12, 64, 64))]


@pytest.mark.parametrize("step", [*ROLLED, *map(slow, [looked_up, *LEFT])])
def test_the_results_are_xlas(step):
    assert_correct(compiled(step, target=card())(*arguments()), under_xla(step)(*arguments()))


@pytest.mark.host
@pytest.mark.parametrize("step", ROLLED + LEFT)
def test_which_loops_are_rolled(step):
    report = jax_mpk.explain(step, *arguments(), target="h100")
    assert report.show("match").count("= product over") == (1 if step in ROLLED else 6)


@pytest.mark.host
def test_a_loop_of_updates_stays_in_place():
    def step(x, w, cache, position):
        for e in TURNS:
            cache = cache.at[e, position].set(x @ w[e])
        return cache

    cache = jax.ShapeDtypeStruct((6, 4096, 3, 64), np.float32)
    assert jax_mpk.explain(step, *arguments(), cache, np.int32(0), target="h100").bytes_read < cache.size


@pytest.mark.host
def test_embeddings_are_not_taken_for_the_weights():
    def step(table, w, tokens):
        return jnp.einsum("bd,ckdh->cbkh", table[tokens] * 34, w)

    table, w = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((8192, 1152), (2, 1, 1152, 256)))
    assert not jax_mpk.explain(step, table, w, jnp.zeros(128, int), target="h100").slow_paths
