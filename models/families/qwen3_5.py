"""The text model of Qwen3.5, dense or with experts: gated delta nets, and gated attention in a few layers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ..caches import LayerCache, State
from ..decoder import MAX_LAYERS, Recurrent
from ..experts import MOST_EXPERTS, Mixture, Routing
from ..layers import ACTIVATIONS, Bare, Factory, RMSNorm
from ..layers.attention import Span
from ..layers.recurrence import ShortConvolution, gated_delta
from ..settings import Settings
from .hybrid import PREDICTOR_TENSORS, read_hybrid_config, with_layer_types
from .llama import Attention, GatedMLP, Llama, LlamaConfig, extend


@dataclass(frozen=True, kw_only=True)
class Qwen35Config(LlamaConfig):
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    taps: int


class GatedDeltaNet(nnx.Module):
    def __init__(self, config: Qwen35Config, make: Factory) -> None:
        self.config, heads = config, config.value_heads
        channels = 2 * config.key_heads * config.key_size + heads * config.value_size
        self.in_proj_qkv = make.linear(config.width, channels)
        self.in_proj_z = make.linear(config.width, heads * config.value_size)
        self.in_proj_b = make.linear(config.width, heads)
        self.in_proj_a = make.linear(config.width, heads)
        self.conv1d = ShortConvolution(channels, config.taps, make)
        self.A_log = Bare(jnp.zeros(heads, jnp.float32), typical=-2.0)
        self.dt_bias = Bare(jnp.zeros(heads, jnp.float32))
        self.norm = RMSNorm(config.value_size, config.epsilon, make)
        self.out_proj = make.linear(heads * config.value_size, config.width)

    def __call__(self, x: jax.Array, span: Span, state: LayerCache) -> tuple[jax.Array, State]:
        config, (inputs, memory) = self.config, state
        by_head, key_width = (*x.shape[:2], config.value_heads, -1), config.key_heads * config.key_size
        mixed, inputs = self.conv1d(self.in_proj_qkv(x), span, inputs)
        q, k, v = jnp.split(ACTIVATIONS[config.activation](mixed), [key_width, 2 * key_width], -1)
        q, k, v = self._unit_heads(q) * config.key_size**-0.5, self._unit_heads(k), v.reshape(by_head)
        log_decays = -jnp.exp(self.A_log[...]) * jax.nn.softplus(self.in_proj_a(x) + self.dt_bias[...])
        rates = jax.nn.sigmoid(self.in_proj_b(x).astype(jnp.float32))
        read, memory = gated_delta(q, k, v, log_decays, rates, span, memory)
        gated = self.norm(read) * jax.nn.silu(self.in_proj_z(x).reshape(by_head).astype(jnp.float32))
        return self.out_proj(gated.astype(x.dtype).reshape(*x.shape[:2], -1)), State(inputs, memory)

    def _unit_heads(self, x: jax.Array) -> jax.Array:
        """Queries or keys of length one, with a head for each head of values."""
        heads = x.reshape(*x.shape[:2], self.config.key_heads, -1)
        heads *= jax.lax.rsqrt((heads * heads).sum(-1, keepdims=True) + 1e-6)
        return jnp.repeat(heads, self.config.value_heads // self.config.key_heads, 2)


class GatedAttention(Attention):
    def __init__(self, config: Qwen35Config, make: Factory) -> None:
        super().__init__(config, make)
        self.q_proj = make.linear(config.width, 2 * config.heads * config.head_size, config.qkv_bias)

    def __call__(self, x: jax.Array, span: Span, cache: LayerCache) -> tuple[jax.Array, LayerCache]:
        config = self.config
        q, gate = jnp.split(self.q_proj(x).reshape(*x.shape[:2], config.heads, -1), 2, -1)
        k, v = config.by_head(self.k_proj(x)), config.by_head(self.v_proj(x))
        mixed, cache = self.attend(self.q_norm(q), self.k_norm(k), v, span, cache, config.score_scale)
        return self.o_proj(mixed * jax.nn.sigmoid(gate.reshape(mixed.shape))), cache


class MixtureWithSharedExpert(Mixture):
    def __init__(self, config: Qwen35Config, routing: Routing, make: Factory) -> None:
        super().__init__(routing, config.width, config.activation, make)
        self.shared_expert = GatedMLP(config, make)
        self.shared_expert_gate = make.linear(config.width, 1)

    def __call__(self, x: jax.Array) -> jax.Array:
        return super().__call__(x) + jax.nn.sigmoid(self.shared_expert_gate(x)) * self.shared_expert(x)


class Qwen35Layer(nnx.Module):
    def __init__(self, config: Qwen35Config, make: Factory, depth: int) -> None:
        self.is_recurrent, routing = isinstance(config.layers[depth], Recurrent), config.routing
        self.input_layernorm = config.norm(config.width, make)
        if self.is_recurrent:
            self.linear_attn = GatedDeltaNet(config, make)
        else:
            self.self_attn = GatedAttention(config, make)
        self.post_attention_layernorm = config.norm(config.width, make)
        self.mlp = MixtureWithSharedExpert(config, routing, make) if routing else GatedMLP(config, make)

    def __call__(self, x: jax.Array, span: Span, cache: LayerCache) -> tuple[jax.Array, LayerCache]:
        mixer = self.linear_attn if self.is_recurrent else self.self_attn
        mixed, cache = mixer(self.input_layernorm(x), span, cache)
        x = x + mixed
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class Qwen35(Llama):
    model_types = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
    layer_class = Qwen35Layer
    holds_out_in = True
    unused_tensors = f"{Llama.unused_tensors}|{PREDICTOR_TENSORS}"

    @classmethod
    def read_config(cls, settings: Settings) -> Qwen35Config:
        has_experts = "moe" in settings.values["model_type"]
        settings = settings.text_model().over(**_EXPERTS if has_experts else _DENSE)
        routing = None
        if has_experts:
            experts = settings.integer("num_experts", most=MOST_EXPERTS)
            chosen = settings.integer("num_experts_per_tok", most=experts)
            routing = Routing(experts, chosen, settings.integer("moe_intermediate_size"), normalised=True)

        names = ("num_key_heads", "key_head_dim", "num_value_heads", "value_head_dim")
        key_heads, key_size, heads, size = (settings.integer(f"linear_{name}") for name in names)
        if heads % key_heads:
            settings.refuse("linear_num_key_heads", f"a divisor of the {heads} heads of values")
        taps = settings.integer("linear_conv_kernel_dim", least=2, most=64)
        channels = 2 * key_heads * key_size + heads * size
        kind = Recurrent(inputs=(taps - 1, channels), memory=(heads, key_size, size))
        period = 1 if "layer_types" in settings else settings.integer("full_attention_interval", 4)
        settings = with_layer_types(settings, range(period - 1, MAX_LAYERS, period), "linear_attention")
        config = read_hybrid_config(settings, {"linear_attention": kind}, partial_rotary=True)
        if has_experts:
            config = replace(config, mlp_width=settings.integer("shared_expert_intermediate_size"))
        return extend(
            replace(config, qk_norm=True, norm_offset=1.0, routing=routing),
            Qwen35Config,
            key_heads=key_heads,
            key_size=key_size,
            value_heads=heads,
            value_size=size,
            taps=taps,
        )


# What transformers assumes for a key that config.json leaves out.
_DENSE: dict[str, Any] = {
    "max_position_embeddings": 32_768,
    "intermediate_size": 12_288,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
}
_EXPERTS = _DENSE | {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
