"""All that the engine knows of a model: its shapes without its weights, its KV cache, and what it can do."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_mpk.models import Decoder, LayerKind
from jax_mpk.models.caches import State, with_rows
from jax_mpk.models.decoder import Recurrent
from jax_mpk.models.layers.recurrence import BLOCK
from jax_mpk.models.layers.rotary import LongScaling
from jax_mpk.models.memory import size_in_bytes
from jax_mpk.models.parallel import cache_spec, devices_of, shard_shapes, weight_specs
from jax_mpk.models.quantisation.cache_dtypes import abstract

from ..kv_cache.geometry import Footprint
from ..own import StepModel
from ..sampling.bans import bans_of
from ..served import dtype_of, overrides_call
from ..step import Weights, shapes_of
from .traffic import cache_bytes, decoded_bytes, weight_bytes

Stretch = tuple[int, Hashable]  # the length at which a text stops being computed under a cache salt


class ModelAdapter:
    """For any model that is `Served`. Adapters of alike models are equal."""

    prefill_bytes = 256 << 10  # of temporaries, for each token; as for 30 billion parameters
    decoded_bytes = 0  # of the weights that XLA must write out in full for a prefill pass
    has_experts = False
    packs_prompts = True
    piece_alignment = 1
    separable_layers = 0  # the first so many are all that prefill needs, and can run apart from the model
    has_own_cache = False  # that the engine can only copy whole
    shares_caches = False  # some layer reads another's

    def __init__(self, structure: Any, weights: list[Any], kv_cache_dtype: str | None) -> None:
        self.structure, self.weights, self.kv_cache_dtype = structure, weights, kv_cache_dtype
        self.model = model = structure.unflatten(weights)
        self.devices, self.weight_specs, self.pool_spec = (
            devices_of(model),
            weight_specs(model),
            cache_spec(model),
        )
        self.bans, self.footprint = bans_of(model), self._measure(pool := self.pool(1, 1))
        self.dtype, self.held_bytes = dtype_of(model), size_in_bytes(shard_shapes(model))
        self.widest_head = max(
            (cache[0].shape[-1] for cache in pool if cache and not isinstance(cache, State)), default=0
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModelAdapter) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self.structure)

    @property
    def _identity(self) -> tuple[Any, ...]:
        return self.structure, self.weights, self.kv_cache_dtype

    @functools.cached_property
    def kinds(self) -> Sequence[LayerKind]:
        return [LayerKind()] * len(self.pool(1, 1))

    @property
    def active_parameters(self) -> int:
        """About as many as one token meets on one device."""
        return sum(weight.size for weight in self.weights)

    def pool(self, pages: int, page_size: int, window_pages: int = 0, states: int = 1) -> list[Any]:
        """The shapes of each layer's cache."""

        def is_pool(array: Any) -> bool:
            return getattr(array, "ndim", None) == 4 and array.shape[::2] == (pages, page_size)

        def is_pair(cache: Any) -> bool:
            return isinstance(cache, tuple | list) and len(cache) == 2 and all(map(is_pool, cache))

        pool = self._empty_cache(pages, page_size)
        if not (isinstance(pool, tuple | list) and pool and all(map(is_pair, pool))):
            raise ValueError(
                "empty_cache(pages, page_size) must give a list with each layer's keys and values, "
                "as a pair of arrays [pages, heads, page_size, size]."
            )
        return list(map(self._held, pool))

    def emptied(self, pool: list[Any]) -> list[Any]:
        """Arrays of these shapes, before any token."""
        return jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), pool)

    def stretches(self, prompt: int, limit: int) -> list[Stretch]:
        """For a text that grows from one length to the other. It is recomputed for a second stretch."""
        return [(limit, 0)]

    def weight_bytes(self, tokens: int) -> float:
        """What a step of so many tokens reads of the weights, on each device."""
        return self.held_bytes

    def bytes_per_step(self, positions: Sequence[int], tokens: int = 1) -> float:
        return self.held_bytes + sum(positions) * self.footprint.token_bytes

    def _empty_cache(self, pages: int, page_size: int) -> Any:
        def empty(weights: Weights) -> Any:
            return self.structure.unflatten(weights).empty_cache(pages, page_size)

        return shapes_of(jax.eval_shape(empty, self.weights))

    def _held(self, cache: Any) -> tuple[Any, ...]:
        return tuple(abstract(part.shape, part.dtype, self.kv_cache_dtype) for part in cache)

    def _measure(self, pool: list[Any]) -> Footprint:
        windows = [kind.window or 0 for kind in self.kinds]
        windowed = size_in_bytes([cache for cache, window in zip(pool, windows, strict=True) if window])
        state = size_in_bytes([cache for cache in pool if isinstance(cache, State)])
        return Footprint(
            (size_in_bytes(pool) - state) // self.devices, windowed // self.devices, max(windows), state
        )


class DecoderAdapter(ModelAdapter):
    """For a model from `load`, whose config says more."""

    def __init__(self, structure: Any, weights: list[Any], kv_cache_dtype: str | None) -> None:
        super().__init__(structure, weights, kv_cache_dtype)
        model, config = self.model, self.model.config
        self._cache_bytes = cache_bytes(model, kv_cache_dtype)
        self._weight_bytes = weight_bytes(model)
        self.prefill_bytes, self.decoded_bytes = _prefill_bytes(model), decoded_bytes(model)
        self.has_experts = config.routing is not None
        self.packs_prompts = not overrides_call(model)  # which is given one first position for a row
        self.piece_alignment = BLOCK if config.is_recurrent else 1
        # Layers after the last that stores anything serve only the logits.
        depth = max(at for at, cache in enumerate(model.cache_shapes(1, 1)) if cache) + 1
        self.shares_caches = any(config.owner_of(at) != at for at in range(len(config.layers)))
        is_plain = type(model).forward is Decoder.forward and not overrides_call(model)
        self.separable_layers = (
            depth if is_plain and all(config.owner_of(at) == at for at in range(depth)) else 0
        )

    @functools.cached_property
    def kinds(self) -> Sequence[LayerKind]:
        return tuple(self.model.config.layers)

    @property
    def active_parameters(self) -> int:
        config = self.model.config
        hidden = config.routing.chosen * config.routing.width if config.routing else config.mlp_width
        columns = 2 * (config.heads + config.kv_heads) * config.head_size + 3 * hidden
        return int(len(config.layers) * config.width * columns // self.devices)

    def pool(self, pages: int, page_size: int, window_pages: int = 0, states: int = 1) -> list[Any]:
        return [
            with_rows(cache, states)
            if isinstance(cache, State)
            else with_rows(self._held(cache), window_pages if kind.window and window_pages else pages)
            for kind, cache in zip(self.kinds, self._empty_cache(pages, page_size), strict=True)
        ]

    def stretches(self, prompt: int, limit: int) -> list[Stretch]:
        """Under some rope scalings, a long text's keys depend on its length, which is then its salt."""
        rotaries = (kind.rotary for kind in self.kinds if kind.rotary)
        scaling = next((rotary.dynamic for rotary in rotaries if rotary.dynamic), None)
        if not isinstance(scaling, LongScaling):
            return [(limit, prompt if scaling and prompt > scaling.trained else 0)]
        long = scaling.trained + 1  # at which all its keys take other angles at once
        return (
            [(long, 0), (limit, long)] if prompt < long < limit else [(limit, long if prompt >= long else 0)]
        )

    def weight_bytes(self, tokens: int) -> float:
        return self._weight_bytes(tokens)

    def bytes_per_step(self, positions: Sequence[int], tokens: int = 1) -> float:
        caches = len(positions) * self._cache_bytes(sum(positions) / len(positions), tokens)
        return self.weight_bytes(len(positions) * tokens) + caches


class StepAdapter(ModelAdapter):
    """For a StepModel."""

    has_own_cache = True

    def pool(self, pages: int, page_size: int, window_pages: int = 0, states: int = 1) -> list[Any]:
        return shapes_of(jax.eval_shape(lambda: self.model.empty_cache(states)))

    def emptied(self, pool: list[Any]) -> list[Any]:
        return self.model.empty_cache(max((len(leaf) for leaf in jax.tree.leaves(pool)), default=0))

    def bytes_per_step(self, positions: Sequence[int], tokens: int = 1) -> float:
        return self.held_bytes + self.footprint.state_bytes * sum(positions) / self.model.context

    def _measure(self, pool: list[Any]) -> Footprint:
        return Footprint(0, state_bytes=max(size_in_bytes(pool), 1))


def _prefill_bytes(model: Decoder) -> int:
    config = model.config
    values = 3 * config.mlp_width + 2 * config.heads * config.head_size + 3 * config.width
    if routing := config.routing:
        values += routing.chosen * (4 * config.width + 2 * routing.experts)
    recurrent = [kind for kind in config.layers if isinstance(kind, Recurrent)]
    # In float32: some copies of the convolution's channels, and of a memory for each block of tokens.
    wide = (8 * kind.inputs[1] + 4 * math.prod(kind.memory or [0]) // BLOCK for kind in recurrent)
    return values * model.dtype.itemsize + 4 * max(wide, default=0)


def adapter_of(weights: Weights, structure: Any, kv_cache_dtype: str | None = None) -> ModelAdapter:
    return _adapter(structure, tuple((weight.shape, weight.dtype) for weight in weights), kv_cache_dtype)


@functools.lru_cache(maxsize=16)
def _adapter(structure: Any, types: tuple[tuple[Any, Any], ...], kv_cache_dtype: str | None) -> ModelAdapter:
    weights = [jax.ShapeDtypeStruct(*kind) for kind in types]
    model = structure.unflatten(weights)
    kind = (
        DecoderAdapter
        if isinstance(model, Decoder)
        else StepAdapter
        if isinstance(model, StepModel)
        else ModelAdapter
    )
    return kind(structure, weights, kv_cache_dtype)
