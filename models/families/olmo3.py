"""OLMo 3: Llama with its norms after attention and the MLP, and one over all heads' queries or keys."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from flax import nnx

from ..caches import LayerCache
from ..cuts import Part, split_parameter
from ..layers import Factory, RMSNorm
from ..layers.attention import Span
from ..layers.rope_settings import with_unscaled_windows
from ..parallel import AXIS
from ..settings import Settings
from .llama import Attention, GatedMLP, Llama, LlamaConfig, read_llama_config


class NormOverHeads(RMSNorm):
    """Each device has some of the heads, so they pool their means."""

    def __init__(self, heads: Part, config: LlamaConfig, make: Factory) -> None:
        super().__init__(heads.length, config.epsilon, make, config.norm_offset)
        self.scale, self.devices = split_parameter(self.scale, make.cut("outputs", heads)), make.devices

    def unit(self, x: jax.Array) -> jax.Array:
        if self.devices == 1:
            return super().unit(x)
        wide = x.astype(jnp.float32)
        return wide * jax.lax.rsqrt(
            jax.lax.pmean(jnp.mean(wide * wide, -1, keepdims=True), AXIS) + self.epsilon
        )


class OlmoAttention(Attention):
    def __init__(self, config: LlamaConfig, make: Factory) -> None:
        super().__init__(config, make)
        self.q_norm = NormOverHeads(config.query_part(), config, make)
        self.k_norm = NormOverHeads(config.kv_part(), config, make)

    def project(self, x: jax.Array, span: Span) -> tuple[jax.Array, jax.Array, jax.Array]:
        q, k, v = self.q_norm(self.q_proj(x)), self.k_norm(self.k_proj(x)), self.v_proj(x)
        return self.config.by_head(q), self.config.by_head(k), self.config.by_head(v)


class OlmoLayer(nnx.Module):
    def __init__(self, config: LlamaConfig, make: Factory, depth: int) -> None:
        self.self_attn = OlmoAttention(config, make)
        self.post_attention_layernorm = config.norm(config.width, make)
        self.mlp = GatedMLP(config, make)
        self.post_feedforward_layernorm = config.norm(config.width, make)

    def __call__(self, x: jax.Array, span: Span, cache: LayerCache) -> tuple[jax.Array, LayerCache]:
        attended, cache = self.self_attn(x, span, cache)
        x = x + self.post_attention_layernorm(attended)
        return x + self.post_feedforward_layernorm(self.mlp(x)), cache


class Olmo3(Llama):
    model_types = ("olmo3",)
    is_shardable = True
    layer_class = OlmoLayer

    @classmethod
    def read_config(cls, settings: Settings) -> LlamaConfig:
        settings = settings.over(max_position_embeddings=2048, rms_norm_eps=1e-5, sliding_window=4096)
        if "rope_theta" in (single := settings.section("rope_parameters")):
            settings = settings.changed(rope_theta=single.number("rope_theta"))
        settings = with_unscaled_windows(settings.over(rope_theta=5e5))
        return read_llama_config(settings, lambda layer: layer % 4 != 3)
