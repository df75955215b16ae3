"""LFM2: gated short convolutions, and attention in some layers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ..caches import LayerCache, State
from ..decoder import MAX_LAYERS, Config, Recurrent
from ..layers import Factory
from ..layers.attention import Span
from ..layers.kv_scales import ScaledAttention
from ..layers.recurrence import ShortConvolution
from ..settings import Settings
from .hybrid import read_hybrid_config, with_layer_types
from .llama import Llama, LlamaConfig, extend


@dataclass(frozen=True, kw_only=True)
class Lfm2Config(LlamaConfig):
    taps: int
    convolution_bias: bool


class GatedConvolution(nnx.Module):
    def __init__(self, config: Lfm2Config, make: Factory) -> None:
        width, bias = config.width, config.convolution_bias
        self.in_proj = make.linear(width, 3 * width, bias)
        self.conv = ShortConvolution(width, config.taps, make, bias)
        self.out_proj = make.linear(width, width, bias)

    def __call__(self, x: jax.Array, span: Span, state: LayerCache) -> tuple[jax.Array, State]:
        gate_in, gate_out, values = jnp.split(self.in_proj(x), 3, -1)
        mixed, inputs = self.conv(gate_in * values, span, state[0])
        return self.out_proj((gate_out * mixed).astype(x.dtype)), State(inputs)


class Lfm2Attention(ScaledAttention):
    def __init__(self, config: Lfm2Config, make: Factory) -> None:
        self.config, size = config, config.head_size
        self.q_proj = make.linear(config.width, config.heads * size)
        self.k_proj, self.v_proj = (make.linear(config.width, config.kv_heads * size) for _ in "kv")
        self.q_layernorm, self.k_layernorm = (config.norm(size, make) for _ in "qk")
        self.out_proj = make.linear(config.heads * size, config.width)

    def __call__(self, x: jax.Array, span: Span, cache: LayerCache) -> tuple[jax.Array, LayerCache]:
        q, k, v = (self.config.by_head(project(x)) for project in (self.q_proj, self.k_proj, self.v_proj))
        q, k = self.q_layernorm(q), self.k_layernorm(k)
        mixed, cache = self.attend(q, k, v, span, cache, self.config.score_scale)
        return self.out_proj(mixed), cache


class FeedForward(nnx.Module):
    def __init__(self, config: Lfm2Config, make: Factory) -> None:
        self.w1, self.w3 = (make.linear(config.width, config.mlp_width) for _ in range(2))
        self.w2 = make.linear(config.mlp_width, config.width)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.w2(jax.nn.silu(self.w1(x)) * self.w3(x))


class Lfm2Layer(nnx.Module):
    def __init__(self, config: Lfm2Config, make: Factory, depth: int) -> None:
        self.is_recurrent = isinstance(config.layers[depth], Recurrent)
        self.operator_norm = config.norm(config.width, make)
        if self.is_recurrent:
            self.conv = GatedConvolution(config, make)
        else:
            self.self_attn = Lfm2Attention(config, make)
        self.ffn_norm = config.norm(config.width, make)
        self.feed_forward = FeedForward(config, make)

    def __call__(self, x: jax.Array, span: Span, cache: LayerCache) -> tuple[jax.Array, LayerCache]:
        mixed, cache = (self.conv if self.is_recurrent else self.self_attn)(
            self.operator_norm(x), span, cache
        )
        x = x + mixed
        return x + self.feed_forward(self.ffn_norm(x)), cache


class Lfm2(Llama):
    model_types = ("lfm2",)
    layer_class = Lfm2Layer

    @classmethod
    def arrange(cls, stored: dict[str, Any], config: Config) -> dict[str, Any]:
        return {key.replace("embedding_norm.", "norm."): tensor for key, tensor in stored.items()}

    @classmethod
    def read_config(cls, settings: Settings) -> Lfm2Config:
        settings = settings.over(**_DEFAULTS)
        taps = settings.integer("conv_L_cache", least=2, most=64)
        kind = Recurrent(inputs=(taps - 1, settings.integer("hidden_size")))
        attends = settings.integers("full_attn_idxs") if "full_attn_idxs" in settings else range(MAX_LAYERS)
        config = read_hybrid_config(with_layer_types(settings, attends, "conv"), {"conv": kind})
        config = replace(
            config,
            mlp_width=_mlp_width(settings, settings.integer("block_ff_dim", config.mlp_width)),
            epsilon=settings.number("norm_eps", 1e-5),
            tied=settings.flag("tie_embedding", config.tied),
        )
        return extend(config, Lfm2Config, taps=taps, convolution_bias=settings.flag("conv_bias"))


def _mlp_width(settings: Settings, declared: int) -> int:
    if not settings.flag("block_auto_adjust_ff_dim", True):
        return declared
    width = 2 * declared // 3
    if "block_ffn_dim_multiplier" not in settings:
        return width
    width = int(settings.number("block_ffn_dim_multiplier") * width)
    return width + -width % settings.integer("block_multiple_of", 256)


# What transformers assumes for a key that config.json leaves out.
_DEFAULTS: dict[str, Any] = {
    "max_position_embeddings": 128_000,
    "intermediate_size": 12_288,
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
    "block_ffn_dim_multiplier": 1,
}
