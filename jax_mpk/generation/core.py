"""The engine's loop: starts requests, sends batches, hands out their tokens, and recovers from faults."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from .accounting import Accountant
from .config import EngineConfig
from .kv_cache.manager import KVCacheManager
from .kv_cache.snapshots import SnapshotManager
from .request import Finish, Request
from .runner.adapter import ModelAdapter
from .runner.catalog import Catalog, Program
from .runner.compiling import rehearsing
from .runner.programs import Variant, programs_for
from .runner.runner import Output, Pending, Runner
from .runner.setup import default_batch, set_up
from .runner.versions import Version, Versions, deleted_weights
from .sampling import NO_TOKEN, Logprob
from .scheduler import MOST_IN_FLIGHT, Batch, Entry, RequestState, Scheduler
from .speculation.cost import cost_of, cost_on_device
from .speculation.speculator import Gain, Speculator
from .statistics import Statistics, Totals

_LINGERING = 0.6  # of the time that the host had to spare


class Status(NamedTuple):
    running: int
    waiting: int
    pages: int
    pages_held: int  # by requests; the others are free, or in the prefix cache
    preemptions: int
    failures: int  # of the device, since it last gave tokens
    totals: Totals
    compiling: int  # programs that a warm-up in the background has yet to compile


class _Arrival(NamedTuple):
    request: Request
    version: Version


class _Flight(NamedTuple):
    batch: Batch
    pending: Pending
    sent: float


class EngineCore:
    """One thread at a time may call it, but for `add` and what only reports."""

    def __init__(self, versions: Versions, config: EngineConfig, device: Any) -> None:
        self._versions, self._config, self._device, self._totals = versions, config, device, Totals()
        self._version: Version | None = None  # the one that the runner has, and that all states run
        adapters = versions.current().adapters
        self.max_batch = config.max_batch or default_batch(adapters, config)
        self._fit(adapters, config)
        self._arrivals: deque[_Arrival] = deque()
        self._states: dict[Request, RequestState] = {}  # unfinished, oldest first
        self._flights: deque[_Flight] = deque()
        self._failures = 0
        self._accountant = Accountant(self._totals, config.tree_nodes)
        self.spare_seconds = 0.0  # for which the next batch can wait for a new request, with no idle device

    def _fit(self, adapters: tuple[ModelAdapter, ...], config: EngineConfig) -> None:
        """Makes a scheduler and a runner for such models. If that fails, nothing has changed."""
        setup = set_up(adapters, config, self.max_batch)
        programs = programs_for(
            adapters,
            setup.geometry,
            setup.lengths,
            config.engine,
            setup.nodes,
            bool(config.fallback),
            config.logprobs_mode != "raw_logprobs",
            self._device,
        )
        self._runner = Runner(programs, Catalog(programs, setup, self._totals))
        cache = (SnapshotManager if adapters[0].has_own_cache else KVCacheManager)(
            setup.geometry, setup.least_snapshot_gain
        )
        self._speculator = setup.nodes and Speculator(
            partial(cost_of, self._runner, config.guess_cost),
            setup.budget.most_tokens,
            setup.lengths,
            looks_up=len(adapters) == 1,
            is_host_slow=jax.default_backend() != "cpu",
        )
        policy_for = self._speculator.policy_for if self._speculator else None
        self._scheduler = Scheduler(cache, setup.budget, setup.costs, policy_for)
        self._adapters, self._setup, self.context = adapters, setup, setup.context

    def add(self, request: Request, wait: Callable[[threading.Event], None]) -> None:
        arrival = _Arrival(request, self._versions.current())
        request.attach(wait)
        self._arrivals.append(arrival)

    def prepare(self, requests: Sequence[Request]) -> None:
        self._catch_up()
        self._runner.allocate()
        if writing := [request for request in requests if request.max_tokens][: self.max_batch]:
            self._runner.variant_for(writing)
            if self._speculator:
                cost_of(self._runner, self._config.guess_cost, writing)

    def warm_up(self, on_ready: Callable[[], None] | None = None) -> None:
        """With `on_ready`, it goes on in the background, and calls that for each program."""
        self._catch_up()
        catalog = self._runner.catalog
        self._rehearse(catalog.begin_warm_up(on_ready) if on_ready else catalog.warm_up())

    def warm_up_for(self, requests: Sequence[Request]) -> None:
        self._catch_up()
        needed = Variant.serving(requests, min(len(requests), self.max_batch))
        if programs := self._runner.catalog.warm_up_for(needed):
            self._rehearse(programs)

    def stop_compiling(self) -> None:
        self._runner.catalog.stop()

    @property
    def can_rehearse(self) -> bool:
        """Whether the background has compiled a program that has yet to run, and no request is about."""
        is_idle = not (self._arrivals or self._states or self._flights)
        return is_idle and self._version is not None and bool(self._runner.catalog.unrehearsed)

    def rehearse_next(self) -> None:
        """A program's first run loads its code, which takes many times as long as a later one."""
        if not self.can_rehearse:
            return
        try:
            with rehearsing():
                self._rehearse([self._runner.catalog.unrehearsed.popleft()])
        except Exception as error:
            self._recover(error, [])

    def _rehearse(self, programs: Sequence[Program]) -> None:
        self._drain()
        self._runner.rehearse(programs)
        for program in programs if self._config.guess_cost is None else ():
            if (
                isinstance(program, Variant)
                and self._runner.programs.tree_shape(program)
                and not program.is_masked
            ):
                cost_on_device(self._runner, program)

    def release(self) -> None:
        self._drain()
        self._restart()
        if not (self._states or self._arrivals):  # the model may have moved on from these weights
            self._version, self._runner.weights = None, []
            self._versions.forget()

    def cancel_all(self) -> None:
        for request in [*(arrival.request for arrival in list(self._arrivals)), *self._states]:
            request.cancel()

    @property
    def is_prefilling(self) -> bool:
        """Whether some request's prompt has yet to be prefilled."""
        return (
            bool(self._arrivals or self._scheduler.waiting)
            or any(state.to_prefill for state in list(self._scheduler.running))
            or any(flight.batch.prefills for flight in list(self._flights))
        )

    def status(self) -> Status:
        scheduler = self._scheduler
        pages, waiting = scheduler.cache.pages, len(scheduler.waiting) + len(self._arrivals)
        counts = (
            len(scheduler.running),
            waiting,
            pages.size,
            pages.size - pages.available,
            scheduler.preemptions,
        )
        return Status(*counts, self._failures, self._totals.copy(), self._runner.catalog.pending)

    def statistics(self, since: Totals, reused_tokens: int) -> Statistics:
        totals, config = self._totals.since(since), self._config
        cost = self._speculator.cost if self._speculator else None
        return totals.statistics(config.engine, bool(config.tree_nodes), reused_tokens, cost)

    def step(self) -> bool:
        affected: list[RequestState] = []
        self.spare_seconds = 0
        try:
            has_news = self._take_arrivals()
            has_room, catalog = self._has_room(), self._runner.catalog
            batch = self._scheduler.next_batch(catalog.shapes, catalog.pending > 0) if has_room else None
            if batch is None:
                has_news |= bool(self._flights)
                self._land()
                return has_news
            affected = _states_in([batch])
            sent, compiled = time.perf_counter(), self._totals.compile_seconds
            pending = self._runner.run(batch)
            self._flights.append(_Flight(batch, pending, sent + self._totals.compile_seconds - compiled))
        except BaseException as error:
            self._recover(error, affected)
        return True

    def _has_room(self) -> bool:
        """For another batch. Sending a masked one takes nearly as long as it runs.

        So it waits if the batch in flight has each of its requests' first token, or their last.
        """
        last = self._flights[-1].batch.decodes if self._flights else ()
        is_awaited = any(entry.state.is_masked for entry in last) and all(
            entry.is_fresh or self._runner.masker.has_stopped(entry.state) for entry in last
        )
        return len(self._flights) < MOST_IN_FLIGHT and not is_awaited

    def _drain(self) -> None:
        try:
            while self._flights:
                self._land()
        except BaseException as error:
            self._recover(error, [])

    def _take_arrivals(self) -> bool:
        """Says whether any request ended."""
        dropped = [request for request in self._states if request.is_cancelled or request.is_done]
        for request in dropped:
            self._end(self._states[request], "cancelled")
            request.announce()
        has_news, is_held_up = bool(dropped), False
        for arrival in list(self._arrivals):
            request, version = arrival
            is_held_up |= version is not self._version and bool(self._states or self._flights)
            if request.is_cancelled:
                request.finish("cancelled", self.statistics(self._totals, 0))
            elif is_held_up or self._runner.catalog.is_on_its_way(
                request.is_masked, request.scored is not None
            ):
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
        prompt = len(request.prompt)
        (limit, salt), *sequel = self._adapters[0].stretches(
            prompt, min(prompt + request.max_tokens, self.context)
        )
        state = RequestState(request, list(request.prompt), limit, salt, sequel[0] if sequel else None)
        self._states[request] = state
        request.began = self._totals.copy()
        state.is_masked, state.scored = request.is_masked, request.scored
        self._scheduler.add(state)
        if not request.max_tokens and state.scored is None:
            self._end(state, "length")

    def _catch_up(self) -> None:
        """Switches to the model as it is now, once the requests on earlier weights have ended."""
        while (version := self._versions.current()) is not self._version and self.step():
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
        if version.adapters != self._adapters:
            catalog, preemptions = self._runner.catalog, self._scheduler.preemptions
            self._fit(version.adapters, replace(self._config, context=self.context))
            self._scheduler.preemptions = preemptions
            catalog.stop()
        self._restart()
        self._runner.weights, self._version = version.placed(self._device), version

    def _land(self) -> None:
        """Waits for the oldest batch in flight, and hands out its tokens."""
        if not self._flights:
            return
        batch, pending, sent = self._flights[0]
        began = time.perf_counter()
        result = pending()
        waited = time.perf_counter() - began
        self._accountant.add(self._runner.programs, batch, result, sent)
        self._failures = 0 if batch.decodes else self._failures
        is_spoilt = not result.is_finite or any(NO_TOKEN in output.tokens for output in result.outputs)
        if is_spoilt:
            self._runner.require_no_timeout()
        listening = [entry.state.request for entry in batch.decodes if not entry.state.has_ended]
        try:
            for entry, output in zip(batch.decodes, result.outputs, strict=True):
                self._deliver(batch, entry.state, output)
        finally:
            # Together, so that their readers' threads do not interrupt the above.
            for request in sorted(listening, key=lambda request: not request.is_done):
                request.announce()
        for entry, logprobs in zip(batch.prefills, result.scores, strict=False):
            self._deliver_scores(entry, logprobs)
        if self._speculator:
            pairs = zip(batch.decodes, result.outputs, strict=True)
            self._speculator.report(
                batch, [Gain(one.state, own.steps, len(own.tokens)) for one, own in pairs]
            )
        for state in [entry.state for entry in batch.prefills if not result.is_finite]:
            state.is_suspect = True
            if len(batch.prefills) == 1 and not state.has_ended:
                self._end(state, self._not_finite(state))
                state.request.announce()
        self._flights.popleft()
        if is_spoilt:  # later batches may have read those NaNs, even in slots that they mask
            self._restart()
        elif any(request.is_done for request in listening) and self._only_decodes(batch.steps):
            # A client often follows an answer with a request, which would just miss the next batch.
            self.spare_seconds = _LINGERING * waited

    def _only_decodes(self, steps: int) -> bool:
        """Whether a chunk of at least so many steps is in flight, and no prompt waits."""
        return any(flight.batch.steps >= steps for flight in self._flights) and not self.is_prefilling

    def _deliver(self, batch: Batch, state: RequestState, output: Output) -> None:
        request = state.request
        for index, token in enumerate(output.tokens):
            if state.has_ended or len(state.tokens) >= state.limit:
                break
            if error := state.is_masked and self._runner.masker.error_of(state):
                self._end(state, error)
                break
            if token == NO_TOKEN:
                self._end(state, self._not_finite(state))
                break
            state.tokens.append(token)
            if outcome := request.accept(token, output.logprobs, index, self.context):
                self._end(state, outcome)
        state.is_masked = request.is_masked
        self._scheduler.update(batch, state, output.computed)

    def _deliver_scores(self, entry: Entry, logprobs: list[Logprob]) -> None:
        state, request = entry.state, entry.state.request
        if state.has_ended or state.scored is None:
            return
        request.prompt_logprobs += logprobs[state.scored - entry.start :]  # it may have been recomputed
        state.scored = request.scored
        if state.scored is None and not request.max_tokens:
            self._end(state, "length")
            request.announce()

    def _end(self, state: RequestState, outcome: Finish | BaseException) -> None:
        self._scheduler.end(state)
        del self._states[request := state.request]
        if request.is_done:
            return
        if isinstance(outcome, BaseException):
            request.fail(outcome)
        else:
            request.finish(outcome, self.statistics(request.began, state.reused or 0))

    def _recover(self, error: BaseException, affected: list[RequestState]) -> None:
        """The KV cache is lost, and the requests that were on the device fail. If that was none, all do."""
        affected, failure = [*affected, *_states_in(flight.batch for flight in self._flights)], error
        if self._version and self._version.is_deleted:
            affected, failure = [], deleted_weights()
        else:
            self._failures += 1
        for request in [state.request for state in affected] or list(self._states):
            if self._states.pop(request, None):
                request.fail(failure)
                request.announce()
        self._restart()
        if not isinstance(error, Exception):
            raise error

    def _restart(self) -> None:
        self._flights.clear()
        self._scheduler.restart(self._states.values())
        self._runner.forget()

    def _not_finite(self, state: RequestState) -> FloatingPointError:
        overflow = any(weight.dtype == np.float16 for weight in self._adapters[0].weights)
        cure = "float16 may have overflowed, so try bfloat16" if overflow else "its weights may be damaged"
        if self._adapters[0].bans:
            cure = f"generation_config.json may forbid every token there, or {cure}"
        position = len(state.tokens) - 1
        return FloatingPointError(f"The model's logits are NaN or infinite at position {position}: {cure}.")


def _states_in(batches: Iterable[Batch]) -> list[RequestState]:
    return [entry.state for batch in batches for entry in (*batch.decodes, *batch.prefills)]
