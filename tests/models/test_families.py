"""The newer families that only attend: their published spellings, their plans and their benchmarks."""

import jax
import numpy as np
import pytest
from support.tiers import slow_but_for
from tiny_checkpoints import CONFIG

import jax_mpk
from jax_mpk.bench import Workload, measure
from jax_mpk.models import SHAPES, CheckpointError, abstract_model
from jax_mpk.models.families import read_architecture
from jax_mpk.models.settings import Settings

NAMES = [
    "gemma-4-e4b",
    "gemma-4-26b-a4b",
    "gemma-4-31b",
    "gpt-oss-20b",
    "granite-3.3-8b",
    "ministral-3-3b",
    "olmo-3-7b",
    "phi-4-mini",
    "qwen3-vl-8b",
    "smollm3-3b",
]
GEMMA4, PHI4_MINI = SHAPES["gemma-4-31b"] | {"num_hidden_layers": 12}, SHAPES["phi-4-mini"]
GRANITE4 = CONFIG | {
    "model_type": "granitemoehybrid",
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
}


def read(values):
    return read_architecture(Settings(values))[1]


def test_gemma4_as_published_and_as_transformers_saves_it_again():
    full = {"head_dim": 512, "num_key_value_heads": 4}
    resaved = GEMMA4 | {"num_global_key_value_heads": None, "per_layer_config": {"05": full, "11": full}}
    config = read({"model_type": "gemma4", "text_config": GEMMA4 | {"use_bidirectional_attention": "vision"}})
    assert config == read(resaved) and config.kv_shapes[4:6] == ((16, 256), (4, 512))


def test_gemma4_passes_over_the_keys_and_values_of_layers_that_borrow_them():
    family, config = read_architecture(Settings(GEMMA4 | {"num_kv_shared_layers": 2}))
    kept = ["layers.1.self_attn.k_proj.weight", "layers.11.self_attn.q_proj.weight"]
    unused = ["layers.10.self_attn.v_proj.weight", "layers.11.self_attn.k_norm.weight"]
    assert config.cache_owners[9:] == (9, 9, 5)
    assert list(family.arrange(dict.fromkeys(kept + unused), config)) == kept


@pytest.mark.parametrize("name", ["su", "yarn"])
def test_older_names_of_longrope(name):
    factors = {key: PHI4_MINI["rope_scaling"][key] for key in ("short_factor", "long_factor")}
    assert read(PHI4_MINI | {"rope_scaling": factors | {"type": name}}) == read(PHI4_MINI)


def test_olmo3_scales_only_its_full_layers():
    windowed, _, _, full = read(SHAPES["olmo-3-7b"]).layers[:4]
    unscaled = read(SHAPES["olmo-3-7b"] | {"rope_scaling": None}).layers[3]
    assert windowed.rotary == unscaled.rotary != full.rotary and (windowed.window, full.window) == (
        4096,
        None,
    )


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (GEMMA4 | {"use_bidirectional_attention": "all"}, "in a model that generates text"),
        (GEMMA4 | {"num_kv_shared_layers": 8}, "leave each kind of layer a cache"),
        (GEMMA4 | {"num_global_key_value_heads": 5}, "a divisor of the 32"),
        (GEMMA4 | {"per_layer_config": {"12": {}}}, "per_layer_config"),
        (GEMMA4 | {"per_layer_config": {"5": {"intermediate_size": 8}}}, "per_layer_config"),
        (GEMMA4 | {"enable_moe_block": True}, "lacks num_experts"),
        (PHI4_MINI | {"partial_rotary_factor": 0.5}, "a list of 32 positive numbers"),
        (PHI4_MINI | {"partial_rotary_factor": 2}, "at most 1"),
        (SHAPES["smollm3-3b"] | {"no_rope_layers": [1, 0]}, "a list of 36"),
        (GRANITE4 | {"layer_types": ["mamba", "attention"]}, "Mamba layers are not supported"),
        (GRANITE4 | {"num_local_experts": 4}, "experts are not supported"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, 'model_type as "mistral4"'),
    ],
)
def test_a_bad_config_names_its_fault(values, cause):
    with pytest.raises(CheckpointError, match=cause):
        read(values)


@pytest.mark.parametrize("name", slow_but_for(NAMES, ["gpt-oss-20b", "olmo-3-7b"]))
def test_layers_of_the_published_size_take_no_slow_path(name):
    layers = (
        {"num_hidden_layers": 8, "num_kv_shared_layers": 2}
        if name == "gemma-4-e4b"
        else {"num_hidden_layers": 4}
    )
    model = abstract_model(name, **layers)
    inputs = np.zeros((1, 1), np.int32), np.zeros(1, np.int32), model.cache_shapes(1, 8192)
    weights, structure = jax.tree.flatten(model)
    report = jax_mpk.explain(
        lambda weights, *inputs: structure.unflatten(weights)(*inputs), weights, *inputs, target="h100"
    )
    assert (report.kernels, report.slow_paths) == (1, ())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma-4-e4b", "gemma-4-26b-a4b", "gpt-oss-20b"])
def test_a_shrunken_shape_passes_the_benchmarks_parity_check(name):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32, "vocab_size": 300}
    sizes |= {"head_dim": 16, "global_head_dim": 32, "sliding_window": 8, "vocab_size_per_layer_input": 300}
    sizes |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
    model = abstract_model(name, **sizes, num_kv_shared_layers=2 * (name == "gemma-4-e4b"))
    workload = Workload(name, model, position=30, steps=2)
    timing = measure(workload, bandwidth=1e9, engines=["mpk"], repeats=1).timings["mpk"]
    assert timing.parity_error <= timing.parity_allowed < 0.05
