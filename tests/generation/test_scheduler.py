"""The scheduler and the KV cache, on a simulated device whose slots record what they were made from."""

import itertools
import math
import random
from collections import Counter, deque
from types import SimpleNamespace

import pytest

from jax_mpk.generation.kv_cache.block_pool import BLANK, RESERVED
from jax_mpk.generation.kv_cache.geometry import Geometry, window_pages_needed
from jax_mpk.generation.kv_cache.manager import KVCacheManager
from jax_mpk.generation.kv_cache.prefix_index import PrefixIndex
from jax_mpk.generation.scheduler import MOST_IN_FLIGHT, Budget, Costs, RequestState, Scheduler, Shapes
from jax_mpk.generation.scheduler.costs import Mixed, plan_chunk, plan_prefill
from jax_mpk.generation.speculation.policy import ChunkLengths

VOCABULARY = 3  # so that texts often share a start


def contents(salt, tokens):
    """Like keys and values, a slot depends on its token and on all before it."""
    return hash((salt, *tokens))


def next_token(salt, tokens):
    return contents(salt, tokens) % VOCABULARY


class Simulation:
    """Batches run in the order sent, but are reported late, as on a GPU."""

    def __init__(self, seed, has_window=False, has_state=False, has_sequels=False, tree=0):
        self.random = draw = random.Random(seed)
        self.size, self.usable = draw.choice([1, 2, 4, 7]), draw.randint(4 + tree, 24)
        self.request_slots, steps = draw.randint(1, 5), draw.choice([1, 2, 5])
        sizes, rows = draw.choice([[1], [4], [2, 16]]), draw.choice([0, 3, 8])
        mixed = [Mixed(batch, rows, has_state) for batch in (2, 4) if batch < rows]
        self.shapes = Shapes(sizes, draw.choice([1, 3]), mixed)
        self.tree, self.policy = tree, SimpleNamespace(wants_drafts=True, steps=lambda left: steps)
        ahead = MOST_IN_FLIGHT * steps * max(tree, 1) + 2 * tree
        self.window = draw.choice([1, 3, 4, 9]) if has_window else 0
        window_pages = RESERVED + window_pages_needed(
            self.size, self.window, self.request_slots, ahead, max(sizes[-1], rows)
        )
        states = self.request_slots + draw.choice([2, 9]) if has_state else 0
        windows = (window_pages, self.window) if has_window else (0, 0)
        geometry = Geometry(
            RESERVED + self.usable, self.size, self.usable, self.request_slots, *windows, states
        )
        self.cache, launch = KVCacheManager(geometry, 3), draw.choice([0, 20])
        self.budget = Budget(
            ChunkLengths((1, steps), (1, steps)),
            draw.choice([sizes[-1], 1e9]),
            tree,
            tree,
            alignment=draw.choice([1, 2]),
            history_pages=draw.choice([3, math.inf]),
        )
        costs = Costs(lambda rows: 8 + rows, lambda size: launch + size, draw.choice([0, math.inf]))
        self.scheduler = Scheduler(
            self.cache, self.budget, costs, (lambda ready: self.policy) if tree else None
        )
        self.trained = draw.randint(2, self.usable * self.size) if has_sequels else math.inf
        self.arrived, self.admitted, self.cut_short, self.limits = [], [], set(), []
        self.restarts, self.kinds = 0, Counter()
        self.empty_the_device()

    def empty_the_device(self):
        self.slots, self.window_slots, self.texts, self.flights = {}, {}, {}, deque()
        self.computed = {}
        self.states = {} if self.cache.geometry.states else None

    def arrive(self):
        limit = self.random.randint(2, max(self.usable * self.size - self.tree, 2))
        prompt = [self.random.randrange(VOCABULARY) for _ in range(self.random.randrange(1, limit))]
        if self.arrived and self.random.random() < 0.6:
            start = self.random.choice(self.arrived[-4:]).tokens[: self.random.randint(0, len(prompt))]
            prompt[: len(start)] = start
        state = RequestState(None, prompt, limit, self.random.choice([0, 0, 0, 1]))
        if len(prompt) < self.trained < limit:  # as under LongRoPE
            state.limit, state.sequel = self.trained, (limit, 2)
        self.arrived.append(state)
        self.limits.append(limit)
        self.scheduler.add(state)

    def restart(self, is_fault):
        """A release waits for the batches in flight. A fault loses them, and fails their requests."""
        while self.flights and not is_fault:
            self.land()
        for batch, _ in self.flights:
            for entry in (*batch.decodes, *batch.prefills):
                entry.state.has_ended = True
                self.cut_short.add(entry.state)
        self.restarts += 1
        self.empty_the_device()
        self.scheduler.restart(state for state in self.arrived if not state.has_ended)

    def cancel(self):
        if alive := [state for state in self.arrived if not state.has_ended]:
            self.cut_short.add(state := self.random.choice(alive))
            self.scheduler.end(state)

    def turn(self):
        if self.tree and self.random.random() < 0.05:
            self.policy.wants_drafts ^= True
        self.settled = dict(self.cache.pages.cached)
        batch = self.scheduler.next_batch(self.shapes) if len(self.flights) < MOST_IN_FLIGHT else None
        self.admitted += [state for state in self.scheduler.running if state not in self.admitted]
        if batch:
            self.run(batch)
        elif self.flights:
            self.land()
        else:
            assert not self.scheduler.running and not self.scheduler.waiting, "nothing runs, yet some wait"
        self.check_books()

    def run(self, batch):
        self.check_rows(batch)
        self.kinds[bool(batch.decodes), min(len(batch.prefills), 2)] += 1
        for source, target, is_state in batch.copies:
            if is_state:
                self.states[target] = self.states[source]
            else:
                self.require_unsettled(target)
                for offset in range(self.size):
                    self.slots[target, offset] = self.slots.get((source, offset))
        self.writers = {}
        for entry in batch.prefills:
            assert list(entry.tokens) == entry.state.tokens[entry.start :][: entry.length]
            for position in range(entry.start, entry.start + entry.length):
                self.feed(entry, entry.state.tokens[: position + 1])
        decode = self.speculate if batch.speculates else self.decode
        self.flights.append((batch, [decode(entry, batch.steps) for entry in batch.decodes]))
        for entry in (*batch.decodes, *batch.prefills):
            assert all(self.writers.get(page, entry.state) is entry.state for page in entry.pages)

    def check_rows(self, batch):
        entries = (*batch.decodes, *batch.prefills)
        rows = [
            entry.offset + at for entry in entries for at in range(1 if batch.speculates else entry.length)
        ]
        assert entries and all(entry.length for entry in entries) and len(set(rows)) == len(rows)
        assert [entry.offset for entry in batch.decodes] == list(range(len(batch.decodes)))
        assert bool(batch.steps) == bool(batch.decodes) or batch.prefills
        if batch.prefills:
            assert max(rows) < batch.size and batch.steps <= 1
        if batch.prefills and batch.steps:
            assert (batch.lanes, batch.size, self.states is not None) in self.shapes.mixed
            assert len(batch.decodes) <= batch.lanes
            assert self.states is None or [entry.offset for entry in batch.prefills] == [batch.lanes]
        elif batch.prefills:
            assert batch.size in self.shapes.prefill_sizes and len(batch.prefills) <= self.shapes.pieces
            assert not any(entry.offset % self.budget.alignment for entry in batch.prefills)

    def decode(self, entry, steps):
        text = self.texts[entry.slot] = list(entry.tokens) or self.texts[entry.slot]
        assert entry.start == len(text) - 1
        for _ in range(steps):
            self.feed(entry, text[: entry.limit], is_past_the_end=len(text) > entry.limit)
            text.append(next_token(entry.state.salt, text))
        return text[-steps:], entry.start + steps

    def speculate(self, entry, steps):
        """A step accepts any number of draft tokens, of which any number lie in the wrong slots."""
        if entry.tokens:
            self.texts[entry.slot], self.computed[entry.slot] = list(entry.tokens), entry.start
        text, length = self.texts[entry.slot], len(self.texts[entry.slot])
        for _ in range(steps):
            computed, known = self.computed[entry.slot], len(text)
            assert len(entry.pages) * self.size >= computed + self.tree
            accepted = self.random.randint(0, min(entry.length - 1, self.tree - (known - computed)))
            while len(text) < min(known + accepted + 1, entry.limit):
                text.append(next_token(entry.state.salt, text))
            in_place = 0 if self.states is not None else self.random.randint(0, accepted)
            self.computed[entry.slot] = min(known + in_place, len(text) - 1)
            for end in range(computed, self.computed[entry.slot]):
                self.feed(entry, text[: end + 1])
        return text[length:], self.computed[entry.slot]

    def feed(self, entry, text, is_past_the_end=False):
        salt = entry.state.salt
        *before, (page, offset) = [(entry.pages[at // self.size], at % self.size) for at in range(len(text))]
        assert [self.slots[slot] for slot in before] == [
            contents(salt, text[: at + 1]) for at in range(len(before))
        ]
        self.require_unsettled(page)
        assert [other for other in self.scheduler.running if page in other.held.pages] == [entry.state]
        self.slots[page, offset] = contents(salt, text)
        self.writers[page] = entry.state
        for at in range(max(0, len(text) - self.window), len(text)):
            slot = entry.window_pages[at // self.size], at % self.size
            if at == len(text) - 1:
                # A step stores all its rows before any attends.
                assert slot[0] >= RESERVED
                assert self.writers.setdefault(("window", slot[0]), entry.state) is entry.state
                self.window_slots[slot] = contents(salt, text)
            assert self.window_slots[slot] == contents(salt, text[: at + 1])
        if self.states is not None:
            assert len(text) == 1 or is_past_the_end or self.states[entry.slot] == (salt, text[:-1])
            self.states[entry.slot] = None if is_past_the_end else (salt, list(text))

    def require_unsettled(self, page):
        """A page that the prefix cache offered before this batch must have been evicted."""
        assert page >= RESERVED
        assert page not in self.settled or self.cache.pages.cached.get(page) is not self.settled[page]

    def land(self):
        batch, outputs = self.flights.popleft()
        for entry, (tokens, computed) in zip(batch.decodes, outputs, strict=True):
            state = entry.state
            for token in tokens:
                if not state.has_ended and len(state.tokens) < state.limit:
                    state.tokens.append(token)
                    if len(state.tokens) == self.limits[self.arrived.index(state)]:
                        self.scheduler.end(state)
                    elif self.random.random() < 0.01:  # a stop token
                        self.cut_short.add(state)
                        self.scheduler.end(state)
            self.scheduler.update(batch, state, computed)

    def check_books(self):
        running, pages = [state.held for state in self.scheduler.running], self.cache.pages
        held = Counter(page for own in running for page in own.pages)
        assert all(pages.holders(page) == held[page] for page in range(RESERVED + self.usable))
        assert len(held) + pages.available == self.usable
        assert len({own.slot for own in running}) == len(running) <= self.request_slots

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
            oldest = None  # which is recomputed
        run.turn()
        if turn >= 300 and run.is_idle:
            break
        # However many arrive behind it, the oldest ends in a time that its own length bounds.
        now = next((state for state in run.arrived if not state.has_ended), None)
        oldest, turns_as_oldest = now, turns_as_oldest + 1 if now is oldest else 0
        assert now is None or turns_as_oldest < (run.request_slots + 3) * run.usable * run.size

    assert all(state.has_ended for state in run.arrived)
    assert run.admitted == [state for state in run.arrived if state in run.admitted]
    assert set(run.arrived) - set(run.admitted) <= run.cut_short
    assert all(
        len(state.tokens) == run.limits[at] or state in run.cut_short for at, state in enumerate(run.arrived)
    )
    pages, windows = run.cache.pages, run.cache.windows
    assert windows is None or windows.available == windows.size
    assert sorted(pages.allocate(pages.available)) == list(range(RESERVED, RESERVED + run.usable))
    return run


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 3000), marks=pytest.mark.slow)])
def test_no_page_leaks_or_has_two_writers_and_no_request_starves(seeds):
    runs = [simulate(seed) for seed in seeds]
    assert sum(run.scheduler.preemptions for run in runs) > len(runs)
    assert sum(bool(state.reused) for run in runs for state in run.arrived) > len(runs)
    kinds = sum((run.kinds for run in runs), Counter())
    assert len(kinds) == 5, "chunks, and passes and mixed steps with one prompt and with several"


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 300), marks=pytest.mark.slow)])
@pytest.mark.parametrize(("has_window", "has_state"), [(True, False), (False, True), (True, True)])
def test_each_token_finds_its_window_and_its_state(seeds, has_window, has_state):
    runs = [simulate(seed, has_window=has_window, has_state=has_state) for seed in seeds]
    assert sum(run.scheduler.preemptions for run in runs) > len(runs) / 2
    assert sum(bool(state.reused) for run in runs for state in run.arrived) > len(runs) / 2


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 300), marks=pytest.mark.slow)])
@pytest.mark.parametrize(("window", "state", "sequels"), list(itertools.product([False, True], repeat=3)))
def test_every_kind_of_request_outlasts_restarts_and_its_neighbours_faults(seeds, window, state, sequels):
    runs = [simulate(seed, True, has_window=window, has_state=state, has_sequels=sequels) for seed in seeds]
    assert sum(run.restarts for run in runs) > len(runs)
    assert any(state.salt == 2 for run in runs for state in run.arrived) == sequels


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 200), marks=pytest.mark.slow)])
@pytest.mark.parametrize(("window", "state"), list(itertools.product([False, True], repeat=2)))
def test_batches_switch_between_trees_and_plain_steps(seeds, window, state):
    layers = {"has_window": window, "has_state": state, "has_sequels": True}
    runs = [simulate(seed, True, tree=2 + 2 * (seed % 2), **layers) for seed in seeds]
    assert sum(run.scheduler.preemptions for run in runs) > len(runs) / 4


def cached(page_size, length):
    """An index with no free page, whose only text counts up to that length."""
    index = PrefixIndex(range(RESERVED, RESERVED + -(-length // page_size)), page_size)
    held = index.pages.allocate(index.pages.size)
    index.insert("salt", range(length), length, held)
    index.pages.release(reversed(held))

    def match(tokens, salt="salt"):
        whole, partial, length = index.match(salt, tokens)
        return [node.blocks[index.pages] for node in whole], partial, length

    return index, held, match


def test_the_longest_known_start_is_found_within_a_page():
    _, held, match = cached(4, 10)
    assert match([*range(6), 99]) == (held[:1], held[1], 6)
    assert match(range(20)) == (held[:2], held[2], 10)
    assert match([99])[2] == match(range(10), "another")[2] == 0


def test_a_text_is_evicted_from_its_end():
    index, held, match = cached(2, 6)
    assert index.pages.allocate(1) == held[2:] and BLANK not in held
    assert match(range(6)) == (held[:2], None, 4)


def test_a_chunk_is_shorter_where_steps_are_slow_or_few_are_left_unless_the_host_would_lag():
    def steps(requests=1, cached=0, left=100, is_hurried=False, delay=0):
        costs = Costs(lambda rows: 1, float, attention=0.01, chunk=16, delivery=0.25)
        return plan_chunk(costs, (1, 4, 16), requests, cached, left, is_hurried, delay)

    assert [steps(cached=cached) for cached in (0, 100, 900)] == [16, 4, 1]
    assert [steps(requests, 900) for requests in (20, 21, 81, 999)] == [1, 4, 16, 16]
    assert [steps(requests, is_hurried=True) for requests in (4, 5, 17)] == [1, 4, 16]
    assert [steps(left=left) for left in (1, 2, 3, 8, 9)] == [1, 1, 4, 4, 16]
    assert [steps(is_hurried=True, delay=delay) for delay in (0.5, 3, 9)] == [1, 4, 16]


def test_a_short_prompt_rides_in_a_step_and_a_long_one_gets_a_pass():
    costs = Costs(lambda rows: max(128, 1.5 * rows), lambda size: 200 + size, patience=2000)
    shapes = Shapes([128, 512, 2048], 16, [Mixed(64, 128), Mixed(64, 256)])
    assert plan_prefill(costs, shapes, 32, 90, 90) == (0, Mixed(64, 128))
    assert plan_prefill(costs, shapes, 32, 8000, 8000).size == 2048
    assert plan_prefill(costs, shapes, 100, 90, 90) == (128, None)
    assert plan_prefill(costs._replace(attention=1e-3), shapes, 32, 90, 90, position=90_000) == (128, None)
