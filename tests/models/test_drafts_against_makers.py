"""Each draft gives what its makers' PyTorch code gives, over several rounds. `make test-slow` runs these."""

import numpy as np
import pytest
from support.drafting import ANCHORS, TEXT, block_rounds, chain_rounds
from tiny_drafts import (
    BLOCK,
    LAYERS,
    LAYOUTS,
    ONE_LAYER,
    WINDOWS,
    draft_tensors,
    write_draft,
    write_qwen35,
    write_target,
)

from jax_mpk import train_draft
from jax_mpk.models import load, load_mtp

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
REASON = "the comparison needs the makers' packages: see draft-makers in the Makefile"
dflash = pytest.importorskip("dflash.model", reason=REASON)
speculators = pytest.importorskip("speculators", reason=REASON)
torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
TOKENS = torch.tensor(TEXT).long()


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs.detach(), atol=1e-4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("target"))


def their_target(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return model, model(TOKENS, output_hidden_states=True).hidden_states


def their_layer_outputs(folder):
    """As vLLM gives them to speculators: the last too comes before the final norm."""
    (model, states), last = their_target(folder), []
    model.model.norm.register_forward_pre_hook(lambda module, inputs: last.extend(inputs))
    model(TOKENS)
    return *states[:-1], *last


SOURCES = LAYOUTS["z-lab-dflash"]["dflash_config"]
SCALES = {"input_embedding_scale": 3.0, "output_multiplier": 0.7, "final_logit_softcapping": 2.0}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        WINDOWS,
        WINDOWS | {"is_causal": False},
        {"is_causal": True},
        {"dflash_config": SOURCES | SCALES},
        {"dflash_config": {"mask_token_id": 7}},
    ],
    ids=["plain", "windows", "windows both ways", "causal", "scales", "default taps"],
)
def test_z_labs_dflash(folder, tmp_path, changes):
    tensors = draft_tensors("z-lab-dflash", LAYOUTS["z-lab-dflash"])
    if "target_layer_ids" not in changes.get("dflash_config", SOURCES):
        tensors["fc.weight"] = tensors["fc.weight"][:, :128].copy()
    write_draft(tmp_path, "z-lab-dflash", tensors, **changes)
    theirs, (target, states) = dflash.DFlashDraftModel.from_pretrained(tmp_path), their_target(folder)
    tapped = dflash.extract_context_feature(states, theirs.target_layer_ids)
    cache, first = dflash._make_cache(theirs.config), 0
    for anchor, (logits, _) in zip(ANCHORS, block_rounds(load(tmp_path), load(folder)), strict=True):
        block = torch.tensor([[TEXT[0, anchor], *[theirs.mask_token_id] * (BLOCK - 1)]])
        scale = dflash._draft_value(theirs.config, "input_embedding_scale", 1.0)
        hidden = theirs(
            position_ids=torch.arange(first, anchor + BLOCK)[None],
            noise_embedding=dflash._raw_input_embeddings(target, block, scale),
            target_hidden=tapped[:, first:anchor],
            past_key_values=cache,
        )
        dflash._crop_to(cache, first := anchor)
        assert_close(logits, theirs.compute_logits(hidden[0, 1:], target.lm_head))


def write_for(folder, out, layout, **changes):
    """speculators reads a block draft's embedding from the verifier that the config names."""
    config = LAYOUTS[layout] | changes
    verifier = {"name_or_path": str(folder), "architectures": ["LlamaForCausalLM"]}
    config["speculators_config"] = config["speculators_config"] | {"verifier": verifier}
    tensors = draft_tensors(layout, config)
    if "eagle3" not in layout:
        del tensors["embed_tokens.weight"]
    return write_draft(out, layout, tensors, **config)


def opened(folder):
    config = speculators.SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    return speculators.SpeculatorModel.from_pretrained(folder, config=config, dtype=torch.float32)


def assert_blocks_match(folder, out, monkeypatch):
    """Their pass for training takes all the anchors at once, and gives its results to `compute_metrics`."""
    ours, theirs, states, given = load(out, "float32"), opened(out), their_layer_outputs(folder), []
    metrics = f"{type(theirs).__module__}.compute_metrics"
    monkeypatch.setattr(metrics, lambda *args, **_: given.extend(args) or (None, None))
    is_anchor = torch.isin(torch.arange(TOKENS.shape[1]), torch.tensor(ANCHORS))[None]
    tapped = torch.cat([states[layer] for layer in theirs.target_layer_ids], -1)
    theirs(tapped, TOKENS, is_anchor, states[-1], 0 * TOKENS, max_anchors=len(ANCHORS))
    for at, (logits, confidence) in enumerate(block_rounds(ours, load(folder))):
        slots = slice((at + 1) * theirs.block_size - ours.depth, (at + 1) * theirs.block_size)
        assert_close(logits, given[0][0, slots])
        assert (confidence is None) == (getattr(theirs, "confidence_head", None) is None)
        if confidence is not None:
            assert_close(confidence, given[2][0, slots].sigmoid())
    if theirs.t2d is not None:
        assert ours.token_ids(np.arange(len(theirs.d2t))).tolist() == theirs.t2d.nonzero()[:, 0].tolist()


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        ("speculators-dflash", {}),
        ("speculators-dflash", {"draft_vocab_size": 259, "transformer_layer_config": LAYERS | WINDOWS}),
        ("speculators-dspark", {}),
        ("speculators-dspark", {"sample_from_anchor": False}),
        ("speculators-dspark", {"transformer_layer_config": LAYERS | {"model_type": "llama"}}),
        (
            "speculators-dspark",
            {"transformer_layer_config": LAYERS | WINDOWS, "sliding_window_non_causal": True},
        ),
    ],
)
def test_speculators_block_drafts(folder, tmp_path, monkeypatch, layout, changes):
    assert_blocks_match(folder, write_for(folder, tmp_path, layout, **changes), monkeypatch)


def test_speculators_opens_a_trained_draft(folder, tmp_path, monkeypatch):
    sizes = {"layers": 2, "max_texts": 8, "max_steps": 20}
    train_draft(load(folder), tmp_path, engine="xla", on_progress=None, **sizes)
    assert_blocks_match(folder, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"norm_before_residual": True, "norm_before_fc": True},
        {"fc_norm": True, "norm_output": True},
        {"transformer_layer_config": ONE_LAYER | {"model_type": "qwen3"}},
    ],
)
def test_eagle3(folder, tmp_path, changes):
    """Their pass for training makes step k from every position at once, and row i starts from position i."""
    theirs, steps = opened(write_for(folder, tmp_path, "speculators-eagle3", **changes)), []
    theirs.lm_head.register_forward_hook(lambda module, inputs, logits: steps.append(logits[0]))
    states = their_target(folder)[1]
    tapped = torch.cat([states[layer][:, :-1] for layer in theirs.target_layer_ids], -1)
    theirs(tapped, TOKENS[:, 1:], 0 * TOKENS[:, 1:], ttt_steps=3)
    for anchor, logits in zip(ANCHORS, chain_rounds(load(tmp_path), load(folder)), strict=True):
        assert_close(logits, torch.stack(steps)[:, anchor - 1])


@pytest.mark.parametrize("has_experts", [False, True])
def test_qwen35s_mtp_head(tmp_path, has_experts):
    from safetensors.torch import load_file
    from speculators.convert.mtp.converter import MTPConverter
    from speculators.models.mtp.model_definitions import Qwen35MoeMTPLayer, Qwen35MTPLayer

    (target, states), ours = their_target(write_qwen35(tmp_path, has_experts=has_experts)), load(tmp_path)
    layer = (Qwen35MoeMTPLayer if has_experts else Qwen35MTPLayer)(target.config)
    stored = load_file(tmp_path / "model.safetensors")
    own = {MTPConverter._remap_key(key): value for key, value in stored.items() if key.startswith("mtp.")}
    own = MTPConverter._fuse_moe_experts(own)
    layer.load_state_dict({key.removeprefix("mtp_layers.0."): value for key, value in own.items()})
    for anchor, logits in zip(ANCHORS, chain_rounds(load_mtp(ours), ours), strict=True):
        features = states[-1][:, :anchor]
        for step in logits:
            count = features.shape[1]
            angles = target.model.rotary_emb(features, torch.arange(count).expand(3, 1, -1))
            mask = torch.full((count, count), -torch.inf).triu(1)[None, None]
            embedded = target.model.embed_tokens(TOKENS[:, 1 : count + 1])
            hidden = layer(features, embedded, mask, position_embeddings=angles)[:, -1:]
            assert_close(step, target.lm_head(hidden)[0, 0])
            features = torch.cat([features, hidden], 1)
