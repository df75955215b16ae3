"""The spellings of config.json, and the table of real shapes."""

import json
import math
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from tiny_checkpoints import CONFIG

from jax_mpk import models, packing
from jax_mpk.models import SHAPES, CheckpointError, abstract_model, families, with_random_weights
from jax_mpk.models.settings import Settings

LLAMA3 = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
RESAVED = {"rope_type": "default", "rope_theta": 5e5}


def read(values):
    return families.read_architecture(Settings(values))[1]


def test_transformers_4_and_5_spell_the_same_rope():
    old = read(CONFIG | {"rope_theta": 5e5, "rope_scaling": LLAMA3 | {"rope_type": "llama3"}})
    older = read(CONFIG | {"rope_theta": 5e5, "rope_scaling": LLAMA3 | {"type": "llama3"}})
    parameters = LLAMA3 | {"rope_type": "llama3", "rope_theta": 5e5}
    new = read(CONFIG | {"rope_theta": None, "rope_parameters": parameters})
    assert old == older == new != read(CONFIG | {"rope_theta": 5e5})


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_parameters": RESAVED, "rope_scaling": YARN},
        {"rope_parameters": RESAVED | {"rope_type": "linear", "factor": 2}, "rope_scaling": YARN},
        {"rope_parameters": RESAVED | YARN | {"factor": 2, "attention_factor": 3}, "rope_scaling": YARN},
        {"rope_parameters": RESAVED | YARN | {"factor": 2}, "rope_scaling": {"factor": 4}},
        {"rope_parameters": RESAVED | YARN, "rope_scaling": None},
        {"rope_parameters": RESAVED | YARN, "rope_scaling": {}},
        {"rope_parameters": YARN | RESAVED | {"type": "yarn"}},
        {"rope_parameters": {"full_attention": RESAVED}, "rope_scaling": YARN},
        {"rope_parameters": RESAVED, "rope_scaling": {"full_attention": YARN}},
        {"rope_parameters": YARN | {"rope_theta": None, "beta_fast": None}, "rope_theta": 5e5},
        {"rope_parameters": RESAVED | YARN | {"factor": None}},
        {"rope_scaling": YARN | {"rope_theta": 5e5}},
        {"rope_scaling": {"type": "yarn"}, "rope_theta": 5e5, "original_max_position_embeddings": 64},
        {"rope_scaling": {"type": "yarn", "factor": 4}, "rope_theta": 5e5, "max_position_embeddings": 64},
    ],
)
def test_spellings_of_one_scaling(spelling):
    assert read(CONFIG | spelling) == read(CONFIG | {"rope_theta": 5e5, "rope_scaling": YARN})


@pytest.mark.parametrize(
    ("shape", "scaling", "context"),
    [
        ("qwen3-8b", YARN | {"original_max_position_embeddings": 32_768}, 131_072),
        ("qwen2.5-7b", {"type": "yarn", "factor": 4}, 131_072),
        ("qwen3-8b", YARN, 40_960),  # never shorter than the config says
        ("smollm2-135m", {"type": "linear", "factor": 2.5}, 20_480),
        ("smollm2-135m", {"type": "linear", "factor": 2, "original_max_position_embeddings": 4096}, 8192),
        ("smollm2-135m", {"type": "dynamic", "factor": 2}, 16_384),
        ("smollm2-135m", LLAMA3 | {"type": "llama3", "original_max_position_embeddings": 8192}, 65_536),
        ("llama-3.2-1b", SHAPES["llama-3.2-1b"]["rope_scaling"], 131_072),
        ("gemma-3-1b", {"rope_type": "linear", "factor": 8}, 32_768),
        ("gemma-3-1b", {"rope_type": "yarn", "factor": 2}, 65_536),
        ("gemma-2-2b", {"sliding_attention": {"rope_type": "linear", "factor": 2}}, 8192),
    ],
)
def test_a_scaling_lengthens_the_context_as_model_cards_mean_it(shape, scaling, context):
    assert read(SHAPES[shape] | {"rope_scaling": scaling}).context == context


def test_transformers_4_and_5_spell_the_same_gemma3():
    base = {"model_type": "gemma3_text", "num_hidden_layers": 3}
    linear = {"rope_type": "linear", "factor": 8}
    old = {
        "rope_theta": 7e5,
        "rope_local_base_freq": 2e4,
        "rope_scaling": linear,
        "sliding_window_pattern": 3,
    }
    new = {
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "rope_parameters": {
            "full_attention": linear | {"rope_theta": 7e5},
            "sliding_attention": {"rope_type": "default", "rope_theta": 2e4},
        },
    }
    resaved = new["rope_parameters"] | {"full_attention": RESAVED | {"rope_theta": 7e5}}
    edited = new | {"rope_parameters": resaved, "rope_scaling": linear}
    assert read(base | old) == read(base | new) == read(base | edited)


@pytest.mark.parametrize(
    ("changes", "windows"),
    [
        ({"model_type": "llama", "sliding_window": 9}, [None, None]),
        ({"model_type": "mistral"}, [4096, 4096]),
        ({"model_type": "mistral", "sliding_window": None}, [None, None]),
        ({"model_type": "qwen2", "sliding_window": 9, "max_window_layers": 0}, [None, None]),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}, [None, 4096]),
        ({"model_type": "gemma2", "sliding_window": 9}, [9, None]),
    ],
)
def test_windows_without_layer_types(changes, windows):
    assert [kind.window for kind in read(CONFIG | changes).layers] == windows


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba' is not supported, only gemma2"),
        ({"model_type": None}, "lacks model_type"),
        ({"rope_scaling": {"rope_type": "axial"}}, "rope type 'axial' is not supported"),
        ({"rope_scaling": {"rope_type": "longrope", "short_factor": [1]}}, "a list of 8 positive numbers"),
        ({"rope_parameters": {"rope_type": "linear"}}, "lacks factor"),
        ({"rope_scaling": {"rope_type": "linear", "factor": None}}, "lacks factor"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": None}}, "lacks factor"),
        ({"rope_scaling": {"factor": 4}}, "lacks rope_type"),
        ({"rope_scaling": YARN | {"type": "linear"}}, "the same as rope_type"),
        ({"rope_scaling": "yarn"}, "a JSON object"),
        ({"rope_parameters": {"sliding_attention": {}}}, "lacks full_attention"),
        ({"rope_parameters": YARN | {"full_attention": {"rope_theta": 9}}}, "either one scaling"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"hidden_size": "48"}, 'hidden_size as "48"'),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_key_value_heads": 2}, "a divisor of the 3"),
        ({"head_dim": 7}, "head_dim as 7, but it must be even"),
        ({"hidden_act": "mish"}, 'hidden_act as "mish"'),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
    ],
)
def test_a_bad_config_names_its_fault(changes, cause):
    with pytest.raises(CheckpointError, match=cause):
        read(CONFIG | changes)


@pytest.mark.parametrize(
    ("shape", "changes", "key"),
    [
        *(
            (shape, {"rope_theta": None}, "rope_theta")
            for shape in ("mixtral-8x7b", "gemma-3-1b", "olmo-3-7b")
        ),
        ("gemma-3-1b", {"rope_local_base_freq": None}, "rope_local_base_freq"),
        ("gemma-4-31b", {"rope_theta": None, "rope_parameters": YARN}, "rope_theta"),
        ("qwen3.5-27b", {"rope_parameters": {"partial_rotary_factor": None}}, "partial_rotary_factor"),
        ("phi-4-mini", {"original_max_position_embeddings": None}, "original_max_position_embeddings"),
        ("mixtral-8x7b", {"rms_norm_eps": None}, "rms_norm_eps"),
        ("gpt-oss-20b", {"swiglu_limit": None}, "swiglu_limit"),
        ("gpt-oss-20b", {"attention_bias": None}, "attention_bias"),
        ("gpt2", {"scale_attn_weights": None}, "scale_attn_weights"),
        ("qwen3-8b", {"is_causal": False}, "is_causal"),
        ("qwen3-8b", {"layer_types": ["sliding_attention"] * 36}, "layer_types"),
    ],
)
def test_what_could_mean_another_model_is_refused_by_its_key(shape, changes, key):
    with pytest.raises(CheckpointError, match=key):
        read(SHAPES[shape] | changes)


TRAINED = "original_max_position_embeddings"
LONGROPE = SHAPES["phi-4-mini"]["rope_scaling"]


@pytest.mark.parametrize(
    ("shape", "spelling", "meaning"),
    [
        ("qwen3-8b", {"rope_scaling": YARN, TRAINED: 512}, {"rope_scaling": YARN | {TRAINED: 512}}),
        ("llama-3.2-1b", {TRAINED: 64}, {"rope_scaling": LLAMA3 | {"type": "llama3", "factor": 32}}),
        ("phi-4-mini", {"rope_scaling": LONGROPE | {TRAINED: 64}}, {TRAINED: 4096}),
        ("olmo-3-7b", {TRAINED: 512}, {}),  # a layer type's own scaling keeps its length
        (
            "qwen3-8b",
            {"rope_scaling": YARN | {"truncate": None}},
            {"rope_scaling": YARN | {"truncate": False}},
        ),
        ("gpt-oss-20b", {"rope_scaling": {}}, {}),
        ("mistral-7b", {"head_dim": None, "attention_bias": None, "rope_scaling": None}, {}),
        ("gpt2", {"num_attention_heads": 6}, {"n_head": 6}),
        ("qwen3-30b-a3b", {"num_experts": 64, "num_local_experts": 32}, {"num_experts": 32}),
        ("qwen3-vl-8b", {"text_config": {"rope_theta": 9}}, {}),
    ],
)
def test_a_null_or_a_second_key_means_what_it_does_to_transformers(shape, spelling, meaning):
    assert read(SHAPES[shape] | spelling) == read(SHAPES[shape] | meaning)


@pytest.mark.parametrize(
    "endless", [1e308, sys.float_info.max, 3.4e38, 2**63 - 1, math.inf, {"__float__": "Infinity"}, "inf"]
)
def test_spellings_of_no_limit(endless):
    nemotron, gemma = SHAPES["nemotron-3-nano"], SHAPES["gemma-2-2b"]
    assert read(nemotron | {"time_step_limit": [0.0, endless]}) == read(nemotron)
    caps = ("attn_logit_softcapping", "final_logit_softcapping")
    assert read(gemma | dict.fromkeys(caps, endless)) == read(gemma | dict.fromkeys(caps))
    assert read(gemma | {"sliding_window": endless}).layers[0].window == read(gemma).context
    assert read(gemma | {"max_position_embeddings": endless}).context == 2**31 - 1
    assert read(SHAPES["gpt-oss-20b"] | {"swiglu_limit": endless}).swiglu_limit == math.inf


def test_whole_numbers_may_be_spelled_as_floats():
    for shape in SHAPES.values():
        assert repr(read(json.loads(json.dumps(shape), parse_int=float))) == repr(read(shape))


@pytest.mark.parametrize("name", SHAPES)
def test_a_shape_has_about_the_parameters_in_its_name(name):
    def parameters(layers):
        model = abstract_model(name, num_hidden_layers=layers, n_layer=layers)
        return sum(leaf.size for leaf in jax.tree.leaves(model))

    one, config = parameters(1), read(SHAPES[name])
    depth = len(config.layers)
    total = parameters(depth) if config.is_recurrent else one + (parameters(2) - one) * (depth - 1)
    size = {"gpt2": "124m", "gemma-2-2b": "2.6b", "qwen2.5-7b": "7.6b"}.get(name, name.rsplit("-")[-1])
    size = {"llama-3.2-1b": "1.24b", "qwen3-30b-a3b": "30.5b", "mixtral-8x7b": "46.7b"}.get(name, size)
    size = {"ministral-3-3b": "3.4b", "phi-4-mini": "3.8b", "phi-4": "14.7b"}.get(name, size)
    size = {"qwen3.5-35b-a3b": "35b", "nemotron-3-nano": "31.6b"}.get(name, size)
    size = {"gemma-4-e4b": "7.5b", "gemma-4-26b-a4b": "25.2b"}.get(name, size)
    assert total == pytest.approx(float(size[:-1]) * {"m": 1e6, "b": 1e9}[size[-1]], rel=0.08)


def test_random_weights_are_seeded_and_leave_the_abstract_model_alone():
    abstract = abstract_model(CONFIG, "float32")
    first, again, other = (jax.tree.leaves(with_random_weights(abstract, seed)) for seed in (0, 0, 1))
    assert all(
        np.array_equal(a, b) and not np.array_equal(a, c) for a, b, c in zip(first, again, other, strict=True)
    )
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(abstract))


def test_a_family_is_one_file(tmp_path, monkeypatch):
    (tmp_path / "alpaca.py").write_text(
        "from .llama import Llama, read_llama_config\n"
        "class Alpaca(Llama):\n"
        "    model_types = ('alpaca',)\n"
        "    @classmethod\n"
        "    def read_config(cls, settings):\n"
        "        return read_llama_config(settings, lambda layer: False)\n"
    )
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    monkeypatch.setattr(families, "families", families.families.__wrapped__)
    try:
        assert type(abstract_model(CONFIG | {"model_type": "alpaca"})).__name__ == "Alpaca"
    finally:
        sys.modules.pop(f"{families.__name__}.alpaca", None)


def test_the_models_know_nothing_of_the_package_but_packing():
    sources = [*Path(models.__file__).parent.rglob("*.py"), Path(packing.__file__)]
    assert len(sources) > 10
    assert not [path.name for path in sources if "jax_mpk" in path.read_text().replace(packing.__name__, "")]
