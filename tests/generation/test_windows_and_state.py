"""An engine keeps recurrent state, and windowed layers' own pages, without changing any text."""

import random

import jax
import numpy as np
import pytest
from texts import BORROWERS, HYBRIDS, assert_greedy, compilations, logits_before, small_model
from tiny_checkpoints import write_checkpoint

from jax_mpk import Engine
from jax_mpk.generation import Chat, generate
from jax_mpk.generation.kv_cache.manager import Copy
from jax_mpk.generation.runner.lanes import without_detours
from jax_mpk.models import load
from jax_mpk.models.memory import size_in_bytes

SIZES = {"max_batch": 3, "batch_sizes": [1], "context": 160, "page_size": 8, "prefill_chunk": 32}
TEXT = np.random.default_rng(0).integers(0, 256, 250).tolist()
slow = pytest.mark.slow


def model_of(family, **changes):
    return small_model(family, **(HYBRIDS | {"gemma-4-e4b": BORROWERS}).get(family, {}) | changes)


def answer(engine, prompt, max_tokens=4):
    completion = engine.submit(prompt, max_tokens=max_tokens).result()
    assert_greedy(engine.model, prompt, completion.tokens)
    return completion


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("qwen3.5-27b", "mpk"),
        ("gemma-3-1b", "xla"),
        pytest.param("nemotron-3-nano", "mpk", marks=slow),
        pytest.param("gemma-4-e4b", "mpk", marks=slow),
        pytest.param("mixtral-8x7b", "xla", marks=slow),  # every layer has a window
    ],
)
def test_requests_join_leave_share_starts_and_give_way(family, kind):
    model, draw, requests = model_of(family), random.Random(0), []
    engine = Engine(model, engine=kind, cache_tokens=200, **SIZES)
    assert engine._core._setup.geometry.states or engine._core._setup.geometry.window_pages
    for _ in range(16):
        prompt = TEXT[: draw.choice([0, 0, 45, 70])] + draw.choices(range(256), k=draw.randint(1, 20))
        options = {"max_tokens": draw.choice([1, 3, 50, 70]), "logprobs": draw.choice([None, None, 0])}
        requests.append(engine.submit(prompt, **options))
        for _ in range(draw.randrange(8)):
            engine.step()
    completions = [request.result() for request in requests]
    for request, completion in zip(requests, completions, strict=True):
        assert_greedy(model, request.prompt, completion.tokens)
        if request.logprobs is not None:  # which show a fault that is too small to change a token
            expected = jax.nn.log_softmax(logits_before(model, request.prompt, completion.tokens)).max(-1)
            np.testing.assert_allclose([each.logprob for each in completion.logprobs], expected, atol=1e-4)
    assert engine.status().preemptions > 0
    assert 64 in {completion.statistics.reused_tokens for completion in completions}


@pytest.mark.parametrize("family", ["nemotron-3-nano", "gemma-3-1b"])
def test_a_text_is_taken_up_near_a_prompts_end_and_where_others_branched_off(family):
    engine = Engine(model_of(family), engine="xla", cache_tokens=2000, **SIZES)
    prompts = [TEXT[:100], TEXT[:98] + TEXT[200:250], TEXT[:50] + TEXT[150:250], TEXT[:50] + TEXT[140:240]]
    first, follower, _, branch = (answer(engine, prompt).statistics.reused_tokens for prompt in prompts)
    assert (first, follower, branch) == (0, 96, 48)


@pytest.mark.parametrize(
    ("has_draft", "cost"),
    [(False, 1.0), *(pytest.param(*case, marks=slow) for case in [(True, 1.0), (False, 1.5), (True, 2.5)])],
)
def test_guesses_are_checked_within_a_window(has_draft, cost):
    model = model_of("gemma-3-1b")
    guesser = {"draft": model} if has_draft else {"speculate": "lookup"}
    engine = Engine(model, engine="xla", page_size=2, prefill_chunk=32, guess_cost=cost, **guesser)
    assert engine._core._setup.geometry.window_pages
    first = answer(engine, TEXT[:20] * 2, 150)
    second = answer(engine, TEXT[:20] * 2 + first.tokens, 60)
    assert second.statistics.reused_tokens > 170 and engine.status().totals.guessing_steps


def test_a_windowed_layers_memory_does_not_grow_with_the_context():
    model = model_of("gemma-3-1b", max_position_embeddings=2**14)
    sizes = [SIZES | {"context": context} for context in (2**10, 2**14)]
    short, long = (Engine(model, engine="xla", **each)._core._runner.allocate()[0] for each in sizes)
    assert [kind.window for kind in model.config.layers] == [8, None]
    assert size_in_bytes(long[0]) == size_in_bytes(short[0]) < size_in_bytes(short[1]) / 10
    assert size_in_bytes(long[1]) > 15 * size_in_bytes(short[1])


def test_a_row_of_nans_leaves_no_trace_in_its_seat():
    sound, damaged = model_of("nemotron-3-nano"), model_of("nemotron-3-nano")
    damaged.embeddings.embedding.set_value(damaged.embeddings.embedding[...].at[258].set(np.nan))
    engine = Engine(damaged, engine="xla", cache_tokens=200, **SIZES)
    for poisoned in ([258], [*TEXT[:40], 258], [*TEXT[:20], 258, *TEXT[:20]]):
        with pytest.raises(FloatingPointError):
            engine.submit(poisoned, max_tokens=9).result()
        for request in [engine.submit(prompt, max_tokens=3) for prompt in ([1], [2, 3], TEXT[:41])]:
            assert_greedy(sound, request.prompt, request.result().tokens)


@slow
@pytest.mark.parametrize("family", ["qwen3.5-27b", "gemma-3-1b"])
def test_each_row_samples_in_its_own_way_and_a_warm_engine_compiles_nothing(family):
    engine = Engine(model_of(family), engine="xla", cache_tokens=400, **SIZES)
    engine.warm_up()
    settings = [
        {"max_tokens": count, "temperature": seed, "seed": seed, "presence_penalty": seed % 2}
        for seed, count in enumerate([5, 40, 9, 30, 20])
    ]
    with compilations() as compiled:
        alone = [engine.submit(TEXT[:70], **options).result() for options in settings]
        together = [engine.submit(TEXT[:70], **options) for options in settings]
        assert [request.result() for request in together] == alone
    assert not compiled and alone[1].statistics.reused_tokens == 64
    assert_greedy(engine.model, TEXT[:70], alone[0].tokens)


def test_a_chat_goes_on_from_its_last_prompt(tmp_path):
    model = model_of("lfm2-1.2b")
    model.tokenizer = load(write_checkpoint(tmp_path)).tokenizer
    chat, reused = Chat(model, max_tokens=5, engine="xla", capacity=256), []
    for message in ("long " * 25, "b"):
        reply = chat.send(message)
        assert_greedy(model, model.tokenizer.encode_chat(chat.messages[:-1]), reply.tokens)
        reused.append(reply.statistics.reused_tokens)
    assert reused == [0, 128]


def test_a_draft_model_with_recurrent_layers_is_refused():
    hybrid, plain = model_of("lfm2-1.2b"), model_of("llama-3.2-1b")
    with pytest.raises(ValueError, match="draft model with recurrent layers"):
        generate(plain, [1], draft=hybrid)


def test_a_pool_of_your_own_has_a_row_of_state_for_each_row():
    model, pages = model_of("lfm2-1.2b"), np.array([[3, 1], [0, 2]], np.int32)
    tokens, forward = np.array([TEXT[:7], TEXT[7:14]]), jax.jit(type(model).__call__)
    with pytest.raises(ValueError, match="4 rows for a batch of 2"):
        forward(model, tokens, np.zeros(2, np.int32), model.empty_cache(4, 4), pages)
    with jax.default_matmul_precision("highest"):
        logits, _ = forward(model, tokens, np.zeros(2, np.int32), model.empty_cache(4, 4, rows=2), pages)
    np.testing.assert_allclose(logits[1], logits_before(model, TEXT[7:8], TEXT[8:15]), atol=1e-4)


def test_a_lane_gets_the_state_that_every_copy_in_turn_would_give():
    draw, spared = random.Random(0), 0
    for _ in range(500):
        fresh, snapshots = draw.sample(range(3), 2), [3, 4]
        pairs = [
            draw.sample([draw.randrange(3), draw.choice(snapshots)], 2) for _ in range(draw.randrange(6))
        ]
        copies = [Copy(*pair, is_state=draw.random() < 0.8) for pair in pairs]
        needed, rows = without_detours(copies, fresh)
        expected, found = ({kind: list(range(5)) for kind in (False, True)} for _ in range(2))
        for held, run in ((expected, copies), (found, needed)):
            for source, target, kind in run:
                held[kind][target] = held[kind][source]
        assert [found[True][rows.get(row, row)] for row in range(5)] == expected[True]
        assert found[False] == expected[False]
        spared += len(copies) - len(needed)
    assert spared > 100
