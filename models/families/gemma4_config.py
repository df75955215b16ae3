"""The dimensions of Gemma 4's text model."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ..experts import MOST_EXPERTS, Routing
from ..layers import ACTIVATIONS
from ..layers.rotary import read_rotary
from ..settings import Settings
from .llama import LlamaConfig, extend, read_llama_config

_HEAD_KEYS = ("num_key_value_heads", "head_dim")


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(LlamaConfig):
    kv_shapes: tuple[tuple[int, int], ...]  # for each layer, its heads of keys and their size
    keys_are_values: bool  # in the full layers, until their norms
    layer_input_width: int  # 0 where layers have no inputs of their own
    layer_input_vocabulary: int
    borrowers_mlp_width: int  # in the layers that read another's cache


def read_gemma4_config(settings: Settings) -> Gemma4Config:
    is_unified = settings.values["model_type"].startswith("gemma4_unified")
    settings = settings.text_model().over(**_DEFAULTS | (_UNIFIED if is_unified else {}))
    if "rope_parameters" not in settings:
        settings = settings.changed(rope_parameters=_ROPE)
    settings = settings.over(rope_theta=None)  # there is no usual base to fall back on
    if settings.values.get("use_bidirectional_attention") not in (None, False, "vision"):
        settings.refuse("use_bidirectional_attention", 'null or "vision" in a model that generates text')
    count = settings.integer("num_hidden_layers")
    # The last layer is always a full one.
    if isinstance(types := settings.values.get("layer_types"), list) and types:
        settings = settings.changed(layer_types=[*types[:-1], "full_attention"])
    config = read_llama_config(settings, lambda layer: (layer + 1) % 6 > 0 and layer < count - 1)

    kv_shapes = _kv_shapes(settings, config)
    kinds = {
        (kind, size): replace(
            kind, rotary=read_rotary(settings, size, "sliding_attention" if kind.window else "full_attention")
        )
        for kind, (_, size) in set(zip(config.layers, kv_shapes, strict=True))
    }
    own_inputs = "hidden_size_per_layer_input"
    layer_input_width = settings.integer(own_inputs, least=0) if own_inputs in settings else 0
    return extend(
        config,
        Gemma4Config,
        layers=tuple(kinds[kind, size] for kind, (_, size) in zip(config.layers, kv_shapes, strict=True)),
        activation=settings.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"),
        logit_cap=settings.cap("final_logit_softcapping"),
        routing=_routing(settings) if settings.flag("enable_moe_block") else None,
        cache_owners=_cache_owners(settings, config, kv_shapes),
        score_scale=1.0,
        kv_shapes=kv_shapes,
        keys_are_values=settings.flag("attention_k_eq_v"),
        layer_input_width=layer_input_width,
        layer_input_vocabulary=layer_input_width and settings.integer("vocab_size_per_layer_input", 262_144),
        borrowers_mlp_width=config.mlp_width * (2 if settings.flag("use_double_wide_mlp") else 1),
    )


def _kv_shapes(settings: Settings, config: LlamaConfig) -> tuple[tuple[int, int], ...]:
    """The published configs give the full layers' heads. Later releases of transformers list each layer's."""
    usual = config.kv_heads, config.head_size
    if "per_layer_config" in settings:
        listed, shapes = settings.section("per_layer_config"), [usual] * len(config.layers)
        for number in listed.values:
            own = listed.section(number)
            if not number.isdecimal() or int(number) >= len(shapes) or own.values.keys() - _HEAD_KEYS:
                settings.refuse("per_layer_config", f"a map from layers to their {' and '.join(_HEAD_KEYS)}")
            shapes[int(number)] = _kv_shape(own, *_HEAD_KEYS, config)
        return tuple(shapes)
    heads = "num_global_key_value_heads" if settings.flag("attention_k_eq_v") else "num_key_value_heads"
    full = _kv_shape(settings, heads, "global_head_dim", config)
    return tuple(usual if kind.window else full for kind in config.layers)


def _kv_shape(settings: Settings, heads_key: str, size_key: str, config: LlamaConfig) -> tuple[int, int]:
    heads, size = (
        settings.integer(heads_key, config.kv_heads),
        settings.integer(size_key, config.head_size, most=4096),
    )
    if config.heads % heads:
        settings.refuse(heads_key, f"a divisor of the {config.heads} attention heads")
    if size % 2:
        settings.refuse(size_key, "even")
    return heads, size


def _cache_owners(
    settings: Settings, config: LlamaConfig, kv_shapes: tuple[tuple[int, int], ...]
) -> tuple[int, ...]:
    """Each of the last layers reads the cache of the latest layer of its kind that has one."""
    kinds = list(zip(config.layers, kv_shapes, strict=True))
    owners = len(kinds) - settings.integer("num_kv_shared_layers", 0, least=0)
    if owners <= 0:  # in a model that was cut down to a few layers
        owners = len(kinds)
    latest = {kind: depth for depth, kind in enumerate(kinds[:owners])}
    if latest.keys() != set(kinds):
        settings.refuse("num_kv_shared_layers", "small enough to leave each kind of layer a cache")
    return (*range(owners), *(latest[kind] for kind in kinds[owners:]))


def _routing(settings: Settings) -> Routing:
    experts = settings.integer("num_experts", most=MOST_EXPERTS)
    chosen = settings.integer("top_k_experts", most=experts)
    return Routing(experts, chosen, settings.integer("moe_intermediate_size"), normalised=True)


# What transformers assumes for a key that config.json leaves out.
_DEFAULTS: dict[str, Any] = {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "tie_word_embeddings": True,
}
_UNIFIED = {"max_position_embeddings": 262_144, "sliding_window": 1024, "hidden_size_per_layer_input": 0}
_ROPE = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
