"""Holds an engine's state on the device, and runs the scheduler's work there without waiting for it."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial, wraps
from itertools import count
from typing import Any, NamedTuple, TypeVar, cast

import jax
import numpy as np

import jax_mpk
from jax_mpk.models.layers.prefill_attention import FUSED_BLOCK
from jax_mpk.models.parallel import WHOLE, Devices

from .decoding import FRESH_TOKEN, LAST_POSITION, NOT_FRESH, PAGES, POSITION, SEAT, Seated
from .lanes import Lanes, states_of, with_states
from .pages import BLANK, SINK
from .prefill import Place
from .programs import Geometry, Programs, Variant, find_logprobs, with_row, with_row_copied, without_nans
from .request import Logprob, Request
from .sampling import Controls, Features, Sampling, counts_of
from .scheduler import Decode, Read, Row
from .statistics import Totals
from .step import Weights


class Outcome(NamedTuple):
    """What a chunk gave one row."""

    tokens: list[int]
    steps: int  # that gave any
    stored: int  # slots that hold their own tokens now, if those were all finite
    length: int | None = None  # if it cannot be told in advance
    logprobs: Sequence[Logprob] = ()


Pending = Callable[[], list[Outcome]]  # waits for a chunk
Method = TypeVar("Method", bound=Callable[..., Any])

_sending = threading.RLock()


def in_order(send: Method) -> Method:
    """Devices that got two threads' programs in different orders would wait for each other for ever."""

    @wraps(send)
    def ordered(runner: Runner, *arguments: Any) -> Any:
        if runner._programs.devices.count == 1:
            return send(runner, *arguments)
        with _sending:
            return send(runner, *arguments)

    return cast(Method, ordered)


@cache
def _drain_at_exit(devices: Devices) -> None:
    """A chunk that ends while Python shuts down would abort the process, as it lets go of its table."""
    marker = devices.jit(lambda: 0, (), WHOLE).lower().compile()  # a device runs its work in order

    @atexit.register
    def drain() -> None:
        with suppress(jax.errors.JaxRuntimeError):
            marker().block_until_ready()


class Runner:
    def __init__(
        self,
        programs: Programs,
        geometry: Geometry,
        batch_sizes: Sequence[int],
        engine: str,
        totals: Totals,
    ) -> None:
        self._programs, self._geometry = programs, geometry
        self.weights: list[Weights] = []  # for each model
        self._batch_sizes, self._engine, self._totals = batch_sizes, engine, totals
        self._menu: list[Variant] = []  # cheapest first; once there is one, nothing else is compiled
        self.forget()
        _drain_at_exit(programs.devices)

    def forget(self) -> None:
        """Drops all that is on the device. The pools come back empty when they are next needed."""
        self._held_pools: list[Any] | None = None
        self._seated, self._lanes = Seated(None, None), Lanes()
        self._controls: tuple[Any, Controls] | None = None

    @in_order
    def allocate(self) -> list[Any]:
        """The pools, one for each model."""
        if self._held_pools is None:
            self._held_pools, self._faults = self._programs.empty_pools(), jax_mpk.runtime.fault_count()
        return self._held_pools

    @in_order
    def copy_page(self, source: int, target: int) -> None:
        self._held_pools = with_row_copied(self.allocate(), np.int32(source), np.int32(target))

    def copy_state(self, source: int, target: int) -> None:
        pools = self.allocate()
        states = with_row_copied(states_of(pools[0]), np.int32(source), np.int32(target))
        pools[0] = with_states(pools[0], states)

    @in_order
    def scrub(self) -> None:
        self._held_pools = without_nans(self.allocate())

    def require_no_timeout(self) -> None:
        """A timeout is raised once, perhaps to another engine or thread. Its NaNs spoil the pool."""
        if jax_mpk.runtime.fault_count() != self._faults:
            raise jax.errors.JaxRuntimeError(
                "jax_mpk: a megakernel timed out, and another call was told where."
            )

    def compile_prefill(self, size: int, start: int) -> None:
        for prefill in self._programs.prefills:
            if not prefill.is_compiled(size, start):
                with self._compiling():
                    prefill.compile(size, start)

    def read(self, work: Read, prompt_length: int) -> list[jax.Array]:
        """Gives, for each model, whether all that it stored is finite."""
        row = work.row
        assert row.seat is not None
        place = Place(row.stored, work.count, prompt_length, row.seat)
        return self._read(row.tokens, place, self._pages_of(row), work.size)

    def _pages_of(self, row: Row) -> list[int]:
        if row.trail is None:
            return row.pages
        return [*row.pages, *[BLANK] * (self._geometry.width - len(row.pages)), *row.trail.pages]

    @in_order
    def _read(self, text: Sequence[int], place: Place, pages: Sequence[int], size: int) -> list[Any]:
        pools, flags = self.allocate(), []
        for number, (prefill, weights) in enumerate(zip(self._programs.prefills, self.weights, strict=True)):
            pools[number], is_finite = prefill.run(weights, pools[number], text, place, pages, size)
            flags.append(is_finite)
        return flags

    def variant_for(self, requests: Sequence[Request]) -> Variant:
        """Compiles it, unless that has been done."""
        features = Features.union(request.sampling.features for request in requests)
        wanted = Variant(next(size for size in self._batch_sizes if size >= len(requests)), features)
        serving = (one for one in self._menu if one.batch == wanted.batch and one.features.covers(features))
        variant = next(serving, wanted)
        for kernel in self._kernels_of(variant):
            if kernel not in self._programs.chunks:
                with self._compiling():
                    self._programs.compile(kernel)
        return variant

    def _kernels_of(self, variant: Variant) -> list[Variant]:
        return [variant]

    @in_order
    def decode(self, work: Decode, requests: Sequence[Request], variant: Variant) -> Pending:
        table, lanes = self._idle_table(variant.batch), self._lanes_for(work, variant.batch)
        for lane, row, position, is_fresh in zip(
            lanes, work.rows, work.positions, work.are_fresh, strict=True
        ):
            entry = table[lane]
            token, pages = row.tokens[-1] if is_fresh else NOT_FRESH, self._pages_of(row)
            entry[:PAGES] = row.seat, token, position, row.limit - 1
            entry[PAGES:] = BLANK
            entry[PAGES : PAGES + len(pages)] = pages
        self._seat(variant)
        for row, request, is_fresh in zip(work.rows, requests, work.are_fresh, strict=True):
            if is_fresh and request.sampling.features.penalties:
                self._count(row.seat, request.prompt, request.tokens)
            if is_fresh:
                self._send_text(row.seat, row.tokens)

        controls = self._controls_for(requests, variant, lanes)
        if all(request.logprobs is None for request in requests):
            chunks = [(self._chunk(variant, work.steps, table, controls)[0], None)]
        else:  # only a single step keeps its logits
            chunks = []
            for _ in range(work.steps):
                chosen, logits = self._chunk(variant, 1, table, controls)
                chunks.append((chosen, find_logprobs(logits, chosen)))
                table = table.copy()  # the last one may still be on its way
                table[:, FRESH_TOKEN] = NOT_FRESH
                table[:, POSITION] = np.minimum(table[:, POSITION] + 1, table[:, LAST_POSITION])
        return partial(self._outcomes, work, requests, lanes, chunks)

    def _lanes_for(self, work: Decode, batch: int) -> Sequence[int]:
        """Each row's place in the batch."""
        if not self._geometry.states:
            return range(len(work.rows))
        pools, seats = self.allocate(), [row.seat or 0 for row in work.rows]
        seated, lanes = self._lanes.arrange(states_of(pools[0]), seats, work.are_fresh, batch)
        pools[0] = with_states(pools[0], seated)
        return lanes

    def _outcomes(
        self, work: Decode, requests: Sequence[Request], lanes: Sequence[int], chunks: list[Any]
    ) -> list[Outcome]:
        tokens = np.concatenate([np.asarray(chosen) for chosen, _ in chunks]).T.tolist()
        self._check()
        rated = [[np.asarray(array).tolist() for array in both] for _, both in chunks if both]
        outcomes = []
        for at, request, position in zip(lanes, requests, work.positions, strict=True):
            logprobs = []
            for ids, values in rated if request.logprobs is not None else ():
                pairs = list(zip(ids[at], values[at], strict=True))
                logprobs.append(Logprob(*pairs[0], pairs[1 : 1 + (request.logprobs or 0)]))
            outcomes.append(Outcome(tokens[at], work.steps, position + work.steps, None, logprobs))
        return outcomes

    def warm_up(self, menu: Sequence[Variant], sizes: Sequence[int], context: int) -> None:
        """Compiles side by side all that any request can need, and runs each program once."""
        starts = [start for start in (0, 1, FUSED_BLOCK + 1) if start < context]
        reads = [(size, start) for size in sizes for start in starts]
        programs, kernels = self._programs, [kernel for one in menu for kernel in self._kernels_of(one)]
        jobs = [partial(programs.compile, kernel) for kernel in kernels if kernel not in programs.chunks]
        for prefill in programs.prefills:
            jobs += [partial(prefill.compile, *read) for read in reads if not prefill.is_compiled(*read)]
        with self._compiling(), ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            try:
                list(threads.map(lambda job: job(), jobs))
            finally:
                threads.shutdown(cancel_futures=True)
        self._menu = list(menu)
        for size, start in reads:
            self._read([0] * (start + 1), Place(start, 0, 1), [], size)
        running = self._lanes
        try:
            for kernel in kernels:
                self._lanes = Lanes()
                self._rehearse(kernel)
        finally:
            self._lanes = running
        if self._geometry.states:
            self.copy_state(0, 0)
        else:
            self.copy_page(SINK, SINK)
        self.scrub()
        jax.block_until_ready(self.allocate())
        self._check()

    @in_order
    def _rehearse(self, variant: Variant) -> None:
        self._seat(variant)
        if self._geometry.states:
            pools = self.allocate()
            pools[0] = with_states(pools[0], self._lanes.rehearse(states_of(pools[0]), variant.batch))
        if variant.features.penalties:
            self._count(self._geometry.seats, [0], [])
        self._send_text(self._geometry.seats, [0])
        for steps in sorted(self._programs.chunks[variant], reverse=True):
            chosen, logits = self._chunk(
                variant, steps, self._idle_table(variant.batch), self._controls_for([], variant)
            )
        find_logprobs(logits, chosen)

    def _idle_table(self, batch: int) -> np.ndarray:
        table = np.full((batch, PAGES + self._geometry.columns), SINK, np.int32)
        table[:, :PAGES] = 0
        table[:, SEAT] = self._geometry.seats
        return table

    def _seat(self, variant: Variant) -> None:
        shapes = self._programs.seated(variant.features.penalties)
        self._seated = Seated(
            *(
                self._programs.devices.put(np.zeros(shape.shape, shape.dtype))
                if held is None and shape
                else held
                for held, shape in zip(self._seated, shapes, strict=True)
            )
        )

    def _count(self, seat: int | None, prompt: Sequence[int], generated: Sequence[int]) -> None:
        row = counts_of(prompt, generated, self._seated.counts.shape[1])
        self._seated = self._seated._replace(counts=with_row(self._seated.counts, np.int32(seat or 0), row))

    def _send_text(self, seat: int | None, tokens: Sequence[int]) -> None:
        if (texts := self._seated.texts) is not None:
            row = np.pad(np.array(tokens, np.int32), (0, texts.shape[1] - len(tokens)))
            self._seated = self._seated._replace(texts=with_row(texts, np.int32(seat or 0), row))

    @in_order
    def _chunk(self, variant: Variant, steps: int, table: np.ndarray, controls: Controls) -> tuple[Any, Any]:
        pools, held = self.allocate(), self._seated
        given = held if variant.features.penalties else held._replace(counts=None)
        run = self._programs.chunks[variant][steps]
        pool = with_states(pools[0], self._lanes.states)
        pool, seated, chosen, logits = run(self.weights[0], pool, given, table, controls)
        pools[0], self._lanes.states = with_states(pool, states_of(pools[0])), states_of(pool)
        self._seated = seated if variant.features.penalties else seated._replace(counts=held.counts)
        chosen.copy_to_host_async()
        return chosen, logits

    def _controls_for(
        self, requests: Sequence[Request], variant: Variant, lanes: Sequence[int] | None = None
    ) -> Controls:
        """They stay on the device for as long as the batch is the same."""
        rows = {
            lane: (request.sampling, len(request.prompt) if self._programs.bans else 0)
            for lane, request in zip(lanes or count(), requests, strict=False)
        }
        if self._controls is None or self._controls[0] != (variant, rows):
            idle = Sampling(), 0
            samplings, lengths = zip(*(rows.get(lane, idle) for lane in range(variant.batch)), strict=True)
            controls = self._programs.controls(samplings, lengths, variant.features)
            self._controls = (variant, rows), self._programs.devices.put(controls)
        return self._controls[1]

    def _check(self) -> None:
        if self._engine == "mpk":
            jax_mpk.check()

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._totals.compile_seconds += time.perf_counter() - started
