"""A quantisation config's every key is followed, known to be harmless, or refused by name."""

import copy
import json

import pytest
from quantised_cases import CASES, SIZES
from tiny_checkpoints import CONFIG, write_json

from jax_mpk.models import CheckpointError, load_abstract
from jax_mpk.models.quantisation.config import read_scheme
from jax_mpk.models.settings import Settings

GPTQ, AWQ, COMPRESSED = (CASES[name].declared for name in ("gptq", "awq", "compressed w4a16"))
NUMBERS = {"num_bits": 8, "type": "float", "dynamic": True, "observer": None}
GROUP = COMPRESSED["config_groups"]["group_0"]
NESTED = [
    *(case.declared for case in CASES.values()),
    {"quant_method": "mxfp4"},
    {"quant_method": "fbgemm_fp8"},
    {"quant_method": "modelopt", "quantization": {"quant_algo": "FP8"}},
    {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {"lm_head": {"quant_algo": "NVFP4", "group_size": 16}},
    },
    GPTQ | {"dynamic": {"+:.*q_proj": {"bits": 8}, "-:.*gate": {}}},
    AWQ | {"dynamic": {"+:.*q_proj": {"group_size": 32}}},
    CASES["auto-round"].declared | {"extra_config": {"lm_head": {"bits": 8}}},
    CASES["modelopt"].declared | {"config_groups": {"group_0": {"weights": {"num_bits": 8}}}},
    COMPRESSED
    | {
        "config_groups": {"group_0": GROUP | {"input_activations": NUMBERS, "output_activations": NUMBERS}},
        "kv_cache_scheme": NUMBERS,
        "sparsity_config": {"format": "dense"},
    },
]


def rules(declared):
    return read_scheme(Settings({"quantization_config": declared})).rules


def objects(value):
    yield value
    for inner in value.values():
        if isinstance(inner, dict):
            yield from objects(inner)


@pytest.mark.parametrize("declared", NESTED, ids=lambda declared: declared["quant_method"])
def test_an_unknown_key_is_refused_at_every_depth(declared):
    declared, expected = copy.deepcopy(declared), rules(declared)
    for inner in list(objects(declared)):
        for value in ("hadamard", False):
            inner["twist"] = value
            with pytest.raises(CheckpointError, match="twist"):
                rules(declared)
        del inner["twist"]
    assert rules(declared | {"twist": None}) == expected


@pytest.mark.parametrize(
    ("declared", "key"),
    [
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (AWQ | {"adapter": {"name": "lora", "rank": 8}}, "adapter"),
        (GPTQ | {"dynamic": {"+:.*": {"checkpoint_format": "gptq_v2"}}}, "checkpoint_format"),
        (GPTQ | {"method": "paroquant"}, "method"),
        (GPTQ | {"data_type": "nf4"}, "GPTQ of nf4"),
        (AWQ | {"q_group_size": 32}, "q_group_size"),
        (AWQ | {"pack_dtype": "int16"}, "AWQ in words of int16"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype"),
        (COMPRESSED | {"moe_sparsity_config": {"method": "prune"}}, "moe_sparsity_config"),
    ],
)
def test_an_option_that_changes_the_model_is_refused(declared, key):
    with pytest.raises(CheckpointError, match=key):
        rules(declared)


@pytest.mark.parametrize(
    ("file", "contents"),
    [
        ("quantize_config.json", {"bits": 4, "rotation": "hadamard"}),
        ("quantization_config.json", GPTQ | {"rotation": "hadamard"}),
        ("config.json", CONFIG | {"quantization_config": GPTQ, "compression_config": GPTQ | {"rotation": 1}}),
    ],
)
def test_an_option_in_a_second_declaration(file, contents, tmp_path):
    write_json(tmp_path / "config.json", CONFIG | SIZES | {"quantization_config": GPTQ})
    write_json(tmp_path / "quantize_config.json", {"bits": 4, "group_size": 64, "damp_percent": 0.1})
    assert load_abstract(tmp_path).quantize == "gptq"
    write_json(tmp_path / file, contents)
    with pytest.raises(CheckpointError, match=f"{file} sets rotation"):
        load_abstract(tmp_path)


TUNING = {"iters": 0, "seqlen": 256, "act_bits": 16, "super_bits": None, "autoround_version": "0.9.0"}
ORDINARY = {
    "AutoGPTQ": (GPTQ, {"damp_percent": 0.1, "is_marlin_format": False, "model_file_base_name": "model"}),
    "optimum": (GPTQ, {"dataset": "c4", "exllama_config": {"version": 1}, "use_cuda_fp16": False}),
    "GPTQModel": (GPTQ, {"method": "gptq", "rotation": None, "adapter": {}, "meta": {"any": {"thing": 1}}}),
    "AutoAWQ": (AWQ, {"zero_point": True, "do_fuse": False, "backend": "autoawq"}),
    "auto-round": (CASES["auto-round"].declared, TUNING | {"data_type": "int"}),
    "auto-round as GPTQ": (GPTQ, TUNING | {"provider": "auto-round", "true_sequential": False}),
    "auto-round as AWQ": (AWQ, TUNING | {"sym": True, "zero_point": False}),
    "FP8": (CASES["fp8 by block"].declared, {"fmt": "e4m3", "scale_fmt": "ue8m0", "act_per_tensor": False}),
    "llm-compressor": (
        COMPRESSED,
        {"transform_config": {}, "sparsity_config": {}, "quantization_status": "compressed", "version": "1"},
    ),
}


@pytest.mark.parametrize("maker", ORDINARY)
def test_what_makers_write_changes_nothing(maker):
    declared, more = ORDINARY[maker]
    assert rules(declared | more) == rules(declared)
    assert rules(json.loads(json.dumps(declared | more), parse_int=float)) == rules(declared)


def test_all_that_transformers_writes_is_known():
    transformers = pytest.importorskip("transformers")
    for kind in ("AwqConfig", "FbgemmFp8Config", "FineGrainedFP8Config", "GPTQConfig", "Mxfp4Config"):
        config = getattr(transformers, kind)(bits=4)
        assert rules(json.loads(json.dumps(config.to_dict())))[-1].storage
