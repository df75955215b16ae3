"""The bytes that a step has to read, which bound its time."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable

from flax import nnx

from jax_mpk.models import Decoder
from jax_mpk.models.caches import State as LayerState
from jax_mpk.models.experts import Experts
from jax_mpk.models.layers import Linear
from jax_mpk.models.memory import size_in_bytes
from jax_mpk.models.parallel import shard_shapes


def bytes_per_step(
    model: Decoder, batch: int, position: float, tokens: int = 1, kv_cache_dtype: str | None = None
) -> int:
    """What each device reads in a step: the visible cache, and the weights less unused rows and experts."""
    row_bytes = cache_bytes(model, kv_cache_dtype)(position, tokens)
    return round(weight_bytes(model)(batch * tokens) + batch * row_bytes)


def weight_bytes(model: Decoder) -> Callable[[int], float]:
    """What a step reads of the weights on each device, by the tokens that it feeds."""
    model, routing = shard_shapes(model), model.config.routing
    tables = [(table.embedding.shape[0], size_in_bytes(table)) for table in model.lookup_tables()]
    experts = size_in_bytes([module for _, module in nnx.iter_graph(model) if isinstance(module, Experts)])
    held = size_in_bytes(model)

    def read(fed: int) -> float:
        unread = sum(max(0, 1 - fed / rows) * size for rows, size in tables)
        return held - unread - ((1 - routing.share_read(fed)) * experts if routing else 0)

    return read


def decoded_bytes(model: Decoder) -> int:
    """On each device, of the layers' matrices that are held in fewer bits than they are multiplied in."""
    matrices = (node for _, node in nnx.iter_graph(model.layers) if isinstance(node, Linear))
    return model.dtype.itemsize * sum(
        math.prod(each.shard_shape) for each in matrices if each.format.bits < 16
    )


def cache_bytes(model: Decoder, kv_cache_dtype: str | None = None) -> Callable[[float, int], float]:
    """What one row reads of its cache on each device, by its position and the tokens that it feeds."""
    shapes, state_bytes, token_bytes = model.cache_shapes(1, 1, kv_cache_dtype), 0, Counter[float]()
    for depth, kind in enumerate(model.config.layers):
        cache = shapes[model.config.owner_of(depth)]
        if isinstance(cache, LayerState):
            state_bytes += size_in_bytes(cache)
        else:
            token_bytes[kind.window or math.inf] += size_in_bytes(cache) // model.devices
    return lambda position, tokens: (
        state_bytes
        + sum(size * (min(position + 1, window) + tokens - 1) for window, size in token_bytes.items())
    )
