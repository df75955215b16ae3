"""The scheduler and the page allocator, on a simulated device whose slots record what they were made from."""

import itertools
import math
import random
from collections import Counter, deque

import pytest

from jax_mpk.generation.pages import BLANK, RESERVED, Pages
from jax_mpk.generation.scheduler import MOST_IN_FLIGHT, Copy, CopyState, Decode, Policy, Read, Row, Scheduler
from jax_mpk.generation.side_pools import Snapshots, Windows

VOCABULARY = 3  # so that texts often share a start


def contents(family, tokens):
    """Like keys and values, a slot depends on its token and on all before it."""
    return hash((family, *tokens))


def next_token(family, tokens):
    return contents(family, tokens) % VOCABULARY


class Simulation:
    """Work runs in the order sent, but is reported late, as on a GPU."""

    def __init__(self, seed, has_window=False, has_state=False, has_sequels=False):
        self.random = draw = random.Random(seed)
        self.size, self.count = draw.choice([1, 2, 4, 7]), RESERVED + draw.randint(4, 24)
        chunk = draw.choice([1, 4, 16])
        self.seats = draw.randint(1, 5)
        self.policy = Policy(
            self.seats, draw.choice([1, 2, 5]), lambda left: chunk, draw.choice([chunk, 1e9])
        )
        self.window = draw.choice([1, 3, 4, 9]) if has_window else 0
        self.window_pages = Windows.pages_needed(
            self.size, self.window, self.seats, MOST_IN_FLIGHT * self.policy.steps, chunk
        )
        self.snapshots = draw.choice([2, 9]) if has_state else 0
        self.trained = draw.randint(2, (self.count - RESERVED) * self.size) if has_sequels else math.inf
        self.arrived, self.admitted, self.cut_short, self.limits = [], [], set(), []
        self.preemptions = self.restarts = 0
        self.empty_the_device()

    def empty_the_device(self):
        self.pages = Pages(self.count, self.size)
        self.windows = Windows(RESERVED + self.window_pages, self.size, self.window) if self.window else None
        snapshots = Snapshots(range(self.seats, self.seats + self.snapshots), 3) if self.snapshots else None
        self.scheduler = Scheduler(self.pages, self.policy, self.windows, snapshots)
        self.slots, self.window_slots, self.seated, self.flights = {}, {}, {}, deque()
        self.states = {} if snapshots else None

    def arrive(self):
        limit = self.random.randint(2, self.pages.usable * self.size)
        prompt = [self.random.randrange(VOCABULARY) for _ in range(self.random.randrange(1, limit))]
        if self.arrived and self.random.random() < 0.6:
            start = self.random.choice(self.arrived).tokens[: self.random.randint(0, len(prompt))]
            prompt[: len(start)] = start
        row = Row(prompt, limit, family=self.random.choice([0, 0, 0, 1]))
        if len(prompt) < self.trained < limit:  # as under LongRoPE
            row.limit, row.sequel = self.trained, (limit, 2)
        self.arrived.append(row)
        self.limits.append(limit)
        self.scheduler.add(row)

    def restart(self, is_fault):
        """A release waits for the chunks in flight. A fault loses them, and fails their rows."""
        while self.flights and not is_fault:
            self.land()
        for row, _, _ in itertools.chain(*self.flights):
            row.has_ended = True
            self.cut_short.add(row)
        self.preemptions, self.restarts = self.preemptions + self.scheduler.preemptions, self.restarts + 1
        self.empty_the_device()
        again = {row: row.restarted() for row in self.arrived if not row.has_ended}
        self.arrived, self.admitted = (
            [again.get(r, r) for r in rows] for rows in (self.arrived, self.admitted)
        )
        for row in again.values():
            self.scheduler.add(row)

    def cancel(self):
        if alive := [row for row in self.arrived if not row.has_ended]:
            self.cut_short.add(row := self.random.choice(alive))
            self.scheduler.end(row)

    def turn(self):
        work = self.scheduler.next_work() if len(self.flights) < MOST_IN_FLIGHT else None
        self.admitted += [row for row in self.scheduler.running if row not in self.admitted]
        if isinstance(work, CopyState):
            self.states[work.target] = self.states[work.source]
        elif isinstance(work, Copy):
            self.require_sole_writer(work.row, work.target)
            for offset in range(self.size):
                self.slots[work.target, offset] = self.slots.get((work.source, offset))
        elif isinstance(work, Read):
            assert 0 < work.count <= work.size
            for position in range(work.row.stored, work.row.stored + work.count):
                self.feed(work.row, work.row.tokens[: position + 1])
            self.scheduler.read(work)
        elif isinstance(work, Decode):
            entries = zip(work.rows, work.positions, work.are_fresh, strict=True)
            self.flights.append(
                [
                    (row, at + work.steps, self.decode(row, at, fresh, work.steps))
                    for row, at, fresh in entries
                ]
            )
        elif self.flights:
            self.land()
        else:
            assert not self.scheduler.running and not self.scheduler.waiting, "nothing runs, yet some wait"
        self.check_books()

    def decode(self, row, position, is_fresh, steps):
        text = self.seated[row.seat] = list(row.tokens) if is_fresh else self.seated[row.seat]
        assert position == len(text) - 1
        for _ in range(steps):
            self.feed(row, text[: row.limit], is_past_the_end=len(text) > row.limit)
            text.append(next_token(row.family, text))
        return text[-steps:]

    def feed(self, row, text, is_past_the_end=False):
        *before, (page, offset) = [(row.pages[at // self.size], at % self.size) for at in range(len(text))]
        assert [self.slots[slot] for slot in before] == [
            contents(row.family, text[: at + 1]) for at in range(len(before))
        ]
        self.require_sole_writer(row, page)
        self.slots[page, offset] = contents(row.family, text)
        if self.windows:
            for at in range(max(0, len(text) - self.window), len(text)):
                slot, expected = (row.trail.pages[at // self.size], at % self.size), text[: at + 1]
                if at == len(text) - 1:
                    assert slot[0] >= RESERVED and slot[0] not in self.windows.places.labelled.values()
                    self.window_slots[slot] = contents(row.family, text)
                assert self.window_slots[slot] == contents(row.family, expected)
        if self.states is not None:
            assert len(text) == 1 or is_past_the_end or self.states[row.seat] == (row.family, text[:-1])
            self.states[row.seat] = None if is_past_the_end else (row.family, list(text))

    def require_sole_writer(self, row, page):
        assert page >= RESERVED and not self.pages.is_known(page)
        assert [other for other in self.scheduler.running if page in other.pages] == [row]

    def land(self):
        for row, stored, tokens in self.flights.popleft():
            for token in tokens:
                if not row.has_ended and len(row.tokens) < row.limit:
                    row.tokens.append(token)
                    if len(row.tokens) == self.limits[self.arrived.index(row)]:
                        self.scheduler.end(row)
                    elif self.random.random() < 0.01:  # a stop token
                        self.cut_short.add(row)
                        self.scheduler.end(row)
            self.scheduler.decoded(row, stored)

    def check_books(self):
        running = self.scheduler.running
        held = Counter(page for row in running for page in row.pages)
        assert all(self.pages.holders(page) == held[page] for page in range(self.count))
        assert len(held) + self.pages.available == self.pages.usable
        assert len({row.seat for row in running}) == len(running) <= self.seats

    @property
    def is_idle(self):
        return not (self.flights or self.scheduler.running or self.scheduler.waiting)


def simulate(seed, has_restarts=False, **layers):
    run = Simulation(seed, **layers)
    oldest, turns_as_oldest = None, 0
    for turn in range(10**9):
        if turn < 300 and run.random.random() < 0.1:
            run.arrive()
        if run.random.random() < 0.01:
            run.cancel()
        if has_restarts and turn < 400 and run.random.random() < 0.005:
            run.restart(is_fault=run.random.random() < 0.5)
        run.turn()
        if turn >= 300 and run.is_idle:
            break
        # However many arrive behind it, the oldest ends in a time that its own length bounds.
        now = next((row for row in run.arrived if not row.has_ended), None)
        oldest, turns_as_oldest = now, turns_as_oldest + 1 if now is oldest else 0
        assert now is None or turns_as_oldest < (run.seats + 3) * run.pages.usable * run.size

    assert all(row.has_ended for row in run.arrived)
    assert run.admitted == [row for row in run.arrived if row in run.admitted]
    assert set(run.arrived) - set(run.admitted) <= run.cut_short
    assert all(
        len(row.tokens) == run.limits[at] or row in run.cut_short for at, row in enumerate(run.arrived)
    )
    assert sorted(run.pages.allocate(run.pages.available)) == list(range(RESERVED, run.count))
    assert run.windows is None or run.windows.places.available == run.window_pages
    run.preemptions += run.scheduler.preemptions
    return run


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 3000), marks=pytest.mark.slow)])
def test_no_page_leaks_or_has_two_writers_and_no_request_starves(seeds):
    runs = [simulate(seed) for seed in seeds]
    assert sum(run.preemptions for run in runs) > len(runs)
    assert sum(bool(row.reused) for run in runs for row in run.arrived) > len(runs)


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 300), marks=pytest.mark.slow)])
@pytest.mark.parametrize(("has_window", "has_state"), [(True, False), (False, True), (True, True)])
def test_each_token_finds_its_window_and_its_state(seeds, has_window, has_state):
    runs = [simulate(seed, has_window=has_window, has_state=has_state) for seed in seeds]
    assert sum(run.preemptions for run in runs) > len(runs) / 2
    assert sum(bool(row.reused) for run in runs for row in run.arrived) > len(runs) / 2


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 300), marks=pytest.mark.slow)])
@pytest.mark.parametrize(("window", "state", "sequels"), list(itertools.product([False, True], repeat=3)))
def test_every_kind_of_request_outlasts_restarts_and_its_neighbours_faults(seeds, window, state, sequels):
    runs = [simulate(seed, True, has_window=window, has_state=state, has_sequels=sequels) for seed in seeds]
    assert sum(run.restarts for run in runs) > len(runs)
    assert any(row.family == 2 for run in runs for row in run.arrived) == sequels


def test_the_longest_known_start_is_found_within_a_page():
    pages = Pages(RESERVED + 4, 4)
    held = pages.allocate(3)
    pages.remember("family", range(10), 10, held)
    pages.release(held)
    assert pages.match("family", [*range(6), 99]) == (held[:1], held[1], 6)
    assert pages.match("family", range(20)) == (held[:2], held[2], 10)
    assert pages.match("family", [99]).length == pages.match("another", range(10)).length == 0


def test_a_text_is_evicted_from_its_end():
    pages = Pages(RESERVED + 3, 2)
    held = pages.allocate(3)
    pages.remember(0, range(6), 6, held)
    pages.release(held)
    assert pages.allocate(1) == held[2:] and BLANK not in held
    assert pages.match(0, range(6)) == (held[:2], None, 4)
