"""A config with a key null, absent or given twice gives transformers' model, or is refused by that key."""

import copy
import json
import re

import jax
import numpy as np
import pytest
import test_hybrids_against_transformers as hybrids
from test_against_transformers import CASES, MULTIMODAL, QWEN_VISION, randomised, torch, transformers

from jax_mpk.models import CheckpointError, load
from jax_mpk.models.families import read_architecture
from jax_mpk.models.settings import Settings

MODELS = CASES | hybrids.CASES | {f"{name}-whole": case for name, case in MULTIMODAL.items()}
MODELS["qwen3.5-whole"] = ("qwen3_5", hybrids.QWEN, QWEN_VISION, {})
TOKENS = np.random.default_rng(0).integers(0, 90, (1, 20), np.int32)
ABSENT = ...
SIZES = ("head_dim", "hidden_size_per_layer_input", "num_key_value_heads")
# Without the first, it is the second that does not fit.
DEPENDENTS = {"rope_type": "partial_rotary_factor", "topk_group": "num_experts_per_tok"}
# Other values for keys that have a second place or a second name, or that only other families have.
ADDED = {
    "rope_theta": 300.0,
    "rope_local_base_freq": 200.0,
    "rope_scaling": {},
    "original_max_position_embeddings": 16,
    "partial_rotary_factor": 0.5,
    "num_attention_heads": 2,
    "max_position_embeddings": 48,
    "num_experts": 6,
    "num_local_experts": 6,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 3,
    "use_sliding_window": True,
    "rms_norm_eps": 0.1,
    "is_causal": False,
    "text_config": {"rms_norm_eps": 0.1},
}


def changed(config, path, value):
    config = inner = copy.deepcopy(config)
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = value
    if value is ABSENT:
        del inner[path[-1]]
    return config


def edits(config, path=()):
    """Each is a path and a value. Token ids, and what only training reads, make no other model."""
    for key, value in config.items():
        if not key.endswith(("_id", "_index", "dropout", "pdrop", "_version")) and key != "vision_config":
            yield from (((*path, key), each) for each in (None, ABSENT) if each is not value)
            if isinstance(value, dict) and key.endswith(
                ("text_config", "parameters", "scaling", "attention")
            ):
                yield from edits(value, (*path, key))
    if path in ((), ("text_config",)):
        for key in ADDED.keys() - config.keys():
            yield from (((*path, key), value) for value in (None, ADDED[key]))


def as_transformers_4_wrote_it(config):
    config = copy.deepcopy(config)
    text = config.get("text_config", config)
    if "rope_theta" in (text.get("rope_parameters") or {}):
        text["rope_scaling"] = text.pop("rope_parameters")
        text["rope_theta"] = text["rope_scaling"].pop("rope_theta")
    elif text["model_type"] in ("gemma3_text", "olmo3"):
        rope = text.pop("rope_parameters")
        text["rope_scaling"], text["rope_theta"] = (
            rope["full_attention"],
            rope["full_attention"].pop("rope_theta"),
        )
    return config


class Checkpoint:
    """One set of weights, under one config after another."""

    def __init__(self, name, folder):
        model_type, text, *rest = copy.deepcopy(MODELS[name])
        sizes = {"text_config": text, "vision_config": rest[0], **rest[1]} if rest else text
        self.auto = transformers.AutoModelForImageTextToText if rest else transformers.AutoModelForCausalLM
        model = randomised(self.auto, transformers.AutoConfig.for_model(model_type, **sizes))
        model.save_pretrained(folder)
        self.folder, self.known = folder, {}
        self.shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        self.saved = json.loads((folder / "config.json").read_text())

    def theirs(self, values):
        """None if transformers makes no model of these weights."""
        (self.folder / "config.json").write_text(json.dumps(values))
        try:
            config = transformers.AutoConfig.from_pretrained(self.folder)
            with torch.device("meta"):
                empty = self.auto.from_config(copy.deepcopy(config))
            if {key: tensor.shape for key, tensor in empty.state_dict().items()} != self.shapes:
                return None
            model, report = self.auto.from_pretrained(
                self.folder, attn_implementation="eager", output_loading_info=True
            )
            with torch.no_grad():
                logits = model(torch.tensor(TOKENS).long(), use_cache=False, return_dict=True).logits
        except Exception:
            return None
        return None if report["missing_keys"] else logits.numpy()

    def ours(self, values):
        """The logits, or the refusal."""
        (self.folder / "config.json").write_text(json.dumps(values))
        try:
            config = read_architecture(Settings(values))[1]
            if config not in self.known:
                model = load(self.folder)
                with jax.default_matmul_precision("highest"):
                    inputs = TOKENS, np.zeros(1, np.int32), model.empty_cache(1, TOKENS.size)
                    self.known[config] = jax.jit(type(model).__call__)(model, *inputs)[0]
        except CheckpointError as error:
            return str(error)
        return self.known[config]


def are_alike(ours, theirs):
    return not isinstance(theirs, str | None) and np.allclose(ours, theirs, atol=3e-4, rtol=1e-4)


def is_read_rightly(checkpoint, base, path, value):
    values, key = changed(base, path, value), path[-1]
    ours, theirs = checkpoint.ours(values), checkpoint.theirs(values)
    if isinstance(ours, str):
        return theirs is None or key in ours or DEPENDENTS.get(key, key) in ours
    if theirs is not None:
        return are_alike(ours, theirs)
    # Where transformers fails, a null may pass for a missing key, or for the size that the weights have.
    meant = base if key in SIZES else changed(base, path, ABSENT)
    return value is not None or are_alike(ours, checkpoint.ours(meant))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*head is tied")
@pytest.mark.parametrize("name", MODELS)
def test_each_key_null_absent_or_given_twice(name, tmp_path):
    checkpoint = Checkpoint(name, tmp_path)
    new, old = checkpoint.saved, as_transformers_4_wrote_it(checkpoint.saved)
    cases = [(new, *edit) for edit in edits(new)]
    cases += [(old, *edit) for edit in edits(old) if re.search("rope|rotary|position", str(edit[0]))]
    assert all(are_alike(checkpoint.ours(base), checkpoint.theirs(base)) for base in (new, old))
    assert [case[1:] for case in cases if not is_read_rightly(checkpoint, *case)] == []
