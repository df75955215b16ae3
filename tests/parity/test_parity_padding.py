"""Work on padding is dropped, and no value changes for it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.case import Case, whole_numbers
from support.engines import compiled
from support.plans import plan_of
from support.tiers import slow

import jax_mpk
from benchmarks.architectures import ARCHITECTURES
from jax_mpk.compiler.ir.graph import Input, Reduce

LONG = 192


def padded(x, low=0, fill=0):
    return jnp.pad(x, ((low, LONG - low - len(x)), (0, 0)), constant_values=fill)


def through_a_triangle(x, w):
    rows = padded(x)
    return (jnp.tril(rows @ rows.T) @ rows)[: len(x)]


def through_ragged_dot(x, w):
    return jax.lax.ragged_dot(padded(x), jnp.stack([w, w + 1, w + 2]), jnp.array([1, 0, LONG - 1]))[: len(x)]


TRIMMED = {
    "rows of a product": lambda x, w: (padded(x, 70) @ w)[70 : 70 + len(x)],
    "the depth of a product": lambda x, w: padded(x, 5).T @ padded(x + 1, 4),
    "both ends of a cumsum": lambda x, w: (total := padded(x).cumsum(0))[: len(x)] + total[-1],
    "a reversed cumsum": lambda x, w: jax.lax.cumsum(padded(x, 100), reverse=True)[0],
    "a maximum": lambda x, w: padded(x, 9, -jnp.inf).max(0),
    "a mask": lambda x, w: jnp.where(jnp.arange(LONG)[:, None] >= 2, 0, jnp.tile(x[:1], (LONG, 1))).sum(0),
    "a concatenation": lambda x, w: (jnp.concatenate([jnp.zeros((LONG, 8)), x]) * 2).sum(0),
    "nothing but padding": lambda x, w: (padded(x) @ w)[50:60] + x[0],
    "a triangle": through_a_triangle,
    "rows divided by their norms": lambda x, w: (
        padded(x * 0) / jnp.sqrt(padded(x * 0).sum(1) + 4)[:, None]
    ).sum(0),
    "a negation under a mask": lambda x, w: jnp.where(jnp.arange(LONG)[:, None] < 99, -padded(x), 0).sum(0),
    "ragged rows": through_ragged_dot,
}
KEPT = {
    "rows that are picked by data": lambda x, w: (padded(x, 2) @ w)[w[0].astype(int) - 1],
    "rows that are returned": lambda x, w: padded(x, 70, -jnp.inf).max(1) + (padded(x, 71) @ w)[:, 0],
    "a fill that counts": lambda x, w: padded(x, 3, 2).sum(0),
    "zeros under a maximum": lambda x, w: padded(-x).max(0),
    "zeros in a product of all": lambda x, w: padded(x).prod(0),
    "a bias after the padding": lambda x, w: (padded(x) + 1).sum(0),
    "a power of the padding": lambda x, w: jnp.exp(padded(x - x)).sum(0),
    "a divisor": lambda x, w: (2 / (padded(x - x + 1) + 1)).sum(0),
    "padding over padding": lambda x, w: jnp.isnan(padded(x) / padded(x)).sum(0),
    "the same in integers": lambda x, w: jax.lax.div(*[padded(x.astype(int))] * 2).sum(0),
    "padding over zeros in data": lambda x, w: jnp.isnan(padded(x) / (w[0] - w[0, 0]))[9:11],
    "padding over a constant zero": lambda x, w: jax.lax.div(padded(x.astype(int)), 0).sum(0),
    "padding times its logarithm": lambda x, w: jnp.isnan(padded(x) * jnp.log(padded(x)))[9:11],
    "padding times infinite padding": lambda x, w: jnp.isnan(padded(x) * padded(x, 1, jnp.inf)).sum(0),
    "rows times the inverse of their peaks": lambda x, w: jnp.isnan(
        padded(x) * (1 / padded(x).max(1, keepdims=True))
    )[9:11],
    "the inverse of negated padding": lambda x, w: (1 / -padded(x))[9:11],
}


def arguments(rows):
    return whole_numbers(rows, 8), whole_numbers(8, 8)


@pytest.mark.parametrize("rows", [1, 3])
def test_results_are_those_of_the_padded_program(rows):
    everything = {**TRIMMED, **KEPT}
    Case("padding", lambda *a: {name: fn(*a) for name, fn in everything.items()}, arguments(rows)).check(
        compiled
    )


@pytest.mark.host
@pytest.mark.parametrize("name", TRIMMED)
def test_nothing_as_long_as_the_padding_is_left(name):
    nodes = [
        node for node in plan_of(TRIMMED[name], *arguments(3)).graph.order if not isinstance(node, Input)
    ]
    lengths = [
        *(n for node in nodes for n in node.shape),
        *(n.length for n in nodes if isinstance(n, Reduce)),
    ]
    assert max(lengths) <= 10


def random_padded_program(seed):
    """Pads, masks and slices at random places, between operations that keep whole numbers exact."""
    random = np.random.default_rng(seed)
    steps = [(random.integers(9), random.integers(2), random.random(2)) for _ in range(random.integers(3, 8))]

    def applied(kind, x, a, b):
        size = len(x)
        return [
            lambda: jnp.pad(x, ((int(90 * a), int(90 * b)), (0, 0))),
            lambda: jax.lax.pad(x, np.int32(b > 0.7), ((0, int(70 * a), int(b > 0.4)), (0, 0, 0))),
            lambda: x[int(a * size) :][: 1 + int(b * b * size)],
            lambda: x.cumsum(0),
            lambda: jnp.where((jnp.arange(size)[:, None] < int(a * size / 2)) ^ (b > 0.5), x, 0),
            lambda: jnp.tril(x, int(8 * a) - 4),
            lambda: x @ (x.T @ x),
            lambda: x[:: -1 - int(2 * a)] * 3,
            lambda: jnp.maximum(x, x[::-1]) - x[-1],
        ][kind]()

    def program(x):
        for kind, axis, draws in steps:
            x = applied(kind, x.T if axis else x, *draws)
        return x.sum(0), x[0], x[:, -1].max()

    return program


@pytest.mark.parametrize("first", [0, *(slow(first) for first in range(12, 120, 12))])
def test_random_padded_programs(first):
    programs = [random_padded_program(seed) for seed in range(first, first + 12)]
    Case("padded", lambda x: [run(x) for run in programs], (whole_numbers(3, 5, dtype=np.int32),)).check(
        compiled
    )


@pytest.mark.host
@pytest.mark.parametrize("kept", [10, 512])
def test_padded_rows_read_only_their_own_experts(kept):
    def block(x, up, down, sizes):
        def ragged(x, w):
            return jax.lax.ragged_dot(jnp.pad(x, ((0, 512 - len(x)), (0, 0))), w, sizes)[:kept]

        return ragged(jax.nn.silu(ragged(x, up)), down)

    arrays = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in [(10, 2048), (512, 2048, 512), (512, 512, 2048)])
    report = jax_mpk.explain(block, *arrays, jnp.zeros(512, jnp.int32), target="h100")
    assert report.bytes_read < 1.05 * 10 * 2 * 2048 * 512 * 2 and not report.slow_paths


@pytest.mark.host
def test_a_slice_of_a_product_leaves_its_matrix_streamed():
    arrays = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(4096,), (4096, 8192)])
    report = jax_mpk.explain(lambda x, w: (x @ w)[1003:2000], *arrays, target="h100")
    assert report.bytes_read < 4096 * 1200 * 2 and not report.slow_paths


@pytest.mark.host
def test_padding_is_dropped_in_layers_that_feed_a_sort():
    model = ARCHITECTURES["qwen3-next"].replace(layers=2)
    report = jax_mpk.explain(model.step, *model.abstract_arguments(), target="h100")
    assert report.bytes_read < 1.05 * model.needed_bytes() and not report.slow_paths
