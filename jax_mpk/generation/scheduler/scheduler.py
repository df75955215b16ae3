"""Decides what the device runs next: which requests are in the batch, with which tokens and pages.

Requests are admitted in order of arrival. When pages run out the youngest is preempted, and recomputed
later. So the oldest always advances, and none starves.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from ..kv_cache.manager import KVCacheManager
from ..kv_cache.snapshots import SnapshotManager
from ..speculation.policy import ChunkLengths, SpeculationPolicy
from .batch import Batch, Entry, RequestState
from .costs import Costs, Mixed, Shapes, plan_chunk, plan_prefill

MOST_IN_FLIGHT = 2  # the device runs one batch while the host reads the one before
MOST_PIECES = 16  # of prompts, in one batch
_MOST_IDLE_STEPS = 64
_ARRIVAL = attrgetter("arrival")


PolicyFor = Callable[[Sequence[RequestState]], SpeculationPolicy]


class Budget(NamedTuple):
    lengths: ChunkLengths
    prefill_tokens: float  # that passes may take between two batches that decode
    most_tokens: int = 0  # that a speculative step gives a request
    spare_slots: int = 0  # that it may write beyond them
    draft_lag: int = 0  # tokens by which a draft model's cache may trail the main one's
    alignment: int = 1  # of the rows at which a pass's pieces begin
    history_pages: float = math.inf  # before all the pieces of a pass, if it has several


class Scheduler:
    """The caller runs each batch in order, and reports on its decodes with `update`."""

    def __init__(
        self, cache: KVCacheManager, budget: Budget, costs: Costs, policy_for: PolicyFor | None = None
    ) -> None:
        self.cache, self._budget, self._costs, self._policy_for = cache, budget, costs, policy_for
        self.waiting: deque[RequestState] = deque()
        self.running: list[RequestState] = []  # oldest first
        self.preemptions, self._arrivals = 0, itertools.count()
        self._prefilled = 0  # by passes, since the last batch that decoded
        self._idle_steps = 0  # for which a free slot has been kept for a group

    def add(self, state: RequestState) -> None:
        assert self._pages_for(state.limit) <= self.cache.pages.size, "it could never finish"
        state.arrival = next(self._arrivals)
        self.waiting.append(state)

    def next_batch(self, shapes: Shapes, is_compiling: bool = False) -> Batch | None:
        """None if nothing can start until a batch in flight has been reported."""
        if shapes.is_exact:
            self._admit_a_group(shapes.pieces)
        else:
            self._admit_some(shapes.prefill_sizes[-1])
        while True:
            prefilling = _of_one_kind([state for state in self.running if state.to_prefill])
            ready, mixed = self._ready(), None
            policy = self._policy_for(ready) if self._policy_for and ready else None
            wants_drafts = bool(policy and policy.wants_drafts)
            if prefilling and (shapes.is_exact or _scores(prefilling[0])):
                if not ready or self._prefilled < self._budget.prefill_tokens:
                    if shapes.is_exact:
                        return self._exact_pass(prefilling, shapes)
                    return self._prefill_pass(self._packable(prefilling, shapes.pieces), shapes.scoring_size)
            elif prefilling:
                packed = self._packable(prefilling, shapes.pieces)
                backlog = sum(state.to_prefill for state in prefilling)
                packable = sum(self._aligned(self._next_piece(state)) for state in packed)
                # Trees take the spare rows, and would wait for the host after each plain step.
                is_plain = not (wants_drafts or self._speculating())
                shown = shapes.masked if any(s.is_masked for s in (*ready, *prefilling)) else shapes.mixed
                offered = shapes._replace(mixed=shown if is_plain else ())
                position = sum(s.to_prefill * (s.computed + s.to_prefill / 2) for s in prefilling) / backlog
                size, mixed = plan_prefill(self._costs, offered, len(ready), backlog, packable, position)
                if size and (not ready or self._prefilled < self._budget.prefill_tokens):
                    return self._prefill_pass(packed, size)
            elif not ready:
                return None
            # The other kind of step starts from the host's text, so all of that must have come.
            if any(state.in_flight and state.is_speculating != wants_drafts for state in ready):
                return None
            # Only a tree can feed again the tokens that the last one left in the wrong slots.
            settles = not wants_drafts and any(s.computed < len(s.tokens) - 1 for s in self._speculating())
            ready, speculates = self._speculating() if settles else ready, wants_drafts or settles
            steps = 1 if mixed or settles else self._chunk_length(ready, policy, is_compiling)
            most = steps * self._budget.most_tokens if speculates else steps
            if self._lacking(ready, most) <= self.cache.pages.available:
                self._prefilled, self._idle_steps = 0, self._idle_steps + steps
                if mixed:
                    return self._mixed_step(ready, prefilling, mixed)
                nodes = self._budget.spare_slots if wants_drafts else 1
                decodes = tuple(
                    self._decode(state, at, most, speculates, nodes) for at, state in enumerate(ready)
                )
                return Batch(self.cache.take_copies(), decodes, (), steps, speculates=speculates)
            if any(state.in_flight for state in self.running):
                return None
            self.preemptions += 1
            self._requeue(self.running[-1])

    def update(self, batch: Batch, state: RequestState, computed: int) -> None:
        """After the tokens that a batch gave a request were added to its text."""
        assert state.held is not None
        state.in_flight -= 1
        state.computed = max(state.computed, min(computed, len(state.tokens) - 1))
        if batch.speculates:  # a step may give fewer tokens than it could
            most = state.in_flight * self._budget.lengths.speculative[-1] * self._budget.most_tokens
            state.planned = min(state.planned, len(state.tokens) + most)
        self.cache.commit(state.held, self._shareable(state))
        if state.has_ended:
            return self.end(state)
        if state.sequel and len(state.tokens) >= state.limit and not state.in_flight:
            self._requeue(state)
            (state.limit, state.salt), state.sequel = state.sequel, None

    def end(self, state: RequestState) -> None:
        """Its pages stay its own until the batches in which it decodes have been reported."""
        if state.held is None and not state.has_ended:
            self.waiting.remove(state)
        state.has_ended = True
        if state.held is not None and not state.in_flight:
            self._vacate(state)

    def restart(self, states: Iterable[RequestState]) -> None:
        """With an empty KV cache and no batch in flight. These requests are recomputed, in this order."""
        self.waiting, self.running, self._prefilled = deque(states), [], 0
        for state in self.waiting:
            state.held, state.in_flight = None, 0
        self.cache.clear()

    def _pages_for(self, length: int) -> int:
        return self.cache.pages_for(length + self._budget.spare_slots)

    def _shareable(self, state: RequestState) -> int:
        return max(0, min(state.computed, len(state.tokens) - 1 - self._budget.draft_lag))

    def _admit_some(self, tokens: int) -> None:
        """Until there are so many to prefill. Those that wait longer may find more in the prefix cache."""
        if not self.waiting or len(self.running) == self.cache.geometry.request_slots:
            return
        prefilling = [state for state in self.running if state.to_prefill]
        while self.waiting and sum(state.to_prefill for state in prefilling) < tokens:
            state = self.waiting[0]
            if self._should_wait(state, prefilling) or not self._admit(state):
                break
            prefilling += [state] if state.to_prefill else []

    def _admit_a_group(self, prompts: int) -> None:
        """Prompts that go in exact pieces take several passes each, but share them if they start together.

        So while slots are short they wait a little for each other, and go before each one's further samples.
        """
        if any(state.to_prefill for state in self.running):
            return
        while self.waiting and self._has_snapshot(self.waiting[0]) and self._admit(self.waiting[0]):
            self._idle_steps = 0
        slots, group = self.cache.geometry.request_slots, list[RequestState]()
        free = slots - len(self.running)
        for state in itertools.islice(self.waiting, slots if free else 0):  # a queue may be long
            if not (self._should_wait(state, group[::-1]) or self._has_snapshot(state)):
                group.append(state)
                if len(group) == prompts:
                    break
        if not free or free >= len(group) or self._idle_steps >= _MOST_IDLE_STEPS:
            self._idle_steps = 0
            for state in group[:free]:
                self._admit(state)

    def _has_snapshot(self, state: RequestState) -> bool:
        assert isinstance(self.cache, SnapshotManager)
        return len(self.cache.hit_of(state.tokens, state.scored)) == len(state.tokens) - 1

    def _should_wait(self, state: RequestState, prefilling: Sequence[RequestState]) -> bool:
        return not _scores(state) and any(
            state.salt == other.salt and self.cache.will_hit(state.tokens, other.tokens, other.computed)
            for other in prefilling
        )

    def _admit(self, state: RequestState) -> bool:
        # With room for every request's next page, admitting seldom leads straight to preemption.
        growing = sum(bool(s.held and len(s.held.pages) < self._pages_for(s.limit)) for s in self.running)
        length = min(len(state.tokens) + 1, state.limit) + self._budget.spare_slots
        if (held := self.cache.admit(state.salt, state.tokens, length, growing, state.scored)) is None:
            return False
        state.held, state.computed, state.planned = held, held.hit, len(state.tokens)
        state.is_fresh, state.is_speculating = True, False
        state.reused = held.hit if state.reused is None else state.reused
        self.waiting.remove(state)
        bisect.insort(self.running, state, key=_ARRIVAL)
        return True

    def _vacate(self, state: RequestState) -> None:
        assert state.held is not None
        self.cache.free(state.held, self._shareable(state))
        self.running.remove(state)
        state.held = None

    def _requeue(self, state: RequestState) -> None:
        self._vacate(state)
        bisect.insort(self.waiting, state, key=_ARRIVAL)

    def _next_piece(self, state: RequestState) -> int:
        """The tokens until the prompt's end, or until its next snapshot."""
        assert state.held is not None
        return min(state.held.snapshots_due, default=len(state.tokens) - 1) - state.computed

    def _aligned(self, rows: int) -> int:
        return rows + -rows % self._budget.alignment

    def _packable(self, prefilling: Sequence[RequestState], most: int) -> list[RequestState]:
        """The first few. Pages that they share with the very first count once towards their history."""
        packed, history, firsts = list[RequestState](), 0, set[int]()
        for state in _sharing_a_batch(prefilling, most):
            assert state.held is not None
            pages = set(state.held.pages[: self.cache.pages_for(state.computed)])
            history, firsts = history + len(pages - firsts), firsts if packed else pages
            if packed and history > self._budget.history_pages:
                break
            packed.append(state)
        return packed

    def _prefill_pass(self, states: Sequence[RequestState], size: int) -> Batch:
        prefills, offset, scores = [], 0, _scores(states[0])
        for state in states:
            if offset < size:
                prefills.append(self._prefill(state, offset, size))
                offset += self._aligned(prefills[-1].length)
        self._prefilled += size
        return self._committed(Batch(self.cache.take_copies(), (), tuple(prefills), 0, size, scores=scores))

    def _exact_pass(self, prefilling: Sequence[RequestState], shapes: Shapes) -> Batch:
        """The largest pieces go first, so that the prompts' short ends are left to share their passes."""
        scores, longest = _scores(prefilling[0]), max(state.to_prefill for state in prefilling)
        size = max(size for size in shapes.prefill_sizes if size <= longest)
        states = [state for state in prefilling if state.to_prefill >= size][
            : 1 if scores else shapes.pieces_of(size)
        ]
        prefills = tuple(self._prefill(state, at * size, (at + 1) * size) for at, state in enumerate(states))
        self._prefilled += max(size * len(states), shapes.prefill_sizes[-1] // 4)
        return self._committed(Batch(self.cache.take_copies(), (), prefills, 0, size, scores=scores))

    def _mixed_step(
        self, ready: Sequence[RequestState], prefilling: Sequence[RequestState], shape: Mixed
    ) -> Batch:
        """A prompt that ends in this step decodes in it too, if there is room."""
        decoding, counts, spare = list(ready), {}, shape.spare(len(ready))
        for state in _sharing_a_batch(prefilling, 1 if shape.is_split else MOST_PIECES):
            if count := min(state.to_prefill, spare):
                counts[state], spare = count, spare - count
            if spare and len(decoding) < shape.batch and not shape.is_split:
                decoding.append(state)
                spare -= 1
        prefills, offset = [], shape.batch if shape.is_split else len(decoding)
        for state, count in counts.items():
            prefills.append(self._prefill(state, offset, offset + count))
            offset += count
        decodes = tuple(self._decode(state, at, 1, False) for at, state in enumerate(decoding))
        copies = self.cache.take_copies()
        return self._committed(Batch(copies, decodes, tuple(prefills), 1, shape.rows, lanes=shape.batch))

    def _committed(self, batch: Batch) -> Batch:
        """Later batches may use what this one prefills, so nobody waits for it to end."""
        for entry in batch.prefills:
            assert entry.state.held is not None
            self.cache.commit(entry.state.held, self._shareable(entry.state))
        return batch

    def _speculating(self) -> list[RequestState]:
        return [s for s in self.running if s.is_speculating and not s.has_ended and len(s.tokens) < s.limit]

    def _ready(self) -> list[RequestState]:
        """Those that decode next. One whose trees in flight may finish it stays in, since they seldom do."""
        sure = [s for s in self.running if not (s.has_ended or s.to_prefill) and s.planned < s.limit]
        if not (sure and self._policy_for):
            return sure
        staying = {*sure, *self._speculating()}
        return [state for state in self.running if state in staying]

    def _chunk_length(
        self, ready: Sequence[RequestState], policy: SpeculationPolicy | None, is_compiling: bool
    ) -> int:
        """A first token should not wait for a long chunk."""
        left, is_new = max(s.limit - s.planned for s in ready), any(state.is_fresh for state in ready)
        if policy and (policy.wants_drafts or len(ready) == 1):
            return 1 if is_new else policy.steps(left)
        cached, lengths = sum(state.planned for state in ready), self._budget.lengths.plain
        delay = self._costs.contention * is_compiling
        return plan_chunk(self._costs, lengths, len(ready), cached, left, is_new, delay)

    def _lacking(self, ready: Sequence[RequestState], most: int) -> int:
        spare = self._budget.spare_slots
        return sum(
            self.cache.lacking(s.held, min(s.planned + most, s.limit) + spare) for s in ready if s.held
        )

    def _prefill(self, state: RequestState, offset: int, end: int) -> Entry:
        start, count = state.computed, min(self._next_piece(state), end - offset)
        state.computed += count
        return self._entry(state, start, count, offset, state.tokens[start : start + count], start + count)

    def _decode(self, state: RequestState, offset: int, most: int, speculates: bool, nodes: int = 1) -> Entry:
        is_fresh = state.is_fresh
        text = state.tokens if is_fresh or state.is_speculating != speculates else ()
        start, state.planned = state.planned - 1, min(state.planned + most, state.limit)
        state.in_flight, state.is_fresh, state.is_speculating = state.in_flight + 1, False, speculates
        entry = self._entry(state, start, nodes, offset, text, state.planned + self._budget.spare_slots)
        return entry._replace(is_fresh=True) if is_fresh else entry

    def _entry(
        self, state: RequestState, start: int, count: int, offset: int, tokens: Sequence[int], reach: int
    ) -> Entry:
        held = state.held
        assert held is not None
        self.cache.grow(held, reach)
        pages = tuple(held.pages), tuple(held.window_pages)
        return Entry(state, held.slot, start, count, offset, state.limit, tuple(tokens), *pages)


def _scores(state: RequestState) -> bool:
    return state.scored is not None


def _of_one_kind(prefilling: list[RequestState]) -> list[RequestState]:
    """The first few, which are all scored or all not."""
    return list(itertools.takewhile(lambda state: _scores(state) == _scores(prefilling[0]), prefilling))


def _sharing_a_batch(prefilling: Sequence[RequestState], most: int) -> Sequence[RequestState]:
    """The first few. A suspect goes alone."""
    first = prefilling[:most]
    return first[: max(1, next((at for at, state in enumerate(first) if state.is_suspect), most))]
