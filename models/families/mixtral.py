"""Mixtral and Qwen3-MoE: Mistral and Qwen3 with experts in place of the MLP."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..experts import MOST_EXPERTS, Routing
from ..settings import Settings
from .llama import Llama, LlamaConfig, read_uniform_config


class Mixtral(Llama):
    model_types = ("mixtral",)
    is_shardable = True

    @classmethod
    def read_config(cls, settings: Settings) -> LlamaConfig:
        settings = settings.renamed(num_local_experts="num_experts").over(**_MIXTRAL)
        config = read_uniform_config(settings, "sliding_window" in settings)
        experts = settings.integer("num_local_experts", most=MOST_EXPERTS)
        chosen = settings.integer("num_experts_per_tok", most=experts)
        return replace(config, routing=Routing(experts, chosen, config.mlp_width, normalised=True))


class Qwen3Moe(Llama):
    model_types = ("qwen3_moe",)
    is_shardable = True

    @classmethod
    def read_config(cls, settings: Settings) -> LlamaConfig:
        # transformers 5 writes the count under Mixtral's key.
        settings = settings.renamed(num_experts="num_local_experts").over(**_QWEN3)
        windowed = settings.flag("use_sliding_window") and "sliding_window" in settings
        config = read_uniform_config(settings, windowed)
        experts = settings.integer("num_experts", most=MOST_EXPERTS)
        period, listed = settings.integer("decoder_sparse_step", 1), settings.integers("mlp_only_layers")
        routing = Routing(
            experts,
            settings.integer("num_experts_per_tok", most=experts),
            settings.integer("moe_intermediate_size"),
            settings.flag("norm_topk_prob"),
            frozenset(n for n in range(len(config.layers)) if n in listed or (n + 1) % period),
        )
        return replace(config, qk_norm=True, routing=routing)


# What transformers assumes for a key that config.json leaves out.
_MIXTRAL: dict[str, Any] = {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
_QWEN3: dict[str, Any] = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
