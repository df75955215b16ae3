"""Prefill passes: XLA takes pieces of prompts, packed end to end, and writes their keys and values.

A Decoder runs in groups of layers. Alike groups share a program, so a deep model compiles nearly as fast as
a shallow one. Any other model runs whole, as does one that overrides `forward` or `__call__`.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_mpk.models import LayerKind, Span
from jax_mpk.models.caches import State, stored_tokens
from jax_mpk.models.decoder import run_layers
from jax_mpk.models.layers.prefill_attention import Chunk, History
from jax_mpk.models.parallel import AXIS, WHOLE, Devices

from ..kv_cache.geometry import Geometry
from ..sampling.logprobs import LogprobArrays, prompt_logprobs
from ..served import run_model
from ..step import Weights, full_precision, listening, shapes_of
from .adapter import ModelAdapter
from .compiling import lowered
from .inputs import Inputs, Packing

_LARGEST_GROUP = 16

QUICK_OPTIONS = {
    # XLA's autotuner takes seconds, and copies of the operands, to save microseconds on a prompt.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    # XLA drops every CUDA graph whenever it compiles, and making one again takes longer than a short prompt.
    "xla_gpu_enable_command_buffer": "",
    # So a short prompt waits for the host's launches, and these two make them cheaper and fewer.
    "xla_gpu_enable_cublaslt": False,
    "xla_gpu_dot_merger_threshold_mb": 16,  # merging copies the weights in every call
}
quick_jit = partial(jax.jit, compiler_options=QUICK_OPTIONS)


class Pass(NamedTuple):
    """What a prefill program is compiled for."""

    size: int
    pieces: int
    history: History
    scores: bool = False  # it gives the logprob of the token that follows each

    def __str__(self) -> str:
        prompts = "one prompt" if self.pieces == 1 else f"up to {self.pieces} prompts"
        work = "scoring" if self.scores else "prefill"
        return f"{work} of {self.size:,} tokens of {prompts}, with history: {self.history}"


@functools.cache
def widest_fused_head() -> int:
    """What cuDNN's attention takes on this device."""
    device = jax.local_devices()[0]
    return 0 if device.platform == "cpu" else 256 if float(device.compute_capability) >= 9 else 128


class Prefilled(NamedTuple):
    is_finite: Any  # all that was stored
    logprobs: LogprobArrays | None = None  # for each row, if they are scored


class _Group(NamedTuple):
    """Consecutive layers, without their weights."""

    nesting: Any
    kinds: tuple[LayerKind, ...]
    weights: tuple[Any, ...]
    cache: tuple[Any, ...]
    is_first: bool
    is_last: bool
    taps: tuple[int, ...]


class _Call(NamedTuple):
    program: int
    leaves: list[int]  # among the model's weights
    layers: slice  # of the pool


class Prefill:
    """The programs for one model and one shape of pool.

    Each takes weights, caches and what the last one gave, starting from the inputs. It gives the new caches
    and the outputs of its tapped layers, and the last one also a `Prefilled`.
    """

    def __init__(
        self,
        adapter: ModelAdapter,
        pool: Any,
        geometry: Geometry,
        devices: int = 1,
        has_window_pool: bool = True,
        taps: Sequence[int] = (),
        scores: bool = False,
    ) -> None:
        self._adapter, self._pool, self._geometry = adapter, pool, geometry
        self._devices, self._has_window_pool, self._taps = Devices(devices), has_window_pool, sorted({*taps})
        self.compiled: dict[Pass, list[jax.stages.Compiled]] = {}  # for each call
        self._programs: list[Callable[..., Any]] = [self._run_whole]
        self._calls = [_Call(0, list(range(len(adapter.weights))), slice(None))]
        self._scores, depth = scores, adapter.separable_layers
        if scores and depth:
            depth = 0 if adapter.shares_caches else len(adapter.kinds)
        if depth > max(taps, default=0):
            self._cut_into_groups(depth)

    def _cut_into_groups(self, depth: int) -> None:
        adapter, every = self._adapter, range(len(self._adapter.weights))
        layers = list(adapter.structure.unflatten(every).layers)
        self._outside_layers = sorted({*every} - {*jax.tree.leaves(layers)})

        def group_of(first: int, end: int) -> tuple[_Group, list[int]]:
            leaves, nesting = jax.tree.flatten(layers[own := slice(first, end)])
            leaves += self._outside_layers if end == 0 or (self._scores and end == depth) else []
            shapes = tuple(adapter.weights[at] for at in leaves), tuple(self._pool[own])
            taps = tuple(tap - first for tap in self._taps if first <= tap < end)
            return _Group(nesting, tuple(adapter.kinds[own]), *shapes, end == 0, end == depth, taps), leaves

        groups, size = dict[_Group, int](), 1
        if jax.default_backend() != "cpu":
            size = group_size([hash(group_of(at, at + 1)[0]) for at in range(depth)])
        self._calls = []
        for first, end in itertools.pairwise([0, *range(0, depth, size), depth]):  # the first only embeds
            group, leaves = group_of(first, end)
            self._calls.append(_Call(groups.setdefault(group, len(groups)), leaves, slice(first, end)))
        self._programs = [partial(self._run_group, group) for group in groups]

    def packing(self, shape: Pass) -> Packing:
        return Packing(self._geometry, 0, shape.pieces, shape.size)

    def compile(self, shape: Pass) -> None:
        adapter, carried, calls = self._adapter, self.packing(shape).shape, []
        compiled: dict[tuple[int, str], tuple[jax.stages.Compiled, Any]] = {}  # with what each gives
        with full_precision(adapter.dtype):
            for program, leaves, layers in self._calls:
                if (key := (program, repr(carried))) not in compiled:
                    run = self._devices.jit(
                        partial(self._programs[program], shape),
                        ([adapter.weight_specs[at] for at in leaves], adapter.pool_spec, WHOLE),
                        (adapter.pool_spec, WHOLE, WHOLE),
                        donate_argnums=1,
                        compiler_options=QUICK_OPTIONS,
                    )
                    own = lowered(run, [adapter.weights[at] for at in leaves], self._pool[layers], carried)
                    compiled[key] = own.compile(), shapes_of(own.out_info[1])
                call, carried = compiled[key]
                calls.append(call)
        self.compiled[shape] = calls

    def run(
        self, shape: Pass, weights: Weights, pool: Any, packed: np.ndarray
    ) -> tuple[Any, Prefilled, dict[int, jax.Array]]:
        """Consumes the pool. Gives the new one first, and the taps' outputs last."""
        carried: Any = packed
        updated, tapped = list(pool), []
        for call, (_, leaves, layers) in zip(self.compiled[shape], self._calls, strict=True):
            updated[layers], carried, heard = call([weights[at] for at in leaves], pool[layers], carried)
            tapped += heard
        jax.copy_to_host_async(carried)
        return updated, carried, dict(zip(self._taps, tapped, strict=True))

    def _unpack(
        self, shape: Pass, packed: jax.Array, taps: Sequence[int]
    ) -> tuple[jax.Array, Span, jax.Array, Callable[[], list[jax.Array]]]:
        """The tokens, their span, which of them are no padding, and what gives the taps' outputs."""
        inputs = self.packing(shape).unpack(packed)
        span, chunk = packed_span(shape, inputs, self._geometry)
        span, heard = listening(span if self._has_window_pool else span._replace(window_pages=None), taps)
        return (
            inputs.tokens[None],
            span,
            chunk.is_real,
            lambda: [x.astype(self._adapter.dtype) for x in heard()],
        )

    def _run_group(
        self, group: _Group, shape: Pass, weights: Weights, caches: Any, carried: Any
    ) -> tuple[Any, Any, Any]:
        packed, x = (carried, None) if group.is_first else carried
        (tokens, span, is_real, heard), adapter = self._unpack(shape, packed, group.taps), self._adapter
        weights, outside = weights[: group.nesting.num_leaves], weights[group.nesting.num_leaves :]
        given = dict(zip(self._outside_layers, outside, strict=False))
        ends = adapter.structure.unflatten(map(given.get, range(len(adapter.weights))))
        if group.is_first:
            x = ends.embed(tokens, span.positions)
        x, updated = run_layers(group.nesting.unflatten(weights), group.kinds, x, span, caches)
        updated = list(map(_as_tuple, updated))
        if group.is_last:
            is_finite = stored_finite(adapter, updated, group.kinds, span, is_real)
            return updated, self._prefilled(shape, packed, is_finite, lambda: ends.logits(x)), heard()
        return updated, (packed, x), heard()

    def _run_whole(self, shape: Pass, weights: Weights, pool: Any, packed: jax.Array) -> tuple[Any, Any, Any]:
        (tokens, span, is_real, heard), adapter = self._unpack(shape, packed, self._taps), self._adapter
        logits, updated = run_model(adapter.structure.unflatten(weights), tokens, span, pool)
        is_finite = stored_finite(
            adapter, updated := list(map(_as_tuple, updated)), adapter.kinds, span, is_real
        )
        return updated, self._prefilled(shape, packed, is_finite, lambda: logits), heard()

    def _prefilled(
        self, shape: Pass, packed: jax.Array, is_finite: jax.Array, logits: Callable[[], jax.Array]
    ) -> Prefilled:
        if not self._scores:
            return Prefilled(is_finite)
        inputs = self.packing(shape).unpack(packed)
        _, chunk = packed_span(shape, inputs, self._geometry)
        rated = prompt_logprobs(logits()[0], following_tokens(inputs, chunk))
        return Prefilled(is_finite & ~(jnp.isnan(rated.chosen) & chunk.is_real).any(), rated)


def group_size(layers: Sequence[int]) -> int:
    """For layers of which alike ones have one number. It weighs the layers to compile against the calls.

    A call costs the host longer than a short prompt's layer takes a GPU.
    """

    def cost(size: int) -> int:
        groups = [tuple(layers[at : at + size]) for at in range(0, len(layers), size)]
        return sum(map(len, {*groups})) + len(groups)

    return min(range(_LARGEST_GROUP, 0, -1), key=cost)


def packed_span(shape: Pass, inputs: Inputs, geometry: Geometry) -> tuple[Span, Chunk]:
    chunk = Chunk(shape.size, inputs.offsets, inputs.counts, shape.history, widest_fused_head())
    return Span.packed(inputs.starts, chunk, geometry.capacity, inputs.pages)._replace(
        lengths=inputs.prompt_lengths[chunk.owners][None],
        request_slots=inputs.request_slots,
        window_pages=inputs.window_pages,
    ), chunk


def following_tokens(inputs: Inputs, chunk: Chunk) -> jax.Array:
    is_last = chunk.places + 1 == inputs.counts[chunk.owners]
    return jnp.where(is_last, inputs.last_tokens[chunk.owners], jnp.roll(inputs.tokens, -1))


def stored_finite(
    adapter: ModelAdapter, caches: Any, kinds: Sequence[LayerKind], span: Span, is_checked: jax.Array
) -> jax.Array:
    """A NaN that stayed in a page would reach whoever has that page next, though it is masked."""
    layers, flags = [(cache, kind) for cache, kind in zip(caches, kinds, strict=True) if cache], []
    # In a plain stack of layers, a NaN in any of them reaches the last.
    for cache, kind in layers[-1:] if adapter.separable_layers else layers:
        for array in jax.tree.leaves(cache):
            if isinstance(cache, State):
                flags.append(jnp.isfinite(array.at[span.request_slots].get(mode="fill", fill_value=0)).all())
            else:
                stored = stored_tokens(array, span.pages_of(kind), *span.stored_at())
                flags.append((jnp.isfinite(stored).all((1, 2)) | ~is_checked).all())
    is_finite = jnp.array(flags, bool).all()
    return is_finite if adapter.devices == 1 else jax.lax.pmin(is_finite.astype(jnp.int32), AXIS) == 1


def _as_tuple(cache: Any) -> Any:
    return cache if isinstance(cache, State) else tuple(cache)
