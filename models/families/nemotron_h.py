"""Nemotron-H and Nemotron 3. Each layer is one of Mamba-2, attention with no positions, an MLP or experts."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ..caches import LayerCache, State
from ..decoder import MAX_LAYERS, Decoder, Recurrent, Stateless
from ..experts import MOST_EXPERTS, Experts, Router, Routing
from ..layers import ACTIVATIONS, Bare, Embedding, Factory, look_up, normalise
from ..layers.attention import LayerKind, Span
from ..layers.recurrence import ShortConvolution, selective_scan
from ..settings import Settings, is_unlimited
from .hybrid import PREDICTOR_TENSORS, read_hybrid_config
from .llama import Attention, LlamaConfig, extend

_LETTERS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
_OLD_NAMES = {"mamba": "linear_attention", "attention": "full_attention"}


@dataclass(frozen=True)
class MambaSizes:
    heads: int
    head_size: int
    groups: int  # of heads, which share their queries and keys
    key_size: int
    taps: int
    activation: str
    bias: bool
    convolution_bias: bool

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    @property
    def channels(self) -> int:
        return self.width + 2 * self.groups * self.key_size


@dataclass(frozen=True, kw_only=True)
class SigmoidRouting(Routing):
    scale: float
    groups: int  # of experts. A token chooses among the best few groups
    chosen_groups: int
    shared_width: int
    latent_width: int | None  # what the experts take and give, if it is not the model's width


@dataclass(frozen=True, kw_only=True)
class NemotronConfig(LlamaConfig):
    mamba: MambaSizes


class GroupNorm(nnx.Module):
    def __init__(self, size: int, groups: int, epsilon: float, make: Factory) -> None:
        self.scale = nnx.Param(jnp.ones(size, make.dtype))
        self.groups, self.epsilon = groups, epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        unit = normalise(x.reshape(*x.shape[:-1], self.groups, -1), self.epsilon)
        return unit.reshape(x.shape) * self.scale[...]


class Mamba(nnx.Module):
    def __init__(self, config: NemotronConfig, make: Factory) -> None:
        self.sizes = sizes = config.mamba
        self.in_proj = make.linear(config.width, sizes.width + sizes.channels + sizes.heads, sizes.bias)
        self.conv1d = ShortConvolution(sizes.channels, sizes.taps, make, sizes.convolution_bias)
        self.A_log = Bare(jnp.zeros(sizes.heads, jnp.float32))
        self.dt_bias = Bare(jnp.zeros(sizes.heads, jnp.float32), typical=-2.0)
        self.D = Bare(jnp.ones(sizes.heads, jnp.float32), typical=1.0)
        self.norm = GroupNorm(sizes.width, sizes.groups, config.epsilon, make)
        self.out_proj = make.linear(sizes.width, config.width, sizes.bias)

    def __call__(self, x: jax.Array, span: Span, state: LayerCache) -> tuple[jax.Array, State]:
        sizes, rows, (inputs, memory) = self.sizes, x.shape[:2], state
        gate, mixed, steps = jnp.split(self.in_proj(x), [sizes.width, sizes.width + sizes.channels], -1)
        mixed, inputs = self.conv1d(mixed, span, inputs)
        values, both = jnp.split(ACTIVATIONS[sizes.activation](mixed), [sizes.width], -1)
        values = values.reshape(*rows, sizes.heads, -1)
        keys, queries = (
            jnp.repeat(each.reshape(*rows, sizes.groups, -1), sizes.heads // sizes.groups, 2)
            for each in jnp.split(both, 2, -1)
        )
        steps = jax.nn.softplus(steps + self.dt_bias[...])
        log_decays = -jnp.exp(self.A_log[...]) * steps
        read, memory = selective_scan(queries, keys, values * steps[..., None], log_decays, span, memory)
        read = (read + values * self.D[...][:, None]).reshape(gate.shape)
        gated = self.norm(read * jax.nn.silu(gate.astype(jnp.float32)))
        return self.out_proj(gated.astype(x.dtype)), State(inputs, memory)


class MLP(nnx.Module):
    def __init__(self, config: NemotronConfig, hidden: int, make: Factory) -> None:
        self.activation = config.activation
        self.up_proj = make.linear(config.width, hidden, config.mlp_bias)
        self.down_proj = make.linear(hidden, config.width, config.mlp_bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(ACTIVATIONS[self.activation](self.up_proj(x)))


class SigmoidRouter(Router):
    """Its bias, which balances the experts' load, sways the choice but not the shares."""

    def __init__(self, routing: SigmoidRouting, width: int, make: Factory) -> None:
        super().__init__((routing.experts, width), make.dtype)
        self.routing = routing
        self.e_score_correction_bias = Bare(jnp.zeros(routing.experts, jnp.float32))

    def choose(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        routing, scores = self.routing, jax.nn.sigmoid(self.logits(x))
        merits = scores + self.e_score_correction_bias[...]
        if routing.chosen_groups < routing.groups:
            grouped = merits.reshape(len(merits), routing.groups, -1)
            best = jax.lax.top_k(jax.lax.top_k(grouped, 2)[0].sum(-1), routing.chosen_groups)[1]
            is_chosen = (best[..., None] == jnp.arange(routing.groups)).any(1)
            merits = jnp.where(is_chosen[..., None], grouped, -jnp.inf).reshape(merits.shape)
        chosen = jax.lax.top_k(merits, routing.chosen)[1]
        shares = jnp.take_along_axis(scores, chosen, 1, mode="clip")
        if routing.normalised:
            shares /= shares.sum(-1, keepdims=True) + 1e-20
        return shares * routing.scale, chosen


class NemotronMixture(nnx.Module):
    def __init__(self, config: NemotronConfig, routing: SigmoidRouting, make: Factory) -> None:
        latent = routing.latent_width
        self.gate = SigmoidRouter(routing, config.width, make)
        self.experts = Experts(routing, latent or config.width, config.activation, make)
        self.shared_experts = MLP(config, routing.shared_width, make)
        self.fc1_latent_proj = make.linear(config.width, latent, config.mlp_bias) if latent else None
        self.fc2_latent_proj = make.linear(latent, config.width, config.mlp_bias) if latent else None

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.fc1_latent_proj is None or self.fc2_latent_proj is None:
            routed = self.experts.mix(x, *self.gate.choose(x))
        else:
            routed = self.fc2_latent_proj(self.experts.mix(self.fc1_latent_proj(x), *self.gate.choose(x)))
        return routed + self.shared_experts(x)


class NemotronLayer(nnx.Module):
    def __init__(self, config: NemotronConfig, make: Factory, depth: int) -> None:
        kind, routing = config.layers[depth], config.routing
        self.norm = config.norm(config.width, make)
        self.mixer: Mamba | Attention | NemotronMixture | MLP
        if not isinstance(kind, Stateless):
            self.mixer = Mamba(config, make) if isinstance(kind, Recurrent) else Attention(config, make)
        elif isinstance(routing, SigmoidRouting) and depth not in routing.dense_layers:
            self.mixer = NemotronMixture(config, routing, make)
        else:
            self.mixer = MLP(config, config.mlp_width, make)

    def __call__(self, x: jax.Array, span: Span, cache: LayerCache) -> tuple[jax.Array, LayerCache]:
        if isinstance(self.mixer, MLP | NemotronMixture):
            return x + self.mixer(self.norm(x)), cache
        mixed, cache = self.mixer(self.norm(x), span, cache)
        return x + mixed, cache


class NemotronH(Decoder):
    model_types = ("nemotron_h",)
    unused_tensors = PREDICTOR_TENSORS

    def __init__(self, config: NemotronConfig, make: Factory) -> None:
        super().__init__(config, make)
        self.embeddings = make.embedding(config.vocabulary, config.width, config.tied)
        self.layers = nnx.List([NemotronLayer(config, make, depth) for depth in range(len(config.layers))])
        self.norm_f = config.norm(config.width, make)

    @property
    def token_table(self) -> Embedding:
        return self.embeddings

    def embed(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        return look_up(self.embeddings, tokens)

    def final_norm(self, x: jax.Array) -> jax.Array:
        return self.norm_f(x)

    @classmethod
    def read_config(cls, settings: Settings) -> NemotronConfig:
        settings = settings.renamed(n_routed_experts="num_local_experts").over(**_DEFAULTS)
        types, mamba = _read_layer_types(settings), _read_mamba(settings)
        memory = (mamba.heads, mamba.head_size, mamba.key_size)
        kinds = {
            "linear_attention": Recurrent(inputs=(mamba.taps - 1, mamba.channels), memory=memory),
            "full_attention": LayerKind(),
            "mlp": Stateless(),
            "moe": Stateless(),
        }
        spelled = settings.changed(layer_types=types, num_hidden_layers=len(types))
        config = replace(
            read_hybrid_config(spelled, kinds),
            activation=settings.choice("mlp_hidden_act", ACTIVATIONS, "relu2"),
            epsilon=settings.number("layer_norm_epsilon", 1e-5),
            routing=_read_routing(settings, types) if "moe" in types else None,
            mlp_bias=settings.flag("mlp_bias"),
            qkv_bias=False,
            out_bias=False,
        )
        return extend(config, NemotronConfig, mamba=mamba)


def _read_layer_types(settings: Settings) -> list[str]:
    """num_hidden_layers may cut the list short."""
    listed = [key for key in ("layer_types", "layers_block_type") if key in settings]
    key = listed[0] if listed else "hybrid_override_pattern"
    names = _OLD_NAMES | {name: name for name in _LETTERS.values()} if listed else _LETTERS
    given = settings.values.get(key)
    if not isinstance(given, list if listed else str) or any(name not in list(names) for name in given):
        settings.refuse(key, f"a {'list' if listed else 'string'} of {', '.join(names)}")
    types = [names[name] for name in given][: settings.integer("num_hidden_layers", MAX_LAYERS)]
    if {"linear_attention", "full_attention"}.isdisjoint(types):
        settings.refuse(key, "a sequence with some Mamba or attention layer")
    return types


def _read_mamba(settings: Settings) -> MambaSizes:
    # transformers lets the older of two names win.
    groups_key = "mamba_n_groups" if "mamba_n_groups" in settings else "n_groups"
    heads, groups = settings.integer("mamba_num_heads"), settings.integer(groups_key)
    if heads % groups:
        settings.refuse(groups_key, f"a divisor of Mamba's {heads} heads")
    for key in ("time_step_limit", "mamba_dt_limit"):
        if key in settings and not _limits_nothing(settings.values[key]):
            settings.refuse(key, "0 and infinity, since limits on the time step are not supported")
    return MambaSizes(
        heads,
        settings.integer("mamba_head_dim"),
        groups,
        settings.integer("ssm_state_size"),
        settings.integer("mamba_d_conv" if "mamba_d_conv" in settings else "conv_kernel", least=2, most=64),
        settings.choice("mamba_hidden_act", ACTIVATIONS, "silu"),
        settings.flag("use_bias"),
        settings.flag("mamba_conv_bias" if "mamba_conv_bias" in settings.values else "use_conv_bias", True),
    )


def _limits_nothing(limits: Any) -> bool:
    """A time step is positive. JavaScript writes infinity as null."""
    match limits:
        case [int() | float() as least, most]:
            return least <= 0 and (most is None or is_unlimited(most))
    return False


def _read_routing(settings: Settings, types: list[str]) -> SigmoidRouting:
    experts = settings.integer("n_routed_experts", most=MOST_EXPERTS)
    groups = settings.integer("n_group", 1, most=max(1, experts // 2))
    if experts % groups:
        settings.refuse("n_group", f"a divisor of the {experts} experts")
    chosen_groups = settings.integer("topk_group", 1, most=groups)
    return SigmoidRouting(
        experts,
        settings.integer("num_experts_per_tok", 2, most=experts // groups * chosen_groups),
        settings.integer("moe_intermediate_size"),
        settings.flag("norm_topk_prob", True),
        frozenset(depth for depth, name in enumerate(types) if name != "moe"),
        gated=False,
        scale=settings.number("routed_scaling_factor", 1),
        groups=groups,
        chosen_groups=chosen_groups,
        shared_width=settings.integer("moe_shared_expert_intermediate_size"),
        latent_width=settings.integer("moe_latent_size") if "moe_latent_size" in settings else None,
    )


# What transformers assumes for a key that config.json leaves out.
_DEFAULTS: dict[str, Any] = {
    "max_position_embeddings": 4096,
    "intermediate_size": 21_504,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
}
