"""Low-rank adapters, beside plain and quantised weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.comparison import assert_correct, in_float32, under_xla
from support.engines import compiled
from support.plans import card
from support.tiers import each_once_by_default

import jax_mpk


def chained(x, w, a, b):
    return x @ w + 2 * (x @ a @ b)


def quantised(x, w, a, b):
    return (x @ w.astype(x.dtype)) * 0.002 - jnp.tanh(x @ a) @ b


def over_heads(x, w, a, b):
    """The second product also sums over an axis that only its weights have."""
    low = jnp.einsum("bnh,nhr->br", x.reshape(len(x), 4, -1), a.reshape(4, -1, len(b)))
    return x @ w + jnp.einsum("br,nrd->bd", low, jnp.stack([b, b[::-1]]))


def mlps(linear):
    def step(layers, x):
        for gate, up, down in layers:
            h = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True))
            x = x + linear(jax.nn.gelu(linear(h, *gate)) * linear(h, *up), *down)
        return x

    return step


def arguments(linear, rows, width, hidden, rank, layers):
    def adapted(inputs, outputs):
        shapes = (inputs, outputs), (inputs, rank), (rank, outputs)
        dtypes = jnp.int8 if linear is quantised else jnp.bfloat16, jnp.bfloat16, jnp.bfloat16
        return tuple(map(jax.ShapeDtypeStruct, shapes, dtypes))

    layer = adapted(width, hidden), adapted(width, hidden), adapted(hidden, width)
    return [layer] * layers, jax.ShapeDtypeStruct((rows, width), jnp.bfloat16)


@pytest.mark.parametrize(
    ("linear", "rows"), each_once_by_default([chained, quantised, over_heads], [16, 1, 3])
)
def test_adapters_give_xlas_results(linear, rows):
    generator, step = np.random.default_rng(0), mlps(linear)

    def draw(like):
        spread = 20 if like.dtype == jnp.int8 else like.shape[0] ** -0.5
        return generator.normal(0, spread, like.shape).astype(like.dtype)

    # The hidden width is such that the last product is split.
    args = jax.tree.map(draw, arguments(linear, rows, 256, 8192, 8, layers=1))
    run = under_xla(step)
    assert_correct(compiled(step, target=card())(*args), run(*args), run(*in_float32(args)))


@pytest.mark.host
@pytest.mark.parametrize("linear", [chained, quantised, over_heads])
@pytest.mark.parametrize("rows", [1, 8])
def test_adapters_add_at_most_a_hop_to_an_mlp(linear, rows):
    args = arguments(linear, rows, 2048, 16384, 16, layers=3)
    adapted = jax_mpk.explain(mlps(linear), *args, target="h100")
    plain = jax_mpk.explain(mlps(lambda x, w, a, b: x @ w.astype(x.dtype)), *args, target="h100")
    assert not adapted.slow_paths and adapted.hops <= plain.hops + 3
