"""Phi-3 and Phi-4: Llama with fused matrices, and a rotary embedding that may turn only part of a head."""

from __future__ import annotations

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx

from ..caches import LayerCache
from ..layers import Factory, gate_halves
from ..layers.attention import Span
from ..layers.kv_scales import ScaledAttention
from ..settings import Settings
from .llama import Llama, LlamaConfig, LlamaLayer, read_uniform_config


class FusedAttention(ScaledAttention):
    def __init__(self, config: LlamaConfig, make: Factory) -> None:
        self.config, self.heads = config, config.heads // make.devices
        self.qkv_proj = make.column_parallel(
            config.width, config.query_part(), config.kv_part(), config.kv_part()
        )
        self.o_proj = make.row_parallel(config.query_part(), config.width)

    def __call__(self, x: jax.Array, span: Span, cache: LayerCache) -> tuple[jax.Array, LayerCache]:
        config = self.config
        heads = config.by_head(self.qkv_proj(x))
        q, k, v = jnp.split(heads, [self.heads, (self.heads + heads.shape[2]) // 2], axis=2)
        mixed, cache = self.attend(q, k, v, span, cache, config.score_scale)
        return self.o_proj(mixed), cache


class FusedMLP(nnx.Module):
    def __init__(self, config: LlamaConfig, make: Factory, depth: int) -> None:
        self.activation = config.activation
        self.gate_up_proj = make.column_parallel(config.width, config.mlp_part(), config.mlp_part())
        self.down_proj = make.row_parallel(config.mlp_part(), config.width)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(gate_halves(self.activation, self.gate_up_proj(x)))


class Phi3Layer(LlamaLayer):
    attention_class = FusedAttention
    make_mlp = FusedMLP


class Phi3(Llama):
    model_types = ("phi3",)
    is_shardable = True
    layer_class = Phi3Layer

    @classmethod
    def read_config(cls, settings: Settings) -> LlamaConfig:
        settings = settings.over(
            max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
        )
        config = read_uniform_config(settings, "sliding_window" in settings, partial_rotary=True)
        # Those with a long context declare a window that is longer still.
        if (window := config.layers[0].window) and window >= config.context:
            config = replace(config, layers=tuple(replace(kind, window=None) for kind in config.layers))
        return config
