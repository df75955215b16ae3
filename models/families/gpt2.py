"""GPT-2: learned positions, LayerNorm and biases. Attributes bear their checkpoint names."""

from __future__ import annotations

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from flax import nnx

from ..caches import LayerCache
from ..decoder import MAX_LAYERS, Config, Decoder
from ..layers import ACTIVATIONS, Embedding, Factory, LayerNorm, look_up
from ..layers.attention import LayerKind, Span, attend
from ..settings import Settings


@dataclass(frozen=True, kw_only=True)
class GPT2Config(Config):
    scale_by_head_size: bool
    scale_by_depth: bool


class Attention(nnx.Module):
    def __init__(self, config: GPT2Config, make: Factory, depth: int) -> None:
        self.heads = config.heads // make.devices
        scale = config.head_size**-0.5 if config.scale_by_head_size else 1.0
        self.score_scale = scale / (depth + 1) if config.scale_by_depth else scale
        self.c_attn = make.column_parallel(config.width, *[config.query_part()] * 3, bias=True)
        self.c_proj = make.row_parallel(config.query_part(), config.width, bias=True)

    def __call__(self, x: jax.Array, span: Span, cache: LayerCache) -> tuple[jax.Array, LayerCache]:
        q, k, v = jnp.split(self.c_attn(x).reshape(*x.shape[:2], 3 * self.heads, -1), 3, axis=2)
        mixed, cache = attend(q, k, v, span, cache, self.score_scale)
        return self.c_proj(mixed), cache


class MLP(nnx.Module):
    def __init__(self, config: Config, make: Factory) -> None:
        self.activation = config.activation
        self.c_fc = make.column_parallel(config.width, config.mlp_part(), bias=True)
        self.c_proj = make.row_parallel(config.mlp_part(), config.width, bias=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.c_proj(ACTIVATIONS[self.activation](self.c_fc(x)))


class GPT2Layer(nnx.Module):
    def __init__(self, config: GPT2Config, make: Factory, depth: int) -> None:
        self.ln_1 = LayerNorm(config.width, config.epsilon, make)
        self.attn = Attention(config, make, depth)
        self.ln_2 = LayerNorm(config.width, config.epsilon, make)
        self.mlp = MLP(config, make)

    def __call__(self, x: jax.Array, span: Span, cache: LayerCache) -> tuple[jax.Array, LayerCache]:
        attended, cache = self.attn(self.ln_1(x), span, cache)
        x = x + attended
        return x + self.mlp(self.ln_2(x)), cache


class GPT2(Decoder):
    model_types = ("gpt2",)
    is_shardable = True
    stored_layers = "h"
    stores_out_in = False
    unused_tensors = r"\.attn\.(masked_)?bias$"  # causal masks, which old checkpoints hold

    def __init__(self, config: GPT2Config, make: Factory) -> None:
        super().__init__(config, make)
        self.wte = make.embedding(config.vocabulary, config.width, config.tied)
        self.wpe = replace(make, devices=1).embedding(config.context, config.width)  # too small to split
        self.layers = nnx.List([GPT2Layer(config, make, depth) for depth in range(len(config.layers))])
        self.ln_f = LayerNorm(config.width, config.epsilon, make)

    @property
    def token_table(self) -> Embedding:
        return self.wte

    def embed(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        return look_up(self.wte, tokens) + look_up(self.wpe, positions)

    def final_norm(self, x: jax.Array) -> jax.Array:
        return self.ln_f(x)

    @classmethod
    def read_config(cls, settings: Settings) -> GPT2Config:
        settings = settings.renamed(
            n_embd="hidden_size",
            n_head="num_attention_heads",
            n_layer="num_hidden_layers",
            n_positions="max_position_embeddings",
        )
        width, heads = settings.integer("n_embd"), settings.integer("n_head")
        if width % heads:
            settings.refuse("n_head", f"a divisor of the width, {width}")
        return GPT2Config(
            vocabulary=settings.integer("vocab_size"),
            context=settings.integer("n_positions", 1024),
            width=width,
            mlp_width=settings.integer("n_inner", 4 * width),
            heads=heads,
            kv_heads=heads,
            head_size=width // heads,
            layers=(LayerKind(),) * settings.integer("n_layer", most=MAX_LAYERS),
            activation=settings.choice("activation_function", ACTIVATIONS, "gelu_new"),
            epsilon=settings.number("layer_norm_epsilon", 1e-5),
            tied=settings.flag("tie_word_embeddings", True),
            scale_by_head_size=settings.flag("scale_attn_weights", True),
            scale_by_depth=settings.flag("scale_attn_by_inverse_layer_idx"),
        )
