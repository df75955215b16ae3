"""gpt-oss: attention with sinks, in alternating windows, and experts with biases and a clamped SwiGLU."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ..caches import LayerCache
from ..cuts import split_parameter
from ..decoder import Config
from ..experts import MOST_EXPERTS, Experts, Project, Router, Routing
from ..layers import Bare, Factory
from ..layers.attention import Span
from ..layers.rope_settings import with_usual_rope
from ..loading.views import transposed_experts
from ..settings import Settings, is_unlimited
from .llama import Attention, Llama, LlamaConfig, LlamaLayer, extend, read_llama_config

_GATES, _UPS = slice(0, None, 2), slice(1, None, 2)


@dataclass(frozen=True, kw_only=True)
class GptOssConfig(LlamaConfig):
    swiglu_alpha: float
    swiglu_limit: float


class SinkAttention(Attention):
    def __init__(self, config: LlamaConfig, make: Factory) -> None:
        super().__init__(config, make)
        self.sinks = split_parameter(
            Bare(jnp.zeros(config.heads, make.dtype)), make.cut("outputs", config.query_part(1))
        )

    def __call__(self, x: jax.Array, span: Span, cache: LayerCache) -> tuple[jax.Array, LayerCache]:
        scale, sinks = self.config.score_scale, self.sinks[...]
        mixed, cache = self.attend(*self.project(x, span), span, cache, scale, sinks=sinks)
        return self.o_proj(mixed), cache


class ClampedExperts(Experts):
    def __init__(self, config: GptOssConfig, routing: Routing, make: Factory) -> None:
        super().__init__(routing, config.width, config.activation, make)
        self.alpha, self.limit = config.swiglu_alpha, config.swiglu_limit
        pairs = Bare(jnp.zeros((routing.experts, 2 * routing.width), make.dtype))
        self.gate_up_proj_bias = split_parameter(pairs, make.cut("outputs", routing.hidden._replace(size=2)))
        self.down_proj_bias = Bare(jnp.zeros((routing.experts, config.width), make.dtype))

    def compute(self, project: Project, x: jax.Array) -> jax.Array:
        biases = self.gate_up_proj_bias[...]
        gate = jnp.minimum(project(self.gate_proj, x, biases[:, _GATES]), self.limit)
        up = jnp.clip(project(self.up_proj, x, biases[:, _UPS]), -self.limit, self.limit)
        hidden = gate * jax.nn.sigmoid(gate * self.alpha) * (up + 1)
        return project(self.down_proj, hidden, self.down_proj_bias[...])


class GptOssMixture(nnx.Module):
    def __init__(self, config: GptOssConfig, make: Factory, depth: int) -> None:
        assert config.routing is not None
        self.routing = config.routing
        self.router = Router((self.routing.experts, config.width), make.dtype, bias=True)
        self.experts = ClampedExperts(config, self.routing, make)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.experts.mix(x, *self.routing.choose(self.router.logits(x)))


class GptOssLayer(LlamaLayer):
    attention_class = SinkAttention
    make_mlp = GptOssMixture


class GptOss(Llama):
    model_types = ("gpt_oss",)
    is_shardable = True
    layer_class = GptOssLayer

    @classmethod
    def arrange(cls, stored: dict[str, Any], config: Config) -> dict[str, Any]:
        return transposed_experts(stored, _GATES, _UPS)

    @classmethod
    def read_config(cls, settings: Settings) -> GptOssConfig:
        settings = with_usual_rope(settings, _YARN).renamed(num_local_experts="num_experts").over(**_DEFAULTS)
        config = read_llama_config(settings, lambda layer: layer % 2 == 0)
        experts = settings.integer("num_local_experts", most=MOST_EXPERTS)
        chosen = settings.integer("num_experts_per_tok", most=experts)
        limit = settings.values.get("swiglu_limit")
        return extend(
            config,
            GptOssConfig,
            routing=Routing(experts, chosen, config.mlp_width, normalised=True),
            swiglu_alpha=settings.number("swiglu_alpha", 1.702),
            swiglu_limit=math.inf if is_unlimited(limit) else settings.number("swiglu_limit", 7),
        )


# What transformers assumes for a key that config.json leaves out.
_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}
_DEFAULTS: dict[str, Any] = {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "attention_bias": True,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
}
