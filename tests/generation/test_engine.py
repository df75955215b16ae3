"""Requests that share an engine get what they would get alone."""

import random
import threading
import weakref

import jax
import numpy as np
import pytest
from scipy.special import log_softmax
from texts import assert_greedy, compilations, logits_before, with_a_quick_host
from tiny_checkpoints import random_tensors, write_checkpoint, write_scripted

import jax_mpk
from jax_mpk import Engine
from jax_mpk.generation import Chat, generate
from jax_mpk.generation.runner import programs
from jax_mpk.models import abstract_model, load

PROMPT = list(range(40, 51))
SIZES = {"max_batch": 3, "batch_sizes": [1], "context": 96, "page_size": 8, "cache_tokens": 160}
SIZES["prefill_chunk"] = 32
both_engines = pytest.mark.parametrize("kind", [pytest.param("xla", marks=pytest.mark.slow), "mpk"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load(write_checkpoint(tmp_path_factory.mktemp("model")))


@pytest.fixture
def engine(model):
    return Engine(model, engine="xla", **SIZES)


def submit(engine, prompt, max_tokens, **options):
    return engine.submit(prompt, max_tokens=max_tokens, **{"stop_tokens": []} | options)


def run_until(engine, holds):
    while not holds():
        assert engine.step()


def assert_empty(engine):
    while engine.step():
        pass
    assert engine.status()[:2] == (0, 0) and engine.status().pages_held == 0


@both_engines
def test_requests_join_leave_share_pages_and_give_way(model, kind):
    engine, draw, requests = Engine(model, engine=kind, **SIZES), random.Random(0), []
    text = [draw.randrange(256) for _ in range(60)]
    for _ in range(24):
        prompt = text[: draw.choice([0, 5, 16, 43])] + [
            draw.randrange(256) for _ in range(draw.randint(1, 20))
        ]
        requests.append(submit(engine, prompt, draw.choice([1, 3, 30, 60])))
        for _ in range(draw.randrange(8)):
            engine.step()
    for request in requests:
        completion = request.result()
        assert len(completion.tokens) == min(request.max_tokens, 96 - len(request.prompt))
        assert_greedy(model, request.prompt, completion.tokens)
    assert engine.status().preemptions > 0
    assert {5, 16, 43} <= {request.result().statistics.reused_tokens for request in requests}
    assert_empty(engine)


@both_engines
def test_each_row_samples_in_its_own_way_and_a_warm_engine_compiles_nothing(model, kind):
    settings = [
        {},
        {"temperature": 1.5, "seed": 1},
        {"temperature": 2, "top_k": 9, "seed": 2, "logprobs": 3},
        {"top_p": 0.8, "seed": 3, "frequency_penalty": 1.5},
        {"temperature": 3, "min_p": 0.3, "seed": 4},
        {"repetition_penalty": 1.7, "presence_penalty": -0.5},
    ]
    engine = Engine(model, engine=kind, **SIZES)
    engine.warm_up()
    with compilations() as compiled, engine:
        alone = [submit(engine, PROMPT * 3, 50, **options).result() for options in settings]
        together = [submit(engine, PROMPT * 3, 50, **options) for options in settings]
        assert [request.result() for request in together] == alone
    assert not compiled and engine.status().preemptions > 0
    assert len({completion.text for completion in alone}) == len(settings)
    assert_greedy(model, PROMPT * 3, alone[0].tokens)


def test_a_lone_request_runs_a_batch_of_one(engine, monkeypatch):
    batches, decode = [], engine._core._runner._decode
    monkeypatch.setattr(engine._core._runner, "_decode", lambda *a: batches.append(a[1].batch) or decode(*a))
    requests = [submit(engine, PROMPT, count) for count in (40, 5)]
    requests[0].result()
    assert 3 in batches and batches[-1] == 1


@pytest.mark.parametrize(
    ("most", "sizes"), [(None, [1, 4, 8, 16]), (40, [1, 4, 8, 16, 32, 40]), (64, [1, 4, 8, 16, 32, 64])]
)
def test_the_largest_batch_chooses_the_smaller_ones(model, most, sizes):
    assert Engine(model, max_batch=most, engine="xla")._core._setup.batch_sizes == sizes


def test_64_requests_decode_together(model):
    engine = Engine(model, max_batch=64, batch_sizes=[], context=16, page_size=8, engine="xla")
    requests = [submit(with_a_quick_host(engine), [row], 6) for row in range(66)]
    run_until(engine, lambda: requests[0].tokens)
    assert engine.status()[:2] == (64, 2)
    for request in requests:
        assert_greedy(model, request.prompt, request.result().tokens)
    assert_empty(engine)


def test_the_first_token_waits_for_one_step(engine):
    request = submit(with_a_quick_host(engine), PROMPT, 40)
    run_until(engine, lambda: request.tokens)
    assert len(request.take()) == engine.status().totals.steps == 1


def test_a_long_prompt_is_read_between_the_steps_of_others(tmp_path):
    model = load(write_checkpoint(tmp_path, max_position_embeddings=1024))
    engine = Engine(model, max_batch=2, batch_sizes=[], prefill_chunk=128, engine="xla")
    running = submit(engine, [1], 200)
    run_until(engine, lambda: running.tokens)
    long, progress = submit(engine, list(range(200)) * 3, 2), set()
    while engine.is_prefilling:
        engine.step()
        progress.add(len(running.tokens))
    assert len(progress) >= 4
    assert_greedy(model, long.prompt, long.result().tokens)


@pytest.mark.parametrize(
    "penalties", [{"repetition_penalty": 1.8}, {"presence_penalty": 1.0, "frequency_penalty": -0.4}]
)
def test_penalties_have_their_usual_meanings(model, engine, penalties):
    tokens = submit(engine, PROMPT, 60, **penalties).result().tokens
    factor = penalties.get("repetition_penalty", 1)
    for at, logits in enumerate(logits_before(model, PROMPT, tokens)):
        seen, counts = PROMPT + tokens[:at], np.bincount(tokens[:at], minlength=len(logits))
        logits[seen] = np.where(logits[seen] < 0, logits[seen] * factor, logits[seen] / factor)
        logits -= penalties.get("presence_penalty", 0) * (counts > 0)
        logits -= penalties.get("frequency_penalty", 0) * counts
        assert tokens[at] == logits.argmax()
    assert tokens != submit(engine, PROMPT, 60).result().tokens


def test_logprobs_are_the_models_own(model):
    completion = generate(model, PROMPT, max_tokens=9, temperature=3, seed=1, logprobs=4, engine="xla")
    expected = log_softmax(logits_before(model, PROMPT, completion.tokens), -1)
    for token, logprob, row in zip(completion.tokens, completion.logprobs, expected, strict=True):
        assert (logprob.token, logprob.logprob) == (token, pytest.approx(row[token], abs=1e-4))
        assert logprob.top == [(best, pytest.approx(row[best], abs=1e-4)) for best in np.argsort(-row)[:4]]


def test_a_stop_string_ends_the_text_and_none_of_it_is_shown(tmp_path):
    model, pieces = load(write_scripted(tmp_path, [":", "a", "b", "c", "d", "<|end|>"])), []
    options = {"raw": True, "engine": "xla", "on_text": lambda row, piece: pieces.append(piece)}
    completion = generate(model, ":", stop=["x", "bc"], **options)
    assert (completion.text, completion.finish, pieces) == ("a", "stop", ["a"])
    assert generate(model, ":", stop="cdx", **options).text == "abcd"
    assert Chat(model, stop="c", engine="xla", capacity=256).send("?").text == "ab"


def test_cancelling_frees_a_running_row_and_a_waiting_one(model, engine):
    requests = [submit(engine, [row], 40) for row in range(5)]
    run_until(engine, lambda: requests[0].tokens)
    assert engine.status()[:2] == (3, 2)
    requests[0].cancel(), requests[4].cancel()
    completions = [request.result() for request in requests]
    assert [each.finish for each in completions] == ["cancelled", *["length"] * 3, "cancelled"]
    assert 0 < len(completions[0].tokens) < 40 and not completions[4].tokens
    for row in range(4):
        assert_greedy(model, [row], completions[row].tokens)
    assert_empty(engine)


@both_engines
@pytest.mark.parametrize("poisoned", [[7], [*range(20, 32), 7], [7, *range(20, 32)]])
def test_a_row_of_nans_fails_alone_and_leaves_no_trace(tmp_path, model, kind, poisoned):
    tensors = random_tensors()
    tensors["model.embed_tokens.weight"][7] = np.nan
    tensors["lm_head.weight"][7] = 0
    damaged = load(write_checkpoint(tmp_path, tensors))
    engine = Engine(damaged, engine=kind, **SIZES)
    requests = [submit(engine, prompt, 20) for prompt in (PROMPT, poisoned, [9])]
    with pytest.raises(FloatingPointError, match="NaN or infinite"):
        requests.pop(1).result()
    requests += [submit(engine, [row, 3], 50) for row in range(10, 16)]  # which take every page in turn
    tensors["model.embed_tokens.weight"][7] = 0
    sound = load(write_checkpoint(tmp_path, tensors))
    for request in requests:
        assert_greedy(sound, request.prompt, request.result().tokens)
    assert_empty(engine)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fp8", "int8"])
def test_a_nan_in_a_cache_of_bytes_is_found_and_cleaned(tmp_path, name):
    tensors = random_tensors()
    tensors["model.embed_tokens.weight"][7] = np.nan
    tensors["lm_head.weight"][7] = 0
    engine = Engine(load(write_checkpoint(tmp_path, tensors)), kv_cache_dtype=name, engine="xla", **SIZES)
    before = submit(engine, [9], 80).result().tokens
    with pytest.raises(FloatingPointError, match="NaN or infinite"):
        submit(engine, [7] * 90, 2).result()
    assert [submit(engine, [row], 80).result().tokens for row in (8, 9)][1] == before


def test_after_a_timeout_the_rows_on_the_device_fail_and_the_rest_go_on(model, monkeypatch):
    engine = Engine(model, **SIZES)
    requests = [submit(engine, [row, 1], 30) for row in range(5)]
    run_until(engine, lambda: requests[0].tokens)
    failures = [RuntimeError("timed out")]

    def check():
        if failures:
            raise failures.pop()

    monkeypatch.setattr(jax_mpk, "check", check)
    for request in requests[:3]:
        with pytest.raises(RuntimeError, match="timed out"):
            request.result()
    assert engine.status().failures == 1
    for request in requests[3:]:
        assert_greedy(model, request.prompt, request.result().tokens)
    assert engine.status().failures == 0
    assert_empty(engine)


def test_a_timeout_that_another_thread_was_told_of_leaves_no_junk_in_the_prefix_cache(model, monkeypatch):
    engine = Engine(model, **SIZES)
    request = submit(engine, PROMPT, 60)
    run_until(engine, lambda: request.tokens)
    pools = engine._core._runner.allocate()
    pools[:] = jax.tree.map(lambda pool: pool * np.nan, pools)
    monkeypatch.setattr(jax_mpk.runtime, "fault_count", lambda: -1)
    with pytest.raises(jax.errors.JaxRuntimeError, match="timed out"):
        request.result()
    assert_greedy(model, PROMPT, submit(engine, PROMPT, 20).result().tokens)


def test_a_listener_that_raises_fails_only_its_own_request(model, engine):
    faulty, sound = submit(engine, [1], 30, on_update=lambda: 1 / 0), submit(engine, [2], 30)
    assert_greedy(model, [2], sound.result().tokens)
    with pytest.raises(ZeroDivisionError):
        faulty.result()
    assert_empty(engine)


def test_threads_wait_on_one_engine_without_a_thread_of_its_own(model, engine):
    streamed = {}

    def stream(row):
        streamed[row] = [piece.token for piece in submit(engine, [row], 25) if piece.token is not None]

    threads = [threading.Thread(target=stream, args=(row,)) for row in range(5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for row in range(5):
        assert_greedy(model, [row], streamed[row])


def test_leaving_the_engine_finishes_its_requests_or_after_an_error_cancels_them(engine):
    with engine:
        finished = submit(engine, PROMPT, 30)
    with pytest.raises(KeyError), engine:
        cancelled = [submit(engine, [row], 80) for row in range(30)]
        raise KeyError
    assert finished.is_done and finished.result().finish == "length"
    assert cancelled[-1].is_done and cancelled[-1].result().finish == "cancelled"


def test_python_may_end_while_the_engines_thread_decodes(run_python):
    script = """
        import atexit, contextlib, time
        import jax.numpy as jnp
        import jax_mpk

        stack = contextlib.ExitStack()
        atexit.register(lambda: (stack.close(), print(request.result().finish)))
        step = lambda table, cache, tokens, _: (table[tokens], cache)
        engine = jax_mpk.Engine(jax_mpk.StepModel(step, jnp.eye(4), (), context=10**6), engine="xla")
        request = stack.enter_context(engine).submit([1], max_tokens=10**6)
        while len(request.tokens) < 20:
            time.sleep(0.01)
    """
    assert run_python(script) == "cancelled"


def test_a_released_engine_reads_its_requests_again(model, engine):
    request = submit(engine, PROMPT, 40)
    run_until(engine, lambda: len(request.tokens) > 3)
    engine.release()
    assert_greedy(model, PROMPT, request.result().tokens)


def test_a_chat_outgrows_its_cache(tmp_path):
    model = load(write_checkpoint(tmp_path, max_position_embeddings=1024))
    chat, reused = Chat(model, max_tokens=5, engine="xla", capacity=64), []
    for message in ("a", "long " * 20, "b"):
        reply = chat.send(message)
        assert_greedy(model, model.tokenizer.encode_chat(chat.messages[:-1]), reply.tokens)
        reused.append(reply.statistics.reused_tokens)
    assert reused[:2] == [0, 0] and reused[2] > 100


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"max_batch": 257}, ValueError, "1 to 256 rows"),
        ({"context": 257}, ValueError, "beyond the model's own, 256"),
        ({"context": 200, "cache_tokens": 64}, ValueError, "cannot hold a text of 200"),
        ({"cache_tokens": 2**40}, MemoryError, "fewer tokens"),
        ({"step_tokens": 257}, ValueError, "step_tokens must be 0, or a whole number from 2 to 256"),
        ({"step_tokens": 8, "speculate": "lookup", "guess_cost": 0}, ValueError, "needs plain steps"),
        ({"max_rows": 4}, TypeError, "no option 'max_rows'"),
        ({"page_size": 0}, ValueError, "page_size"),
        ({"prefill_chunk": 1.5}, ValueError, "prefill_chunk"),
    ],
)
def test_bad_sizes_are_named(model, options, error, cause):
    with pytest.raises(error, match=cause):
        Engine(model, **options)


def test_what_an_engine_cannot_serve_is_refused_at_once(model, engine):
    with pytest.raises(ValueError, match="the engine's context of 96"):
        engine.submit([1] * 96)
    with pytest.raises(ValueError, match="from 0 to 20"):
        engine.submit([1], logprobs=21)
    with pytest.raises(TypeError, match="needs vocabulary, context, empty_cache, forward"):
        Engine(jax.nn.relu)
    with pytest.raises(ValueError, match="no weights"):
        Engine(abstract_model("gpt2"))
    assert not engine.step()


@pytest.mark.host
def test_a_cpu_keeps_only_so_many_executables_for_later_engines(model, monkeypatch):
    def used(context):
        engine = Engine(model, engine="xla", max_batch=1, context=context)
        engine.submit([1], max_tokens=1).result()
        return weakref.ref(engine._core._runner.programs)

    programs.programs_for.cache_clear()
    first = used(16)
    assert used(16)() is first() is not None
    monkeypatch.setattr(programs, "_MOST_EXECUTABLES", first().executables - 1)
    assert used(160)() is not None and (first() is None) == (jax.default_backend() == "cpu")
