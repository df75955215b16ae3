"""An adapter that PEFT wrote gives PEFT's logits."""

import copy

import jax
import numpy as np
import pytest
import test_hybrids_against_transformers as hybrids
from support.tiers import slow
from test_against_transformers import CASES, MULTIMODAL, randomised, torch, transformers
from tiny_checkpoints import SMOLLM2, load_or_skip

from jax_mpk.generation import generate
from jax_mpk.models import CheckpointError, load

peft = pytest.importorskip("peft", reason="the comparison needs the `reference` extra")
pytestmark = pytest.mark.filterwarnings("ignore:::peft")

TOKENS = np.random.default_rng(0).integers(0, 90, (2, 12), np.int32)
FAMILIES = CASES | hybrids.CASES
TIED, UNTIED = "smollm2", "llama-biases"
SOME = ["q_proj", "v_proj", "down_proj"]


def saved_base(case, folder):
    if case in FAMILIES:
        model_type, sizes = copy.deepcopy(FAMILIES[case])
        kind, config = (
            transformers.AutoModelForCausalLM,
            transformers.AutoConfig.for_model(model_type, **sizes),
        )
    else:
        model_type, text, vision, outer = copy.deepcopy(MULTIMODAL[case.removeprefix("multimodal-")])
        kind = transformers.AutoModelForImageTextToText
        config = transformers.AutoConfig.for_model(
            model_type, text_config=text, vision_config=vision, **outer
        )
    (base := randomised(kind, config)).save_pretrained(folder / "base")
    base.name_or_path = base.config.name_or_path = str(folder / "base")
    return base


def trained(base, folder, spread=0.1, **options):
    """Saves an adapter whose every trainable value has moved."""
    options = {"r": 4, "lora_alpha": 6, "target_modules": SOME, "task_type": "CAUSAL_LM"} | options
    model = peft.get_peft_model(base, peft.LoraConfig(**copy.deepcopy(options))).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(spread * torch.randn_like(parameter))
    model.save_pretrained(folder / "adapter")
    return model


def every_matrix(base):
    """PEFT refuses Mamba's out_proj."""
    kinds = torch.nn.Linear, torch.nn.Embedding, transformers.pytorch_utils.Conv1D
    names = [name for name, module in base.named_modules() if isinstance(module, kinds)]
    return [name for name in names if not name.endswith("mixer.out_proj")]


def assert_same_logits(theirs, model, tokens=TOKENS):
    with torch.no_grad():
        expected = theirs(torch.tensor(tokens).long(), use_cache=False).logits.numpy()
    with jax.default_matmul_precision("highest"):
        forward = jax.jit(type(model).__call__)
        logits, _ = forward(model, tokens, np.zeros(2, np.int32), model.empty_cache(2, 16))
    np.testing.assert_allclose(logits, expected, atol=2e-4, rtol=1e-4)


def by_default(cases, *quick):
    return [case if case in quick else slow(case) for case in cases]


@pytest.mark.parametrize("case", by_default(FAMILIES, "gpt2", "phi4-mini"))
def test_every_matrix_of_every_family(case, tmp_path):
    base = saved_base(case, tmp_path)
    theirs = trained(base, tmp_path, target_modules=every_matrix(base))
    assert_same_logits(theirs, load(tmp_path / "adapter"))


@pytest.mark.parametrize("case", by_default(MULTIMODAL, "gemma3"))
def test_a_multimodal_adapter_applies_to_the_text_model(case, tmp_path):
    base = saved_base(f"multimodal-{case}", tmp_path)
    theirs = trained(base, tmp_path, target_modules=every_matrix(base))
    with pytest.warns(UserWarning, match="passed over: .*(vis|projector)"):
        assert_same_logits(theirs, load(tmp_path / "base", adapter=tmp_path / "adapter"))


TABLES = ["embed_tokens", "lm_head"]
PATTERNS = {
    "rank_pattern": {"layers.0.self_attn.q_proj": 2, "^model.layers.1.*_proj": 7, "proj": 9},
    "alpha_pattern": {r"1\.mlp\.down_proj": 20, "down_proj": 1.5},
}
OPTIONS = {
    "patterns": PATTERNS | {"use_rslora": True},
    "all-linear": {"target_modules": "all-linear", "exclude_modules": ["k_proj"], "lora_dropout": 0.5},
    "regex": {"target_modules": r".*\.1\..*_proj", "exclude_modules": ".*up_proj"},
    "layers": {"layers_to_transform": [1], "layers_pattern": "layers"},
    "layer-0": {"layers_to_transform": 0},
    "biases": {"bias": "all", "lora_bias": True},
    "own-biases": {"bias": "lora_only"},
    "head": {"target_modules": ["lm_head"]},
    "embedding": {"target_modules": ["embed_tokens"]},
    "tied-factors": {"target_modules": [*SOME, *TABLES], "ensure_weight_tying": True},
    "saved-head": {"modules_to_save": ["lm_head", "norm"]},
    "saved-embedding": {"modules_to_save": ["embed_tokens", "mlp"]},
    "saved-tables": {"modules_to_save": TABLES},
    "saved-tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "saved-head-tied": {"modules_to_save": ["lm_head"], "ensure_weight_tying": True},
    "head-tied": {"target_modules": ["lm_head", "q_proj"], "ensure_weight_tying": True},
    "tokens": {"trainable_token_indices": [int(TOKENS[0, 1]), 3]},
    "tokens-by-table": {"trainable_token_indices": {"embed_tokens": [int(TOKENS[0, 1])], "lm_head": [5, 6]}},
    "tokens-of-head": {"trainable_token_indices": {"lm_head": [5, 6]}},
    "tokens-of-both": {"trainable_token_indices": {"embed_tokens": [57], "lm_head": [57]}},
    **{start: {"init_lora_weights": start} for start in ("gaussian", "orthogonal", "mica", "nora")},
}
QUICK = [("patterns", TIED), ("biases", UNTIED), ("saved-embedding", TIED), ("tokens", TIED)]


@pytest.mark.parametrize(
    ("option", "case"),
    [
        (option, case) if (option, case) in QUICK else slow(option, case)
        for option in OPTIONS
        for case in (TIED, UNTIED)
    ],
)
def test_options(option, case, tmp_path):
    theirs = trained(saved_base(case, tmp_path), tmp_path, **OPTIONS[option])
    model = load(tmp_path / "adapter")
    assert_same_logits(theirs, model)
    if case == TIED and option in ("patterns", "saved-tied", "tokens"):
        assert model.config.tied


@pytest.mark.parametrize("case", [TIED, slow(UNTIED)])
@pytest.mark.parametrize(
    "option",
    by_default(["patterns", "embedding", "head", "saved-embedding", "saved-tables", "tokens"], "head"),
)
def test_an_adapter_with_added_tokens(option, case, tmp_path):
    base = saved_base(case, tmp_path)
    base.resize_token_embeddings(110, mean_resizing=False)
    theirs = trained(base, tmp_path, **OPTIONS[option])
    if case == UNTIED and option in ("embedding", "head"):  # PEFT then saves only the table that it adapts
        with pytest.raises(
            CheckpointError, match="trained with 110 tokens, where its base has 101, but lacks"
        ):
            load(tmp_path / "adapter")
    else:
        assert_same_logits(theirs, load(tmp_path / "adapter"), TOKENS + 20)


@pytest.mark.parametrize(
    ("case", "devices"),
    [("phi3", 2), slow("gpt2", 3), slow(UNTIED, 6), slow("gemma4-small", 2), slow("qwen3-moe-mixed", 2)],
)
def test_on_several_devices(case, devices, tmp_path):
    base = saved_base(case, tmp_path)
    options = {"target_modules": every_matrix(base)}
    if case == UNTIED:
        options = {"target_modules": "all-linear", "lora_bias": True}
    assert_same_logits(trained(base, tmp_path, **options), load(tmp_path / "adapter", devices=devices))


@pytest.mark.parametrize(
    ("case", "devices", "options"),
    [
        (TIED, 1, {}),
        slow("gpt2", 1, {"speculate": "lookup", "guess_cost": 0}),
        slow("phi3", 2, {}),
        slow("qwen3.5", 1, {}),
        slow("gemma4-small", 1, {"engine": "xla"}),
    ],
    ids=str,
)
def test_the_engine_rates_its_tokens_as_peft_does(case, devices, options, tmp_path):
    base = saved_base(case, tmp_path)
    theirs, prompt = trained(base, tmp_path, target_modules=every_matrix(base)), TOKENS[0].tolist()
    model = load(tmp_path / "adapter", devices=devices)
    ours = generate(
        model, prompt, max_tokens=12, stop_tokens=(), logprobs=0, temperature=1, seed=0, **options
    )
    with torch.no_grad():
        logits = theirs(torch.tensor([prompt + ours.tokens]), use_cache=False).logits
    expected = logits[0, len(prompt) - 1 : -1].log_softmax(-1)[range(12), ours.tokens]
    np.testing.assert_allclose([each.logprob for each in ours.logprobs], expected, atol=2e-4)


@pytest.mark.parametrize(
    ("case", "options", "cause"),
    [
        (TIED, {"use_dora": True}, "DoRA"),
        slow(TIED, {"init_lora_weights": "pissa"}, "init_lora_weights"),
        slow(TIED, {"alora_invocation_tokens": [3]}, "Activated LoRA"),
        slow("mixtral", {"target_modules": "all-linear"}, "target_parameters"),
        slow("lfm2", {"target_modules": r".*conv\.conv", "r": 48}, "unexpected: .*conv.conv.lora_A"),
    ],
    ids=str,
)
def test_what_is_not_followed_is_named(case, options, cause, tmp_path):
    trained(saved_base(case, tmp_path), tmp_path, **options)
    with pytest.raises(CheckpointError, match=cause):
        load(tmp_path / "adapter")


@pytest.mark.slow
def test_pissa_loads_once_peft_has_converted_it(tmp_path):
    config = peft.LoraConfig(r=4, target_modules=SOME, init_lora_weights="pissa", **PATTERNS)
    theirs = peft.get_peft_model(saved_base(TIED, tmp_path), config).eval()
    theirs.peft_config["default"].init_lora_weights = True
    theirs.save_pretrained(tmp_path / "first")
    theirs.peft_config["default"].init_lora_weights = "pissa"
    with torch.no_grad():
        for parameter in (each for each in theirs.parameters() if each.requires_grad):
            parameter.add_(0.1 * torch.randn_like(parameter))
    theirs.save_pretrained(
        tmp_path / "adapter", path_initial_model_for_weight_conversion=str(tmp_path / "first")
    )
    assert_same_logits(theirs, load(tmp_path / "adapter"))


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOLLM2, "openai-community/gpt2"])
def test_a_real_checkpoint_gives_pefts_greedy_text(name, tmp_path):
    plain = load_or_skip(name, "float32")
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    torch.manual_seed(0)
    theirs, prompt = (
        trained(base, tmp_path, 0.05, target_modules="all-linear"),
        plain.tokenizer.encode("Yesterday my neighbour told me"),
    )
    ours = generate(load(tmp_path / "adapter", "float32"), prompt, max_tokens=24).tokens
    expected = theirs.generate(input_ids=torch.tensor([prompt]), max_new_tokens=24, do_sample=False)
    assert ours == expected[0, len(prompt) :].tolist()
    assert ours != generate(plain, prompt, max_tokens=24).tokens
