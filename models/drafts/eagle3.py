"""EAGLE-3 and 3.1: one layer that attends to tokens and features side by side."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ..decoder import Cache
from ..families.llama import Attention, GatedMLP
from ..layers import Factory
from ..layers.attention import Span
from .base import AutoregressiveDraft, DraftConfig

_DEFAULT_TAPS = 3


@dataclass(frozen=True, kw_only=True)
class Eagle3Config(DraftConfig):
    norm_before_fc: bool = False  # one norm over all the taps
    fc_norm: bool = False  # a norm for each
    norm_before_residual: bool = False
    norm_output: bool = False  # the next step's features come after the final norm


class Eagle3Layer(nnx.Module):
    def __init__(self, config: Eagle3Config, make: Factory) -> None:
        self.input_layernorm = config.norm(config.width, make)
        self.hidden_norm = config.norm(config.width, make)
        self.self_attn = Attention(config, make, inputs=2 * config.width)
        self.post_attention_layernorm = config.norm(config.width, make)
        self.mlp = GatedMLP(config, make)


class Eagle3(AutoregressiveDraft):
    config: Eagle3Config

    def __init__(self, config: Eagle3Config, make: Factory) -> None:
        super().__init__(config, make)
        taps, width = len(config.tapped_layers) if config.tapped_layers else _DEFAULT_TAPS, config.width
        self.input_norm = config.norm(taps * width, make) if config.norm_before_fc else None
        self.fc_norm = nnx.List([config.norm(width, make) for _ in range(taps * config.fc_norm)])
        self.fc = make.linear(taps * width, width)
        self.layers = nnx.List([Eagle3Layer(config, make)])

    def default_taps(self, layers: int) -> tuple[int, ...]:
        """Its makers name the inputs of layers 2, L // 2 and L - 3."""
        return 1, layers // 2 - 1, layers - 4

    def fuse(self, target: Any, tapped: Sequence[jax.Array]) -> jax.Array:
        if self.config.fc_norm:
            tapped = [norm(x) for norm, x in zip(self.fc_norm, tapped, strict=True)]
        x = jnp.concatenate(tapped, -1).astype(self.dtype)
        return self.fc(x if self.input_norm is None else self.input_norm(x))

    def _context(self, target: Any, features: jax.Array, following: jax.Array) -> jax.Array:
        layer, embedded = self.layers[0], self._embed(target, following)
        return jnp.concatenate([layer.input_layernorm(embedded), layer.hidden_norm(features)], -1)

    def __call__(
        self, target: Any, features: jax.Array, following: jax.Array, span: Span, cache: Cache
    ) -> tuple[jax.Array, jax.Array, Cache]:
        config, layer, (span,) = self.config, self.layers[0], self._by_kind(span).values()
        both = self._context(target, features, following)
        attended, own = layer.self_attn(both, span, cache[0])
        x = attended + (both[..., config.width :] if config.norm_before_residual else features)
        x += layer.mlp(layer.post_attention_layernorm(x))
        hidden = self.norm(x)
        return hidden if config.norm_output else x, hidden, [own]
