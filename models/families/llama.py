"""Llama and its close kin: SmolLM2, Mistral, Qwen2 and Qwen3. Attributes bear their checkpoint names."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import jax
from flax import nnx

from ..caches import LayerCache
from ..decoder import MAX_LAYERS, Config, Decoder
from ..experts import Mixture
from ..layers import ACTIVATIONS, Embedding, Factory, RMSNorm, look_up
from ..layers.attention import LayerKind, Span
from ..layers.kv_scales import ScaledAttention
from ..layers.rope_settings import LAYER_TYPES, scaled_context
from ..layers.rotary import read_rotary
from ..settings import Settings, is_unlimited
from .multimodal import MEDIA_TENSORS


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(Config):
    score_scale: float
    score_cap: float | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    norm_offset: float = 0.0

    def norm(self, size: int, make: Factory) -> RMSNorm:
        return RMSNorm(size, self.epsilon, make, self.norm_offset)

    def by_head(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:2], -1, self.head_size)


class Attention(ScaledAttention):
    def __init__(self, config: LlamaConfig, make: Factory, inputs: int | None = None) -> None:
        self.config, inputs = config, inputs or config.width
        self.q_proj = make.column_parallel(inputs, config.query_part(), bias=config.qkv_bias)
        self.k_proj = make.column_parallel(inputs, config.kv_part(), bias=config.qkv_bias)
        self.v_proj = make.column_parallel(inputs, config.kv_part(), bias=config.qkv_bias)
        self.o_proj = make.row_parallel(config.query_part(), config.width, config.out_bias)
        if config.qk_norm:
            self.q_norm = config.norm(config.head_size, make)
            self.k_norm = config.norm(config.head_size, make)

    def project(self, x: jax.Array, span: Span) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The queries, keys and values [B, T, heads, D], before rotary."""
        q, k, v = (self.config.by_head(project(x)) for project in (self.q_proj, self.k_proj, self.v_proj))
        return (self.q_norm(q), self.k_norm(k), v) if self.config.qk_norm else (q, k, v)

    def __call__(self, x: jax.Array, span: Span, cache: LayerCache) -> tuple[jax.Array, LayerCache]:
        config = self.config
        mixed, cache = self.attend(*self.project(x, span), span, cache, config.score_scale, config.score_cap)
        return self.o_proj(mixed), cache


class GatedMLP(nnx.Module):
    def __init__(self, config: LlamaConfig, make: Factory) -> None:
        self.activation = config.activation
        self.gate_proj = make.column_parallel(config.width, config.mlp_part(), bias=config.mlp_bias)
        self.up_proj = make.column_parallel(config.width, config.mlp_part(), bias=config.mlp_bias)
        self.down_proj = make.row_parallel(config.mlp_part(), config.width, config.mlp_bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(ACTIVATIONS[self.activation](self.gate_proj(x)) * self.up_proj(x))


def feed_forward(config: LlamaConfig, make: Factory, depth: int) -> GatedMLP | Mixture:
    if config.routing is None or depth in config.routing.dense_layers:
        return GatedMLP(config, make)
    return Mixture(config.routing, config.width, config.activation, make)


class LlamaLayer(nnx.Module):
    attention_class: ClassVar[Callable[..., Any]] = Attention
    make_mlp: ClassVar[Callable[..., Any]] = staticmethod(feed_forward)

    def __init__(self, config: LlamaConfig, make: Factory, depth: int) -> None:
        self.input_layernorm = config.norm(config.width, make)
        self.self_attn = self.attention_class(config, make)
        self.post_attention_layernorm = config.norm(config.width, make)
        self.mlp = self.make_mlp(config, make, depth)

    def __call__(self, x: jax.Array, span: Span, cache: LayerCache) -> tuple[jax.Array, LayerCache]:
        attended, cache = self.self_attn(self.input_layernorm(x), span, cache)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class Llama(Decoder):
    model_types: ClassVar[tuple[str, ...]] = ("llama", "mistral", "qwen2", "qwen3")
    is_shardable = True
    layer_class: ClassVar[Callable[..., nnx.Module]] = LlamaLayer
    unused_tensors = f"{Decoder.unused_tensors}|{MEDIA_TENSORS}"

    def __init__(self, config: LlamaConfig, make: Factory) -> None:
        super().__init__(config, make)
        self.embed_tokens = make.embedding(config.vocabulary, config.width, config.tied)
        self.layers = nnx.List([self.layer_class(config, make, depth) for depth in range(len(config.layers))])
        self.norm = config.norm(config.width, make)

    @property
    def token_table(self) -> Embedding:
        return self.embed_tokens

    def embed(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        return look_up(self.embed_tokens, tokens)

    def final_norm(self, x: jax.Array) -> jax.Array:
        return self.norm(x)

    @classmethod
    def read_config(cls, settings: Settings) -> LlamaConfig:
        model_type = settings.values["model_type"]
        settings = settings.over(**_DEFAULTS[model_type])
        if model_type == "llama":
            return replace(read_uniform_config(settings), mlp_bias=settings.flag("mlp_bias"))
        if model_type == "mistral":
            return read_llama_config(settings, lambda layer: "sliding_window" in settings)
        windowed = settings.flag("use_sliding_window") and "sliding_window" in settings
        if windowed:
            config = read_llama_config(
                settings, lambda layer: layer >= settings.length("max_window_layers", 28, least=0)
            )
        else:
            config = read_uniform_config(settings)
        if model_type == "qwen2":
            return replace(config, qkv_bias=True, out_bias=False)
        return replace(config, qk_norm=True)


# What transformers assumes for a key that config.json leaves out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131_072, "sliding_window": 4096, "num_key_value_heads": 8},
    "qwen2": {"max_position_embeddings": 32_768, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32_768, "sliding_window": 4096, "head_dim": 128},
}


Extended = TypeVar("Extended", bound=LlamaConfig)


def extend(config: LlamaConfig, kind: type[Extended], **values: Any) -> Extended:
    """config as the subclass that a family needs, with the values that it adds or changes."""
    return kind(**vars(config) | values)


def require_uniform(settings: Settings, slides: bool) -> None:
    """For a model whose layers are all of one kind. transformers would obey layer_types only in part."""
    types = settings.values.get("layer_types")
    if isinstance(types, list) and any(name != LAYER_TYPES[slides] for name in types):
        settings.refuse("layer_types", f"all {LAYER_TYPES[slides]}, as this model's other settings have it")


def read_uniform_config(
    settings: Settings, slides: bool = False, partial_rotary: bool = False
) -> LlamaConfig:
    require_uniform(settings, slides)
    return read_llama_config(settings, lambda layer: slides, partial_rotary)


def read_llama_config(
    settings: Settings, slides: Callable[[int], bool], partial_rotary: bool = False
) -> LlamaConfig:
    """Reads the keys that Llama-like families share. Without layer_types, slides says which have a window."""
    width, heads = settings.integer("hidden_size"), settings.integer("num_attention_heads")
    kv_heads = settings.integer("num_key_value_heads", heads)
    if heads % kv_heads:
        settings.refuse("num_key_value_heads", f"a divisor of the {heads} attention heads")
    head_size = settings.integer("head_dim", width // heads, most=4096)

    count, types = settings.integer("num_hidden_layers", most=MAX_LAYERS), settings.values.get("layer_types")
    if types is None:
        types = [LAYER_TYPES[slides(layer)] for layer in range(count)]
    if not isinstance(types, list) or len(types) != count or any(name not in LAYER_TYPES for name in types):
        settings.refuse("layer_types", f"a list of {count}, each {' or '.join(LAYER_TYPES)}")
    rotaries = {name: read_rotary(settings, head_size, name, partial_rotary) for name in dict.fromkeys(types)}
    # A windowed layer never looks far, so it limits the context only where there is no other kind.
    context = scaled_context(settings, min(rotaries, key=LAYER_TYPES.index))
    if is_unlimited(settings.values.get("sliding_window")):
        settings = settings.changed(sliding_window=context)
    kinds = {
        name: LayerKind(rotary, settings.integer("sliding_window") if name == "sliding_attention" else None)
        for name, rotary in rotaries.items()
    }
    return LlamaConfig(
        vocabulary=settings.integer("vocab_size"),
        context=context,
        width=width,
        mlp_width=settings.integer("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        layers=tuple(kinds[name] for name in types),
        activation=settings.choice("hidden_act", ACTIVATIONS, "silu"),
        epsilon=settings.number("rms_norm_eps", 1e-6),
        tied=settings.flag("tie_word_embeddings"),
        score_scale=head_size**-0.5,
        qkv_bias=settings.flag("attention_bias"),
        out_bias=settings.flag("attention_bias"),
    )
