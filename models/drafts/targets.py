"""What a model offers to a draft."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..decoder import Decoder
from ..layers.attention import Span
from ..overrides import call_or_forward


class Offer(NamedTuple):
    vocabulary: int
    width: int
    taps: tuple[int, ...]  # the layers whose outputs can be read
    dtype: jnp.dtype
    has_tables: bool  # an embedding and a head that a draft can share

    @property
    def layers(self) -> int:
        return self.taps[-1] + 1


def offer_of(target: Any) -> Offer:
    """A model that is no Decoder is traced, to hear what it taps."""
    if isinstance(target, Decoder):
        config = target.config
        return Offer(config.vocabulary, config.width, tuple(range(len(config.layers))), target.dtype, True)

    def outputs(target: Any) -> tuple[dict[int, jax.Array], jax.Array]:
        heard: dict[int, jax.Array] = {}
        zeros, cache = jnp.zeros((1, 1), jnp.int32), target.empty_cache(1, 1)
        span = Span.causal(zeros[0], 1, 1, pages=zeros)._replace(listener=heard.__setitem__)
        call_or_forward(target)(zeros, span, cache)
        return heard, jax.tree.leaves(cache)[0]

    heard, keys = jax.eval_shape(outputs, target)
    shapes = {x.shape for x in heard.values()}
    if len(shapes) != 1 or (shape := shapes.pop())[:-1] != (1, 1):
        raise ValueError(
            f"A draft reads its target's layers, so {type(target).__name__}.forward must call "
            "span.tap(depth, x) with their outputs, each [B, T, width] of one width."
        )
    return Offer(target.vocabulary, shape[-1], tuple(sorted(heard)), keys.dtype, False)
