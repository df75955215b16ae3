"""The text models of Qwen3-VL. In text their three rotary axes share one position, as in Qwen3."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..decoder import Config
from ..loading.views import transposed_experts
from ..settings import Settings
from .llama import Llama, LlamaConfig, read_uniform_config
from .mixtral import Qwen3Moe

# What transformers assumes for a key that config.json leaves out.
_DEFAULTS: dict[str, Any] = {"max_position_embeddings": 128_000, "rope_theta": 5e5}
_EXPERTS: dict[str, Any] = {
    "num_key_value_heads": 16,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
}


class Qwen3VL(Llama):
    model_types = ("qwen3_vl", "qwen3_vl_text")
    is_shardable = True

    @classmethod
    def read_config(cls, settings: Settings) -> LlamaConfig:
        settings = settings.text_model().over(head_dim=128, **_DEFAULTS)
        return replace(read_uniform_config(settings), qk_norm=True)


class Qwen3VLMoe(Llama):
    model_types = ("qwen3_vl_moe", "qwen3_vl_moe_text")
    is_shardable = True

    @classmethod
    def arrange(cls, stored: dict[str, Any], config: Config) -> dict[str, Any]:
        """The published stacks are [experts, in, out]. transformers 5 saves some as [experts, out, in]."""
        assert config.routing is not None
        experts, hidden, width = config.routing.experts, config.routing.width, config.width
        shapes = {key.rpartition(".")[2]: tensor.shape for key, tensor in stored.items()}
        published = {"gate_up_proj": (experts, width, 2 * hidden), "down_proj": (experts, hidden, width)}
        if published.items() <= shapes.items():
            return transposed_experts(stored, slice(hidden), slice(hidden, None))
        return stored

    @classmethod
    def read_config(cls, settings: Settings) -> LlamaConfig:
        text = settings.text_model().over(**_DEFAULTS | _EXPERTS)
        return Qwen3Moe.read_config(text.changed(norm_topk_prob=True, use_sliding_window=False))
