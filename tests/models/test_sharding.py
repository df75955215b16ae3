"""A model on several devices computes what it does on one, or is refused."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from quantised_cases import CASES as FORMATS
from quantised_cases import SIZES, logits_of, quantised_tensors, write_pair
from support.tiers import slow, slow_but_for
from test_checkpoints import assert_host_memory_is_bounded
from test_quantised_checkpoints import EXPERTS, expert_tensors
from tiny_checkpoints import CONFIG, random_tensors, write_checkpoint

from jax_mpk.models import SHAPES, abstract_model, load, load_abstract, with_random_weights
from jax_mpk.models.families import families
from jax_mpk.models.families.llama import Llama
from jax_mpk.models.memory import size_in_bytes
from jax_mpk.models.parallel import shard_shapes
from jax_mpk.packing import Packed

WIDE = SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2}
# Between them they have every layer that is split in a way of its own.
ARCHITECTURES = [
    "gpt2",
    "gpt-oss",
    "olmo3",
    "phi3",
    "llama-biases",
    "gemma4-experts",
    "gemma4-small",
    "granite4",
]
QUICK_FORMATS = ["gptq v2, ordered, a short last group", "fp8 by block", "modelopt nvfp4"]
SLOW_FORMATS = [
    "awq",
    "gptq by channel",
    "modelopt",
    "compressed w8a8",
    "compressed mxfp4",
    "compressed nvfp4",
]


def assert_as_on_one_device(folder, devices, counts=(9,), **options):
    whole, split = (load(folder, "float32", devices=count, **options) for count in (1, devices))
    expected = logits_of(whole, max(counts))
    for count in counts:
        np.testing.assert_allclose(logits_of(split, count), expected[:, :count], atol=1e-4, rtol=1e-4)
    planned = load_abstract(folder, "float32", devices=devices, **options)
    assert jax.tree.map(np.shape, jax.tree.leaves(planned)) == jax.tree.map(np.shape, jax.tree.leaves(split))
    return split


@pytest.mark.parametrize("case", slow_but_for(ARCHITECTURES, ["gpt2", "gpt-oss", "olmo3", "phi3"]))
def test_each_family_gives_transformers_logits(case, tmp_path):
    """There are two key-value heads for four devices, and a vocabulary that does not divide."""
    from test_against_transformers import CASES, assert_same_logits, randomised, transformers

    model_type, sizes = copy.deepcopy(CASES[case])
    sizes |= {"n_head": 8} if model_type == "gpt2" else {"num_attention_heads": 8, "hidden_size": 64}
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    assert_same_logits(randomised(transformers.AutoModelForCausalLM, config), tmp_path, devices=4)


def test_every_named_shape_that_only_attends_can_be_split():
    hybrids = {"lfm2-1.2b", "qwen3.5-27b", "qwen3.5-35b-a3b", "nemotron-3-nano"}
    served = {families()[shape["model_type"]] for name, shape in SHAPES.items() if name not in hybrids}
    assert all(vars(family)["is_shardable"] for family in served)


@pytest.mark.parametrize(("quantize", "tied"), [("int4", True), slow("int8", False)])
def test_quantising_gives_the_same_weights_on_any_number_of_devices(quantize, tied, tmp_path):
    tensors = random_tensors(CONFIG | WIDE)
    if tied:
        del tensors["lm_head.weight"]
    folder = write_checkpoint(tmp_path, tensors, **WIDE, tie_word_embeddings=tied)
    assert_as_on_one_device(folder, 4, quantize=quantize)


@pytest.mark.parametrize("name", [*QUICK_FORMATS, *map(slow, SLOW_FORMATS)])
def test_a_quantised_checkpoint_is_cut_even_through_its_groups(name, tmp_path):
    declared, draw = FORMATS[name]
    tensors = quantised_tensors(draw, random_tensors(CONFIG | WIDE))
    assert_as_on_one_device(write_pair(tmp_path, declared, *tensors, **WIDE)[0], 4)


def test_a_cut_through_a_group_of_nvfp4(tmp_path):
    (declared, draw), sizes = FORMATS["modelopt nvfp4"], WIDE | {"intermediate_size": 208}
    tensors = quantised_tensors(draw, random_tensors(CONFIG | sizes))
    split = assert_as_on_one_device(write_pair(tmp_path, declared, *tensors, **sizes)[0], 2)
    assert split.layers[0].mlp.down_proj.format.group == 8


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK_FORMATS)
def test_quantised_experts(name, tmp_path):
    tensors, (declared, draw) = expert_tensors(), FORMATS[name]
    for expert in range(4):
        for part, shape in {"gate": (192, 128), "up": (192, 128), "down": (128, 192)}.items():
            tensors[f"model.layers.0.mlp.experts.{expert}.{part}_proj.weight"] = np.empty(shape)
    folder, _ = write_pair(tmp_path, declared, *quantised_tensors(draw, tensors), **EXPERTS)
    assert_as_on_one_device(folder, 2, counts=(2, 9, 20))


@pytest.mark.slow
def test_lossless_shares_agree_in_shape_however_differently_they_pack(tmp_path):
    sizes = WIDE | {"hidden_size": 256, "intermediate_size": 2048}
    tensors = random_tensors(CONFIG | sizes)
    spread = np.exp2(np.random.default_rng(0).integers(-60, 0, (1024, 256))).astype(np.float32)
    tensors["model.layers.0.mlp.up_proj.weight"][:1024] *= spread  # the first share cannot be packed
    tensors["model.layers.0.mlp.gate_proj.weight"][-16:] *= spread[:16]  # the second needs more room
    folder = write_checkpoint(tmp_path, tensors, **sizes)
    packed, plain = (load(folder, "bfloat16", quantize=name, devices=2) for name in ("lossless", None))
    mlp = packed.layers[0].mlp
    gate, up, down = (matrix.weight.get_value() for matrix in (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
    assert not isinstance(up, Packed) and len(gate.spilled) > len(down.spilled)
    np.testing.assert_array_equal(logits_of(packed), logits_of(plain))


def test_each_device_holds_only_its_share(tmp_path):
    tensors = random_tensors(CONFIG | {"intermediate_size": 96})
    model = load(write_checkpoint(tmp_path, tensors, intermediate_size=96), devices=3)
    held, cache = model.layers[0].self_attn.o_proj.weight[...], model.empty_cache(2, 8)[0][0]
    stored = tensors["model.layers.0.self_attn.o_proj.weight"]
    for shard, expected in zip(held.addressable_shards, np.split(stored, 3, 1), strict=True):
        np.testing.assert_array_equal(shard.data, expected)
    assert [shard.data.shape for shard in cache.addressable_shards] == [(2, 1, 8, 16)] * 3


@pytest.mark.slow
def test_host_memory_stays_bounded(tmp_path, run_python):
    sizes = WIDE | {"hidden_size": 768, "intermediate_size": 4096, "num_hidden_layers": 6}
    big = write_checkpoint(tmp_path / "big", random_tensors(CONFIG | sizes), shards=5, **sizes)
    small = write_checkpoint(tmp_path / "small", random_tensors(CONFIG | WIDE), **WIDE)
    assert_host_memory_is_bounded(big, small, run_python, devices=2)


@pytest.mark.parametrize("quantize", slow_but_for([None, "int4", "awq"], [None]))
def test_a_device_holds_a_quarter_of_a_large_model(quantize):
    whole, split = (
        abstract_model("llama-3.1-70b", quantize=quantize, devices=count, num_hidden_layers=2)
        for count in (1, 4)
    )
    assert size_in_bytes(shard_shapes(split)) == pytest.approx(size_in_bytes(whole) / 4, rel=1e-3)


def test_random_weights_differ_between_shares_and_agree_between_copies():
    model = with_random_weights(abstract_model(CONFIG | WIDE, devices=2))
    shares, copies = (
        [np.asarray(shard.data) for shard in parameter[...].addressable_shards]
        for parameter in (model.lm_head.weight, model.norm.scale)
    )
    assert np.array_equal(*copies) and not np.array_equal(*shares)
    assert jnp.isfinite(logits_of(model)).all()


@pytest.mark.parametrize(
    ("changes", "devices", "cause"),
    [
        ({}, 2, "3 attention heads cannot be split among 2 devices"),
        ({"num_attention_heads": 6, "num_key_value_heads": 2}, 3, "2 key-value heads.*divisor or a multiple"),
        ({}, 3, "80 hidden units of an MLP"),
        (EXPERTS, 3, "80 hidden units of an expert"),
        ({"model_type": "lfm2", "full_attn_idxs": [1]}, 3, "has recurrent layers"),
        ({}, 64, "64 devices were asked for.*JAX_NUM_CPU_DEVICES=64"),
        ({}, 0, "whole number"),
        ({}, 2.0, "whole number"),
    ],
)
def test_what_cannot_be_split_is_refused_before_any_weight_is_read(changes, devices, cause, tmp_path):
    (write_checkpoint(tmp_path, **changes) / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=cause):
        load(tmp_path, devices=devices)


def test_a_cut_through_a_byte_is_refused():
    with pytest.raises(ValueError, match=r"100 hidden units of an MLP.*in 4 bits"):
        abstract_model(CONFIG | WIDE, quantize="awq", devices=4, intermediate_size=100)


def test_quantised_shares_are_padded_to_whole_groups():
    shares = [
        abstract_model("gpt-oss-20b", quantize=name, devices=4, num_hidden_layers=1).layers[0].mlp.experts
        for name in (None, "mxfp4")
    ]
    assert [experts.down_proj.shard_shape[-1] for experts in shares] == [720, 736]


@pytest.mark.slow
@pytest.mark.parametrize(("case", "quantize"), [("gpt-oss", "int4"), ("phi3", "int8"), ("gpt2", "fp8")])
def test_padding_changes_nothing_beside_biases_and_in_fused_matrices(case, quantize, tmp_path):
    from test_against_transformers import CASES, randomised, transformers

    model_type, sizes = copy.deepcopy(CASES[case])
    widths = {"num_attention_heads": 4, "hidden_size": 64, "intermediate_size": 96}
    sizes |= {"n_inner": 96} if model_type == "gpt2" else widths
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    randomised(transformers.AutoModelForCausalLM, config).save_pretrained(tmp_path)
    assert_as_on_one_device(tmp_path, 2, counts=(2, 20), quantize=quantize)


def test_a_family_is_split_only_if_its_own_class_allows_it():
    class Mine(Llama):
        pass

    config = abstract_model(CONFIG | WIDE).config
    assert Mine.abstract(config, "float32").devices == 1
    with pytest.raises(ValueError, match=r"Mine cannot be split.*is_shardable"):
        Mine.abstract(config, "float32", devices=2)
