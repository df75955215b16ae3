"""DFlash, and DSpark, which adds two small heads to it. Attributes bear their checkpoint names.

keys and values:  the features of 0 .. p-1  |  token p, MASK, MASK, MASK
queries:                                    |  token p, MASK, MASK, MASK
predictions:                                |  -        p+1   p+2   p+3     (DFlash)
                                            |  p+1      p+2   p+3   p+4     (DSpark)
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx

from ..caches import capacity_of
from ..decoder import Cache
from ..families.llama import LlamaLayer
from ..layers import Factory, look_up, scaled
from ..layers.attention import LayerKind, Span
from .base import BlockDraft, DraftConfig


@dataclass(frozen=True, kw_only=True)
class DFlashConfig(DraftConfig):
    block_size: int  # the anchor included
    mask_token: int
    anchor_predicts: bool = False
    embedding_scale: float = 1.0
    causal: frozenset[LayerKind] = frozenset()  # the layers in which a block's slot sees no later one
    anchored_window: int | None = None  # if given, every slot of a windowed layer sees so much context
    markov_rank: int = 0
    confidence_inputs: int = 0  # the width, with or without the Markov rank; 0 for no such head


class MarkovHead(nnx.Module):
    def __init__(self, config: DFlashConfig, make: Factory) -> None:
        self.markov_w1 = make.embedding(config.vocabulary, config.markov_rank)
        self.markov_w2 = make.linear(config.markov_rank, config.draft_vocabulary)


class ConfidenceHead(nnx.Module):
    def __init__(self, config: DFlashConfig, make: Factory) -> None:
        self.proj = make.linear(config.confidence_inputs, 1, bias=True)

    def __call__(self, *parts: jax.Array) -> jax.Array:
        """Of the parts side by side. In float32, and as sums, since one output is too few for a matmul."""
        assert self.proj.bias is not None
        weights = jnp.split(self.proj.matrix(jnp.float32)[0], [parts[0].shape[-1]])
        sums = ((part * weight).sum(-1) for part, weight in zip(parts, weights, strict=False))
        return jax.nn.sigmoid(sum(sums, self.proj.bias[0]))


class DFlash(BlockDraft):
    config: DFlashConfig

    def __init__(self, config: DFlashConfig, make: Factory) -> None:
        super().__init__(config, make)
        self.fc = make.linear(len(self.taps) * config.width, config.width)
        self.hidden_norm = config.norm(config.width, make)
        self.layers = nnx.List([LlamaLayer(config, make, depth) for depth in range(len(config.layers))])
        self.markov_head = MarkovHead(config, make) if config.markov_rank else None
        self.confidence_head = ConfidenceHead(config, make) if config.confidence_inputs else None

    @property
    def depth(self) -> int:
        return self.config.block_size - (not self.config.anchor_predicts)

    def with_depth(self, depth: int) -> Self:
        draft = jax.tree.map(lambda weight: weight, self)
        draft.config = replace(self.config, block_size=self.config.block_size - self.depth + depth)
        return draft

    def fuse(self, target: Any, tapped: Sequence[jax.Array]) -> jax.Array:
        return self.hidden_norm(self.fc(jnp.concatenate(tapped, -1).astype(self.dtype)))

    def _context(self, target: Any, features: jax.Array, following: jax.Array) -> jax.Array:
        return features

    def __call__(
        self,
        target: Any,
        anchors: jax.Array,
        positions: jax.Array,
        cache: Cache,
        pages: jax.Array | None = None,
    ) -> tuple[jax.Array, Cache]:
        config, capacity = self.config, capacity_of(cache, pages)
        span = Span.causal(positions, config.block_size, capacity, pages)
        slots, first = jnp.arange(capacity), positions[:, None, None]

        def seen_by(kind: LayerKind) -> Span:
            visible = span.visible if kind in config.causal else slots < first + config.block_size
            if kind.window and config.anchored_window:
                visible, kind = (
                    visible & (slots >= first - config.anchored_window),
                    replace(kind, window=None),
                )
            return span._replace(visible=jnp.broadcast_to(visible, span.visible.shape)).seen_by(kind)

        spans = {kind: seen_by(kind) for kind in dict.fromkeys(self.kinds)}
        hidden, cache = self.run_blocks(target, anchors[:, None], spans, cache)
        return hidden[:, 0], cache

    def run_blocks(
        self, target: Any, anchors: jax.Array, spans: Mapping[LayerKind, Span], cache: Cache
    ) -> tuple[jax.Array, Cache]:
        """For anchors [B, A] whose blocks lie end to end in the spans, hidden [B, A, depth, width]."""
        config, updated = self.config, []
        tokens = jnp.where(jnp.arange(config.block_size) == 0, anchors[..., None], config.mask_token)
        x = self._embed(target, tokens.reshape(len(anchors), -1))
        x = x if config.embedding_scale == 1 else scaled(x, config.embedding_scale)
        for layer, kind, own in zip(self.layers, self.kinds, cache, strict=True):
            x, own = layer(x, spans[kind], own)
            updated.append(own)
        return self.norm(x.reshape(*tokens.shape, -1)[:, :, -self.depth :]), updated

    def transition(self, previous_tokens: jax.Array) -> jax.Array | None:
        if (head := self.markov_head) is None:
            return None
        return head.markov_w2(look_up(head.markov_w1, previous_tokens).astype(self.dtype))

    def confidence(self, hidden: jax.Array, previous_tokens: jax.Array) -> jax.Array | None:
        if self.confidence_head is None:
            return None
        if self.markov_head is not None and self.config.confidence_inputs > self.config.width:
            return self.confidence_head(hidden, look_up(self.markov_head.markov_w1, previous_tokens))
        return self.confidence_head(hidden)

    def heads(self) -> list[tuple[nnx.Module, str]]:
        return super().heads() + ([] if self.markov_head is None else [(self.markov_head, "markov_w2")])
