"""Checkpoints whose layers differ in format: NVFP4 beside FP8, and beside matrices that were left alone."""

from functools import partial

import numpy as np
import pytest
from flax import nnx
from quantised_cases import CASES, NVFP4, SIZES, fp8, nvfp4, packed_nvfp4, write_pair
from test_quantised_checkpoints import EXPERTS, assert_alike, expert_tensors, mixed, shapes
from tiny_checkpoints import CONFIG, write_checkpoint, write_json

from jax_mpk.models import CheckpointError, abstract_model, load, load_abstract
from jax_mpk.models.layers import Linear
from jax_mpk.models.quantisation.formats import IN_OUT

LAYER = "model.layers.0."
FORMATS = {"q_proj": "fp8", "o_proj": "fp8", "gate": "plain"}
FORMATS |= dict.fromkeys(["gate_proj", "up_proj", "down_proj", "lm_head"], "nvfp4")
MODELOPT = mixed(
    {
        LAYER + "self_attn.q_proj": {"quant_algo": "FP8"},
        LAYER + "self_attn.o_proj": {"quant_algo": "FP8"},
        LAYER + "mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
        "lm_head": {"quant_algo": "NVFP4", "group_size": 16},
    }
) | {"kv_cache_quant_algo": "FP8"}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "mixed-precision",
    "ignore": ["re:.*[kv]_proj$", LAYER + "mlp.gate"],
    "config_groups": {
        "group_0": {"targets": ["Linear"], "format": "nvfp4-pack-quantized", "weights": NVFP4},
        "group_1": {"targets": ["re:.*self_attn"], "format": "float-quantized", "weights": {"type": "float"}},
    },
}


def formats_of(model):
    linears = ((path, node) for path, node in nnx.iter_graph(model) if isinstance(node, Linear))
    return {path[-1]: node.format.name for path, node in linears if node.format != IN_OUT}


def mixed_tensors(four_bits):
    """A Mixtral's, in `FORMATS`: as they are stored, and as plain numbers."""
    rng, plain, stored = np.random.default_rng(0), expert_tensors(), {}
    for expert in range(4):
        for part, shape in {"gate": (192, 128), "up": (192, 128), "down": (128, 192)}.items():
            plain[f"{LAYER}mlp.experts.{expert}.{part}_proj.weight"] = np.empty(shape)
    for key, value in plain.items():
        draw = {"fp8": partial(fp8, spelled=()), "nvfp4": four_bits}.get(FORMATS.get(key.split(".")[-2]))
        own, matrix = draw(rng, value.shape) if draw else ({"weight": value}, value)
        stored |= {key.removesuffix("weight") + name: part for name, part in own.items()}
        plain[key] = matrix.astype("f")
    for name in ("k_proj.k_scale", "v_proj.v_scale", "k_proj.k_bias"):  # of a quantised KV cache
        stored[f"{LAYER}self_attn.{name}"] = np.full((), 3, "f")
    return stored, plain


@pytest.mark.parametrize(
    ("declared", "draw"),
    [(MODELOPT, nvfp4), pytest.param(COMPRESSED, packed_nvfp4, marks=pytest.mark.slow)],
    ids=["modelopt", "compressed"],
)
def test_each_layer_has_its_format_and_each_expert_its_scale(declared, draw, tmp_path):
    folders = write_pair(tmp_path, declared, *mixed_tensors(draw), **EXPERTS)
    ours = assert_alike(folders, counts=(2, 9, 20))  # each takes another way through the experts
    assert formats_of(ours) == FORMATS
    assert shapes(load_abstract(folders[0], "float32")) == shapes(ours)


def test_modelopts_own_file_with_a_line_for_each_expert(tmp_path):
    layers = {name: own for name, own in MODELOPT["quantized_layers"].items() if "experts" not in name}
    for expert in range(4):
        for part in ("gate", "up", "down"):
            layers[f"{LAYER}mlp.experts.{expert}.{part}_proj"] = {"quant_algo": "NVFP4", "group_size": 16}
    write_checkpoint(tmp_path, mixed_tensors(nvfp4)[0], **SIZES | EXPERTS)
    declared = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers, "exclude_modules": ["mtp*"]}
    write_json(tmp_path / "hf_quant_config.json", {"producer": {}, "quantization": declared})
    assert formats_of(load(tmp_path)) == formats_of(load_abstract(tmp_path)) == FORMATS


def test_a_fault_is_told_in_terms_of_the_closest_format(tmp_path):
    stored, _ = mixed_tensors(nvfp4)
    del stored["lm_head.weight_scale_2"]
    with pytest.raises(CheckpointError, match=r"lm_head\.weight_scale_2 is missing"):
        load(write_checkpoint(tmp_path, stored, quantization_config=MODELOPT, **SIZES | EXPERTS))


@pytest.mark.parametrize(
    ("excluded", "has_head"), [(["lm_head", LAYER + "self_attn*"], False), ([LAYER + "self_attn*"], True)]
)
def test_modelopt_quantises_all_that_it_does_not_exclude(excluded, has_head):
    declared = CASES["modelopt nvfp4"].declared | {"quant_method": "modelopt_fp4", "ignore": excluded}
    model = abstract_model(CONFIG | SIZES, quantization_config=declared)
    assert formats_of(model) == dict.fromkeys(
        ["gate_proj", "up_proj", "down_proj"] + ["lm_head"] * has_head, "nvfp4"
    )


def test_nvfp4_by_name():
    model = abstract_model(CONFIG | SIZES, quantize="nvfp4+int8")
    assert model.quantize == "nvfp4+int8" and model.lm_head.format.name == "int8"
    planes = [((128, 12), "float8_e4m3fn"), ((1,), "float32"), ((128, 96), "uint8")]
    assert shapes(model.layers[0].mlp.down_proj) == planes
    with pytest.raises(ValueError, match="200 inputs cannot be held as nvfp4"):
        abstract_model(CONFIG | SIZES, quantize="nvfp4", intermediate_size=200)
