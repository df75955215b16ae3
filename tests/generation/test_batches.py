"""Prompts that are packed in a pass, or ride in decode steps, give the text that they give alone."""

import random
import threading

import numpy as np
import pytest
from scipy.special import log_softmax
from support.tiers import slow
from texts import (
    BORROWERS,
    HYBRIDS,
    assert_greedy,
    compilations,
    logits_before,
    never_in_passes,
    small_model,
    with_a_quick_host,
)

from jax_mpk import Engine, generate
from jax_mpk.compiler import pipeline
from jax_mpk.generation.runner import compiling
from jax_mpk.generation.runner.programs import Programs, programs_for
from jax_mpk.generation.runner.runner import Runner

TEXT = np.random.default_rng(0).integers(0, 256, 250).tolist()
SIZES = {"max_batch": 4, "batch_sizes": [], "context": 128, "page_size": 8, "prefill_chunk": 128}
DYNAMIC = {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 32}


@pytest.fixture(scope="module")
def model():
    return small_model("llama-3.2-1b")


@pytest.fixture
def batches(monkeypatch):
    sent, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda runner, batch: sent.append(batch) or run(runner, batch))
    return sent


def riding(model, **options):
    return never_in_passes(Engine(model, **SIZES | {"step_tokens": 16, "engine": "xla"} | options))


def traffic(engine, count=10, **options):
    draw, requests = random.Random(0), []
    for shared in [0, 0, 50, 0, 21, 50, 0, 0, 50, 21][:count]:
        prompt = TEXT[:shared] + draw.choices(range(256), k=draw.randint(1, 20))
        requests.append(engine.submit(prompt, max_tokens=draw.choice([1, 9, 40]), logprobs=0, **options))
        for _ in range(0 if len(requests) % 3 else 5):
            engine.step()
    return [(request.prompt, request.result()) for request in requests]


def assert_each_is_as_alone(model, answers):
    for prompt, completion in answers:
        assert_greedy(model, prompt, completion.tokens)
        expected = log_softmax(logits_before(model, prompt, completion.tokens), -1).max(-1)
        np.testing.assert_allclose([each.logprob for each in completion.logprobs], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "changes", "kind"),
    [
        ("gemma-3-1b", {}, "mpk"),
        slow("gpt2", {}, "xla"),
        slow("gemma-4-e4b", BORROWERS, "xla"),
        slow("qwen3-30b-a3b", {}, "mpk"),
        slow("llama-3.2-1b", {"num_attention_heads": 4, "devices": 2}, "mpk"),
    ],
)
def test_prompts_ride_in_the_steps_of_others(family, changes, kind, batches):
    model = small_model(family, **changes)
    engine = riding(model, engine=kind, cache_tokens=400)
    assert_each_is_as_alone(model, traffic(engine))
    assert bool(engine._core._setup.geometry.window_pages) == family.startswith("gemma")
    assert all(batch.steps for batch in batches)
    assert any(len(batch.prefills) > 1 and len(batch.decodes) > 1 for batch in batches)


@pytest.mark.parametrize(
    ("family", "kind", "rows"),
    [
        ("qwen3.5-27b", "xla", 17),
        slow("qwen3.5-27b", "mpk", 17),
        slow("qwen3.5-35b-a3b", "xla", 80),
        slow("nemotron-3-nano", "mpk", 80),
        slow("lfm2-1.2b", "mpk", 6),
    ],
)
def test_a_prompt_rides_through_recurrent_layers(family, kind, rows, batches):
    model = small_model(family, **HYBRIDS[family])
    engine = riding(model, engine=kind, step_tokens=rows, batch_sizes=[1] * (rows == 6))
    engine._core._scheduler.cache._least_gain = (
        16  # on a GPU these prompts are too short for a snapshot to pay
    )
    answers = traffic(engine)
    assert_each_is_as_alone(model, answers)
    assert all(batch.steps for batch in batches)
    assert any(batch.prefills and len(batch.decodes) > 1 for batch in batches)
    assert any(completion.statistics.reused_tokens for _, completion in answers)


@pytest.mark.parametrize(
    "family", ["llama-3.2-1b", "qwen3.5-27b", *map(slow, ["nemotron-3-nano", "gemma-3-1b"])]
)
def test_prompts_share_a_pass(family, batches):
    model = small_model(family, **HYBRIDS.get(family, {}))
    assert_each_is_as_alone(model, traffic(Engine(model, engine="xla", **SIZES)))
    assert any(len(batch.prefills) > 1 for batch in batches)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "options"),
    [({}, {"temperature": 1.5, "top_k": 40, "seed": 1, "repetition_penalty": 1.3}), (DYNAMIC, {})],
)
def test_sampling_and_dynamic_rope_do_not_depend_on_how_a_prompt_is_prefilled(changes, options):
    model = small_model("llama-3.2-1b", **changes)
    alone, packed = (Engine(model, engine="xla", **SIZES | {"max_batch": most}) for most in (1, 4))
    assert traffic(riding(model), **options) == traffic(packed, **options) == traffic(alone, **options)


@pytest.mark.parametrize("rides", [False, slow(True)])
def test_a_prompt_of_nans_fails_alone_though_it_shares_a_batch(model, rides, batches):
    damaged = small_model("llama-3.2-1b", tie_word_embeddings=False)
    sound, table = small_model("llama-3.2-1b", tie_word_embeddings=False), damaged.token_table.embedding
    table.set_value(table[...].at[258].set(np.nan))
    engine = riding(damaged) if rides else Engine(damaged, engine="xla", **SIZES)
    requests = [engine.submit(prompt, max_tokens=5) for prompt in (TEXT[:5], [1, 258, 2, 3], TEXT[9:30])]
    with pytest.raises(FloatingPointError):
        requests.pop(1).result()
    for request in requests:
        assert_greedy(sound, request.prompt, request.result().tokens)
    assert len(batches[0].prefills) == 3


def test_logprobs_and_penalties_keep_whole_chunks(model, batches):
    engine = with_a_quick_host(Engine(model, engine="xla", **SIZES))
    whole = engine._core._setup.lengths.plain[-1]
    engine.submit([1], max_tokens=1 + 3 * whole, logprobs=2, presence_penalty=1).result()
    assert [batch.steps for batch in batches] == [1, whole, whole, whole] and whole >= 4


@pytest.mark.parametrize("kind", ["xla", slow("mpk")])
def test_256_requests_decode_together(model, kind, batches):
    engine = Engine(model, max_batch=256, batch_sizes=[], context=16, page_size=8, engine=kind)
    requests = [engine.submit([row], max_tokens=4) for row in range(258)]
    for request in requests[::37] + requests[-3:]:
        assert_greedy(model, request.prompt, request.result().tokens)
    assert len(batches[0].decodes) == 256


def test_generate_takes_any_number_of_prompts(model):
    prompts = [TEXT[row : row + 1 + row % 5] for row in range(70)]
    completions = generate(model, prompts, max_tokens=3, engine="xla")
    for prompt, completion in zip(prompts, completions, strict=True):
        assert_greedy(model, prompt, completion.tokens)


def test_with_spare_cores_a_warm_up_plans_nothing_in_its_own_process(model, monkeypatch, tmp_path):
    programs_for.cache_clear()
    monkeypatch.setenv("JAX_MPK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiling, "usable_cores", lambda: 8)
    engine = Engine(model, **SIZES | {"max_batch": 1, "prefill_chunk": 32})
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "match", None)
        engine.warm_up(background=True)
        for job in engine._core._runner.catalog._jobs.values():
            job.result()
    assert {*engine._core._runner.catalog._ready} == {*engine._core._runner.catalog._menu()}
    assert_each_is_as_alone(model, traffic(engine, 3))


def test_an_idle_engine_rehearses_what_the_background_compiled(model, monkeypatch):
    rehearsed, rehearse, are_all = [], Runner.rehearse, threading.Event()
    engine = Engine(model, engine="xla", **SIZES | {"max_batch": 2, "batch_sizes": [1], "prefill_chunk": 32})
    menu = engine._core._runner.catalog._menu()

    def noted(runner, programs):
        assert compiling.is_warming_up() == bool(rehearsed), (
            "the server's metric would count its compilations"
        )
        rehearse(runner, programs)
        rehearsed.extend(programs)
        if len(rehearsed) >= len(menu):
            are_all.set()

    monkeypatch.setattr(Runner, "rehearse", noted)
    engine.warm_up(background=True)
    with engine:
        first = engine.submit([5, 6, 7, 8], max_tokens=9).result()
        assert are_all.wait(120) and sorted(map(str, rehearsed)) == sorted(map(str, menu))
        again = engine.submit([5, 6, 7, 8], max_tokens=9).result()
    assert again.tokens == first.tokens and again.statistics.reused_tokens


def test_the_next_batch_waits_only_after_an_answer_ends_beside_others(model):
    engine = Engine(model, engine="xla", **SIZES)
    short, long = (engine.submit([length, 2], max_tokens=length) for length in (9, 40))
    waits = []
    while engine.step():
        waits += [(short.is_done, long.is_done)] * (engine._core.spare_seconds > 0)
    assert waits == [(True, False)]


def test_requests_are_served_while_the_quicker_programs_compile(model, monkeypatch, caplog):
    programs_for.cache_clear()
    may_compile, compile_now = threading.Event(), Programs.compile
    engine = Engine(model, engine="xla", **SIZES | {"max_batch": 2, "batch_sizes": [1], "prefill_chunk": 32})
    menu = engine._core._runner.catalog._menu()
    general = menu[:2]

    def held_up(programs, program):
        if program not in general:
            may_compile.wait()
        if getattr(program, "batch", None) == 2 and program not in general:
            raise RuntimeError("no such kernel")
        compile_now(programs, program)

    monkeypatch.setattr(Programs, "compile", held_up)
    try:
        engine.warm_up(background=True)
        with compilations() as compiled:
            early = traffic(engine, 3)
        assert not compiled and engine.status().compiling == len(menu) - 2 >= 3
    finally:
        may_compile.set()
    for job in engine._core._runner.catalog._jobs.values():
        job.result()
    with compilations() as compiled:
        assert traffic(engine, 3) == early
        assert engine._core._runner.variant_for([engine.submit([1])])[:2] == (1, (False,) * 7)
    assert not compiled and not engine.status().compiling and "no such kernel" in caplog.text
    assert_each_is_as_alone(model, early)
