"""The sampler against a sort-based definition of top-k and top-p."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support.plans import card
from support.tiers import slow

import jax_mpk
from jax_mpk.generation.sampling import NO_TOKEN, Sampling, candidates, choose

DTYPES = ["float32", "bfloat16", "float16"]


def probabilities(logits, temperature=1.0, top_k=None, top_p=None, min_p=0):
    """For one row. Ties with the last token kept are kept."""
    logits = np.asarray(logits).astype(np.float64)
    weights, order = np.exp((logits - logits.max()) / temperature), np.argsort(-logits)
    if top_k is not None:
        weights[logits < logits[order[:top_k][-1]]] = 0
    if top_p is not None:
        last = np.searchsorted(np.cumsum(weights[order]), top_p * weights.sum())
        weights[logits < logits[order[last]]] = 0
    weights[weights < min_p] = 0
    return weights / weights.sum()


@pytest.fixture(scope="module", params=["xla", "mpk"])
def chooser(request):
    return jax.jit(jax_mpk.megakernel(choose) if request.param == "mpk" else choose)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 5])
def test_thresholds_are_exact(dtype, rows):
    rng, kept_by = np.random.default_rng(0), jax.jit(candidates)
    for _ in range(25):
        values = rng.standard_normal((5, 1001)) * rng.choice([0.01, 1, 3]) + rng.choice([-40, 0, 5])
        values[0] = np.round(values[0])  # ties, and zeros of both signs
        values[1, ::7] = -np.inf
        logits = rng.permutation(values)[:rows].astype(jnp.dtype(dtype))
        heat, top_k, top_p = rng.uniform(0.5, 2), int(rng.choice([1, 2, 50, 800])), rng.uniform(0.01, 0.99)
        for options in ({"top_k": top_k}, {"top_p": top_p}, {"top_k": top_k, "top_p": top_p}):
            expected = [probabilities(row, heat, **options) > 0 for row in logits]
            np.testing.assert_array_equal(kept_by(logits, Sampling(heat, **options).controls()), expected)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {"temperature": 0.6}),
        ("float32", {"temperature": 2.5}),
        ("float32", {"top_k": 5}),
        ("bfloat16", {"top_p": 0.7}),
        ("float32", {"temperature": 1.3, "min_p": 0.2}),
        ("bfloat16", {"temperature": 1.7, "top_k": 12, "top_p": 0.8}),
    ],
)
@pytest.mark.parametrize("chooser", [slow("xla"), "mpk"], indirect=True)
def test_draws_follow_the_distribution(chooser, dtype, options):
    row = (np.random.default_rng(1).standard_normal(33) - 20).astype(jnp.dtype(dtype))
    logits, controls = jnp.tile(row, (16, 1)), Sampling(seed=7, **options).controls(16)
    draws = np.array([chooser(logits, controls, np.int32(step)) for step in range(500)])
    counts, expected = np.bincount(draws.ravel(), minlength=33), probabilities(row, **options) * draws.size
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3
    # The test has the power to see an option that is ignored.
    assert stats.chisquare(counts, probabilities(row) * draws.size).pvalue < 1e-9


def test_greedy_takes_the_first_of_ties_and_flags_broken_logits(chooser):
    logits = np.full((5, 1001), -50.0, np.float32)
    logits[0, -1] = logits[1, [17, 900]] = -3
    logits[2, 500], logits[3, 2], logits[4] = np.nan, np.inf, -np.inf
    assert chooser(logits, Sampling().controls(), np.int32(0)).tolist() == [1000, 17, *[NO_TOKEN] * 3]


@pytest.mark.parametrize(
    "options", [{"temperature": 1e-300}, {"top_p": 1e-300}, {"temperature": 1e300, "top_k": 1}]
)
def test_extreme_options_give_the_likeliest_token(options):
    logits = jnp.asarray(np.random.default_rng(2).standard_normal((4, 99), np.float32))
    np.testing.assert_array_equal(
        jax.jit(choose)(logits, Sampling(**options).controls(), 0), logits.argmax(-1)
    )


def test_top_k_beyond_the_vocabulary_keeps_everything():
    assert jax.jit(candidates)(jnp.arange(-4.0, 5)[None], Sampling(top_k=10**30).controls()).all()


@pytest.mark.parametrize(
    ("options", "rounds"),
    [({}, 0), ({"temperature": 1, "top_p": 1}, 0), ({"top_k": 5}, 2), ({"top_k": 5, "top_p": 0.5}, 4)],
)
def test_only_the_rounds_that_the_options_need_are_traced(options, rounds):
    text = str(jax.make_jaxpr(choose)(jnp.zeros((1, 999), jnp.bfloat16), Sampling(**options).controls(), 0))
    assert text.count("scatter-add[") == rounds
    assert not any(f" {name}[" in text for name in ("sort", "top_k", "cumsum", "while"))


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": "1"},
        {"top_k": 0},
        {"top_k": 2.5},
        {"top_p": 0},
        {"top_p": 1.1},
        {"min_p": 1.5},
        {"repetition_penalty": 0},
        {"presence_penalty": 2.5},
        {"frequency_penalty": float("nan")},
        {"seed": -1},
        {"seed": 2**64},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options)).replace("_", "-")):
        Sampling(**options)


@pytest.mark.parametrize(
    ("rows", "size", "dtype"),
    [
        (3, 9001, "bfloat16"),
        slow(1, 128_256, "bfloat16"),
        slow(16, 128_256, "bfloat16"),
        slow(2, 50_257, "float32"),
    ],
)
def test_the_kernel_keeps_the_same_tokens_of_a_long_vocabulary(rows, size, dtype):
    logits = (3 * np.random.default_rng(rows).standard_normal((rows, size))).astype(jnp.dtype(dtype))
    kept_by = jax.jit(jax_mpk.megakernel(candidates, target=card()))
    for options in [(0.7, 40, 0.9), (1.5, 3000, 0.5)]:
        kept = kept_by(logits, Sampling(*options).controls(rows))
        np.testing.assert_array_equal(kept, [probabilities(row, *options) > 0 for row in logits])
