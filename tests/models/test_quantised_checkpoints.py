"""Checkpoints that come quantised load as the plain model of the same numbers, or are refused."""

from functools import partial

import jax
import numpy as np
import pytest
from quantised_cases import (
    CASES,
    NVFP4,
    SIZES,
    fp8,
    gptq,
    logits_of,
    mxfp4,
    nvfp4,
    quantised_tensors,
    write_pair,
)
from test_checkpoints import assert_host_memory_is_bounded
from tiny_checkpoints import CONFIG, random_tensors, write_checkpoint, write_json

from jax_mpk import generate
from jax_mpk.models import CheckpointError, abstract_model, load, load_abstract
from jax_mpk.models.quantisation.formats import PLAIN, Quantised

QUERY = "model.layers.0.self_attn.q_proj."
QUICK = {"awq", "gptq with zero points", "gptq v2, ordered, a short last group", "fp8 by block", "modelopt"}
QUICK |= {"compressed w4a16, asymmetric and ordered", "compressed nvfp4"}
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}


def shapes(model):
    return [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(model)]


def assert_alike(folders, counts=(9,)):
    ours, plain = (load(folder, "float32") for folder in folders)
    expected = logits_of(plain, max(counts))
    for count in counts:
        np.testing.assert_allclose(logits_of(ours, count), expected[:, :count], atol=1e-4, rtol=1e-4)
    return ours


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in CASES]
)
def test_it_is_the_plain_model_of_the_same_numbers(name, tmp_path):
    declared, draw = CASES[name]
    folders = write_pair(tmp_path, declared, *quantised_tensors(draw))
    ours = assert_alike(folders)
    assert ours.layers[0].mlp.down_proj.weight[...].nbytes <= 128 * 192
    assert shapes(load_abstract(folders[0], "float32")) == shapes(ours)


def expert_tensors():
    """Those of a Mixtral, less its experts."""
    tensors = {key: value for key, value in random_tensors(CONFIG | SIZES).items() if ".mlp." not in key}
    return tensors | {
        "model.layers.0.mlp.gate.weight": np.random.default_rng(0).standard_normal((4, 128), "f")
    }


@pytest.mark.parametrize(
    "name", ["gptq v2, ordered, a short last group", pytest.param("awq", marks=pytest.mark.slow)]
)
def test_experts_stored_one_by_one(name, tmp_path):
    tensors, (declared, draw) = expert_tensors(), CASES[name]
    for expert in range(4):
        for part, shape in {"gate": (192, 128), "up": (192, 128), "down": (128, 192)}.items():
            tensors[f"model.layers.0.mlp.experts.{expert}.{part}_proj.weight"] = np.empty(shape)
    stored, plain = quantised_tensors(draw, tensors)
    ours = assert_alike(write_pair(tmp_path, declared, stored, plain, **EXPERTS), counts=(2, 20))
    assert isinstance(ours.layers[0].mlp.experts.up_proj.format, Quantised)


def test_experts_stored_as_stacks_and_a_quantised_router(tmp_path):
    rng, stored, plain = np.random.default_rng(0), expert_tensors(), expert_tensors()
    stacks = {
        "experts.gate_up_proj": (4, 384, 128),
        "experts.down_proj": (4, 128, 192),
        "gate.weight": (4, 128),
    }
    for name, shape in stacks.items():
        own, matrix = fp8(rng, shape, (128, 64))
        key = f"model.layers.0.mlp.{name}"
        stored |= {key: own["weight"], key + "_scale_inv": own["weight_scale"]}
        plain[key] = matrix.astype("f")
    ours = assert_alike(write_pair(tmp_path, CASES["fp8 by block"].declared, stored, plain, **EXPERTS))
    assert ours.layers[0].mlp.experts.up_proj.format.name == "fp8" and ours.layers[0].mlp.gate.format == PLAIN


def stacked(name, spelling, left_out=()):
    """A Mixtral's tensors with each stack of experts in a case's layout, and as plain numbers."""
    rng, stored, plain = np.random.default_rng(0), expert_tensors(), expert_tensors()
    for stack, shape in {"gate_up_proj": (384, 128), "down_proj": (128, 192)}.items():
        key, experts = f"model.layers.0.mlp.experts.{stack}", [CASES[name].draw(rng, shape) for _ in range(4)]
        plain[key] = np.array([matrix for _, matrix in experts], "f", order="C")
        for part in experts[0][0].keys() - {"bias", *left_out}:
            stored[key + f".{part}".replace(".weight", spelling)] = np.array(
                [own[part] for own, _ in experts]
            )
    return stored, plain


@pytest.mark.parametrize(
    ("name", "spelling", "left_out"),
    [
        ("compressed w4a16", "", ["weight_shape"]),
        ("compressed w4a16, asymmetric and ordered", "", []),
        ("compressed w8a16", ".weight", []),
        ("compressed mxfp4", "", []),
        ("compressed nvfp4", "", []),
        ("modelopt nvfp4", ".weight", []),
        ("compressed w8a8", "", []),
        ("awq", "", []),
        ("gptq v2, ordered, a short last group", "", []),
    ],
)
def test_packed_stacks_of_experts(name, spelling, left_out, tmp_path):
    stored, plain = stacked(name, spelling, left_out)
    folder = write_checkpoint(tmp_path, stored, quantization_config=CASES[name].declared, **SIZES | EXPERTS)
    experts, stem = load(folder, "float32").layers[0].mlp.experts, "model.layers.0.mlp.experts."
    expected = *np.split(plain[stem + "gate_up_proj"], 2, 1), plain[stem + "down_proj"]
    for matrix, numbers in zip(
        (experts.gate_proj, experts.up_proj, experts.down_proj), expected, strict=True
    ):
        decode = jax.jit(matrix.format.decode, static_argnums=1)
        np.testing.assert_array_equal(decode(matrix.arrays, "f"), numbers)


def test_a_packed_stack_that_cannot_be_read_is_refused(tmp_path):
    stored, _ = stacked("compressed w4a16", ".weight")
    write = partial(write_checkpoint, tmp_path, quantization_config=CASES["compressed w4a16"].declared)
    with pytest.raises(
        CheckpointError, match="an arrangement that is not supported"
    ):  # its own lie otherwise
        load(write(stored, **SIZES | EXPERTS | {"model_type": "gpt_oss"}))
    key = "model.layers.0.mlp.experts.down_proj.weight_scale"
    with pytest.raises(CheckpointError, match=r"weight_scale is \[3, 128, 6\]"):
        load(write(stored | {key: stored[key][:3]}, **SIZES | EXPERTS))


@pytest.mark.slow
def test_stacks_that_lie_as_in_by_out(tmp_path):
    """As Qwen3-VL's do."""
    rng, plain = np.random.default_rng(0), expert_tensors()
    plain |= {f"model.layers.0.self_attn.{name}_norm.weight": np.ones(64, "f") for name in "qk"}
    stored = dict(plain)
    for name, shape in {"gate_up_proj": (4, 128, 384), "down_proj": (4, 192, 128)}.items():
        key, (own, matrix) = f"model.layers.0.mlp.experts.{name}", fp8(rng, shape, (64, 64))
        stored |= {key: own["weight"], key + "_scale_inv": own["weight_scale"]}
        plain[key] = matrix.astype("f")
    config = EXPERTS | {
        "model_type": "qwen3_vl_moe",
        "num_experts": 4,
        "moe_intermediate_size": 192,
        "head_dim": 64,
    }
    declared = {"quant_method": "fp8", "weight_block_size": [64, 64]}
    ours = assert_alike(write_pair(tmp_path, declared, stored, plain, **config))
    assert ours.layers[0].mlp.experts.gate_proj.format.name == "fp8"


@pytest.mark.slow
def test_the_kernel_generates_what_the_plain_model_does(tmp_path):
    declared, draw = CASES["gptq v2, ordered, a short last group"]
    ours, plain = (
        load(folder, "float32") for folder in write_pair(tmp_path, declared, *quantised_tensors(draw))
    )
    assert (
        generate(ours, "hello", max_tokens=8).text
        == generate(plain, "hello", max_tokens=8, engine="xla").text
    )


@pytest.mark.slow
def test_host_memory_stays_under_twice_the_largest_shard(tmp_path, run_python):
    sizes = SIZES | {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 3}
    declared, draw = CASES["gptq v2, ordered, a short last group"]
    stored, _ = quantised_tensors(draw, random_tensors(CONFIG | sizes))
    big = write_checkpoint(tmp_path / "big", stored, shards=1, quantization_config=declared, **sizes)
    small, _ = write_pair(tmp_path, declared, *quantised_tensors(draw))
    assert_host_memory_is_bounded(big, small, run_python)


def gpt_oss_mxfp4(rng, shape):
    blocks, scales, matrix = mxfp4(rng, shape)
    return {"_blocks": blocks, "_scales": scales}, matrix


def gpt_oss_nvfp4(rng, shape):
    own, matrix = nvfp4(rng, shape)
    turned = {"": own.pop("weight"), "_weight_scale": own.pop("weight_scale")}
    stored = {suffix: np.array(part.swapaxes(1, 2), order="C") for suffix, part in turned.items()}
    return stored | {f"_{name}": part for name, part in own.items()}, matrix


@pytest.mark.parametrize(
    ("declared", "draw"),
    [({"quant_method": "mxfp4"}, gpt_oss_mxfp4), (CASES["modelopt nvfp4"].declared, gpt_oss_nvfp4)],
    ids=["mxfp4", "nvfp4"],
)
def test_gpt_oss_in_4_bits(declared, draw, tmp_path):
    rng, plain = np.random.default_rng(0), expert_tensors()
    config = EXPERTS | {"model_type": "gpt_oss", "attention_bias": False, "head_dim": 64}
    plain["model.layers.0.mlp.router.weight"] = plain.pop("model.layers.0.mlp.gate.weight")
    more = {"mlp.router.bias": (4,), "self_attn.sinks": (2,), "mlp.experts.down_proj_bias": (4, 128)}
    for name, shape in (more | {"mlp.experts.gate_up_proj_bias": (4, 384)}).items():
        plain[f"model.layers.0.{name}"] = rng.standard_normal(shape, "f")
    stored = dict(plain)
    for name, shape in {"gate_up_proj": (4, 384, 128), "down_proj": (4, 128, 192)}.items():
        key = f"model.layers.0.mlp.experts.{name}"
        own, matrix = draw(rng, shape)
        stored |= {key + suffix: part for suffix, part in own.items()}
        plain[key] = np.array(matrix.swapaxes(1, 2), "f", order="C")
    declared = declared | {"modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    folders = write_pair(tmp_path, declared, stored, plain, **config)
    assert shapes(assert_alike(folders)) == shapes(load_abstract(folders[0], "float32"))


def test_each_matrix_may_have_a_format_of_its_own(tmp_path):
    stored, plain = quantised_tensors(gptq)
    own, matrix = gptq(np.random.default_rng(1), (128, 128), bits=8, group_size=32)
    stored |= {QUERY + name: np.array(part, order="C") for name, part in own.items()}
    plain[QUERY + "weight"] = np.array(matrix, "f", order="C")
    down = "model.layers.0.mlp.down_proj."
    stored = {key: part for key, part in stored.items() if not key.startswith(down)}
    stored[down + "weight"] = plain[down + "weight"]
    dynamic = {r"+:.*\.q_proj": {"bits": 8, "group_size": 32}, "-:.*down_proj": {}}
    folders = write_pair(tmp_path, CASES["gptq"].declared | {"dynamic": dynamic}, stored, plain)
    assert shapes(assert_alike(folders)) == shapes(load_abstract(folders[0], "float32"))


@pytest.mark.parametrize(
    ("name", "file", "declared"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 64, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
        (
            "modelopt",
            "hf_quant_config.json",
            {"quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}},
        ),
    ],
)
def test_a_scheme_in_a_file_of_its_own_and_the_rest_quantised_as_it_loads(name, file, declared, tmp_path):
    stored, _ = quantised_tensors(CASES[name].draw)
    stored["model.layers.0.self_attn.k_proj.k_scale"] = np.ones((), "f")
    write_json(write_checkpoint(tmp_path, stored, **SIZES) / file, declared)
    model = load(tmp_path, "bfloat16", quantize="int8")
    assert model.quantize == f"{name}+int8" and model.lm_head.weight[...].dtype == np.int8
    assert isinstance(model.layers[0].self_attn.q_proj.format, Quantised)


def compressed(format="pack-quantized", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def mixed(layers):
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


@pytest.mark.parametrize(
    ("declared", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quantised with bitsandbytes"),
        ({"group_size": 64, "bits": 4}, "quantised with an unnamed method"),
        ({"quant_method": "gptq", "bits": 2}, "2-bit GPTQ"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "GPTQ in the marlin layout"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 0}, "group_size as 0"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"-:(.*)*x": {}}}, "repeats too much"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"-:[": {}}}, "is not valid"),
        ({"quant_method": "awq", "modules_to_not_convert": "gate"}, "a list of names"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "FP8 in e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "two positive whole numbers"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quantised with NVFP4"),
        ({"quant_method": "compressed-tensors"}, "lacks config_groups"),
        (compressed(num_bits=3), "3-bit compressed-tensors"),
        (compressed("nvfp4-pack-quantized", num_bits=4, type="float", strategy="tensor_group"), "nvfp4"),
        (compressed("nvfp4-pack-quantized", **NVFP4 | {"group_size": 32}), "as 32, but it must be 16"),
        (compressed("nvfp4-pack-quantized", **NVFP4, symmetric=False), "asymmetric 4-bit float"),
        (compressed("nvfp4-pack-quantized", **NVFP4, actorder="group"), "NVFP4 in activation order"),
        (compressed("mixed-precision", **NVFP4), "mixed-precision, of 4-bit float"),
        (CASES["modelopt nvfp4"].declared | {"group_size": 32}, "as 32, but it must be 16"),
        (CASES["modelopt nvfp4"].declared | {"pre_quant_scale": True}, "sets pre_quant_scale"),
        (compressed(group_size=32) | {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "must be 16"),
        (mixed({}), "quantized_layers as {}"),
        (mixed({"lm_head": "NVFP4"}), "lm_head as .* a JSON object"),
        (mixed({"lm_head": {"group_size": 16}}), "lm_head in quantized_layers .* lacks quant_algo"),
        (mixed({"lm_head": {"quant_algo": "W4A8_AWQ"}}), r"with W4A8_AWQ \(see lm_head in quantized_layers"),
        (compressed(num_bits=4) | {"transform_config": {"config_groups": {}}}, "transforms"),
        (compressed(num_bits=4) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_other_schemes_are_refused_before_any_weights_are_looked_for(declared, cause, tmp_path):
    write_json(tmp_path / "config.json", CONFIG | {"quantization_config": declared})
    with pytest.raises(CheckpointError, match=cause):
        load(tmp_path)
    with pytest.raises(CheckpointError, match=cause):
        abstract_model(CONFIG | {"text_config": {"compression_config": declared}})


def poked(value):
    def poke(tensor):
        tensor.reshape(-1)[1] = value
        return tensor

    return poke


@pytest.mark.parametrize(
    ("name", "suffix", "change", "cause"),
    [
        ("awq", "qzeros", None, "q_proj.qzeros is missing"),
        ("awq", "qweight", None, "missing: layers.0.self_attn.q_proj.weight"),
        ("awq", "scales", lambda scales: scales[:1], r"scales is \[1, 128\] instead of \[2, 128\]"),
        ("awq", "qweight", lambda words: words.view("f"), "stored as F32 instead of I32"),
        ("awq", "qweight", np.ravel, "which is no matrix"),
        ("awq", "scales", poked(np.nan), "holds a NaN"),
        ("gptq", "qzeros", lambda zeros: zeros + 0x11111111, "zero points off the middle"),
        ("gptq", "g_idx", poked(7), "does not give each group 64 inputs"),
        ("gptq", "bias", poked(1), "unexpected: .*q_proj.bias"),
        ("gptq of bytes", "g_idx", None, "g_idx is missing"),
        ("fp8 by block", "weight", poked(np.nan), "holds a NaN"),
        ("fp8 by block", "weight", lambda weight: weight.astype("f"), "stored as F32 instead of F8_E4M3"),
        ("fp8 by block", "weight_scale_inv", None, "weight_scale is missing"),
        ("fp8 by block", "weight_scale_inv", poked(1e9), "scales too large for float16"),
        ("compressed w4a16", "weight_shape", lambda shape: shape * 2, "does not hold 256 by 256"),
        ("compressed mxfp4", "weight_scale", poked(255), "holds a NaN"),
        ("modelopt nvfp4", "weight_scale", poked(np.nan), "weight_scale holds a NaN"),
        ("modelopt nvfp4", "weight_scale", lambda scales: scales.view("B"), "as U8 instead of F8_E4M3"),
        ("modelopt nvfp4", "weight_scale", np.ravel, r"is \[1024\] instead of \[128, 8\]"),
        ("modelopt nvfp4", "weight", lambda weight: weight[:, :60].copy(), "no whole groups of 16 inputs"),
        ("modelopt nvfp4", "weight_scale_2", None, "weight_scale_2 is missing"),
        ("modelopt nvfp4", "weight_scale_2", lambda _: np.ones(2, "f"), r"scale_2 is \[2\] instead of \[\]"),
        ("modelopt nvfp4", "weight_scale_2", lambda _: np.full((), np.inf, "f"), "scale_2 holds a NaN or an"),
        ("compressed nvfp4", "weight_global_scale", None, "weight_global_scale is missing"),
        ("compressed nvfp4", "weight_global_scale", np.zeros_like, "global_scale holds a zero"),
    ],
)
def test_a_damaged_matrix_gets_one_sentence(name, suffix, change, cause, tmp_path):
    stored, _ = quantised_tensors(CASES[name].draw)
    tensor = stored.pop(QUERY + suffix)
    stored |= {QUERY + suffix: change(tensor)} if change else {}
    write_checkpoint(tmp_path, stored, quantization_config=CASES[name].declared, **SIZES)
    with pytest.raises(CheckpointError, match=cause) as caught:
        load(tmp_path, "float16")
    assert "\n" not in str(caught.value)


def test_a_named_format_for_random_weights_and_another_for_the_head():
    model = abstract_model(CONFIG | SIZES, quantize="awq+int8")
    assert model.lm_head.format.name == "int8" and model.layers[0].mlp.up_proj.format.has_zeros
    with pytest.raises(ValueError, match="not 'nf4'"):
        abstract_model(CONFIG | SIZES, quantize="awq+nf4")


def test_weights_that_are_not_what_the_config_declares(tmp_path):
    write = partial(write_checkpoint, tmp_path, quantization_config=CASES["awq"].declared, **SIZES)
    with pytest.raises(CheckpointError, match="declares awq weights, but no matrix is stored that way"):
        load(write(random_tensors(CONFIG | SIZES)))
    with pytest.raises(CheckpointError, match=r"not the awq that .* declares"):
        load(write(quantised_tensors(gptq)[0]))
    with pytest.raises(ValueError, match="awq is a format of checkpoints"):
        load(tmp_path, quantize="awq")
