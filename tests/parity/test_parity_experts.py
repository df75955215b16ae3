"""Mixtures of experts in each spelling, and DeepSeek's latent attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.comparison import assert_correct, under_xla
from support.engines import compiled
from support.plans import card
from support.tiers import slow
from support.variants import SIZES, assert_fast, check_variant, decoder_of, each, report_of

import jax_mpk
from benchmarks import features
from benchmarks.decoder import CHOICES, FEATURE_BASE, host_draws
from benchmarks.decoder.mlp import mlp, random_mlp


@pytest.mark.parametrize(
    ("variant", "dtype", "batch"),
    [
        ("mlp=einsum,routing=softmax_top,shared=gated", "bfloat16", 1),
        slow("mlp=multiply_sum", "float32", 2),
        ("mlp=ragged,routing=grouped,shared=added,cache=latent", "float32", 3),
        slow("mlp=one_hot,routing=sigmoid", "float32", 2),
    ],
)
def test_routings_and_dispatches_together(variant, dtype, batch):
    check_variant(variant, dtype, card(), batch=batch, experts=16, chosen=3)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "batch"), [("float32", 3), ("bfloat16", 1)])
@pytest.mark.parametrize(
    "variant",
    [
        *each("mlp"),
        *each("routing", ",mlp=einsum"),
        *each("shared", ",mlp=einsum"),
        "cache=latent",
        "cache=latent_expanded",
    ],
)
def test_each_spelling_alone(variant, dtype, batch):
    check_variant(variant, dtype, layers=2, batch=batch)


def test_a_deepseek_step_is_one_call():
    decoder = decoder_of("mlp=ragged,routing=grouped,shared=added,cache=latent", latent=512)
    step, args = decoder.abstract_step()
    module = jax.jit(jax_mpk.megakernel(step)).lower(*args).as_text()
    assert module.count("stablehlo.custom_call") == 1 and "dot_general" not in module


@pytest.mark.slow
@pytest.mark.parametrize("dispatch", CHOICES["mlp"][2:])
def test_the_dispatches_spell_one_function(dispatch):
    def result(dispatch):
        variant, x = (
            FEATURE_BASE.changed(f"mlp={dispatch}"),
            np.random.default_rng(1).normal(size=(3, SIZES.width)),
        )
        weights = random_mlp(variant, SIZES, "float32", host_draws())
        return under_xla(lambda *arrays: mlp(variant, SIZES, *arrays))(x, weights)

    assert_correct(result(dispatch), result("einsum"))


@pytest.mark.slow
def test_the_benchmark_times_each_engine(capsys):
    sizes = "--layers 1 --width 64 --heads 2 --kv-heads 1 --mlp-width 64 --vocabulary 64 --position 16"
    features.main(f"mlp=einsum,cache=paged {sizes} --steps 2 --engines mpk xla".split())
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("mlp=einsum,cache=paged", "mpk_us", "xla_us"))


EXPERT_BYTES = 2 * 3 * 2048 * 768


@pytest.mark.parametrize("variant", each("mlp"))
def test_only_the_chosen_experts_are_read(variant):
    report, dense = report_of(variant, "qwen3-30b-a3b"), report_of("default", "qwen3-30b-a3b")
    assert_fast(report)
    assert round((report.bytes_read - dense.bytes_read) / EXPERT_BYTES) == 8 - 1


@pytest.mark.parametrize(("bins", "count"), [(1, 3), (8, 1), (64, 6), (200, 10)])
def test_running_counts_of_a_few_keys(bins, count):
    def running(keys, amounts):
        empty = jnp.zeros(bins, jnp.int32)
        histograms = [
            jnp.bincount(keys, length=bins),
            empty.at[keys].add(amounts, mode="drop"),
            empty.at[keys].add(amounts, mode="clip"),
            empty.at[keys].set(keys),
            (empty + 1).at[keys].add(amounts),
        ]
        rows = jnp.zeros((2, bins), jnp.int32).at[:, keys].add(jnp.stack([amounts, keys]))
        sums = [jax.lax.cumsum(each, reverse=reverse) for each in histograms for reverse in (False, True)]
        return sums, rows.cumsum(0), rows.cumsum(1)

    generator, ours = np.random.default_rng(bins), compiled(running)
    for low, high in [(0, bins), (0, 2), (-2 * bins, 2 * bins)]:
        keys = generator.integers(low, high, count, np.int32)
        if low < 0:  # two keys that name one bin would make `set` ambiguous
            keys = np.where((-bins <= keys) & (keys < 0), -1 - bins, keys).astype(np.int32)
        args = keys, generator.integers(-(2**31), 2**31, count, np.int32)
        jax.tree.map(np.testing.assert_array_equal, ours(*args), jax.jit(running)(*args))
