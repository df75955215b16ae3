"""Gemma 2, and the text model of Gemma 3: Llama with more norms, soft caps and alternating windows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax

from ..caches import LayerCache
from ..layers import ACTIVATIONS, Factory
from ..layers.attention import Span
from ..layers.rope_settings import read_rope, with_unscaled_windows
from ..settings import Settings
from .llama import Llama, LlamaConfig, LlamaLayer, read_llama_config


class GemmaLayer(LlamaLayer):
    def __init__(self, config: LlamaConfig, make: Factory, depth: int) -> None:
        super().__init__(config, make, depth)
        self.pre_feedforward_layernorm = config.norm(config.width, make)
        self.post_feedforward_layernorm = config.norm(config.width, make)

    def __call__(self, x: jax.Array, span: Span, cache: LayerCache) -> tuple[jax.Array, LayerCache]:
        attended, cache = self.self_attn(self.input_layernorm(x), span, cache)
        x = x + self.post_attention_layernorm(attended)
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x))), cache


class Gemma(Llama):
    model_types = ("gemma2", "gemma3_text", "gemma3")
    is_shardable = True
    layer_class = GemmaLayer

    def embed(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        return super().embed(tokens, positions) * self.config.width**0.5

    @classmethod
    def read_config(cls, settings: Settings) -> LlamaConfig:
        model_type = settings.values["model_type"]
        if model_type == "gemma3":
            settings = settings.over(text_config={}).text_model()
        if model_type == "gemma2":
            settings = settings.over(**_GEMMA2)
            config = read_llama_config(settings, lambda layer: layer % 2 == 0)
            config = replace(config, score_cap=settings.cap("attn_logit_softcapping"))
        else:
            settings = settings.over(**_GEMMA3)
            settings = with_unscaled_windows(settings, "rope_local_base_freq")
            period = 1 if "layer_types" in settings else settings.integer("sliding_window_pattern", 6)
            config = replace(
                read_llama_config(settings, lambda layer: (layer + 1) % period > 0), qk_norm=True
            )
            if read_rope(settings, "full_attention").values["rope_type"] == "linear":
                # Gemma 3 is published with this scaling, and with the length that it gives.
                config = replace(config, context=settings.length("max_position_embeddings"))
        if settings.flag("use_bidirectional_attention"):
            settings.refuse("use_bidirectional_attention", "false in a model that generates text")
        return replace(
            config,
            activation=settings.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"),
            score_scale=settings.number("query_pre_attn_scalar") ** -0.5,
            logit_cap=settings.cap("final_logit_softcapping"),
            norm_offset=1.0,
        )


# What transformers assumes for a key that config.json leaves out, as Gemma 3's do with most.
_SHARED: dict[str, Any] = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA2 = _SHARED | {
    "vocab_size": 256_000,
    "max_position_embeddings": 8192,
    "attn_logit_softcapping": 50,
    "final_logit_softcapping": 30,
}
_GEMMA3 = _SHARED | {
    "vocab_size": 262_208,
    "max_position_embeddings": 131_072,
    "rope_theta": 1_000_000,
    "rope_local_base_freq": 10_000,
}
