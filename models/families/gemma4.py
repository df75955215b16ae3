"""The text model of Gemma 4.

Its full layers have wider heads than its windowed ones, and may project keys and values with one matrix.
The small models give each layer an embedding of its own, and their last layers read earlier layers' caches.
The mixture has experts beside each MLP.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from ..caches import LayerCache
from ..decoder import Config
from ..experts import Experts, Router, Routing
from ..layers import ACTIVATIONS, Bare, Factory, look_up, normalise, scaled
from ..layers.attention import Span, attend, attend_shared
from ..settings import Settings
from .gemma4_config import Gemma4Config, read_gemma4_config
from .llama import GatedMLP, Llama


class Stream(NamedTuple):
    """What passes from layer to layer."""

    hidden: jax.Array
    # The layers' own inputs, if they have any. Each takes the first and moves it to the end, so that no layer
    # needs to know its depth.
    inputs: tuple[jax.Array, ...] = ()


class Gemma4Attention(nnx.Module):
    def __init__(self, config: Gemma4Config, make: Factory, depth: int) -> None:
        kv_heads, size = config.kv_shapes[depth]
        self.head_size, self.epsilon, self.borrows = size, config.epsilon, config.cache_owners[depth] != depth
        queries, keys, bias = config.query_part(size), config.kv_part(kv_heads, size), config.qkv_bias
        self.q_proj = make.column_parallel(config.width, queries, bias=bias)
        self.q_norm = config.norm(size, make)
        self.o_proj = make.row_parallel(queries, config.width, config.out_bias)
        if not self.borrows:
            self.k_proj = make.column_parallel(config.width, keys, bias=bias)
            self.k_norm = config.norm(size, make)
            from_keys = config.keys_are_values and config.layers[depth].window is None
            self.v_proj = None if from_keys else make.column_parallel(config.width, keys, bias=bias)

    def __call__(self, x: jax.Array, span: Span, cache: LayerCache) -> tuple[jax.Array, LayerCache]:
        by_head = (*x.shape[:2], -1, self.head_size)
        q = self.q_norm(self.q_proj(x).reshape(by_head))
        if self.borrows:
            return self.o_proj(attend_shared(q, span, cache, 1.0)), cache
        k = self.k_proj(x).reshape(by_head)
        v = normalise(k if self.v_proj is None else self.v_proj(x).reshape(by_head), self.epsilon)
        mixed, cache = attend(q, self.k_norm(k), v.astype(x.dtype), span, cache, 1.0)
        return self.o_proj(mixed), cache


class Gemma4Router(nnx.Module):
    def __init__(self, config: Gemma4Config, routing: Routing, make: Factory) -> None:
        self.routing, self.epsilon = routing, config.epsilon
        self.scale = Bare(jnp.ones(config.width, make.dtype), typical=1.0)
        self.proj = Router((routing.experts, config.width), make.dtype)
        self.per_expert_scale = Bare(jnp.ones(routing.experts, make.dtype), typical=1.0)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        unit = (normalise(x, self.epsilon) * self.scale[...]).astype(x.dtype)
        shares, chosen = self.routing.choose(self.proj.logits(unit) * x.shape[-1] ** -0.5)
        return shares * jnp.take(self.per_expert_scale[...], chosen, mode="clip"), chosen


class Gemma4Layer(nnx.Module):
    def __init__(self, config: Gemma4Config, make: Factory, depth: int) -> None:
        width, self.activation, self.has_experts = config.width, config.activation, bool(config.routing)
        self.input_layernorm = config.norm(width, make)
        self.self_attn = Gemma4Attention(config, make, depth)
        self.post_attention_layernorm = config.norm(width, make)
        self.pre_feedforward_layernorm = config.norm(width, make)
        mlp_width = config.borrowers_mlp_width if self.self_attn.borrows else config.mlp_width
        self.mlp = GatedMLP(replace(config, mlp_width=mlp_width), make)
        self.post_feedforward_layernorm = config.norm(width, make)
        self.layer_scalar = Bare(jnp.ones(1, make.dtype), typical=1.0)
        if config.routing:
            self.post_feedforward_layernorm_1 = config.norm(width, make)
            self.router = Gemma4Router(config, config.routing, make)
            self.pre_feedforward_layernorm_2 = config.norm(width, make)
            self.experts = Experts(config.routing, width, config.activation, make)
            self.post_feedforward_layernorm_2 = config.norm(width, make)
        if config.layer_input_width:
            self.per_layer_input_gate = make.linear(width, config.layer_input_width)
            self.per_layer_projection = make.linear(config.layer_input_width, width)
            self.post_per_layer_input_norm = config.norm(width, make)

    def __call__(self, stream: Stream, span: Span, cache: LayerCache) -> tuple[Stream, LayerCache]:
        x, inputs = stream
        attended, cache = self.self_attn(self.input_layernorm(x), span, cache)
        x = x + self.post_attention_layernorm(attended)
        fed = self.mlp(self.pre_feedforward_layernorm(x))
        if self.has_experts:
            mixed = self.experts.mix(self.pre_feedforward_layernorm_2(x), *self.router(x))
            fed = self.post_feedforward_layernorm_1(fed) + self.post_feedforward_layernorm_2(mixed)
        x = x + self.post_feedforward_layernorm(fed)
        if inputs:
            gated = ACTIVATIONS[self.activation](self.per_layer_input_gate(x)) * inputs[0]
            x = x + self.post_per_layer_input_norm(self.per_layer_projection(gated))
        return Stream(x * self.layer_scalar[...], inputs[1:] + inputs[:1]), cache


class Gemma4(Llama):
    model_types = ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text")
    is_shardable = True
    layer_class = Gemma4Layer
    config: Gemma4Config

    def __init__(self, config: Gemma4Config, make: Factory) -> None:
        super().__init__(config, make)
        if all_inputs := len(config.layers) * config.layer_input_width:
            self.embed_tokens_per_layer = make.embedding(config.layer_input_vocabulary, all_inputs)
            self.per_layer_model_projection = make.gathering(config.width, all_inputs)
            self.per_layer_projection_norm = config.norm(config.layer_input_width, make)

    def embed(self, tokens: jax.Array, positions: jax.Array) -> Any:
        width, own_width = self.config.width, self.config.layer_input_width
        x = super().embed(tokens, positions) * width**0.5
        if not own_width:
            return Stream(x)
        by_layer = (*tokens.shape, -1, own_width)
        projected = scaled(self.per_layer_model_projection(x), width**-0.5).reshape(by_layer)
        embedded = look_up(self.embed_tokens_per_layer, tokens).reshape(by_layer) * own_width**0.5
        inputs = scaled(self.per_layer_projection_norm(projected) + embedded, 0.5**0.5)
        return Stream(x, tuple(jnp.unstack(inputs, axis=2)))

    def final_norm(self, x: Any) -> jax.Array:
        return self.norm(x.hidden)

    def kv_shape(self, depth: int) -> tuple[int, int]:
        return self.config.kv_shapes[depth]

    @classmethod
    def arrange(cls, stored: dict[str, Any], config: Config) -> dict[str, Any]:
        """The published checkpoints hold key and value weights even for the layers that never use them."""
        borrowers = "|".join(str(depth) for depth, owner in enumerate(config.cache_owners) if owner != depth)
        unused = re.compile(rf"\blayers\.({borrowers})\.self_attn\.[kv]_(proj|norm)\.")
        return {key: tensor for key, tensor in stored.items() if not unused.search(key)}

    @classmethod
    def read_config(cls, settings: Settings) -> Gemma4Config:
        return read_gemma4_config(settings)
