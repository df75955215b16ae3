"""Reads prompts into the pool with XLA, a chunk at a time.

A Decoder runs in stretches of layers. Alike stretches share a program, so a deep model compiles nearly as
fast as a shallow one. Any other model runs whole, as does one that overrides `forward` or `__call__`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_mpk.models import Decoder, LayerKind, Span
from jax_mpk.models.caches import State, capacity_of
from jax_mpk.models.decoder import Recurrent
from jax_mpk.models.layers.prefill_attention import Chunk, History, history_before
from jax_mpk.models.layers.recurrence import BLOCK
from jax_mpk.models.parallel import AXIS, WHOLE, Devices, cache_spec, weight_specs

from .lanes import NO_SEAT
from .pages import BLANK
from .served import dtype_of, overrides_call, run_model
from .step import Weights, full_precision, shapes_of, split_pages

_GPU_SIZES = (128, 256, 512, 1024, 2048, 4096, 8192)
_CPU_SIZES = (32, 128, 512)
_GPU_OVERHEAD, _CPU_OVERHEAD = 384, 16  # of one more chunk, in tokens: it reads the weights again
MOST_TEMPORARY_BYTES = 1e9
_UNKNOWN_BYTES_A_TOKEN = 256 << 10  # as for 30 billion parameters
_GPU_STRETCH = 16  # layers. A call costs the host longer than a short prompt's layer takes a GPU

_OPTIONS = {
    # XLA's autotuner takes seconds, and copies of the operands, to save microseconds on a prompt.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    # XLA drops every CUDA graph whenever it compiles, and making one again takes longer than a short prompt.
    "xla_gpu_enable_command_buffer": "",
    # So a short prompt waits for the host's launches, and these two make them cheaper and fewer.
    "xla_gpu_enable_cublaslt": False,
    "xla_gpu_dot_merger_threshold_mb": 16,  # merging copies the weights in every call
}
quick_jit = partial(jax.jit, compiler_options=_OPTIONS)


class Place(NamedTuple):
    """A chunk's header. Its pages and its tokens follow."""

    start: int
    length: int
    prompt_length: int
    seat: int = NO_SEAT


_HEADER = len(Place._fields)


def chunk_sizes(model: Any, context: int, room: float, most: int | None = None) -> tuple[int, ...]:
    """What chunks are padded to. The largest keeps its temporaries to 1 GB, or half of the room left."""
    sizes = _CPU_SIZES if jax.default_backend() == "cpu" else _GPU_SIZES
    fitting = min(MOST_TEMPORARY_BYTES, room / 2) / _bytes_a_token(model)
    largest = min(fitting, 2 * context - 1, most or sizes[-1])
    return tuple(size for size in sizes if size <= largest) or sizes[:1]


def _bytes_a_token(model: Any) -> int:
    if not isinstance(model, Decoder):
        return _UNKNOWN_BYTES_A_TOKEN
    config = model.config
    values = 3 * config.mlp_width + 2 * config.heads * config.head_size + 3 * config.width
    if routing := config.routing:
        values += routing.chosen * (4 * config.width + 2 * routing.experts)
    recurrent = [kind for kind in config.layers if isinstance(kind, Recurrent)]
    # In float32: some copies of the convolution's channels, and of a memory for each block of tokens.
    wide = (8 * kind.inputs[1] + 4 * math.prod(kind.memory or [0]) // BLOCK for kind in recurrent)
    return values * model.dtype.itemsize + 4 * max(wide, default=0)


def chunk_size(sizes: tuple[int, ...], tokens: int) -> int:
    """The first chunk on the cheapest way through so many tokens."""
    return _cheapest(sizes, tokens, chunk_overhead())[1]


def chunk_overhead() -> int:
    return _CPU_OVERHEAD if jax.default_backend() == "cpu" else _GPU_OVERHEAD


def _cheapest(sizes: tuple[int, ...], tokens: int, overhead: int) -> tuple[int, int]:
    if tokens > sizes[-1]:
        return 0, sizes[-1]
    whole = next(size for size in sizes if size >= tokens)
    options = [(whole + overhead, whole)]
    for part in [size for size in sizes if size < tokens][-1:]:
        options.append((part + overhead + _cheapest(sizes, tokens - part, overhead)[0], part))
    return min(options)


@functools.cache
def widest_fused_head() -> int:
    """What cuDNN's attention takes on this device."""
    device = jax.local_devices()[0]
    return 0 if device.platform == "cpu" else 256 if float(device.compute_capability) >= 9 else 128


class _Stretch(NamedTuple):
    """Consecutive layers, without their weights."""

    nesting: Any
    kinds: tuple[LayerKind, ...]
    weights: tuple[Any, ...]
    cache: tuple[Any, ...]
    is_first: bool
    is_last: bool


class _Call(NamedTuple):
    program: int
    leaves: list[int]  # among the model's weights
    layers: slice  # of the pool


class Prefill:
    """The programs for one model and one shape of pool.

    Each takes weights, caches and what the last one gave, starting from the chunk. It gives the new caches,
    and the last one also whether all that was stored is finite.
    """

    def __init__(
        self,
        structure: Any,
        weights: Weights,
        pool: Any,
        width: int,
        has_window_pages: bool = False,
        devices: int = 1,
    ) -> None:
        self._devices, shapes = Devices(devices), structure.unflatten(weights)
        self._weight_specs, self._pool_spec = weight_specs(shapes), cache_spec(shapes)
        self._structure, self._weights, self._pool, self._width = structure, weights, pool, width
        self._columns = 2 * width if has_window_pages else width
        self._page_size, self._dtype = capacity_of(pool), dtype_of(shapes)
        self._compiled: dict[tuple[int, History], dict[int, jax.stages.Compiled]] = {}
        self._programs: list[Callable[..., Any]] = [self._run_whole]
        self._calls = [_Call(0, list(range(len(weights))), slice(None))]
        model = structure.unflatten(range(len(weights)))
        if (
            isinstance(model, Decoder)
            and type(model).forward is Decoder.forward
            and not overrides_call(model)
        ):
            # Layers after the last that stores anything serve only the logits, which prefill does not need.
            depth = max(at for at, cache in enumerate(pool) if cache) + 1
            if all(model.config.owner_of(at) == at for at in range(depth)):
                self._cut_into_stretches(model, depth)

    def _cut_into_stretches(self, numbered: Decoder, depth: int) -> None:
        layers, count = list(numbered.layers), 1 if jax.default_backend() == "cpu" else _GPU_STRETCH
        self._outside_layers = sorted({*range(len(self._weights))} - {*jax.tree.leaves(layers)})
        stretches: dict[_Stretch, int] = {}
        self._calls = []
        for first in range(0, depth, count):
            own = slice(first, min(first + count, depth))
            leaves, nesting = jax.tree.flatten(layers[own])
            leaves += self._outside_layers if first == 0 else []
            shapes = tuple(self._weights[at] for at in leaves), tuple(self._pool[own])
            stretch = _Stretch(nesting, numbered.config.layers[own], *shapes, first == 0, own.stop == depth)
            self._calls.append(_Call(stretches.setdefault(stretch, len(stretches)), leaves, own))
        self._programs = [partial(self._run_stretch, stretch) for stretch in stretches]

    def is_compiled(self, size: int, start: int) -> bool:
        return (size, history_before(start)) in self._compiled

    def compile(self, size: int, start: int) -> None:
        history, compiled = history_before(start), dict[int, jax.stages.Compiled]()
        carried = jax.ShapeDtypeStruct((_HEADER + self._columns + size,), jnp.int32)
        with full_precision(self._dtype):
            for program, leaves, layers in self._calls:
                if program not in compiled:
                    run = self._devices.jit(
                        partial(self._programs[program], history),
                        ([self._weight_specs[at] for at in leaves], self._pool_spec, WHOLE),
                        (self._pool_spec, WHOLE),
                        donate_argnums=1,
                        compiler_options=_OPTIONS,
                    )
                    lowered = run.lower([self._weights[at] for at in leaves], self._pool[layers], carried)
                    compiled[program], carried = lowered.compile(), shapes_of(lowered.out_info[1])
        self._compiled[size, history] = compiled

    def run(
        self,
        weights: Weights,
        pool: Any,
        text: Sequence[int],
        place: Place,
        pages: Sequence[int],
        size: int,
    ) -> tuple[Any, jax.Array]:
        """Consumes the pool. Gives the new one, and whether all that was stored is finite."""
        start, count, pages = place.start, place.length, pages[: self._columns]
        chunk = np.full(_HEADER + self._columns + size, BLANK, np.int32)
        chunk[: _HEADER + len(pages)] = [*place, *pages]
        # Padding repeats the last token, since another might bring a NaN that the prompt does not have.
        chunk[-size:] = text[start + count - 1]
        chunk[-size:][:count] = text[start : start + count]
        carried: Any = chunk
        compiled, updated = self._compiled[size, history_before(start)], list(pool)
        for program, leaves, layers in self._calls:
            own = [weights[at] for at in leaves]
            updated[layers], carried = compiled[program](own, pool[layers], carried)
        carried.copy_to_host_async()
        return updated, carried

    def _unpack(self, chunk: jax.Array, history: History) -> tuple[jax.Array, Span]:
        header, pages, tokens = jnp.split(chunk, [_HEADER, _HEADER + self._columns])
        start, length, prompt_length, seat = header[:, None]
        pages, window_pages = split_pages(pages[None], self._width)
        span = Span.causal(start, len(tokens), self._width * self._page_size, pages)
        own = Chunk(length[0], history, widest_fused_head())
        return tokens[None], span._replace(
            lengths=prompt_length, chunk=own, seats=seat, window_pages=window_pages
        )

    def _run_stretch(
        self, stretch: _Stretch, history: History, weights: Weights, caches: Any, carried: Any
    ) -> tuple[Any, Any]:
        chunk, x = (carried, None) if stretch.is_first else carried
        tokens, span = self._unpack(chunk, history)
        weights, outside = weights[: stretch.nesting.num_leaves], weights[stretch.nesting.num_leaves :]
        if stretch.is_first:
            given = dict(zip(self._outside_layers, outside, strict=True))
            x = self._structure.unflatten(map(given.get, range(len(self._weights)))).embed(
                tokens, span.positions
            )
        spans, updated = {kind: span.seen_by(kind) for kind in dict.fromkeys(stretch.kinds)}, []
        for layer, kind, cache in zip(stretch.nesting.unflatten(weights), stretch.kinds, caches, strict=True):
            # Or XLA could widen every layer's weights at the start, and hold them all.
            layer, x = jax.lax.optimization_barrier((layer, x))
            x, cache = layer(x, spans[kind], cache)
            updated.append(_as_tuple(cache))
        # A NaN in any layer reaches the last, of which nothing is needed but its cache.
        return updated, self._is_finite(updated[-1], spans[kind]) if stretch.is_last else (chunk, x)

    def _run_whole(self, history: History, weights: Weights, pool: Any, chunk: jax.Array) -> tuple[Any, Any]:
        tokens, span = self._unpack(chunk, history)
        model = self._structure.unflatten(weights)
        updated = list(map(_as_tuple, run_model(model, tokens, span, pool)[1]))
        kinds = model.config.layers if isinstance(model, Decoder) else [LayerKind()] * len(pool)
        layers = zip(updated, kinds, strict=True)
        flags = [self._is_finite(cache, span.seen_by(kind)) for cache, kind in layers if cache]
        return updated, jnp.stack(flags).all()

    def _is_finite(self, cache: Any, span: Span) -> jax.Array:
        """A NaN that stayed in a page would reach whoever has that page next, though it is masked."""
        assert span.pages is not None
        count = -(-span.positions.shape[1] // self._page_size) + 1
        pages = jnp.take(span.pages[0], span.first_slots // self._page_size + jnp.arange(count), mode="clip")
        own: Any = span.seats if isinstance(cache, State) else pages
        arrays = (jnp.take(each, own, 0, mode="clip") for each in jax.tree.leaves(cache))
        is_finite = jnp.stack([jnp.isfinite(each).all() for each in arrays]).all()
        return is_finite if self._devices.count == 1 else jax.lax.pmin(is_finite.astype(jnp.int32), AXIS) == 1


def _as_tuple(cache: Any) -> Any:
    return cache if isinstance(cache, State) else tuple(cache)
