"""When to speculate, on a simulated device and a simulated clock."""

import itertools
import random
from collections import deque

import pytest

from jax_mpk.generation.kv_cache.geometry import Geometry
from jax_mpk.generation.kv_cache.manager import KVCacheManager
from jax_mpk.generation.scheduler import Budget, Costs, RequestState, Scheduler, Shapes
from jax_mpk.generation.speculation.cost import Measured, measured_cost, remembered_cost
from jax_mpk.generation.speculation.policy import ChunkLengths
from jax_mpk.generation.speculation.replay import LookupReplay
from jax_mpk.generation.speculation.speculator import Gain, Speculator

LENGTHS, TREE, PROMPT = ChunkLengths((1, 4, 16), (1, 4)), 8, 200
HOST_TURN, CATCHING_UP = 1, 3  # in plain steps: what an idle device waits, and a draft model's prefill
SEEDS = range(20)


def run(text, prompt, gives, cost, speculator):
    """The speed-up, and the lengths at which steps speculated. `gives` has a step's tokens at a length."""
    cache = KVCacheManager(Geometry(1000, 64, 1000, 1))
    scheduler = Scheduler(cache, Budget(LENGTHS, 1e9, TREE, TREE), Costs(float, float), speculator.policy_for)
    scheduler.add(state := RequestState(None, text[:prompt], len(text)))
    flights, length, time, guessed_at = deque(), prompt, -HOST_TURN, []
    while len(state.tokens) < len(text):
        batch = scheduler.next_batch(Shapes([PROMPT])) if len(flights) < 2 else None
        if batch is None:
            batch, reached = flights.popleft()
            new = text[len(state.tokens) : reached]
            state.tokens += new
            scheduler.update(batch, state, reached - 1)
            speculator.report(batch, [Gain(state, batch.steps, len(new))])
        elif batch.steps:
            [entry] = batch.decodes
            assert not entry.tokens or entry.start == length - 1 == len(state.tokens) - 1
            time += 0 if flights else HOST_TURN
            time += batch.steps * (cost if batch.speculates else 1)
            time += CATCHING_UP if batch.speculates and entry.tokens and length > prompt else 0
            for _ in range(batch.steps):
                guessed_at += [length] if batch.speculates else []
                length = min(length + (gives(length) if batch.speculates else 1), len(text))
            assert length <= state.planned
            flights.append((batch, length))
    return (len(text) - prompt) / time, guessed_at


def written(seed, *parts):
    """After a prompt, parts of prose, which repeats a short phrase at times, and copies of the prompt."""
    draw = random.Random(seed)
    text = draw.sample(range(10**6), PROMPT)
    for kind, count in parts:
        end = len(text) + count
        while len(text) < end:
            if kind == "copy":
                text += text[:PROMPT]
            elif draw.random() < 0.04:
                text += text[(start := draw.randrange(len(text))) : start + draw.randint(2, 4)]
            else:
                text.append(draw.randrange(10**6))
        del text[end:]
    return text


def by_lookup(text, cost, prompt=PROMPT, always=False):
    def gives(length):
        return LookupReplay(5)([*text[: length + 6], -1], length)[0]

    return run(text, prompt, gives, cost, Speculator(lambda _: 0 if always else cost, 6, LENGTHS, True))


def by_draft(seed, cost, *parts):
    """For parts with so many tokens, each of which the draft has such a chance to get right."""
    draw = random.Random(seed)
    is_right = [True] * PROMPT + [draw.random() < chance for chance, count in parts for _ in range(count)]

    def gives(length):
        return 1 + len(list(itertools.takewhile(bool, is_right[length : length + 4])))

    return run([0] * len(is_right), PROMPT, gives, cost, Speculator(lambda _: cost, 5, LENGTHS, False))


@pytest.mark.parametrize(("cost", "tokens"), [(1.2, 256), (1.6, 112), (1.6, 1000), (2.3, 112), (3.5, 256)])
def test_lookup_loses_little_on_prose(cost, tokens):
    assert min(by_lookup(written(seed, ("prose", tokens)), cost)[0] for seed in SEEDS) >= 0.95


@pytest.mark.parametrize("cost", [1.2, 1.6, 2.3])
def test_lookup_keeps_its_gain_on_copying(cost):
    text = written(0, ("copy", 180))
    assert by_lookup(text, cost)[0] >= 0.95 * by_lookup(text, cost, always=True)[0] > 2


@pytest.mark.parametrize("prose", [6, 100, 1000])
def test_lookup_follows_a_text_from_prose_to_copying_and_back(prose):
    for seed in SEEDS[:5]:
        _, guessed_at = by_lookup(written(seed, ("prose", prose), ("copy", 200), ("prose", 300)), 1.6)
        into_copy = [length - PROMPT - prose for length in guessed_at]
        assert min(length for length in into_copy if length > 2) < (20 if prose < 10 else 56)
        assert sum(length >= 200 for length in into_copy) < 40


def test_repeats_that_end_too_soon_are_tried_ever_less():
    text = written(0, *[("prose", 60), ("copy", 34)] * 30)
    assert by_lookup(text, 1.6)[0] >= 0.95


@pytest.mark.parametrize(("cost", "chance"), [(1.8, 0.1), (3, 0.3), (4.4, 0.5), (4.4, 0.8)])
def test_a_draft_that_does_not_pay_loses_little(cost, chance):
    assert min(by_draft(seed, cost, (chance, 2000))[0] for seed in SEEDS[:5]) >= 0.97


def test_a_good_draft_keeps_its_gain():
    ideal = sum(0.8**depth for depth in range(5)) / 1.8
    assert sum(by_draft(seed, 1.8, (0.8, 500))[0] for seed in SEEDS) / len(SEEDS) >= 0.9 * ideal


def test_a_draft_is_tried_again_however_long_it_has_failed():
    speedup, guessed_at = by_draft(0, 1.8, (0, 5000), (1, 5000))
    assert min(length for length in guessed_at if length >= PROMPT + 5000) < PROMPT + 5000 + 560
    assert speedup > 1.35


def test_a_step_that_costs_more_than_it_can_give_is_never_taken():
    assert by_draft(0, 5, (1, 300)) == (300 / 305, [])  # a step, then 19 whole chunks, as without guesses


def test_the_cost_is_measured_through_first_runs_and_hiccups():
    def measured(seed):
        draw, now, first_runs = random.Random(seed), [0.0], {16: 30.0, 4: 50.0}

        def chunk(steps, seconds):
            hiccup = 0.1 * draw.random() if draw.random() < 0.2 else 0
            now[0] += steps * seconds * draw.uniform(1, 1.02) + first_runs.pop(steps, 0) + hiccup
            return steps

        return measured_cost(lambda: chunk(16, 400e-6), lambda: chunk(4, 640e-6), lambda: now[0])

    assert {measured(seed) for seed in SEEDS} == {(1.6, True)}


def test_a_steady_cost_is_measured_once_for_the_same_programs(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_MPK_CACHE_DIR", str(tmp_path))
    measure = iter([Measured(9, False), Measured(1.6, True), Measured(2.5, True)]).__next__
    assert [remembered_cost(programs, measure) for programs in "aaab"] == [9, 1.6, 1.6, 2.5]


def test_a_short_prompt_is_tried_only_once_its_text_repeats():
    def paced(text, prompt):
        speculator = Speculator(lambda _: 2.5, 6, LENGTHS, True, is_host_slow=True)
        return run(text, prompt, lambda at: LookupReplay(5)([*text[: at + 6], -1], at)[0], 2.5, speculator)

    fresh = random.Random(0).sample(range(10**6), 400)
    speedup, guessed_at = paced(fresh[:160], 48)
    assert speedup > 0.98 and not guessed_at
    speedup, guessed_at = paced(fresh[:48] * 5, 48)
    plain_steps = 1 + 2 * LENGTHS.plain[-1]  # a second chunk is under way when the first shows the copy
    assert 48 < guessed_at[0] <= 48 + plain_steps
    assert 192 / speedup <= plain_steps + 192 / by_lookup(fresh[:48] * 5, 2.5, 48, always=True)[0]
    assert paced(fresh, PROMPT)[1][0] == PROMPT


def test_a_draft_that_must_beat_a_good_one_is_tried_only_in_a_long_text():
    def paced(length, cost, tokens):
        speculator = Speculator(lambda _: cost, TREE, LENGTHS, False, is_host_slow=True)
        return run(list(range(PROMPT + length)), PROMPT, lambda _: tokens, cost, speculator)

    for length in (100, 256, 1000, 4000):
        assert paced(length, 4.7, 3)[0] > 0.97
    assert not paced(256, 4.7, 3)[1]
    assert paced(4000, 4.7, 7)[0] > 1.3
    assert paced(256, 2, 3)[1][0] == PROMPT
