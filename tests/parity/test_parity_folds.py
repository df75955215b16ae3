"""Reductions that a whole warp or one rank count finishes, and the division that makes a sum a mean."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.engines import compiled
from support.plans import bits, card, plan_of


def test_integer_reductions_of_whole_warps():
    def reductions(*arrays):
        return [(x.sum(-1), x.min(-1), x.max(-1), x.argmax(-1), x.argmin(-1)) for x in arrays]

    words = np.random.default_rng(0).integers(0, 2**32, (3, 1000), np.uint32)
    words[1] |= 1 << 31
    words[2] %= 3  # many ties
    arrays = words, words.view(np.int32), words[0, :128].view(np.int32)
    assert bits(compiled(reductions, target=card())(*arrays)) == bits(jax.jit(reductions)(*arrays))


@pytest.mark.parametrize(("shape", "k"), [((128,), 8), ((3, 32), 4), ((5,), 5), ((2, 128), 8), ((300,), 6)])
def test_top_k_orders_ties_and_special_values(shape, k):
    def top(x):
        return jax.lax.top_k(x, k)

    ours, generator = compiled(top, target=card()), np.random.default_rng(k)
    for values in ([1.0], [-np.inf, -1, 0, 2], [np.nan, np.inf, *range(60)], generator.normal(size=999)):
        x = generator.choice(values, shape).astype(np.float32)
        # A stable sort, which takes NaN for the largest, as top_k does.
        expected = shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1][..., :k]
        found, positions = ours(x)
        np.testing.assert_array_equal(positions, expected)
        np.testing.assert_array_equal(found, np.take_along_axis(x, expected, -1))


@pytest.mark.host
def test_a_router_takes_as_many_steps_for_any_k():
    def steps(k):
        stages = plan_of(lambda x: jax.lax.top_k(x, k)[1], jnp.zeros(64)).schedule.stages
        return max(phase.step for stage in stages for phase in stage.prologue)

    assert steps(4) == steps(16)


def test_division_by_a_count_is_rounded_correctly():
    counts = [3, 7, 49, 576, 5120, 1_000_003]
    normal = np.random.default_rng(0).normal(size=4096) * 10.0 ** np.linspace(-25, 37, 4096)
    special = [0, np.inf, -np.inf, np.nan, np.finfo(np.float32).max]
    x = np.r_[normal, special, np.outer(counts, range(1, 16)).ravel()].astype(np.float32)
    results = compiled(lambda x: [x / count for count in counts], target=card())(x)
    for count, result in zip(counts, results, strict=True):
        np.testing.assert_array_equal(result, x / np.float32(count))
