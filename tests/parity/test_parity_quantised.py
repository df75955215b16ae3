"""Quantised weights and caches, in each order of converting and scaling."""

import pytest
from support.plans import card
from support.tiers import slow
from support.variants import assert_fast, check_variant, each, report_of

INT8_CACHES = ["cache_type=int8", "cache_type=int8_scores"]


@pytest.mark.parametrize(
    ("variant", "dtype", "batch"),
    [
        ("weights=int8_after,cache_type=int8", "bfloat16", 1),
        ("weights=int8_groups,cache_type=int8_scores", "float16", 3),
        ("weights=fp8_before,mlp=vmap", "float32", 1),
        slow("weights=nibbles", "bfloat16", 2),
    ],
)
def test_formats_together(variant, dtype, batch):
    check_variant(variant, dtype, card(), batch=batch)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "batch"), [("float32", 3), ("bfloat16", 1)])
@pytest.mark.parametrize("variant", [*each("weights"), *INT8_CACHES, "weights=nibbles,mlp=vmap"])
def test_each_spelling_alone(variant, dtype, batch):
    check_variant(variant, dtype, layers=2, batch=batch)


@pytest.mark.parametrize(
    "variant",
    sorted({*each("weights"), *INT8_CACHES} - {"weights=nibbles_halves"}),
)
def test_values_are_unpacked_as_they_stream(variant):
    assert_fast(report_of(variant, "qwen3-8b"))
