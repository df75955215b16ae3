"""The families with recurrent layers give transformers' logits, however a text is cut into calls."""

import copy
import itertools
import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from test_against_transformers import QWEN_VISION, SIZES, randomised, torch, transformers

from jax_mpk.models import CheckpointError, abstract_model, load

SIZES = SIZES | {"max_position_embeddings": 256}
QWEN = SIZES | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5},
}
EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 20}
QWEN_MOE = QWEN | EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 28}
NEMOTRON = {key: value for key, value in SIZES.items() if key != "num_hidden_layers"} | {
    **EXPERTS,
    "head_dim": 16,
    "hybrid_override_pattern": "M*E-",
    "mamba_num_heads": 6,
    "mamba_head_dim": 12,
    "n_groups": 2,
    "ssm_state_size": 8,
    "n_routed_experts": 8,
    "moe_shared_expert_intermediate_size": 28,
    "routed_scaling_factor": 2.5,
}
LATENT = {"moe_latent_size": 16, "n_group": 4, "topk_group": 2, "use_bias": True, "mlp_bias": True}
LFM2 = SIZES | {"full_attn_idxs": [1], "block_multiple_of": 32}
CASES = {
    "qwen3.5": ("qwen3_5_text", QWEN),
    "qwen3.5-moe": ("qwen3_5_moe_text", QWEN_MOE),
    "nemotron": ("nemotron_h", NEMOTRON),
    "nemotron-latent": ("nemotron_h", NEMOTRON | LATENT | {"hybrid_override_pattern": "EM"}),
    "lfm2": ("lfm2", LFM2),
    "lfm2-biases": ("lfm2", LFM2 | {"conv_bias": True, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False}),
}
RARE = ("nemotron-latent", "lfm2-biases")


def with_long_memory(theirs):
    """As it is initialised, a state forgets within a few tokens, which would hide faults between blocks."""
    with torch.no_grad():
        for name, tensor in theirs.state_dict().items():
            if name.endswith("A_log"):
                tensor.copy_(torch.linspace(-6, 1, len(tensor)))
            elif name.endswith("correction_bias"):
                tensor.normal_(0, 0.2)
    return theirs


def saved(case, folder, **options):
    model_type, sizes = copy.deepcopy(CASES[case])
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    theirs = with_long_memory(randomised(transformers.AutoModelForCausalLM, config))
    theirs.save_pretrained(folder, **options)
    return theirs


def assert_same_logits(theirs, folder, counts):
    tokens = np.random.default_rng(0).integers(0, 90, (2, sum(counts)), np.int32)
    with torch.no_grad():
        expected = theirs(torch.tensor(tokens).long(), use_cache=False).logits.numpy()
    model = load(folder)
    forward = jax.jit(type(model).__call__)
    cache = jax.tree.map(lambda zeros: zeros + 3, model.empty_cache(2, sum(counts)))  # an earlier text's
    with jax.default_matmul_precision("highest"):
        for start, end in itertools.pairwise([0, *itertools.accumulate(counts)]):
            logits, cache = forward(model, tokens[:, start:end], np.full(2, start, np.int32), cache)
            np.testing.assert_allclose(logits, expected[:, start:end], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=pytest.mark.slow) if case in RARE else case for case in CASES]
)
def test_prefill_and_decode_match(case, tmp_path):
    assert_same_logits(saved(case, tmp_path), tmp_path, [70, *[1] * 20, 70, *[1] * 20])


@pytest.mark.parametrize("case", ["qwen3.5-moe", "nemotron"])
def test_experts_load_from_stacks_and_a_text_starts_with_single_steps(case, tmp_path):
    assert_same_logits(saved(case, tmp_path, save_original_format=False), tmp_path, [1] * 6)


@pytest.mark.parametrize(
    ("model_type", "text", "tied"), [("qwen3_5", QWEN, True), ("qwen3_5_moe", QWEN_MOE, False)]
)
def test_qwen_loads_without_its_vision_tower_and_its_predictor(model_type, text, tied, tmp_path):
    config = transformers.AutoConfig.for_model(
        model_type, text_config=copy.deepcopy(text), vision_config=dict(QWEN_VISION), tie_word_embeddings=tied
    )
    theirs = randomised(transformers.AutoModelForImageTextToText, config)
    theirs.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {"mtp.layers.0.input_layernorm.weight": np.ones(48, np.float32)}, file)
    assert_same_logits(theirs, tmp_path, [9])


def test_what_sets_the_decay_stays_in_float32(tmp_path):
    theirs = saved("nemotron", tmp_path).model.layers[0].mixer
    ours = load(tmp_path, "bfloat16").layers[0].mixer
    np.testing.assert_array_equal(ours.A_log[...], theirs.A_log.detach().numpy(), strict=True)


def test_nemotron_reads_its_config_as_it_was_first_published(tmp_path):
    saved("nemotron", tmp_path)
    first = NEMOTRON | {"model_type": "nemotron_h"} | json.loads('{"time_step_limit": [0.0, Infinity]}')
    assert abstract_model(first).config == load(tmp_path).config


@pytest.mark.parametrize(
    ("shape", "changes", "cause"),
    [
        ("qwen3.5-27b", {"layer_types": ["conv"] * 64}, "each full_attention or linear_attention"),
        ("qwen3.5-27b", {"linear_num_key_heads": 5}, "a divisor of the 48 heads"),
        ("lfm2-1.2b", {"layer_types": ["conv"]}, "a list of 16"),
        ("nemotron-3-nano", {"hybrid_override_pattern": "MX"}, 'hybrid_override_pattern as "MX"'),
        ("nemotron-3-nano", {"hybrid_override_pattern": "E-"}, "some Mamba or attention layer"),
        ("nemotron-3-nano", {"time_step_limit": [0.0, 1.0]}, "limits on the time step"),
        ("nemotron-3-nano", {"n_group": 3}, "a divisor of the 128 experts"),
    ],
)
def test_a_bad_config_is_named(shape, changes, cause):
    with pytest.raises(CheckpointError, match=cause):
        abstract_model(shape, **changes)
