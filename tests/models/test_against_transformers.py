"""Each family gives transformers' logits, from a checkpoint that transformers wrote."""

import copy
import itertools

import jax
import numpy as np
import pytest
from support.tiers import slow
from tiny_checkpoints import SMOLLM2, load_or_skip

from jax_mpk.generation import generate
from jax_mpk.models import load

REASON = "the comparison needs the `reference` extra: torch and transformers"
torch = pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)

SIZES = {
    "vocab_size": 101,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TRAINED = {"original_max_position_embeddings": 32}
GEMMA = SIZES | {"head_dim": 16, "query_pre_attn_scalar": 20, "sliding_window": 5}
GEMMA3 = GEMMA | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GPT2 = {"vocab_size": 101, "n_embd": 48, "n_layer": 2, "n_head": 6, "n_positions": 64}
QWEN3_MOE = SIZES | {"head_dim": 16, "num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8}
GPT_OSS = SIZES | {"head_dim": 16, "sliding_window": 5, "num_local_experts": 8, "num_experts_per_tok": 3}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.22,
    "logits_scaling": 1.5,
}
GRANITE4 = {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 56,
    "position_embedding_type": "rope",
    "mamba_n_heads": 4,
}
MINISTRAL = SIZES | {
    "head_dim": 16,
    "rope_parameters": YARN
    | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
}
OLMO = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5, "rope_scaling": YARN}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0]}
PHI4_MINI = SIZES | TRAINED | {"partial_rotary_factor": 0.75, "rope_scaling": LONGROPE}
GEMMA4 = SIZES | {
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
}
GEMMA4_DENSE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 20}
GEMMA4_SMALL = GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", *GEMMA4["layer_types"] * 2],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 101,
}
CASES = {
    "smollm2": ("llama", SIZES | {"tie_word_embeddings": True, "rope_theta": 1e5}),
    "llama3": ("llama", SIZES | {"head_dim": 32, "rope_scaling": LLAMA3 | TRAINED}),
    "llama-biases": ("llama", SIZES | {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "mistral": ("mistral", SIZES | {"sliding_window": 5}),
    "qwen2": ("qwen2", SIZES | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("qwen3", SIZES | {"head_dim": 16, "rope_scaling": {"type": "yarn", "factor": 2.0} | TRAINED}),
    "gpt2": ("gpt2", GPT2),
    "gpt2-untied": ("gpt2", GPT2 | {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA3),
    "mixtral": ("mixtral", SIZES | {"num_local_experts": 4, "sliding_window": 5}),
    "qwen3-moe": ("qwen3_moe", QWEN3_MOE | {"norm_topk_prob": True}),
    "qwen3-moe-mixed": ("qwen3_moe", QWEN3_MOE | {"mlp_only_layers": [0]}),
    "gemma4-experts": ("gemma4_text", GEMMA4_DENSE | GEMMA4_MOE),
    "gemma4-small": ("gemma4_text", GEMMA4_SMALL),
    "gemma4-unified": ("gemma4_unified_text", GEMMA4_DENSE),
    "gpt-oss": ("gpt_oss", GPT_OSS | {"swiglu_limit": 1.5, "rope_scaling": YARN | {"truncate": False}}),
    "granite": ("granite", SIZES | GRANITE | {"tie_word_embeddings": True}),
    "granite4": ("granitemoehybrid", SIZES | GRANITE | GRANITE4),
    "ministral3": ("ministral3", MINISTRAL),
    "olmo3": ("olmo3", SIZES | OLMO),
    "phi3": ("phi3", SIZES | {"sliding_window": 5}),
    "phi4-mini": ("phi3", PHI4_MINI | {"tie_word_embeddings": True, "sliding_window": 128}),
    "smollm3": ("smollm3", SIZES | {"no_rope_layer_interval": 2}),
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 48}
MROPE = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
QWEN_VL = {"head_dim": 16, "rope_parameters": MROPE}
# The text model, the vision tower, and what the model that holds them both is given.
MULTIMODAL = {
    "gemma3": ("gemma3", GEMMA3, VISION | {"image_size": 32}, {"mm_tokens_per_image": 4}),
    "gemma4": ("gemma4", GEMMA4_DENSE, VISION | {"num_key_value_heads": 1, "head_dim": 8}, {}),
    "ministral3": ("mistral3", MINISTRAL | {"model_type": "ministral3"}, VISION, {"image_token_index": 99}),
    "mistral-small": (
        "mistral3",
        SIZES | {"model_type": "mistral", "sliding_window": None},
        VISION,
        {"image_token_index": 99, "tie_word_embeddings": False},
    ),
    "qwen3-vl": ("qwen3_vl", SIZES | QWEN_VL, QWEN_VISION, {}),
    "qwen3-vl-tied": ("qwen3_vl", SIZES | QWEN_VL, QWEN_VISION, {"tie_word_embeddings": True}),
    "qwen3-vl-moe": ("qwen3_vl_moe", QWEN3_MOE | QWEN_VL | {"moe_intermediate_size": 20}, QWEN_VISION, {}),
}


def randomised(auto_class, config):
    torch.manual_seed(0)
    model = auto_class.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():  # biases start at zero and gains at one, which would hide faults
            parameter.add_(0.2 * torch.randn_like(parameter))
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.add_(0.2 * torch.randn_like(buffer))
    return model


def assert_same_logits(theirs, folder, devices=1):
    theirs.save_pretrained(folder)
    tokens = np.random.default_rng(0).integers(0, 90, (2, 20), np.int32)
    with torch.no_grad():
        expected = theirs(torch.tensor(tokens).long()).logits.numpy()

    model = load(folder, devices=devices)
    forward = jax.jit(type(model).__call__)
    with jax.default_matmul_precision("highest"):
        logits, cache = forward(model, tokens[:, :12], np.zeros(2, np.int32), model.empty_cache(2, 24))
        np.testing.assert_allclose(logits, expected[:, :12], atol=1e-4, rtol=1e-4)
        for step in range(8):  # the second row goes back, so that each row has a position of its own
            positions = np.array([12 + step, 7 + step], np.int32)
            logits, cache = forward(model, tokens[[0, 1], positions][:, None], positions, cache)
            np.testing.assert_allclose(logits[:, 0], expected[[0, 1], positions], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_prefill_and_decode_match(case, tmp_path):
    model_type, sizes = copy.deepcopy(CASES[case])  # transformers writes into them
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    assert_same_logits(randomised(transformers.AutoModelForCausalLM, config), tmp_path)


NEWER = [
    case
    for case in CASES
    if case.startswith(("gemma4", "gpt-oss", "granite", "mini", "olmo", "phi3", "smollm3"))
]
BY_DEFAULT = [("gpt-oss", "mpk"), ("gemma4-small", "xla")]


@pytest.mark.parametrize(
    ("case", "engine"),
    [*BY_DEFAULT, *(slow(case, "mpk") for case in NEWER if (case, "mpk") not in BY_DEFAULT)],
)
def test_the_engine_rates_its_tokens_as_transformers_does(case, engine, tmp_path):
    """The prompt takes two chunks, and the text runs far beyond the windows."""
    model_type, sizes = copy.deepcopy(CASES[case])
    config = transformers.AutoConfig.for_model(model_type, **sizes | {"max_position_embeddings": 128})
    theirs = randomised(transformers.AutoModelForCausalLM, config)
    theirs.save_pretrained(tmp_path)
    prompt = np.random.default_rng(0).integers(3, 90, 45).tolist()
    ours = generate(
        load(tmp_path),
        prompt,
        max_tokens=60,
        stop_tokens=(),
        logprobs=0,
        temperature=1,
        seed=0,
        engine=engine,
    )
    with torch.no_grad():
        expected = theirs(torch.tensor([prompt + ours.tokens])).logits[0, 44:-1].log_softmax(-1)
    np.testing.assert_allclose(
        [each.logprob for each in ours.logprobs], expected[range(60), ours.tokens], atol=2e-4
    )


@pytest.mark.parametrize(
    ("scaling", "engine"),
    [
        ("dynamic", "xla"),
        *(pytest.param(kind, "mpk", marks=pytest.mark.slow) for kind in ("dynamic", "linear", "yarn")),
    ],
)
def test_a_scaling_generates_beyond_the_trained_length(scaling, engine, tmp_path):
    sizes = SIZES | {"rope_scaling": {"rope_type": scaling, "factor": 4.0}, "eos_token_id": None}
    config = transformers.AutoConfig.for_model("llama", **sizes)
    randomised(transformers.AutoModelForCausalLM, config).save_pretrained(tmp_path)
    prompts = [np.random.default_rng(length).integers(3, 90, length).tolist() for length in (50, 150)]
    for prompt, ours in zip(
        prompts, generate(load(tmp_path), prompts, max_tokens=30, engine=engine), strict=True
    ):
        theirs = randomised(transformers.AutoModelForCausalLM, config)  # afresh, since it keeps its last base
        tokens = theirs.generate(torch.tensor([prompt]), max_new_tokens=30, do_sample=False)
        assert ours.tokens == tokens[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"engine": "xla"},
        slow({"engine": "mpk"}),
        slow({"engine": "xla", "speculate": "lookup", "guess_cost": 1}),
    ],
    ids=str,
)
def test_longrope_reads_a_text_again_once_it_outgrows_the_trained_length(options, tmp_path):
    config = transformers.AutoConfig.for_model("phi3", **copy.deepcopy(PHI4_MINI))
    theirs = randomised(transformers.AutoModelForCausalLM, config)
    theirs.save_pretrained(tmp_path)
    model, text = load(tmp_path), np.random.default_rng(0).integers(3, 90, 40).tolist()
    for length in (20, 32, 33, 40):
        ours = generate(model, text[:length], max_tokens=24, stop_tokens=(), **options)
        expected = text[:length]
        with torch.no_grad():
            for _ in range(24):
                expected.append(theirs(torch.tensor([expected])).logits[0, -1].argmax().item())
        assert ours.tokens == expected[length:], length


def test_dynamic_scaling_gives_the_logits_of_a_long_call(tmp_path):
    sizes = SIZES | {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}
    theirs = randomised(
        transformers.AutoModelForCausalLM, transformers.AutoConfig.for_model("llama", **sizes)
    )
    theirs.save_pretrained(tmp_path)
    tokens, model = np.random.default_rng(0).integers(0, 90, (1, 100), np.int32), load(tmp_path)
    with torch.no_grad(), jax.default_matmul_precision("highest"):
        logits, _ = jax.jit(type(model).__call__)(
            model, tokens, np.zeros(1, np.int32), model.empty_cache(1, 100)
        )
        np.testing.assert_allclose(logits, theirs(torch.tensor(tokens).long()).logits, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("case", MULTIMODAL)
def test_a_multimodal_checkpoint_loads_as_its_text_model(case, tmp_path):
    model_type, text, vision, outer = copy.deepcopy(MULTIMODAL[case])
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision, **outer)
    assert_same_logits(randomised(transformers.AutoModelForImageTextToText, config), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "engine"),
    [
        *itertools.product([SMOLLM2, "openai-community/gpt2"], ["xla", "mpk"]),
        ("ibm-granite/granite-4.0-350m", "mpk"),
    ],
)
def test_real_checkpoints_give_transformers_greedy_text(name, engine):
    prompt = "Explain why the sky is blue, in simple words."
    ours = generate(load_or_skip(name, "float32"), prompt, max_tokens=48, engine=engine)

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(prompt, return_tensors="pt")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = theirs.generate(**inputs, max_new_tokens=48, do_sample=False)[0, inputs.input_ids.shape[1] :]
    assert ours.text == tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
