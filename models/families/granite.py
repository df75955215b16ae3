"""Granite: Llama with constant factors on its embedding, scores, residuals and logits."""

from __future__ import annotations

from dataclasses import dataclass, replace

import jax
from flax import nnx

from ..caches import LayerCache
from ..layers import Factory, gate_halves, scaled
from ..layers.attention import LayerKind, Span
from ..settings import Settings
from .llama import Attention, GatedMLP, Llama, LlamaConfig, extend, read_uniform_config


@dataclass(frozen=True, kw_only=True)
class GraniteConfig(LlamaConfig):
    embedding_multiplier: float
    residual_multiplier: float
    logits_scaling: float
    has_shared_mlp: bool = False


class SharedMLP(nnx.Module):
    """Granite 4's, which would stand beside its experts."""

    def __init__(self, config: LlamaConfig, make: Factory) -> None:
        self.activation = config.activation
        self.input_linear = make.column_parallel(config.width, config.mlp_part(), config.mlp_part())
        self.output_linear = make.row_parallel(config.mlp_part(), config.width)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.output_linear(gate_halves(self.activation, self.input_linear(x)))


class GraniteLayer(nnx.Module):
    def __init__(self, config: GraniteConfig, make: Factory, depth: int) -> None:
        self.multiplier = config.residual_multiplier
        self.input_layernorm = config.norm(config.width, make)
        self.self_attn = Attention(config, make)
        self.post_attention_layernorm = config.norm(config.width, make)
        self.mlp = None if config.has_shared_mlp else GatedMLP(config, make)
        self.shared_mlp = SharedMLP(config, make) if config.has_shared_mlp else None

    def __call__(self, x: jax.Array, span: Span, cache: LayerCache) -> tuple[jax.Array, LayerCache]:
        attended, cache = self.self_attn(self.input_layernorm(x), span, cache)
        x = x + scaled(attended, self.multiplier)
        mlp = self.mlp or self.shared_mlp
        assert mlp is not None
        return x + scaled(mlp(self.post_attention_layernorm(x)), self.multiplier), cache


class Granite(Llama):
    model_types = ("granite",)
    is_shardable = True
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
            read_uniform_config(settings),
            GraniteConfig,
            mlp_bias=settings.flag("mlp_bias"),
            score_scale=settings.number("attention_multiplier", 1),
            embedding_multiplier=settings.number("embedding_multiplier", 1),
            residual_multiplier=settings.number("residual_multiplier", 1),
            logits_scaling=settings.number("logits_scaling", 1),
        )


class Granite4(Granite):
    """Those of Granite 4 that have neither Mamba layers nor experts."""

    model_types = ("granitemoehybrid",)
    is_shardable = True

    @classmethod
    def read_config(cls, settings: Settings) -> GraniteConfig:
        settings = settings.renamed(layer_types="layers_block_type")
        types = settings.values.get("layer_types")
        if not isinstance(types, list) or any(name not in ("attention", "full_attention") for name in types):
            settings.refuse("layer_types", "all attention, since Granite's Mamba layers are not supported")
        if settings.integer("num_local_experts", 8, least=0):
            settings.refuse("num_local_experts", "0, since Granite's experts are not supported")
        config = super().read_config(settings.changed(layer_types=None))
        if settings.values.get("position_embedding_type") != "rope":
            config = replace(config, layers=(LayerKind(),) * len(config.layers))
        return replace(
            config, has_shared_mlp=True, mlp_width=settings.integer("shared_intermediate_size", 1024)
        )
