"""Reads a draft's config.json, as z-lab and SpecForge, DeepSpec, or speculators write it."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from typing import Any

from ..decoder import MAX_LAYERS
from ..errors import CheckpointError
from ..families.llama import Llama, LlamaConfig, extend, read_llama_config
from ..families.model_settings import ModelSettings
from ..settings import Settings
from .base import Draft, DraftConfig
from .dflash import DFlash, DFlashConfig
from .eagle3 import Eagle3, Eagle3Config

_ARCHITECTURES = {
    "DFlashDraftModel": "dflash",
    "DSparkDraftModel": "dspark",
    "Qwen3DSparkModel": "dspark",
    "LlamaForCausalLMEagle3": "eagle3",
    "Eagle3LlamaForCausalLM": "eagle3",
    "LlamaForCausalLM": "eagle3",  # as its first makers have it, with a draft_vocab_size
}
_MOST_BLOCK = 64
# Variants that are not followed, each with the one value that changes nothing.
_FIXED: dict[str, Any] = {
    "add_swa_attention_sink_bias": False,
    "attention_value_scale": None,
    "confidence_head_bias": True,
    "confidence_head_input": "post_norm",
    "conv_kernel_size": None,
    "dspark_bonus_anchor": False,
    "is_neox_style": True,
    "markov_head_type": "vanilla",
    "parallel_drafting": False,
    "selector_rank": None,
    "use_aux_hidden_state": True,
    "use_swa": False,
}
# What else dflash_config and eagle_config may hold. New variants of these drafts add their keys there.
_FOLLOWED = {
    *("attention_mode", "block_size", "causal", "confidence_head_alpha", "confidence_head_with_markov"),
    *("eagle_aux_hidden_state_layer_ids", "enable_confidence_head", "fc_norm", "final_logit_softcapping"),
    *("input_embedding_scale", "markov_rank", "mask_token_id", "norm_before_fc", "norm_output"),
    *("num_target_layers", "output_multiplier", "projector_type", "sample_from_anchor", "target_layer_ids"),
}


def is_draft(settings: Settings) -> bool:
    marks = ("speculators_model_type", "dflash_config", "draft_vocab_size")
    names = str(settings.values.get("architectures"))
    return any(key in settings for key in marks) or bool(re.search("DFlash|DSpark|Eagle3", names))


def read_draft(settings: Settings) -> tuple[type[Draft], DraftConfig]:
    """The kind of draft and its dimensions. Its tensors say whether it has an embedding and a head."""
    is_speculators = "speculators_model_type" in settings
    if is_speculators:
        algorithm = settings.choice("speculators_model_type", ("dflash", "dspark", "eagle3"))
        layers = _read_layers(settings.section("transformer_layer_config").over(model_type="qwen3"))
    else:
        names = settings.values.get("architectures")
        name = str(names[0]) if isinstance(names, list) and names else None
        if name not in _ARCHITECTURES:
            settings.refuse("architectures", f"that of a supported draft: {', '.join(_ARCHITECTURES)}")
        algorithm, layers = _ARCHITECTURES[name], _read_layers(settings)
    settings = _flattened(settings)
    if settings.integer("target_hidden_size", layers.width) != layers.width:
        settings.refuse("target_hidden_size", f"the draft's own hidden_size, {layers.width}")

    rows = settings.integer("draft_vocab_size", layers.vocabulary, most=layers.vocabulary)
    verifier = settings.section("speculators_config").section("verifier").values.get("name_or_path")
    depth = (
        settings.integer("num_target_layers", most=MAX_LAYERS) if "num_target_layers" in settings else None
    )
    config = extend(
        replace(layers, tied=False, logit_cap=_logit_cap(settings)),
        DraftConfig,
        tapped_layers=None,
        draft_vocabulary=rows,
        has_head=rows < layers.vocabulary,
        logit_scale=settings.number("logit_scale", 1) * settings.number("output_multiplier", 1),
        target_layers=depth,
        target_name=verifier if isinstance(verifier, str) else None,
    )
    if algorithm == "eagle3":
        return Eagle3, _read_eagle3(settings, config)
    return DFlash, _read_dflash(settings, config, algorithm == "dspark", is_speculators)


def _read_layers(settings: Settings) -> LlamaConfig:
    settings = ModelSettings(settings.values, settings.source)
    if settings.choice("model_type", ("llama", "qwen3")) == "qwen3":
        return Llama.read_config(settings)
    config = read_llama_config(settings.over(max_position_embeddings=2048), lambda layer: False)
    return replace(config, mlp_bias=settings.flag("mlp_bias"))


def _flattened(settings: Settings) -> Settings:
    """With the keys of its sections at the top, once none asks for what is not followed."""
    for section in map(settings.section, ("eagle_config", "dflash_config")):
        if unknown := sorted(
            key for key in section.values.keys() - _FOLLOWED - set(_FIXED) if key in section
        ):
            raise CheckpointError(
                f"{section.source} has {', '.join(unknown)}, which may change the draft in a way that is "
                "not supported: remove what only concerns training, or use another draft."
            )
        settings = settings.changed(**section.values)
    for key, value in _FIXED.items():
        if key in settings and settings.values[key] != value:
            settings.refuse(key, f"{json.dumps(value)}, since no other is supported")
    settings.choice("attention_mode", ("gqa", "mha"), "gqa")
    settings.choice("projector_type", ("dspark",), "dspark")
    return settings


def _logit_cap(settings: Settings) -> float | None:
    return settings.cap("final_logit_softcapping") if settings.values.get("final_logit_softcapping") else None


def _taps(settings: Settings, key: str, first: int) -> tuple[int, ...]:
    """`first` is the number that this key gives to the first layer's output."""
    expected = f"a list of layers, each {first} or more"
    layers = settings.integers(key, expected)
    if not layers or min(layers) < first:
        settings.refuse(key, expected)
    return tuple(layer - first for layer in layers)


def _read_eagle3(settings: Settings, config: DraftConfig) -> Eagle3Config:
    if len(config.layers) != 1:
        settings.changed(num_hidden_layers=len(config.layers)).refuse("num_hidden_layers", "1 in EAGLE-3")
    key, flags = "eagle_aux_hidden_state_layer_ids", ("fc_norm", "norm_before_fc", "norm_before_residual")
    if key not in settings:
        settings.integer("num_aux_hidden_states", 3, least=3, most=3)
    return extend(
        config,
        Eagle3Config,
        tapped_layers=_taps(settings, key, 1) if key in settings else None,
        **{flag: settings.flag(flag) for flag in (*flags, "norm_output")},
    )


def _read_dflash(
    settings: Settings, config: DraftConfig, is_dspark: bool, is_speculators: bool
) -> DFlashConfig:
    is_dspark |= "projector_type" in settings
    kinds, windowed = frozenset(config.layers), frozenset(kind for kind in config.layers if kind.window)
    window = max((kind.window or 0 for kind in windowed), default=None)
    if is_speculators:
        settings = settings.over(block_size=8)
        if is_dspark:
            settings = settings.over(
                markov_rank=256, enable_confidence_head=True, confidence_head_with_markov=True
            )
        taps = _taps(settings, "aux_hidden_state_layer_ids", 1)
    elif "target_layer_ids" in settings or config.target_layers is None:
        taps = _taps(settings, "target_layer_ids", 0)
    else:
        taps = _spread_taps(config.target_layers, len(config.layers))

    anchor_predicts = settings.flag("sample_from_anchor", is_dspark)
    size = settings.integer("block_size", 16, least=2 - anchor_predicts, most=_MOST_BLOCK)
    if window and window < size:
        settings.changed(sliding_window=window).refuse("sliding_window", f"at least the block_size, {size}")
    causal = frozenset() if settings.flag("sliding_window_non_causal") else windowed
    for key in ("causal", "is_causal"):
        if key in settings:
            causal = kinds if settings.flag(key) else frozenset()
    if window and is_speculators:  # whose window ends at the anchor, so the last slot looks further back
        widened = {kind: replace(kind, window=kind.window and kind.window + size) for kind in kinds}
        config = replace(config, layers=tuple(widened[kind] for kind in config.layers))
        causal = frozenset(widened[kind] for kind in causal)

    rank = settings.integer("markov_rank", 0, least=0)
    has_confidence = settings.flag(
        "enable_confidence_head", bool(settings.values.get("confidence_head_alpha"))
    )
    confidence_inputs = config.width + rank * settings.flag("confidence_head_with_markov")
    return extend(
        config,
        DFlashConfig,
        qk_norm=True,
        tapped_layers=taps,
        block_size=size,
        mask_token=settings.integer("mask_token_id", least=0, most=config.vocabulary - 1),
        anchor_predicts=anchor_predicts,
        embedding_scale=settings.number("input_embedding_scale", 1),
        causal=causal,
        anchored_window=window if is_speculators else None,
        markov_rank=rank,
        confidence_inputs=confidence_inputs * has_confidence,
    )


def _spread_taps(target_layers: int, count: int) -> tuple[int, ...]:
    """z-lab's default: one for each of the draft's layers, evenly from layer 1 to the third last."""
    if count == 1:
        return (target_layers // 2,)
    return tuple(round(1 + step * (target_layers - 4) / (count - 1)) for step in range(count))
