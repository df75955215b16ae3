"""What the configs of families with recurrent layers have in common."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ..decoder import MAX_LAYERS
from ..layers.attention import LayerKind
from ..settings import Settings
from .llama import LlamaConfig, read_llama_config

PREDICTOR_TENSORS = r"(^|\.)mtp\."  # layers that guess later tokens


def read_hybrid_config(
    settings: Settings, others: Mapping[str, LayerKind], partial_rotary: bool = False
) -> LlamaConfig:
    """Reads Llama's keys, where layer_types names full_attention and some other kinds of layer."""
    config = read_llama_config(settings.changed(layer_types=None), lambda layer: False, partial_rotary)
    kinds, types = {"full_attention": config.layers[0], **others}, settings.values["layer_types"]
    names = list(kinds)
    if not isinstance(types, list) or len(types) != len(config.layers) or any(x not in names for x in types):
        settings.refuse("layer_types", f"a list of {len(config.layers)}, each {' or '.join(names)}")
    return replace(config, layers=tuple(kinds[name] for name in types))


def with_layer_types(settings: Settings, attends: range | tuple[int, ...], other: str) -> Settings:
    """For a config that only says which layers attend."""
    if "layer_types" in settings:
        return settings
    depths = range(settings.integer("num_hidden_layers", most=MAX_LAYERS))
    types = ["full_attention" if depth in attends else other for depth in depths]
    return settings.changed(layer_types=types)
