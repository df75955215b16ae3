"""Attention that fits its keys and values to an FP8 KV cache, by the scales that a checkpoint gives."""

from __future__ import annotations

from typing import Any

import jax
from flax import nnx

from ..caches import LayerCache
from ..quantisation.cache_dtypes import FP8
from .attention import Span, attend


class ScaledAttention(nnx.Module):
    """A base for attention layers. An FP8 cache holds keys / k_scale and values / v_scale."""

    kv_scales: nnx.Param | None = None  # both, in the model's dtype: powers of two, so they round nothing

    def attend(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        span: Span,
        cache: LayerCache,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[jax.Array, LayerCache]:
        """As `attend`."""
        if self.kv_scales is None or not any(leaf.dtype == FP8 for leaf in jax.tree.leaves(cache)):
            return attend(q, k, v, span, cache, *args, **kwargs)
        k_scale, v_scale = self.kv_scales[...]
        mixed, cache = attend(q * k_scale, k / k_scale, v / v_scale, span, cache, *args, **kwargs)
        return mixed * v_scale, cache
