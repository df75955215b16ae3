"""`Engine`: requests join and leave a running batch."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from types import TracebackType
from typing import Any, NamedTuple, cast

import numpy as np

from jax_mpk.models import Decoder
from jax_mpk.models.layers.rotary import LongScaling
from jax_mpk.models.memory import free_bytes
from jax_mpk.models.quantisation.cache_dtypes import checked_cache_dtype

from .bans import bans_of
from .checks import positive
from .pages import Pages
from .prefill import chunk_overhead, chunk_size, chunk_sizes
from .programs import ModelShape, Variant, programs_for
from .request import Finish, Prompt, Request
from .runner import Outcome, Pending, Runner
from .sampling import NO_TOKEN, Features
from .scheduler import MOST_IN_FLIGHT, Copy, CopyState, Decode, Policy, Read, Row, Scheduler
from .served import Served, require_served
from .side_pools import Snapshots, Windows
from .sizing import BATCH_SIZES, MAX_BATCH, PAGE_SIZE, PREFILL_CHUNK, checked_context, chunk_lengths, fit_pool
from .speculation import Speculation
from .speculative_runner import SpeculativeRunner
from .statistics import Statistics, Totals
from .step import require_batch, require_engine
from .versions import Version, Versions, deleted_weights

_POLL_SECONDS = 0.005


class Status(NamedTuple):
    running: int
    waiting: int
    pages: int
    pages_held: int  # by requests; the others are free, or keep earlier texts for reuse
    preemptions: int
    failures: int  # of the device, since it last gave tokens
    totals: Totals


@dataclass
class _Job:
    request: Request
    row: Row
    began: Totals


class _Arrival(NamedTuple):
    request: Request
    version: Version


class _Flight(NamedTuple):
    work: Decode
    jobs: list[_Job]
    pending: Pending
    sent: float


class Engine:
    """Runs many requests at once on one model. Every method may be called from any thread.

    Whoever waits for a request runs the engine meanwhile. Inside `with engine:`, a thread of its own does.
    A request runs the model as it was at `submit`, and waits for any requests on earlier weights to end.

    Args:
        model: from jax_mpk.load, or your own with the members of `jax_mpk.generation.Served`.
        max_batch: the most requests that decode together, up to 64. By default 16, or 1 with speculation.
        context: the most tokens in a request, prompt included. By default the model's, if that fits.
        cache_tokens: the pool's size. By default, every row's whole context, or most of the free memory.
        page_size: the tokens in a page of the pool.
        prefill_chunk: the most tokens of prompts that are read before the running requests go on.
            With None, all that can be admitted is read first, in chunks as large as memory allows.
        batch_sizes: those below max_batch get a kernel, as it does. A batch is padded to the next.
        kv_cache_dtype, engine, speculate, draft, tree_size, guess_cost, fallback: as for generate.
    """

    def __init__(
        self,
        model: Served,
        *,
        max_batch: int | None = None,
        context: int | None = None,
        cache_tokens: int | None = None,
        page_size: int = PAGE_SIZE,
        prefill_chunk: int | None = PREFILL_CHUNK,
        batch_sizes: Iterable[int] = BATCH_SIZES,
        kv_cache_dtype: str | None = None,
        engine: str = "mpk",
        speculate: str | None = None,
        draft: Decoder | None = None,
        tree_size: int | None = None,
        guess_cost: float | None = None,
        fallback: bool = False,
    ) -> None:
        require_served(model)
        require_engine(engine)
        kv_cache_dtype = checked_cache_dtype(kv_cache_dtype)
        self._speculation = speculation = Speculation.of(model, speculate, draft, tree_size, guess_cost)
        self.model, self._engine, self._fallback = model, engine, bool(fallback)
        self._tree_size = speculation.tree_size if speculation else None
        self.max_batch = (1 if speculation else MAX_BATCH) if max_batch is None else max_batch
        require_batch(positive("max_batch", self.max_batch))
        if speculation and self.max_batch > 1:
            raise ValueError("Speculation is not supported for a batch: give one prompt at a time.")
        smaller = (size for size in batch_sizes if positive("A batch size", size) < self.max_batch)
        self._batch_sizes = sorted({*smaller, self.max_batch})

        self._page_size, self._cache_tokens = positive("page_size", page_size), cache_tokens
        self._prefill_chunk = None if prefill_chunk is None else positive("prefill_chunk", prefill_chunk)

        self._totals = Totals()
        self._guess_cost: float | None = None  # of the latest request
        self._versions = Versions([each for each in (model, draft) if each is not None], kv_cache_dtype)
        self._version: Version | None = None  # the one that the runner has, and that all jobs run
        self._fit(self._versions.current().shapes, context)
        self._scheduler = self._new_scheduler()
        self._jobs: dict[Row, _Job] = {}
        self._flights: deque[_Flight] = deque()
        self._failures = 0
        self._accounted = 0.0  # the time up to which the device's seconds have been counted

        self._arrivals: deque[_Arrival] = deque()
        self._turn = threading.Lock()  # held by whoever runs the engine
        self._woken = threading.Event()
        self._thread: threading.Thread | None = None

    def _fit(self, shapes: tuple[ModelShape, ...], context: int | None) -> None:
        """Sizes the pool, and makes a runner for such models. If that fails, nothing has changed."""
        model, speculation, most = shapes[0].model, self._speculation, self._prefill_chunk
        lengths = chunk_lengths(shapes[0].bytes_per_step([0]), speculation is not None)
        steps, spare = (lengths.guessing or lengths.plain)[-1], self._tree_size or 0
        # A draft model may have to read back further than any window, so all its layers take the main pages.
        footprint = shapes[0].footprint._replace(token_bytes=sum(one.footprint.token_bytes for one in shapes))
        window_pages = Windows.pages_needed(
            self._page_size,
            footprint.window,
            self.max_batch,
            # A tree may follow tokens that the last one left in the wrong slots.
            MOST_IN_FLIGHT * max(lengths.plain[-1], steps * spare) + 2 * spare,
            chunk_sizes(model, checked_context(context, model.context), math.inf, most)[-1],
        )
        asked = context, self._cache_tokens, self._page_size
        geometry, context = fit_pool(footprint, self.max_batch, model.context, *asked, spare, window_pages)
        programs = programs_for(shapes, geometry, self._engine, lengths, self._tree_size, self._fallback)
        sizes = chunk_sizes(model, context, free_bytes() - programs.pool_bytes, most)
        budget = math.inf if most is None else sizes[-1]
        make = partial(SpeculativeRunner, speculation, sizes) if speculation else Runner
        self._runner: Runner = make(programs, geometry, self._batch_sizes, self._engine, self._totals)
        self._policy = Policy(self.max_batch, steps, partial(chunk_size, sizes), budget, spare or 1, spare)
        self._shapes, self._geometry, self._sizes, self.context = shapes, geometry, sizes, context

    def submit(self, prompt: Prompt, **options: Any) -> Request:
        """Queues text, token ids or a list of chat messages. The options are those of `Request`."""
        return self.add(Request(self.model, prompt, **options))

    def add(self, request: Request) -> Request:
        """Queues a request that was made for this engine's model."""
        self.check(request)
        arrival = _Arrival(request, self._versions.current())
        request.attach(self._wait)
        self._arrivals.append(arrival)
        self._woken.set()
        return request

    def check(self, request: Request) -> None:
        """Raises ValueError if this engine cannot serve the request."""
        if len(request.prompt) >= self.context:
            whose = "model's" if self.context == self.model.context else "engine's"
            raise ValueError(
                f"The prompt has {len(request.prompt):,} tokens, which leaves no room in the {whose} context "
                f"of {self.context:,}: shorten it."
            )
        if self._tree_size and (request.logprobs is not None or request.sampling.features.penalties):
            raise ValueError(
                "Speculation is not supported with penalties or logprobs: leave out one of them."
            )

    def prepare(self, requests: Sequence[Request]) -> None:
        """Compiles the kernel that these would run together, and allocates the pool."""
        with self._turn:
            self._catch_up()
            self._runner.variant_for(requests)
            self._runner.allocate()
            if isinstance(self._runner, SpeculativeRunner):
                self._runner.pacer_for(requests[0])

    def warm_up(self) -> None:
        """Compiles and runs all that any request can need. Nothing is compiled after it."""
        tiers = [Features(), Features(True, True, True, True, penalties=not self._tree_size)]
        menu = [Variant(batch, features) for features in tiers for batch in self._batch_sizes]
        with self._turn:
            self._catch_up()
            self._drain()
            self._runner.warm_up(menu, self._sizes, self.context)

    def release(self) -> None:
        """Gives the pool's memory back until the next request. Unfinished requests are read again."""
        with self._turn:
            self._drain()
            self._restart()
            if not (self._jobs or self._arrivals):  # the model may have moved on from these weights
                self._version, self._runner.weights = None, []
                self._versions.forget()

    def step(self) -> bool:
        """Starts or finishes one piece of work, and says whether there was any."""
        with self._turn:
            return self._step()

    @property
    def is_reading(self) -> bool:
        """Whether some request's prompt has yet to be read."""
        return bool(self._arrivals or self._scheduler.waiting) or any(
            row.is_reading for row in list(self._scheduler.running)
        )

    def status(self) -> Status:
        scheduler = self._scheduler
        pages, waiting = scheduler.pages, len(scheduler.waiting) + len(self._arrivals)
        held = pages.usable - pages.available
        counts = len(scheduler.running), waiting, pages.usable, held, scheduler.preemptions, self._failures
        return Status(*counts, self._totals.copy())

    def statistics(self, since: Totals, reused_tokens: int) -> Statistics:
        totals = self._totals.since(since)
        return totals.statistics(self._engine, bool(self._tree_size), reused_tokens, self._guess_cost)

    def __enter__(self) -> Engine:
        if self._thread is not None:
            raise RuntimeError("The engine's thread is running already.")
        self._thread = threading.Thread(target=self._run, name="jax_mpk engine", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> None:
        """Finishes every request, or after an error cancels them."""
        thread, self._thread = self._thread, None
        self._woken.set()
        assert thread is not None
        thread.join()
        if error is not None:
            with self._turn:
                for request, _ in list(self._arrivals):
                    request.cancel()
                for job in self._jobs.values():
                    job.request.cancel()
        while self.step():
            pass

    def _run(self) -> None:
        while True:
            self._woken.clear()
            if self._thread is None:
                return
            if not self.step():
                self._woken.wait()

    def _wait(self, updated: threading.Event) -> None:
        if self._thread is not None:
            updated.wait(1)  # the thread may be told to stop meanwhile
        elif self._turn.acquire(timeout=_POLL_SECONDS):  # another waiter may bring the news first
            try:
                self._step()
            finally:
                self._turn.release()

    def _step(self) -> bool:
        affected: list[Row] = []
        try:
            has_news = self._take_arrivals()
            if isinstance(self._runner, SpeculativeRunner) and self._jobs and not self._flights:
                row, job = next(iter(self._jobs.items()))  # the oldest is the one that runs
                affected = [row]
                row.pacer = row.pacer or self._runner.pacer_for(job.request)
                self._guess_cost, affected = row.pacer.cost, []
            work = self._scheduler.next_work() if len(self._flights) < MOST_IN_FLIGHT else None
            if work is None:
                has_news |= bool(self._flights)
                self._land(1)
                return has_news
            affected = work.rows if isinstance(work, Decode) else [work.row]
            if isinstance(work, CopyState):
                self._runner.copy_state(work.source, work.target)
            elif isinstance(work, Copy):
                self._runner.copy_page(work.source, work.target)
            elif isinstance(work, Read):
                self._read(work)
            else:
                self._decode(work)
        except BaseException as error:
            self._recover(error, affected)
        return True

    def _drain(self) -> None:
        try:
            self._land(MOST_IN_FLIGHT)
        except BaseException as error:
            self._recover(error, [])

    def _take_arrivals(self) -> bool:
        """Says whether any request ended."""
        dropped = [job for job in self._jobs.values() if job.request.is_cancelled or job.request.is_done]
        for job in dropped:
            self._end(job, "cancelled")
            job.request.announce()
        has_news, is_held_up = bool(dropped), False
        for arrival in list(self._arrivals):
            request, version = arrival
            is_held_up |= version is not self._version and bool(self._jobs or self._flights)
            if request.is_cancelled:
                request.finish("cancelled", self.statistics(self._totals, 0))
            elif is_held_up:
                continue
            else:
                self._start(request, version)
            self._arrivals.remove(arrival)
            if request.is_done:
                request.announce()
                has_news = True
        return has_news

    def _start(self, request: Request, version: Version) -> None:
        try:
            self._switch_to(version)
        except Exception as error:
            return request.fail(error)
        row = self._row(request.prompt, min(len(request.prompt) + request.max_tokens, self.context))
        self._jobs[row] = _Job(request, row, self._totals.copy())
        self._scheduler.add(row)

    def _catch_up(self) -> None:
        """Switches to the model as it is now, once the requests on earlier weights have ended."""
        while (version := self._versions.current()) is not self._version and self._step():
            pass
        self._switch_to(version)

    def _switch_to(self, version: Version) -> None:
        """It starts with an empty KV cache, so no prefix from other weights is reused."""
        if version is self._version:
            return
        if version.is_deleted:
            raise deleted_weights()
        self._version, self._runner.weights = None, []
        self._runner.forget()
        if version.shapes != self._shapes:
            self._fit(version.shapes, self.context)
        self._restart()
        self._runner.weights, self._version = version.placed(), version

    def _row(self, prompt: Sequence[int], limit: int) -> Row:
        """Under some rope scalings, a long text's keys depend on its length, which is then its family."""
        model = self._shapes[0].model
        kinds = model.config.layers if isinstance(model, Decoder) else ()
        scaling = next((kind.rotary.dynamic for kind in kinds if kind.rotary and kind.rotary.dynamic), None)
        if not isinstance(scaling, LongScaling):
            return Row(list(prompt), limit, len(prompt) if scaling and len(prompt) > scaling.trained else 0)
        # All its keys take other angles at once, so a text that outgrows the trained length is read again.
        long = scaling.trained + 1
        if len(prompt) < long < limit:
            return Row(list(prompt), long, 0, sequel=(limit, long))
        return Row(list(prompt), limit, long if len(prompt) >= long else 0)

    def _read(self, work: Read) -> None:
        job = self._jobs[work.row]
        self._runner.compile_prefill(work.size, work.row.stored)
        sent = time.perf_counter()
        flags = self._runner.read(work, cast(int, work.row.family) or len(job.request.prompt))
        self._land(MOST_IN_FLIGHT)
        is_finite = all(map(bool, flags))
        self._totals.prefill_seconds += self._seconds_since(sent)
        self._totals.read_tokens += work.count
        if is_finite:
            self._scheduler.read(work)
        else:
            self._runner.scrub()
            self._end(job, self._not_finite(len(work.row.tokens) - 1))
            job.request.announce()

    def _decode(self, work: Decode) -> None:
        jobs = [self._jobs[row] for row in work.rows]
        requests = [job.request for job in jobs]
        variant = self._runner.variant_for(requests)
        sent, compiled = time.perf_counter(), self._totals.compile_seconds
        pending = self._runner.decode(work, requests, variant)
        sent += self._totals.compile_seconds - compiled  # catching a draft model up may compile its prefill
        self._flights.append(_Flight(work, jobs, pending, sent))

    def _land(self, most: int) -> None:
        """Waits for the oldest chunks in flight, and hands out their tokens."""
        for _ in range(min(most, len(self._flights))):
            work, jobs, pending, sent = self._flights[0]
            outcomes, totals, self._failures = pending(), self._totals, 0
            totals.decode_seconds += self._seconds_since(sent)
            totals.steps += work.steps
            totals.guessing_steps += work.steps if work.guesses else 0
            totals.row_steps += sum(outcome.steps for outcome in outcomes)
            totals.tokens += sum(len(outcome.tokens) for outcome in outcomes)
            totals.bytes_read += round(work.steps * self._bytes_per_step(work))
            if any(NO_TOKEN in outcome.tokens for outcome in outcomes):
                self._runner.require_no_timeout()
                self._runner.scrub()
            for job, outcome in zip(jobs, outcomes, strict=True):
                self._deliver(job, outcome)
                self._pace(job.row, work, outcome)
            self._flights.popleft()

    def _deliver(self, job: _Job, outcome: Outcome) -> None:
        request, row, was_running = job.request, job.row, not job.row.has_ended
        for at, token in enumerate(outcome.tokens):
            if row.has_ended or len(row.tokens) >= row.limit:
                break
            if token == NO_TOKEN:
                self._end(job, self._not_finite(len(row.tokens) - 1))
                break
            row.tokens.append(token)
            if finish := request.accept(
                token, outcome.logprobs[at] if outcome.logprobs else None, self.context
            ):
                self._end(job, finish)
        self._scheduler.decoded(row, outcome.stored, outcome.length)
        if was_running:
            request.announce()

    @staticmethod
    def _pace(row: Row, work: Decode, outcome: Outcome) -> None:
        if row.pacer is None or row.has_ended:
            return
        if work.guesses:
            row.pacer.guessed(outcome.steps, len(outcome.tokens))
        else:
            row.pacer.stepped(len(outcome.tokens), row.tokens, row.limit - row.planned)

    def _end(self, job: _Job, outcome: Finish | BaseException) -> None:
        self._scheduler.end(job.row)
        del self._jobs[job.row]
        if job.request.is_done:
            return
        if isinstance(outcome, BaseException):
            job.request.fail(outcome)
        else:
            job.request.finish(outcome, self.statistics(job.began, job.row.reused or 0))

    def _recover(self, error: BaseException, affected: list[Row]) -> None:
        """The pool is lost, and the requests that were on the device fail. If that was none, all do."""
        affected, failure = [*affected, *(row for flight in self._flights for row in flight.work.rows)], error
        if self._version and self._version.is_deleted:
            affected, failure = [], deleted_weights()
        else:
            self._failures += 1
        for row in dict.fromkeys(affected or self._jobs):
            if job := self._jobs.pop(row, None):
                job.request.fail(failure)
                job.request.announce()
        self._flights.clear()
        self._restart()
        if not isinstance(error, Exception):
            raise error

    def _restart(self) -> None:
        jobs, self._jobs, preemptions = list(self._jobs.values()), {}, self._scheduler.preemptions
        self._runner.forget()
        self._scheduler = self._new_scheduler()
        self._scheduler.preemptions = preemptions
        for job in jobs:
            job.row = job.row.restarted()
            self._jobs[job.row] = job
            self._scheduler.add(job.row)

    def _new_scheduler(self) -> Scheduler:
        pages, size, _, seats, window_pages, states = self._geometry
        windows = Windows(window_pages, size, self._shapes[0].footprint.window) if window_pages else None
        snapshots = Snapshots(range(seats, states), chunk_overhead()) if states else None
        return Scheduler(Pages(pages, size), self._policy, windows, snapshots)

    def _seconds_since(self, sent: float) -> float:
        """Work that was queued behind other work began when that ended."""
        began, self._accounted = max(sent, self._accounted), time.perf_counter()
        return self._accounted - began

    def _bytes_per_step(self, work: Decode) -> float:
        (model, *drafts), positions = self._shapes, work.positions
        size = self._tree_size if self._tree_size and work.guesses else 1
        drafting = sum(size // 2 * draft.bytes_per_step(positions, 2) for draft in drafts)
        return model.bytes_per_step(positions, size) + drafting

    def _not_finite(self, position: int) -> FloatingPointError:
        overflow = any(weight.dtype == np.float16 for weight in self._shapes[0].weights)
        cure = "float16 may have overflowed, so try bfloat16" if overflow else "its weights may be damaged"
        if bans_of(self._shapes[0].model):
            cure = f"generation_config.json may forbid every token there, or {cure}"
        return FloatingPointError(f"The model's logits are NaN or infinite at position {position}: {cure}.")
