"""Sizes an engine for its model and its device: the KV cache, the shapes of its programs, and their costs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jax_mpk import runtime
from jax_mpk.models.layers.prefill_attention import FUSED_BLOCK

from ..config import MAX_BATCH, EngineConfig
from ..kv_cache import sizing
from ..kv_cache.geometry import Footprint, Geometry, window_pages_needed
from ..scheduler import MOST_IN_FLIGHT, Budget, Costs, Shapes
from ..scheduler.costs import Mixed
from ..scheduler.scheduler import MOST_PIECES
from ..speculation.budget import NodeBudget
from ..speculation.policy import ChunkLengths
from ..speculation.proposers import proposer_for
from .adapter import ModelAdapter

_NARROW_BATCH = 16  # for a CPU, and for XLA, whose attention copies every request's whole capacity
_FREE_ROWS = 64  # that cost a GPU about what one does
_TREE_ROWS, _CPU_TREE_ROWS = 2 * _FREE_ROWS, 32  # for all requests, with wgmma; and on a CPU
_WIDEST_TILED_HEAD = 256
_GPU_PREFILL_SIZES, _CPU_PREFILL_SIZES = (128, 256, 512, 768, 1024, 1536, 2048, 4096, 8192), (32, 128, 512)
_EXACT_SIZES = (1, 4, 16, 64, 256)
_MOST_SCORED = 512  # tokens in a pass that holds all their logits

# Round figures for an H100, in seconds. Only their ratios count, and they only choose between right answers.
_BYTE, _PRODUCT = 1 / 3e12, 2 / 670e12  # to read; of one parameter and one token
_LAYER_HOPS = 10e-6  # in a kernel
_LAYER_KERNELS, _LAYER_LAUNCHES = 30e-6, 250e-6  # under XLA: on the device, and on the host
_UNHIDDEN_WORK, _KERNEL_WORK = 0.9, 2.2  # times that arithmetic: in a kernel bound by memory, and by its rows
_SORTED_WORK = 3  # times a dense pass's, for tokens that are sorted into padded tiles by expert
_PATIENCE = 0.03
_DELIVERY = 100e-6  # what the engine and the server spend on one request's share of a chunk
_CONTENTION = 8e-3  # what the threads of a warm-up may add to its turn
_CHUNK = 0.008  # enough to hide the host's turn, and little to run past a stop token
_GPU_PASS_TOKENS, _CPU_PASS_TOKENS = 384, 16  # what one more pass costs: it reads the weights again


class Setup(NamedTuple):
    context: int
    geometry: Geometry
    lengths: ChunkLengths
    batch_sizes: list[int]
    shapes: Shapes
    mixes_when_cold: bool  # or else a mixed step waits for a warm-up, since its kernel takes long to compile
    speculates: tuple[bool, ...]  # the kinds of step
    nodes: NodeBudget | None
    budget: Budget
    costs: Costs
    least_snapshot_gain: int  # in tokens


def default_batch(adapters: Sequence[ModelAdapter], config: EngineConfig) -> int:
    if jax.default_backend() == "cpu" or (config.engine == "xla" and not adapters[0].has_own_cache):
        return _NARROW_BATCH
    most = MAX_BATCH if _takes_many_rows(adapters[0], config) else _FREE_ROWS
    return sizing.default_batch(_footprint(adapters), _room(adapters), config, most)


def set_up(adapters: Sequence[ModelAdapter], config: EngineConfig, max_batch: int) -> Setup:
    main, tree, is_cpu = adapters[0], config.tree_nodes, jax.default_backend() == "cpu"
    proposer = proposer_for(adapters)
    most_tokens, spare = (
        (1 + proposer.depth(tree), max(map(proposer.slots, range(2, tree + 1)))) if tree else (0, 0)
    )
    footprint, room, lengths = _footprint(adapters), _room(adapters), _chunk_lengths(main, bool(tree))
    batch_sizes, steps = _batch_sizes(config, max_batch), (lengths.speculative or lengths.plain)[-1]
    mixed = _mixed_shapes(batch_sizes, _step_tokens(main, config), footprint.state_bytes > 0)
    pieces = min(MOST_PIECES, max_batch) if main.packs_prompts else 1

    longest = sizing.checked_context(config.context, main.model.context)
    most_prefilled = _prefill_sizes(main, config, pieces * longest, math.inf)[-1]
    # A tree may follow tokens that the last one left in the wrong slots.
    ahead = MOST_IN_FLIGHT * max(lengths.plain[-1], steps * most_tokens) + tree + spare
    prefilled = max([most_prefilled, *(shape.rows for shape in mixed)])
    window_pages = window_pages_needed(config.page_size, footprint.window, max_batch, ahead, prefilled)
    if main.has_own_cache:
        geometry = sizing.fit_caches(footprint, room, max_batch, main.model.context)
        context = min(longest, main.model.context - spare)
        sizes = tuple(
            size for size in _EXACT_SIZES if size < max(min(context, config.prefill_chunk or context), 2)
        )
        affordable = int(sizing.MOST_TEMPORARY_BYTES // footprint.state_bytes)  # a pass copies their caches
        pieces, between = (
            max(1, min(pieces, geometry.states - max_batch - 1, affordable)),
            config.prefill_chunk,
        )
    else:
        geometry, context = sizing.fit_pool(
            footprint, room, config, max_batch, main.model.context, window_pages, spare
        )
        sizes = _prefill_sizes(main, config, pieces * context, room - geometry.bytes_of(footprint))
        between = config.prefill_chunk and sizes[-1]

    scoring_size = max([sizes[0], *(size for size in sizes if size <= _MOST_SCORED)])
    budget = Budget(
        lengths,
        between or math.inf,
        most_tokens,
        spare,
        proposer.lag,
        main.piece_alignment,
        FUSED_BLOCK // config.page_size,
    )
    return Setup(
        context,
        geometry,
        lengths,
        batch_sizes,
        Shapes(sizes, pieces, mixed, mixed, scoring_size, main.has_own_cache),
        config.step_tokens is not None,
        (True,) if config.always_speculates else (True, False) if tree else (False,),
        _node_budget(main, config) if tree else None,
        budget,
        Costs(lambda rows: _CPU_PASS_TOKENS / 2 + rows, lambda size: _CPU_PASS_TOKENS + size)
        if is_cpu
        else gpu_costs(main),
        _CPU_PASS_TOKENS if is_cpu else _GPU_PASS_TOKENS,
    )


def gpu_costs(adapter: ModelAdapter) -> Costs:
    """Fitted to Qwen3-8B. Reading the weights and multiplying by them overlap in part."""
    layers, token = len(adapter.kinds), adapter.active_parameters * _PRODUCT

    def step(rows: int) -> float:
        hops, work = layers * _LAYER_HOPS * (1 + rows / 96), rows * token
        return hops + max(adapter.weight_bytes(rows) * _BYTE + _UNHIDDEN_WORK * work, _KERNEL_WORK * work)

    def prefill(size: int) -> float:
        held, decoded = adapter.weight_bytes(size) * _BYTE, adapter.decoded_bytes * _BYTE
        shorter, longer = sorted((max(held, decoded), size * token))
        dense = layers * _LAYER_KERNELS + longer + shorter / 3 + (decoded and held + decoded)
        return dense * (_SORTED_WORK if adapter.has_experts else 1)

    attention = (adapter.footprint.token_bytes - adapter.footprint.windowed_bytes) * _BYTE
    return Costs(
        step,
        prefill,
        patience=_PATIENCE,
        attention=attention,
        chunk=1.5 * _CHUNK,
        delivery=_DELIVERY,
        launches=layers * _LAYER_LAUNCHES,
        contention=_CONTENTION,
    )


def _footprint(adapters: Sequence[ModelAdapter]) -> Footprint:
    return adapters[0].footprint._replace(token_bytes=sum(each.footprint.token_bytes for each in adapters))


def _room(adapters: Sequence[ModelAdapter]) -> int:
    return sizing.room_beside(sum(each.held_bytes for each in adapters))


def _takes_many_rows(adapter: ModelAdapter, config: EngineConfig) -> bool:
    """Whether the kernel has both its wide matmuls and its tiled attention for this model."""
    if config.engine != "mpk" or jax.default_backend() == "cpu":
        return False
    target = runtime.local_target()
    has_paths = (
        target.arch == 90 and target.tuning.warpgroup_rows >= MAX_BATCH and target.tuning.tiled_from_rows > 0
    )
    suits = adapter.dtype.itemsize == 2 and config.kv_cache_dtype != "int8" and adapter.devices == 1
    return has_paths and suits and adapter.widest_head <= _WIDEST_TILED_HEAD


def _step_tokens(adapter: ModelAdapter, config: EngineConfig) -> int:
    """A kernel has no tensor cores for the float32 blocks in which recurrent layers take a prompt."""
    if config.always_speculates:
        return 0
    suits = _takes_many_rows(adapter, config) and not adapter.footprint.state_bytes
    return config.step_tokens if config.step_tokens is not None else MAX_BATCH if suits else 0


def _node_budget(adapter: ModelAdapter, config: EngineConfig) -> NodeBudget:
    """Beyond these rows a node costs more than it is likely to gain, so a larger batch takes plain steps."""
    rows = _TREE_ROWS if _takes_many_rows(adapter, config) else _FREE_ROWS
    rows = max(_CPU_TREE_ROWS if jax.default_backend() == "cpu" else rows, config.tree_nodes)
    largest = MAX_BATCH if config.always_speculates else rows // 2
    return NodeBudget(config.tree_nodes, rows, largest, adapter.footprint.state_bytes > 0)


def _batch_sizes(config: EngineConfig, max_batch: int) -> list[int]:
    sizes = {*config.batch_sizes}
    sizes |= {*range(_FREE_ROWS, max_batch, _FREE_ROWS)} if _FREE_ROWS in sizes else set()
    return [*sorted(size for size in sizes if size < max_batch), max_batch]


def _mixed_shapes(batch_sizes: Sequence[int], rows: int, is_recurrent: bool) -> list[Mixed]:
    """Each is a kernel, so there are few. A lane without a request can prefill, and costs only logits."""
    fitting = [batch for batch in batch_sizes if batch < rows]
    if is_recurrent:  # whose states would move with each change of the batch's size
        return [Mixed(batch, rows, is_split=True) for batch in fitting or [rows // 2] if rows]
    if not fitting:
        return [Mixed(rows // 2, rows)] if rows else []
    least = max([fitting[0], *(batch for batch in fitting if batch <= _FREE_ROWS)])
    shapes = [Mixed(batch, rows) for batch in fitting if batch >= least]
    return [*shapes, Mixed(least, rows // 2)] if max(least, _FREE_ROWS) < rows // 2 else shapes


def _chunk_lengths(adapter: ModelAdapter, is_speculative: bool) -> ChunkLengths:
    is_cpu = jax.default_backend() == "cpu"
    steps = 4 if is_cpu else min(max(int(_CHUNK / _BYTE / adapter.bytes_per_step([0])), 2), 16)
    speculative = (1, min(steps, 2 if is_cpu else 4)) if is_speculative else ()
    shorter = (steps // part for part in (2, 4) if steps > 2 * part)
    return ChunkLengths(tuple(sorted({1, *shorter, steps})), speculative)


def _prefill_sizes(adapter: ModelAdapter, config: EngineConfig, tokens: int, room: float) -> tuple[int, ...]:
    """For up to so many tokens. The largest keeps its temporaries to 1 GB, or half of the room left."""
    sizes = _CPU_PREFILL_SIZES if jax.default_backend() == "cpu" else _GPU_PREFILL_SIZES
    fitting = min(sizing.MOST_TEMPORARY_BYTES, room / 2) / adapter.prefill_bytes
    largest = min(fitting, 2 * tokens - 1, config.prefill_chunk or sizes[-1])
    return tuple(size for size in sizes if size <= largest) or sizes[:1]
