"""Granite: Llama with constant factors on its embedding, scores, residuals and logits."""

from __future__ import annotations

from dataclasses import dataclass

import jax

from ..attention import Span
from ..caches import LayerCache
from ..layers import Factory, scaled
from ..settings import Settings
from .llama import Llama, LlamaConfig, LlamaLayer, extend, read_llama_config


@dataclass(frozen=True, kw_only=True)
class GraniteConfig(LlamaConfig):
    embedding_multiplier: float
    residual_multiplier: float
    logits_scaling: float


class GraniteLayer(LlamaLayer):
    def __init__(self, config: GraniteConfig, make: Factory, depth: int) -> None:
        super().__init__(config, make, depth)
        self.multiplier = config.residual_multiplier

    def __call__(self, x: jax.Array, span: Span, cache: LayerCache) -> tuple[jax.Array, LayerCache]:
        attended, cache = self.self_attn(self.input_layernorm(x), span, cache)
        x = x + scaled(attended, self.multiplier)
        return x + scaled(self.mlp(self.post_attention_layernorm(x)), self.multiplier), cache


class Granite(Llama):
    model_types = ("granite",)
    layer_class = GraniteLayer
    config: GraniteConfig

    def embed(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        return scaled(super().embed(tokens, positions), self.config.embedding_multiplier)

    def logits(self, x: jax.Array) -> jax.Array:
        return scaled(super().logits(x), 1 / self.config.logits_scaling)

    @classmethod
    def read_config(cls, settings: Settings) -> GraniteConfig:
        settings = settings.over(max_position_embeddings=2048)
        return extend(
            read_llama_config(settings, lambda layer: False),
            GraniteConfig,
            mlp_bias=settings.flag("mlp_bias"),
            score_scale=settings.number("attention_multiplier", 1),
            embedding_multiplier=settings.number("embedding_multiplier", 1),
            residual_multiplier=settings.number("residual_multiplier", 1),
            logits_scaling=settings.number("logits_scaling", 1),
        )
