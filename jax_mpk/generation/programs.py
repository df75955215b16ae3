"""All that is compiled for one model and one shape of pool. Engines that are alike share it."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_mpk.models import Decoder
from jax_mpk.models.caches import State, with_rows, with_state_rows
from jax_mpk.models.memory import size_in_bytes
from jax_mpk.models.parallel import WHOLE, Devices, cache_spec, devices_of, weight_specs
from jax_mpk.models.quantisation.cache_dtypes import abstract

from .bans import bans_of
from .decoding import PAGES, Seated, chunk_function, log_probabilities, row_step
from .pacing import Lengths
from .prefill import Prefill, quick_jit
from .sampling import Controls, Features, Sampling, controls_of
from .speculation import Progress, speculation_function
from .step import Weights, cache_bytes, on_engine, shapes_of, weight_bytes


class Geometry(NamedTuple):
    pages: int  # in the pool
    page_size: int
    width: int  # of a row's table of pages
    seats: int
    window_pages: int = 0  # in the windowed layers, if they have a pool of their own
    states: int = 0  # rows of recurrent state: the seats, then snapshots. A batch's lanes come on top

    @property
    def columns(self) -> int:
        """Of a row's pages in all pools."""
        return self.width * (2 if self.window_pages else 1)


class Footprint(NamedTuple):
    """What a model's cache takes on each device."""

    token_bytes: int  # in all layers that attend
    windowed_bytes: int = 0  # the part of that in layers with a window
    window: int = 0  # the widest
    state_bytes: int = 0  # for each row


class Variant(NamedTuple):
    """What a decode kernel is compiled for."""

    batch: int
    features: Features
    guesses: bool = False


class ModelShape:
    """A model without its weights, and the dtype of its KV cache."""

    def __init__(
        self, structure: Any, types: tuple[tuple[tuple[int, ...], Any], ...], kv_cache_dtype: str | None
    ) -> None:
        self.structure, self._kv_cache_dtype = structure, kv_cache_dtype
        self.weights: list[Any] = [jax.ShapeDtypeStruct(*kind) for kind in types]
        self.model = structure.unflatten(self.weights)
        self.devices = devices_of(self.model)
        self.weight_specs, self.pool_spec = weight_specs(self.model), cache_spec(self.model)
        self.footprint = self._measure()
        self._cache_bytes = (
            cache_bytes(self.model, kv_cache_dtype) if isinstance(self.model, Decoder) else None
        )
        self._weight_bytes = functools.cache(self._read_of_weights)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModelShape) and self._identity == other._identity

    @property
    def _identity(self) -> tuple[Any, ...]:
        return self.structure, self.weights, self._kv_cache_dtype

    def __hash__(self) -> int:
        return hash(self.structure)

    @staticmethod
    def of(weights: Weights, structure: Any, kv_cache_dtype: str | None = None) -> ModelShape:
        return _model_shape(
            structure, tuple((weight.shape, weight.dtype) for weight in weights), kv_cache_dtype
        )

    def pool(self, pages: int, page_size: int, window_pages: int = 0, states: int = 1) -> Any:
        def empty(weights: Weights) -> Any:
            return self.structure.unflatten(weights).empty_cache(pages, page_size)

        pool = shapes_of(jax.eval_shape(empty, self.weights))

        def is_pool(array: Any) -> bool:
            return getattr(array, "ndim", None) == 4 and array.shape[::2] == (pages, page_size)

        def is_pair(cache: Any) -> bool:
            return isinstance(cache, tuple | list) and len(cache) == 2 and all(map(is_pool, cache))

        def held(cache: Any) -> tuple[Any, ...]:
            return tuple(abstract(part.shape, part.dtype, self._kv_cache_dtype) for part in cache)

        if isinstance(self.model, Decoder):
            return [
                with_rows(cache, states)
                if isinstance(cache, State)
                else with_rows(held(cache), window_pages if kind.window and window_pages else pages)
                for kind, cache in zip(self.model.config.layers, pool, strict=True)
            ]
        if not (isinstance(pool, tuple | list) and pool and all(map(is_pair, pool))):
            raise ValueError(
                "empty_cache(pages, page_size) must give a list with each layer's keys and values, "
                "as a pair of arrays [pages, heads, page_size, size]."
            )
        return list(map(held, pool))

    def _measure(self) -> Footprint:
        pool = self.pool(1, 1)
        if not isinstance(self.model, Decoder):
            return Footprint(size_in_bytes(pool))
        windows = [kind.window or 0 for kind in self.model.config.layers]
        windowed = size_in_bytes([cache for cache, window in zip(pool, windows, strict=True) if window])
        state = size_in_bytes([cache for cache in pool if isinstance(cache, State)])
        return Footprint(
            (size_in_bytes(pool) - state) // self.devices, windowed // self.devices, max(windows), state
        )

    def bytes_per_step(self, positions: list[int], tokens: int = 1) -> float:
        if self._cache_bytes is None:
            return self._weight_bytes(1) + sum(positions) * self.footprint.token_bytes
        mean = sum(positions) / len(positions)
        caches = len(positions) * self._cache_bytes(mean, tokens)
        return self._weight_bytes(len(positions) * tokens) + caches

    def _read_of_weights(self, fed: int) -> float:
        return (
            weight_bytes(self.model, fed) if isinstance(self.model, Decoder) else size_in_bytes(self.weights)
        )


_model_shape = functools.lru_cache(maxsize=16)(ModelShape)


class Programs:
    """The second model, if there is one, is a draft. Pools come as a list with one for each model."""

    def __init__(
        self,
        shapes: tuple[ModelShape, ...],
        geometry: Geometry,
        engine: str,
        lengths: Lengths,
        tree_size: int | None,
        fallback: bool = False,
    ) -> None:
        self.shapes, self._geometry, self._engine = shapes, geometry, engine
        self.lengths, self._tree_size, self._fallback = lengths, tree_size, fallback
        self.devices, self._pool_specs = Devices(shapes[0].devices), [shape.pool_spec for shape in shapes]
        self.bans, self._pools, self.prefills = bans_of(shapes[0].model), [], []
        for shape, window_pages in zip(shapes, (geometry.window_pages, 0), strict=False):
            self._pools.append(
                pool := shape.pool(geometry.pages, geometry.page_size, window_pages, geometry.states)
            )
            self.prefills.append(
                Prefill(
                    shape.structure, shape.weights, pool, geometry.width, window_pages > 0, self.devices.count
                )
            )
        shares = (
            size_in_bytes(pool) // shape.devices for pool, shape in zip(self._pools, shapes, strict=True)
        )
        self.pool_bytes = sum(shares) + geometry.seats * shapes[0].footprint.state_bytes
        self.chunks: dict[Variant, dict[int, jax.stages.Compiled]] = {}  # by their number of steps
        self.digests: dict[Variant, str] = {}  # with speculation: name a kernel's code across processes
        self.guess_costs: dict[Variant, float] = {}
        self.empty_pools = jax.jit(
            lambda: jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), self._pools),
            out_shardings=self.devices.shardings(self._pool_specs),
        )

    def seated(self, has_counts: bool) -> Seated:
        """With one more seat, for the rows that have no request."""
        seats, vocabulary = self._geometry.seats + 1, self.shapes[0].model.vocabulary
        counts = jax.ShapeDtypeStruct((seats, vocabulary), jnp.int32) if has_counts else None
        capacity = self._geometry.width * self._geometry.page_size
        texts = jax.ShapeDtypeStruct((seats, capacity), jnp.int32) if self.bans.needs_text else None
        return Seated(jax.ShapeDtypeStruct((seats,), jnp.int32), counts, texts)

    def controls(
        self, rows: Sequence[Sampling], prompt_lengths: Sequence[int], features: Features
    ) -> Controls:
        lengths = np.array(prompt_lengths, np.int32) if self.bans else None
        return controls_of(rows, features)._replace(prompt_lengths=lengths)

    def compile(self, variant: Variant) -> None:
        """A chunk of each length, around the same kernel."""
        controls = shapes_of(
            self.controls([Sampling(seed=0)] * variant.batch, [0] * variant.batch, variant.features)
        )
        weights, width = [shape.weights for shape in self.shapes], self._geometry.width
        build: Callable[[int], Any]
        arguments: tuple[Any, ...]
        in_specs: tuple[Any, ...]
        out_specs: tuple[Any, ...]
        if self._tree_size is None or not variant.guesses:
            step = on_engine(self._engine, row_step(self.shapes[0].structure, width), self._fallback)
            build = functools.partial(chunk_function, self.shapes[0].model, step)
            table = jax.ShapeDtypeStruct((variant.batch, PAGES + self._geometry.columns), jnp.int32)
            pool = with_state_rows(self._pools[0], variant.batch)
            arguments = weights[0], pool, self.seated(variant.features.penalties), table, controls
            donated: tuple[int, ...] = (1, 2)
            in_specs = self.shapes[0].weight_specs, self._pool_specs[0], WHOLE, WHOLE, WHOLE
            out_specs = self._pool_specs[0], WHOLE, WHOLE, WHOLE
        else:
            structures = [shape.structure for shape in self.shapes]
            build = speculation_function(
                self.shapes[0].model, structures, self._engine, self._tree_size, width, self._fallback
            )
            in_specs = [shape.weight_specs for shape in self.shapes], self._pool_specs, WHOLE, WHOLE, WHOLE
            out_specs, donated = ((self._pool_specs, WHOLE), WHOLE), (1,)
            text, table, scalar = (
                jax.ShapeDtypeStruct(shape, jnp.int32)
                for shape in [(width * self._geometry.page_size,), (1, self._geometry.columns), ()]
            )
            arguments = weights, self._pools, Progress(text, scalar, scalar, scalar), table, controls
        lowered = {
            steps: self.devices.jit(build(steps), in_specs, out_specs, donate_argnums=donated).lower(
                *arguments
            )
            for steps in (self.lengths.guessing if variant.guesses else self.lengths.plain)
        }
        if self._tree_size is not None:
            self.digests[variant] = hashlib.sha256(lowered[max(lowered)].as_text().encode()).hexdigest()
        self.chunks[variant] = {steps: chunk.compile() for steps, chunk in lowered.items()}


programs_for = functools.lru_cache(maxsize=32)(Programs)
find_logprobs = quick_jit(log_probabilities)


@functools.partial(jax.jit, donate_argnums=0)
def with_row_copied(arrays: Any, source: jax.Array, target: jax.Array) -> Any:
    """The row is a page in a pool, and a seat or a snapshot in recurrent state."""
    return jax.tree.map(
        lambda rows: jax.lax.dynamic_update_index_in_dim(rows, rows[source], target, 0), arrays
    )


@functools.partial(jax.jit, donate_argnums=0)
def without_nans(pools: Any) -> Any:
    return jax.tree.map(lambda pool: jnp.where(jnp.isfinite(pool), pool, 0), pools)


@functools.partial(jax.jit, donate_argnums=0)
def with_row(rows: jax.Array, seat: jax.Array, row: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(rows, row, seat, 0)
