"""Holds an engine's state on the device, and runs the scheduler's batches there without waiting for them."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

import jax_mpk
from jax_mpk.models.parallel import WHOLE, Devices
from jax_mpk.runtime.host_call import Answerer

from ..kv_cache.block_pool import SINK
from ..kv_cache.manager import Copy
from ..sampling import Logprob
from ..sampling.logprobs import LogprobColumns
from ..sampling.penalties import counts_of
from ..scheduler import Batch, Entry
from ..speculation.draft_cache import DraftGaps
from ..speculation.verification import NOTHING
from ..step import Weights
from .catalog import Catalog, Program
from .chunk import Returned
from .decode_loop import Masks, Progress
from .inputs import NO_SLOT
from .lanes import Lanes, states_of, with_states, without_detours
from .masking import Masker
from .prefill import Pass, Prefilled
from .programs import Programs, Variant, with_row, with_row_copied


class Output(NamedTuple):
    """What a batch gave one request that decodes."""

    tokens: list[int]
    steps: int  # that gave any
    computed: int  # tokens whose keys and values lie in their own slots now
    logprobs: LogprobColumns | None = None


class Result(NamedTuple):
    outputs: list[Output]
    is_finite: bool  # all that was prefilled
    scores: Sequence[list[Logprob]] = ()  # for each piece of a pass that scores: of the tokens that follow


Pending = Callable[[], Result]  # waits for a batch


_sending = threading.RLock()


@cache
def _drain_at_exit(devices: Devices, device: Any) -> None:
    """A batch that ends while Python shuts down would abort the process, as it lets go of its inputs."""
    marker = devices.jit(lambda: 0, (), WHOLE).lower().compile()  # a device runs its work in order

    @atexit.register
    def drain() -> None:
        with suppress(jax.errors.JaxRuntimeError):
            marker().block_until_ready()


class Runner:
    def __init__(self, programs: Programs, catalog: Catalog) -> None:
        self.programs, self.catalog, self._geometry = programs, catalog, programs.geometry
        self.weights: list[Weights] = []  # for each model
        # Devices that got two threads' programs in different orders would wait for each other for ever.
        self._in_order: AbstractContextManager[Any] = (
            _sending if programs.devices.count > 1 else nullcontext()
        )
        self._pools: list[Any] | None = None
        self.forget()
        _drain_at_exit(programs.devices, programs.device)

    def forget(self) -> None:
        """Drops all that is on the device. The pools come back empty when they are next needed."""
        with suppress(RuntimeError):  # their memory must be free before new ones take it
            jax.block_until_ready(self._pools)
        self._pools, self._kept, self._lanes = None, Progress(None, None), Lanes()
        self.masker = Masker(self.programs)
        self._draft_gaps = DraftGaps(self._geometry.page_size) if len(self.programs.prefills) > 1 else None

    def allocate(self) -> list[Any]:
        """The pools, one for each model."""
        if self._pools is None:
            with self._in_order:
                self._pools, self._faults = self.programs.empty_pools(), jax_mpk.runtime.fault_count()
        return self._pools

    def require_no_timeout(self) -> None:
        """A timeout is raised once, perhaps to another engine or thread. Its NaNs spoil the pool."""
        if jax_mpk.runtime.fault_count() != self._faults:
            raise jax.errors.JaxRuntimeError(
                "jax_mpk: a megakernel timed out, and another call was told where."
            )

    def variant_for(self, requests: Sequence[Any]) -> Variant:
        """Compiles it, unless that has been done."""
        return self.catalog.step_for(Variant.serving(requests, len(requests)))

    def run(self, batch: Batch) -> Pending:
        if not batch.steps:
            shape = self.catalog.pass_for(batch.size, batch.prefills, batch.scores)
            with self._in_order:
                self._copy(batch.copies)
                prefilled = self._prefill(shape, batch.prefills, range(len(self.programs.prefills)))
            for entry in batch.prefills:
                if self._draft_gaps:
                    self._draft_gaps.prefilled(entry.pages, entry.start, entry.start + entry.length)
            return partial(_prefill_result, batch, prefilled)
        requests = [entry.state.request for entry in batch.decodes]
        variant = self.catalog.step_for(Variant.serving(requests, batch.lanes or len(requests), batch.size))
        copies, fresh = without_detours(batch.copies, (one.slot for one in batch.decodes if one.is_fresh))
        with self._in_order:
            self._copy(copies)
            return self._decode(batch, variant._replace(speculates=batch.speculates), fresh)

    def rehearse(self, programs: Iterable[Program]) -> None:
        """Runs each of them once on no request, with the small programs that go with them."""
        for program in (kind for each in programs for kind in self.catalog.kinds_of(each)):
            if isinstance(program, Pass):
                with self._in_order:
                    self._prefill(program, (), range(len(self.programs.prefills)))
            else:
                self.set_idle_text(program, [0])
                for steps in self.programs.chunks[program]:
                    self.run_idle(program, steps)
        with self._in_order:
            self._copy([Copy(0, 0, is_state=True) if self._geometry.states else Copy(SINK, SINK)])
        jax.block_until_ready(self.allocate())

    def set_idle_text(self, variant: Variant, tokens: Sequence[int]) -> None:
        """For the lanes that have no request."""
        with self._in_order:
            self._send_text(variant, self._geometry.request_slots, tokens, 1)

    def run_idle(self, variant: Variant, steps: int, position: int = 0) -> int:
        """Runs so many steps with no request, waits for them, and gives their number."""
        running, self._lanes = self._lanes, Lanes()
        try:
            with self._in_order:
                self._lanes_for((), variant, {})
                packed = self.programs.packing(variant).pack(idle_at=position)
                masks, answerer = self.masker.masks(variant, (), ())
                returned = self._chunk(variant, steps, packed, masks)
        finally:
            self._lanes = running
        jax.block_until_ready(returned)
        self._check(answerer)
        return steps

    def _copy(self, copies: Iterable[Copy]) -> None:
        for source, target, is_state in copies:
            pools, rows = self.allocate(), (np.int32(source), np.int32(target))
            if is_state:
                pools[0] = with_states(pools[0], with_row_copied(states_of(pools[0]), *rows))
            else:
                pools[:] = with_row_copied(pools, *rows)
            if self._draft_gaps:
                self._draft_gaps.copied(source, target)

    def _prefill(self, shape: Pass, pieces: Sequence[Entry], models: Iterable[int]) -> list[Prefilled]:
        pools, prefills, results = self.allocate(), self.programs.prefills_for(shape), []
        packed = prefills[0].packing(shape).pack(prefills=pieces)
        for model in models:
            pools[model], result, tapped = prefills[model].run(
                shape, self.weights[model], pools[model], packed
            )
            if self.programs.draft_prefill:
                pools[1] = self.programs.draft_prefill.run(shape, self.weights, pools[1], packed, tapped)
            results.append(result)
        return results

    def _decode(self, batch: Batch, variant: Variant, fresh: Mapping[int, int]) -> Pending:
        for entry in batch.decodes:
            request = entry.state.request
            if entry.tokens:
                self._send_text(
                    variant, entry.slot, entry.tokens, len(request.prompt), request.features.penalties
                )
            if self._draft_gaps:
                self._follow_draft(self._draft_gaps, batch, entry)
        for entry in batch.prefills:
            if self._draft_gaps:
                self._draft_gaps.skipped(entry.pages, entry.start, entry.start + entry.length)
        lanes = self._lanes_for(batch.decodes, variant, fresh)
        packed = self.programs.packing(variant).pack(zip(lanes, batch.decodes, strict=True), batch.prefills)
        prompt_slot = batch.prefills[0].slot if batch.prefills else NO_SLOT
        masks, answerer = self.masker.masks(variant, lanes, batch.decodes)
        returned = self._chunk(variant, batch.steps, packed, masks, prompt_slot)
        return partial(self._result, batch, lanes, returned, answerer)

    def _follow_draft(self, gaps: DraftGaps, batch: Batch, entry: Entry) -> None:
        """Notes what plain steps leave out of its cache, and prefills that before it drafts again."""
        if not batch.speculates:  # even after a speculative step, it may lack the last two tokens
            return gaps.skipped(
                entry.pages, max(entry.start - 1, 0), min(entry.start + batch.steps, entry.limit)
            )
        end, sizes = len(entry.tokens) - 1, self.catalog.shapes.prefill_sizes
        start = gaps.take_first(entry.pages, end) if entry.tokens else end
        while start < end - 1:  # a speculative step feeds it those two
            size = next((size for size in sizes if size >= end - start), sizes[-1])
            tokens = entry.tokens[start : min(start + size, end)]
            piece = entry._replace(start=start, length=len(tokens), offset=0, tokens=tokens)
            self._prefill(self.catalog.pass_for(size, [piece]), [piece], [1])
            start += size

    def _lanes_for(
        self, decodes: Sequence[Entry], variant: Variant, fresh: Mapping[int, int]
    ) -> Sequence[int]:
        """Each request's row in the step."""
        if not self._geometry.states:
            return range(len(decodes))
        pools, moves = self.allocate(), self.programs.moves[variant.batch]
        slots = [entry.slot for entry in decodes]
        by_slot, lanes = self._lanes.arrange(moves, states_of(pools[0]), slots, fresh)
        pools[0] = with_states(pools[0], by_slot)
        return lanes

    def _kept_for(self, variant: Variant) -> Progress:
        """The parts of each request slot's progress that it takes. Each is allocated when first needed."""
        shapes, put = self.programs.kept(variant), self.programs.devices.put
        self._kept = Progress._make(
            put(np.zeros(shape.shape, shape.dtype)) if held is None and shape else held
            for held, shape in zip(self._kept, shapes, strict=True)
        )
        return Progress._make(shape and held for held, shape in zip(self._kept, shapes, strict=True))

    def _send_text(
        self, variant: Variant, slot: int, tokens: Sequence[int], prompt: int, is_penalised: bool = True
    ) -> None:
        """With its counts. The first so many tokens are the prompt."""
        *_, texts, counts = self._kept_for(variant)
        if texts is not None:
            row = np.pad(np.array(tokens, np.int32), (0, texts.shape[1] - len(tokens)))
            self._kept = self._kept._replace(texts=with_row(texts, np.int32(slot), row))
        if counts is not None and is_penalised:
            row = counts_of(tokens[:prompt], tokens[prompt:], counts.shape[1])
            self._kept = self._kept._replace(counts=with_row(counts, np.int32(slot), row))

    def _chunk(
        self,
        variant: Variant,
        steps: int,
        packed: np.ndarray,
        masks: Masks | None,
        prompt_slot: int = NO_SLOT,
    ) -> Returned:
        used, run = self.programs.models_in(variant), self.programs.chunks[variant][steps]
        with self._with_lanes(variant, prompt_slot) as pools:
            pools[used], kept, returned = run(
                self.weights[used], pools[used], self._kept_for(variant), packed, masks
            )
        return self._keep(kept, returned)

    @contextmanager
    def _with_lanes(self, variant: Variant, prompt_slot: int) -> Iterator[list[Any]]:
        """Meanwhile the pools hold recurrent state by lane, as a step takes it."""
        pools = self.allocate()
        by_slot = states_of(pools[0]) if self._geometry.states else {}
        mover = self.programs.moves[1] if by_slot and variant.rows else None
        if by_slot:
            pools[0] = with_states(pools[0], self._lanes.lend(mover, by_slot, prompt_slot))
        yield pools
        if by_slot:
            pools[0] = with_states(
                pools[0], self._lanes.take_back(mover, by_slot, prompt_slot, states_of(pools[0]))
            )

    def _keep(self, kept: Progress, returned: Returned) -> Returned:
        self._kept = Progress._make(
            old if new is None else new for old, new in zip(self._kept, kept, strict=True)
        )
        for array in jax.tree_util.tree_leaves(returned):
            array.copy_to_host_async()
        return returned

    def _result(
        self, batch: Batch, lanes: Sequence[int], returned: Returned, answerer: Answerer | None
    ) -> Result:
        if answerer:  # one device's results may come while another has yet to ask it
            jax.block_until_ready(returned)
        (chosen, rated), computed, is_finite = jax.tree_util.tree_map(np.asarray, returned)
        self._check(answerer)
        outputs, by_lane = [], chosen.swapaxes(0, 1).tolist()
        for lane, entry in zip(lanes, batch.decodes, strict=True):
            tokens, top = by_lane[lane], entry.state.request.logprobs
            steps, reached = batch.steps, entry.start + batch.steps
            own: tuple[Any, ...] = slice(None), lane
            if batch.speculates:
                is_new = chosen[:, lane] != NOTHING
                tokens, steps, reached = chosen[:, lane][is_new].tolist(), is_new[:, 0].sum(), computed[lane]
                own = (step := is_new.nonzero())[0], lane, step[1]
            logprobs = None if top is None else rated.columns(own, top)
            outputs.append(Output(tokens, int(steps), int(reached), logprobs))
        return Result(outputs, is_finite is None or bool(is_finite))

    def _check(self, answerer: Answerer | None) -> None:
        if answerer and answerer.failure:
            raise answerer.failure
        if self.programs.engine == "mpk":
            jax_mpk.check()


def _prefill_result(batch: Batch, prefilled: Sequence[Prefilled]) -> Result:
    is_finite, scores = all(bool(each.is_finite) for each in prefilled), []
    if batch.scores and is_finite:
        rated = jax.tree_util.tree_map(np.asarray, prefilled[0].logprobs)
        for state, _, start, length, offset, *_ in batch.prefills:
            following = state.tokens[start + 1 : start + 1 + length]
            columns = rated.columns(slice(offset, offset + length), state.request.prompt_top)
            scores.append(columns.listed(following))
    return Result([], is_finite, scores)
