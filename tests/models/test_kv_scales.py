"""A checkpoint's k_scale and v_scale fit its keys and values to an FP8 KV cache."""

from functools import partial

import jax
import numpy as np
import pytest
from quantised_cases import SIZES
from tiny_checkpoints import CONFIG, random_tensors, write_checkpoint

from jax_mpk import explain, generate
from jax_mpk.bench import Workload
from jax_mpk.models import abstract_model, load

ONE_LAYER = SIZES | {"num_hidden_layers": 1, "num_attention_heads": 2}
SKEW = 2048.0  # puts keys far above FP8's range, and values far below
ATTENTION = "model.layers.0.self_attn."
MODELOPT = {"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"}
COMPRESSED = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"type": "float", "num_bits": 8}}


def written(folder, declared, scales, skew=1.0):
    """Its keys are `skew` times as large as usual and its values as much smaller, with the same logits."""
    tensors = random_tensors(CONFIG | ONE_LAYER)
    for name, factor in {"q": 1 / skew, "k": skew, "v": 1 / skew, "o": skew}.items():
        tensors[f"{ATTENTION}{name}_proj.weight"] *= factor
    tensors |= {ATTENTION + name: np.array(scale, "f") for name, scale in scales.items()}
    return write_checkpoint(folder, tensors, quantization_config=declared, **ONE_LAYER)


@partial(jax.jit, static_argnums=1)
def logits_of(model, kv_cache_dtype):
    return model(np.arange(9)[None], np.zeros(1, np.int32), model.empty_cache(1, 9, kv_cache_dtype))[0]


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return load(written(tmp_path_factory.mktemp("usual"), None, {}))


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    """Its scales, once rounded up, undo its skew."""
    scales = {"k_proj.k_scale": 0.7 * SKEW, "v_proj.v_scale": 0.8 / SKEW}
    return load(written(tmp_path_factory.mktemp("scaled"), MODELOPT, scales, SKEW))


def test_scales_bring_keys_and_values_into_the_range_of_fp8_and_change_no_other_cache(
    usual, scaled, tmp_path
):
    for name in (None, "fp8"):
        np.testing.assert_array_equal(logits_of(scaled, name), logits_of(usual, name))
    unscaled, exact = load(written(tmp_path, MODELOPT, {}, SKEW)), logits_of(usual, None)
    assert np.linalg.norm(logits_of(unscaled, "fp8") - exact) > 0.3 * np.linalg.norm(exact)


@pytest.mark.backend
def test_prefill_and_the_kernel_use_the_same_scales(usual, scaled):
    options = {"max_tokens": 8, "temperature": 0, "stop_tokens": [], "kv_cache_dtype": "fp8"}
    ours = generate(scaled, list(range(9)), **options)
    assert len(ours.tokens) == 8
    assert ours.tokens == generate(usual, list(range(9)), engine="xla", **options).tokens


def test_scales_add_no_stage_to_the_kernel():
    def planned(**changes):
        model = abstract_model("qwen3-8b", num_hidden_layers=1, vocab_size=2048, **changes)
        workload = Workload("qwen3", model, kv_cache_dtype="fp8")
        return explain(workload.step(), *workload.abstract_arguments(), target="h100")

    plain, with_scales = planned(), planned(quantization_config=MODELOPT)
    assert (with_scales.kernels, with_scales.stages, with_scales.slow_paths) == (1, plain.stages, ())
    assert with_scales.bytes_read > plain.bytes_read


@pytest.mark.parametrize(
    ("declared", "stored", "devices", "expected"),
    [
        (COMPRESSED, {"k_scale": [[3], [5]], "v_scale": [0.25]}, 2, [8, 0.25]),
        (MODELOPT, {"kv_scale": 0.1}, 1, [0.125, 0.125]),
        (MODELOPT | {"kv_cache_quant_algo": "NVFP4"}, {"k_proj.k_scale": 3}, 1, None),
    ],
)
def test_each_spelling_is_rounded_up_to_a_power_of_two(declared, stored, devices, expected, tmp_path):
    scales = load(written(tmp_path, declared, stored), devices=devices).layers[0].self_attn.kv_scales
    assert (None if scales is None else scales[...].tolist()) == expected


@pytest.mark.parametrize("scale", [0, np.nan])
def test_a_scale_that_was_never_calibrated_is_passed_over_with_a_warning(scale, tmp_path):
    with pytest.warns(UserWarning, match="k_scale is (0|nan), which cannot scale"):
        model = load(written(tmp_path, COMPRESSED, {"k_scale": scale, "v_scale": 2}))
    assert model.layers[0].self_attn.kv_scales[...].tolist() == [1, 2]
