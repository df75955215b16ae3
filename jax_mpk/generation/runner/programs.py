"""All that is compiled for one model and one shape of pool. Engines that are alike share it."""

from __future__ import annotations

import functools
import gc
import hashlib
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_mpk.models.caches import with_state_rows
from jax_mpk.models.parallel import WHOLE, Devices

from ..kv_cache.geometry import Geometry
from ..sampling import Features
from ..scheduler.scheduler import MOST_PIECES
from ..speculation.budget import NodeBudget, TreeShape
from ..speculation.policy import ChunkLengths
from ..speculation.proposers import proposer_for
from ..step import ModelStep, kernel_wrapper
from .adapter import ModelAdapter
from .chunk import Chunk
from .compiling import lowered
from .decode_loop import DecodeLoop, Masks, Progress
from .draft_prefill import DraftPrefill
from .inputs import Packing
from .lanes import Moves, joined, states_of, with_states
from .placement import running_on
from .prefill import Pass, Prefill
from .step_prefill import StepPrefill

_MOST_EXECUTABLES = 64  # that are kept for later engines, on a CPU


class Variant(NamedTuple):
    """What a decode program is compiled for."""

    batch: int
    features: Features
    rows: int = 0  # of a mixed step
    speculates: bool = False
    is_masked: bool = False  # by the host, in each step

    @staticmethod
    def serving(requests: Sequence[Any], batch: int, rows: int = 0) -> Variant:
        features = Features.union([Features(), *(request.features for request in requests)])
        return Variant(batch, features, rows, is_masked=any(request.is_masked for request in requests))

    def __str__(self) -> str:
        sampler = ", ".join(name for name, is_held in self.features._asdict().items() if is_held) or "greedy"
        return (
            f"decoding for a batch of {self.batch}"
            + f" in {self.rows} rows" * bool(self.rows)
            + f" ({sampler}{', masks' * self.is_masked})"
        )


class Programs:
    """A second model is a draft. Pools and weights come as lists, with one for each model."""

    def __init__(
        self,
        adapters: tuple[ModelAdapter, ...],
        geometry: Geometry,
        lengths: ChunkLengths,
        engine: str,
        nodes: NodeBudget | None = None,
        fallback: bool = False,
        rates_processed: bool = False,
        device: Any = None,
    ) -> None:
        self.adapters, self.geometry, self.lengths = adapters, geometry, lengths
        self.engine, self.nodes, (main, *drafts) = engine, nodes, adapters
        self.devices, self._pool_specs = Devices(main.devices), [each.pool_spec for each in adapters]
        # A draft model may have to catch up from further back than any window, so it takes the main pages.
        self._pools = [main.pool(geometry.pages, geometry.page_size, geometry.window_pages, geometry.states)]
        self._pools += [draft.pool(geometry.pages, geometry.page_size) for draft in drafts]
        as_kernel = kernel_wrapper(engine, fallback)
        self.proposer = proposer_for(adapters, as_kernel) if nodes else None
        taps = self.proposer.taps if self.proposer else ()
        self._step = ModelStep(main.structure, as_kernel, taps, rates_processed)
        self.device, prefill = device, StepPrefill if main.has_own_cache else Prefill
        self.prefills = [
            prefill(adapter, pool, geometry, main.devices, number == 0, taps)
            for number, (adapter, pool) in enumerate(
                zip(adapters[: 1 if taps else 2], self._pools, strict=False)
            )
        ]
        self.scoring = prefill(main, self._pools[0], geometry, main.devices, True, taps, scores=True)
        self.draft_prefill = DraftPrefill(adapters, self._pools[1], geometry) if taps else None
        self.chunks: dict[Variant, dict[int, Any]] = {}  # by their number of steps
        self.moves: dict[int, Moves] = {}  # by batch, for recurrent state
        self.digests: dict[Variant, str] = {}  # with speculation: name a kernel's code across processes
        self.guess_costs: dict[Variant, float] = {}
        self.empty_pools = jax.jit(
            lambda: [adapter.emptied(pool) for adapter, pool in zip(adapters, self._pools, strict=True)],
            out_shardings=self.devices.shardings(self._pool_specs),
        )

    @property
    def executables(self) -> int:
        passes = sum(len(prefill.compiled) for prefill in (*self.prefills, self.scoring))
        return passes + sum(map(len, list(self.chunks.values())))

    def is_compiled(self, program: Variant | Pass) -> bool:
        if isinstance(program, Variant):
            return program in self.chunks
        return all(program in prefill.compiled for prefill in self.prefills_for(program))

    def prefills_for(self, shape: Pass) -> list[Prefill]:
        """For each model."""
        return [self.scoring, *self.prefills[1:]] if shape.scores else self.prefills

    def compile(self, program: Variant | Pass) -> None:
        if not self.is_compiled(program):
            with running_on(self.device):  # on any thread
                self._compile(program)

    def _compile(self, program: Variant | Pass) -> None:
        if isinstance(program, Pass):
            if self.draft_prefill:
                self.draft_prefill.compile(program)
            for prefill in self.prefills_for(program):
                prefill.compile(program)
            return
        for lanes in {program.batch, 1 if program.rows else program.batch} if self.geometry.states else ():
            if lanes not in self.moves:
                self.moves[lanes] = Moves.compile(states_of(self._pools[0]), lanes)
        lengths = self.lengths.speculative if program.speculates else self.lengths.plain
        chunks = {steps: self._lowered(program, steps) for steps in ((1,) if program.rows else lengths)}
        if self.nodes:
            self.digests[program] = hashlib.sha256(chunks[max(chunks)].as_text().encode()).hexdigest()
        self.chunks[program] = {steps: chunk.compile() for steps, chunk in chunks.items()}

    def packing(self, variant: Variant) -> Packing:
        return Packing(self.geometry, variant.batch, MOST_PIECES if variant.rows else 0, variant.rows)

    def kept(self, variant: Variant) -> Progress:
        """What it needs of each request slot. One more slot serves the lanes that have no request."""

        def each_slot(*shape: int, dtype: Any = jnp.int32) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((self.geometry.request_slots + 1, *shape), dtype)

        main, memory = (
            self.adapters[0],
            self.proposer.memory if self.proposer and variant.speculates else None,
        )
        return Progress(
            each_slot(),
            each_slot(),
            each_slot() if variant.speculates else None,
            memory and each_slot(*memory.shape, dtype=memory.dtype),
            each_slot(self.geometry.capacity) if variant.speculates or main.bans.needs_text else None,
            each_slot(main.model.vocabulary) if variant.features.penalties else None,
        )

    def masks(self, variant: Variant) -> Masks:
        biases = self.geometry.request_slots + 1, self.adapters[0].model.vocabulary
        return Masks(
            jax.ShapeDtypeStruct((1 + variant.batch,), jnp.int32), jax.ShapeDtypeStruct(biases, jnp.float32)
        )

    def sampled_rows(self, variant: Variant) -> int:
        shape = self.tree_shape(variant)
        return shape.rows if shape and variant.speculates else variant.batch

    def models_in(self, variant: Variant) -> slice:
        return slice(None if variant.speculates or self.draft_prefill else 1)

    def tree_shape(self, variant: Variant) -> TreeShape | None:
        """For its kind that speculates, if it has one."""
        return self.nodes.shape_for(variant.batch) if self.nodes and not variant.rows else None

    def _chunk(self, variant: Variant, steps: int) -> tuple[Chunk, tuple[Any, ...]]:
        """With the shapes of its arguments."""
        main, used, packing = self.adapters[0], self.models_in(variant), self.packing(variant)
        shape, is_recurrent = (
            self.tree_shape(variant) if variant.speculates else None,
            self.geometry.states > 0 and not main.has_own_cache,
        )
        fits = self.nodes is not None and variant.batch < steps * variant.batch <= self.nodes.rows
        stores_at_end = bool(self.draft_prefill and fits and not shape)
        loop = DecodeLoop(
            main.model, self._step, steps, variant.features, self.proposer, shape, is_recurrent, stores_at_end
        )
        weights = [adapter.weights for adapter in self.adapters[used]]
        pools = [with_state_rows(pool, variant.batch) for pool in self._pools[used]]
        if variant.rows:
            prompt = states_of(with_state_rows(pools[0], 1))
            pools[0] = with_states(pools[0], joined(states_of(pools[0]), prompt))
        masks = self.masks(variant) if variant.is_masked else None
        return Chunk(main, loop, packing), (weights, pools, self.kept(variant), packing.shape, masks)

    def _lowered(self, variant: Variant, steps: int) -> jax.stages.Lowered:
        (chunk, arguments), used = self._chunk(variant, steps), self.models_in(variant)
        weights, pools = [adapter.weight_specs for adapter in self.adapters[used]], self._pool_specs[used]
        specs = (weights, pools, WHOLE, WHOLE, WHOLE), (pools, WHOLE, WHOLE)
        return lowered(self.devices.jit(chunk.decode_chunk, *specs, donate_argnums=(1, 2)), *arguments)


_cached: list[weakref.ref[Programs]] = []


@functools.lru_cache(maxsize=32)
def programs_for(*arguments: Any) -> Programs:
    """XLA maps memory hundreds of times for a CPU's executable, and crashes at Linux's limit of 65,530."""
    held = list(filter(None, (each() for each in _cached)))
    if jax.default_backend() == "cpu" and sum(each.executables for each in held) > _MOST_EXECUTABLES:
        programs_for.cache_clear()
        held.clear()
        gc.collect()
    held.append(Programs(*arguments))
    _cached[:] = map(weakref.ref, held)
    return held[-1]


@functools.partial(jax.jit, donate_argnums=0)
def with_row_copied(arrays: Any, source: jax.Array, target: jax.Array) -> Any:
    """The row is a page in a pool, and a request slot or a snapshot in recurrent state."""
    return jax.tree.map(
        lambda rows: jax.lax.dynamic_update_index_in_dim(rows, rows[source], target, 0), arrays
    )


@functools.partial(jax.jit, donate_argnums=0)
def with_row(rows: jax.Array, slot: jax.Array, row: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(rows, row, slot, 0)
