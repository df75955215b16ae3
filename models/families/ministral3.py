"""Ministral 3: Mistral with queries that grow with the position. Also Mistral Small 3's text model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ..layers import scaled
from ..layers.attention import Span
from ..layers.rope_settings import read_rope, with_usual_rope
from ..settings import Settings
from .llama import Attention, Llama, LlamaConfig, LlamaLayer, extend, read_uniform_config, require_uniform


@dataclass(frozen=True, kw_only=True)
class MinistralConfig(LlamaConfig):
    query_growth: float = 0.0  # with the logarithm of the number of trained lengths begun
    trained: int = 1


class GrowingAttention(Attention):
    config: MinistralConfig

    def project(self, x: jax.Array, span: Span) -> tuple[jax.Array, jax.Array, jax.Array]:
        q, k, v = super().project(x, span)
        if self.config.query_growth:
            lengths = (span.positions // self.config.trained).astype(jnp.float32)
            q = scaled(q, 1 + self.config.query_growth * jnp.log1p(lengths)[:, :, None, None])
        return q, k, v


class MinistralLayer(LlamaLayer):
    attention_class = GrowingAttention


class Ministral3(Llama):
    model_types = ("ministral3", "mistral3")
    is_shardable = True
    layer_class = MinistralLayer

    @classmethod
    def read_config(cls, settings: Settings) -> MinistralConfig:
        usual = "mistral" if settings.values["model_type"] == "mistral3" else "ministral3"
        settings = settings.text_model().over(model_type=usual)
        if settings.choice("model_type", ("ministral3", "mistral")) == "mistral":
            # transformers obeys a lone Mistral's layer_types, and ignores a text model's.
            config = Llama.read_config(settings.changed(layer_types=None))
            require_uniform(settings, config.layers[0].window is not None)
            return extend(config, MinistralConfig)
        settings = with_usual_rope(settings, _YARN).over(**_DEFAULTS)
        rope = read_rope(settings, "full_attention")
        return extend(
            read_uniform_config(settings, "sliding_window" in settings),
            MinistralConfig,
            query_growth=rope.number(_GROWTH) if rope.values.get(_GROWTH) else 0.0,
            trained=rope.integer("original_max_position_embeddings"),
        )


_GROWTH = "llama_4_scaling_beta"
# What transformers assumes for a key that config.json leaves out.
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16_384,
    "attention_factor": 1,
    _GROWTH: 0.1,
}
_DEFAULTS: dict[str, Any] = {
    "max_position_embeddings": 262_144,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
}
