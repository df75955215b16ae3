"""Experts, quantised weights, pages and trees reach the streaming primitives, however they are spelled."""

import pytest
from support.plans import plan_of

from benchmarks.features.decoder import Decoder
from benchmarks.features.variants import CHOICES, SHAPES, Variant
from jax_mpk import runtime
from jax_mpk.report.summary import summarize


def plan(variant, shape="llama-3.2-1b", **sizes):
    decoder = Decoder(Variant.parse(variant), SHAPES[shape].replace(layers=1, **sizes))
    return plan_of(decoder.step, *decoder.abstract_arguments(), target=runtime.resolve_target("h100"))


def streamed(plan, kind):
    return sum(stage.streamed_bytes for stage in plan.schedule.stages if stage.kind == kind)


@pytest.mark.parametrize(
    "weights", sorted(set(CHOICES["weights"]) - {"plain", "nibbles_halves", "nibbles_words"})
)
def test_quantised_weights_stream_at_their_own_size_onto_tensor_cores(weights):
    quantised = plan(f"weights={weights}")
    bits = 8 if "8" in weights else 4
    assert streamed(quantised, "product") * 16 == streamed(plan("default"), "product") * bits
    assert not quantised.notes


@pytest.mark.parametrize("weights", ["nibbles_halves", "nibbles_words"])
def test_other_packings_are_noted(weights):
    assert any("plain loads" in note.text for note in plan(f"weights={weights}").notes)


@pytest.mark.parametrize("mlp", sorted(set(CHOICES["mlp"]) - {"dense", "one_hot"}))
def test_only_the_chosen_experts_are_read(mlp):
    sizes, sparse = SHAPES["qwen3-30b-a3b"], plan(f"mlp={mlp}", "qwen3-30b-a3b")
    one_expert = plan("default", "qwen3-30b-a3b")
    further_rows = sizes.experts + (sizes.chosen - 1) * 3 * sizes.mlp_width
    assert streamed(sparse, "product") == streamed(one_expert, "product") + 2 * further_rows * sizes.width
    assert not sparse.notes


def test_one_hot_dispatch_is_said_to_read_every_expert():
    assert any(
        "reads every expert, all 128" in note.text for note in plan("mlp=one_hot", "qwen3-30b-a3b").notes
    )


@pytest.mark.parametrize(
    ("variant", "sizes"),
    [
        *((f"cache={cache}", {"batch": 8}) for cache in CHOICES["cache"] if "latent" not in cache),
        ("cache=paged,cache_type=int8", {"batch": 3}),
        ("cache_type=int8_scores", {}),
        ("mask=tree", {"tokens": 8}),
        ("mask=argument,cache=paged", {"tokens": 4, "batch": 2}),
    ],
)
def test_attention_streams_the_cache_where_it_lies(variant, sizes):
    planned = plan(variant, capacity=1152, **sizes)
    (attention,) = [stage for stage in planned.schedule.stages if stage.kind == "attention"]
    assert attention.call.query.dtype == attention.call.weight_dtype == "bfloat16"
    assert planned.schedule.arena.nbytes < 4 << 20 and not planned.notes
    assert summarize(planned).kernels == 1
