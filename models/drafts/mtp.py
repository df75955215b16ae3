"""Qwen3.5's head for multi-token prediction: one more layer of the target's own kind."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ..decoder import Cache, Recurrent
from ..families.llama import extend
from ..families.qwen3_5 import Qwen35Config, Qwen35Layer
from ..layers import Factory
from ..layers.attention import Span
from .base import AutoregressiveDraft, DraftConfig


@dataclass(frozen=True, kw_only=True)
class MtpConfig(DraftConfig, Qwen35Config):
    @staticmethod
    def of(target: Qwen35Config) -> MtpConfig:
        count, attending = len(target.layers), [k for k in target.layers if not isinstance(k, Recurrent)]
        return extend(
            target,
            MtpConfig,
            layers=tuple(attending[-1:]),
            tied=False,
            tapped_layers=(count - 1,),
            target_layers=count,
            draft_vocabulary=target.vocabulary,
        )


class Mtp(AutoregressiveDraft):
    def __init__(self, config: MtpConfig, make: Factory) -> None:
        super().__init__(config, make)
        self.pre_fc_norm_embedding = config.norm(config.width, make)
        self.pre_fc_norm_hidden = config.norm(config.width, make)
        self.fc = make.linear(2 * config.width, config.width)
        self.layers = nnx.List([Qwen35Layer(config, make, 0)])

    def fuse(self, target: Any, tapped: Sequence[jax.Array]) -> jax.Array:
        return target.final_norm(tapped[0]).astype(self.dtype)

    def _input(self, target: Any, features: jax.Array, following: jax.Array) -> jax.Array:
        embedded = self.pre_fc_norm_embedding(self._embed(target, following))
        return self.fc(jnp.concatenate([embedded, self.pre_fc_norm_hidden(features)], -1))

    def _context(self, target: Any, features: jax.Array, following: jax.Array) -> jax.Array:
        return self.layers[0].input_layernorm(self._input(target, features, following))

    def __call__(
        self, target: Any, features: jax.Array, following: jax.Array, span: Span, cache: Cache
    ) -> tuple[jax.Array, jax.Array, Cache]:
        (span,) = self._by_kind(span).values()
        x, own = self.layers[0](self._input(target, features, following), span, cache[0])
        hidden = self.norm(x)
        return hidden, hidden, [own]
