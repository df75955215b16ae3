import functools
import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from texts import assert_greedy, compilations, small_model
from tiny_checkpoints import SMOLLM2, load_or_skip, random_tensors, write_checkpoint, write_scripted

import jax_mpk
from jax_mpk.bench import Workload
from jax_mpk.bench.loop import compile_loop
from jax_mpk.generation import Chat, generate
from jax_mpk.models import CheckpointError, load
from jax_mpk.models.memory import size_in_bytes

both_engines = pytest.mark.parametrize("engine", [pytest.param("xla", marks=pytest.mark.slow), "mpk"])
PROMPT = list(range(40, 51))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load(write_checkpoint(tmp_path_factory.mktemp("model")))


@both_engines
@pytest.mark.parametrize("length", [1, 2, 33, 34, 140])
def test_greedy_tokens(model, engine, length):
    prompt = np.random.default_rng(length).integers(0, 256, length).tolist()
    completion = generate(model, prompt, max_tokens=21, engine=engine)
    assert (len(completion.tokens), completion.finish) == (21, "length")
    assert_greedy(model, prompt, completion.tokens)


@pytest.mark.parametrize(
    ("family", "quantize"),
    [
        ("gpt2", "int8"),
        ("gemma-3-1b", None),
        ("qwen3-30b-a3b", None),
        *(
            pytest.param(family, quantize, marks=pytest.mark.slow)
            for family in ("gpt2", "gemma-2-2b", "qwen2.5-0.5b", "qwen3-0.6b", "mixtral-8x7b")
            for quantize in (None, "fp8", "int4")
        ),
    ],
)
def test_every_family_generates(family, quantize):
    model = small_model(family, quantize=quantize)
    assert_greedy(model, PROMPT, generate(model, PROMPT, max_tokens=20).tokens)


@both_engines
def test_each_row_of_a_ragged_batch_gives_what_it_gives_alone(model, engine):
    prompts = ["a", "a longer prompt " * 9, "x" * 250]
    options = {"max_tokens": 30, "raw": True, "engine": engine}
    pieces = [[], [], []]
    batch = generate(model, prompts, on_text=lambda row, piece: pieces[row].append(piece), **options)
    assert batch == [generate(model, prompt, **options) for prompt in prompts]
    assert [completion.finish for completion in batch] == ["length", "length", "context"]
    assert ["".join(row) for row in pieces] == [model.tokenizer.decode(one.tokens) for one in batch]


@pytest.mark.slow
@pytest.mark.parametrize("batches", [range(2, 17), [64]], ids=["narrow", "widest"])
def test_batches_up_to_the_limit(model, batches):
    for batch in batches:
        prompts = [list(range(row, 2 * row + 1)) for row in range(batch)]
        for prompt, completion in zip(prompts, generate(model, prompts, max_tokens=6), strict=True):
            assert_greedy(model, prompt, completion.tokens)


@both_engines
def test_a_stop_token_ends_the_text_and_is_left_out(model, engine):
    tokens = generate(model, PROMPT, max_tokens=20, engine=engine).tokens
    stopped = generate(model, PROMPT, max_tokens=20, stop_tokens=[tokens[9], 200], engine=engine)
    assert (stopped.tokens, stopped.finish) == (tokens[: tokens.index(tokens[9])], "stop")


@both_engines
def test_generation_stops_when_the_context_is_full(model, engine):
    completion = generate(model, PROMPT, max_tokens=10**9, engine=engine)
    assert (len(PROMPT) + len(completion.tokens), completion.finish) == (256, "context")
    assert_greedy(model, PROMPT, completion.tokens)


def test_text_goes_through_the_template_unless_raw(model):
    run = functools.partial(generate, model, max_tokens=8, engine="xla")
    assert run("hi") == run("<|start|>user: hi<|end|>\n<|start|>assistant: ", raw=True) != run("hi", raw=True)
    assert run(np.array(PROMPT)) == run(tuple(PROMPT)) == run(jnp.array([PROMPT]))[0]


@both_engines
def test_seeds_repeat_and_values_do_not_recompile(model, engine):
    def run(prompt=PROMPT, **changes):
        options = {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "seed": 1} | changes
        return generate(model, prompt, max_tokens=24, engine=engine, **options).tokens

    first = run()
    with compilations() as compiled:
        assert run() == first != run(seed=2)
        assert run(seed=None) != run(seed=None)
        assert run(temperature=0.2) != first
        only_the_top, only_the_first_share = run(PROMPT * 2, top_k=1), run(top_p=1e-6)
        assert not compiled
        assert_greedy(model, PROMPT * 2, only_the_top)
        assert_greedy(model, PROMPT, only_the_first_share)
        jax.jit(lambda x: x + 1)(0)
        assert compiled


def test_both_engines_sample_the_same_text(model):
    options = {"max_tokens": 24, "temperature": 1.5, "top_k": 40, "top_p": 0.9, "seed": 1}
    assert generate(model, PROMPT, engine="mpk", **options) == generate(
        model, PROMPT, engine="xla", **options
    )


@pytest.mark.parametrize(
    ("prompt", "options", "error", "cause"),
    [
        ([1, 259], {}, ValueError, "259 is outside the vocabulary"),
        ([[1], [-1]], {}, ValueError, "-1 is outside the vocabulary"),
        ([1, 2.0], {}, TypeError, "must be integers"),
        (["text", 3], {}, TypeError, "must be integers"),
        (b"bytes", {}, TypeError, "text or a list of token ids"),
        ([], {}, ValueError, "empty"),
        ("", {"raw": True}, ValueError, "empty"),
        ([1] * 256, {}, ValueError, "context of 256"),
        ([1], {"max_tokens": 0}, ValueError, "max_tokens"),
        ([1], {"stop_tokens": [999]}, ValueError, "999 is outside"),
        ([1], {"chat_template_kwargs": {"a": 1}}, ValueError, "goes through none"),
        ("a", {"chat_template_kwargs": {"a": 1}, "raw": True}, ValueError, "goes through none"),
        ("a", {"chat_template_kwargs": {"messages": []}}, ValueError, "cannot be set"),
        ("a", {"chat_template_kwargs": "a=1"}, TypeError, "must map names to values"),
        ([1], {"engine": "cuda"}, ValueError, "mpk or xla"),
    ],
)
def test_limits_are_refused_before_any_work(model, prompt, options, error, cause):
    phases = []
    with pytest.raises(error, match=cause):
        generate(model, prompt, on_phase=phases.append, **options)
    assert not phases


def test_a_cache_too_big_is_refused(tmp_path):
    model = load(write_checkpoint(tmp_path, max_position_embeddings=2**30))
    with pytest.raises(MemoryError, match="has room for"):
        generate(model, [[1]] * 16, max_tokens=2**30)


def test_a_checkpoint_without_a_tokenizer_takes_only_ids(tmp_path):
    (write_checkpoint(tmp_path) / "tokenizer.json").unlink()
    model = load(tmp_path)
    assert_greedy(model, PROMPT, generate(model, PROMPT, max_tokens=4, engine="xla").tokens)
    with pytest.raises(ValueError, match=r"no tokenizer\.json"):
        generate(model, "text")


@both_engines
def test_nan_logits_raise_instead_of_becoming_text(tmp_path, engine):
    tensors = random_tensors()
    tensors["model.layers.1.mlp.up_proj.weight"][3, 3] = np.nan
    with pytest.raises(FloatingPointError, match="NaN or infinite at position 10"):
        generate(load(write_checkpoint(tmp_path, tensors)), PROMPT, max_tokens=4, engine=engine)


def test_a_timeout_in_the_kernel_reaches_the_caller_before_any_text(model, monkeypatch):
    def check():
        raise RuntimeError("timed out")

    monkeypatch.setattr(jax_mpk, "check", check)
    pieces = []
    with pytest.raises(RuntimeError, match="timed out"):
        generate(model, PROMPT, max_tokens=4, on_text=lambda row, piece: pieces.append(piece))
    assert not pieces


@both_engines
def test_threads_generate_at_once(model, engine):
    results = {}

    def run(start):
        results[start] = generate(model, [start, 5], max_tokens=40, engine=engine).tokens

    threads = [threading.Thread(target=run, args=(start,)) for start in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for start in range(3):
        assert_greedy(model, [start, 5], results[start])


def test_the_model_is_not_flattened_for_each_token(model, monkeypatch):
    calls = []
    for name in ("flatten", "leaves", "structure"):
        original = getattr(jax.tree, name)
        monkeypatch.setattr(
            jax.tree, name, lambda *a, original=original, **k: calls.append(a) or original(*a, **k)
        )

    def flattenings(max_tokens):
        calls.clear()
        generate(model, PROMPT, max_tokens=max_tokens, engine="xla")
        return len(calls)

    flattenings(1)
    assert 0 < flattenings(200) == flattenings(1)


def test_the_loop_is_one_call_that_copies_no_cache_and_no_weight(model):
    compiled = compile_loop(model, "mpk", 4, *Workload("tiny", model).abstract_arguments()[1:])
    text = compiled.as_text()
    assert text.count(" custom-call(") == 1 and " dot(" not in text
    copied = re.findall(r"\[([\d,]+)\]\S* (?:copy|transpose)\(", text)
    assert all(np.prod([int(size) for size in shape.split(",")]) < 48 * 16 for shape in copied)
    assert compiled.memory_analysis().alias_size_in_bytes == size_in_bytes(model.cache_shapes(1, 256))


@both_engines
def test_chat_keeps_its_cache_and_says_what_a_fresh_run_says(model, engine):
    chat, reused = Chat(model, system="Be brief.", max_tokens=10, engine=engine), 0
    for message in ("one", "twö", "three", "4", "5"):
        pieces = []
        reply = chat.send(message, on_text=pieces.append)
        prompt = model.tokenizer.encode_chat(chat.messages[:-1])
        assert_greedy(model, prompt, reply.tokens)
        assert "".join(pieces) == reply.text == chat.messages[-1]["content"]
        assert reply.statistics.reused_tokens == reused
        reused = len(prompt) + len(reply.tokens) - 1

    history = list(chat.messages)
    with pytest.raises(ValueError, match="context"):
        chat.send("too long " * 9)
    assert chat.messages == history
    chat.reset()
    assert chat.send("one").text == history[2]["content"]


def test_chat_survives_an_interrupted_turn(model):
    def interrupt(piece):
        raise KeyboardInterrupt

    chat = Chat(model, max_tokens=10, engine="xla")
    chat.send("one")
    with pytest.raises(KeyboardInterrupt):
        chat.send("two", on_text=interrupt)
    reply = chat.send("three")
    assert [message["content"] for message in chat.messages[::2]] == ["one", "three"]
    assert_greedy(model, model.tokenizer.encode_chat(chat.messages[:-1]), reply.tokens)


def test_special_tokens_stay_in_the_reply_and_in_the_conversation(tmp_path):
    model = load(write_scripted(tmp_path, [":", "[THINK]", "7", "[/THINK]", "4", "<|end|>"]))
    pieces, chat = [], Chat(model, engine="xla", capacity=256)
    reply = chat.send("2+2?", on_text=pieces.append)
    assert (reply.text, pieces) == ("[THINK]7[/THINK]4", ["[THINK]", "7", "[/THINK]", "4"])
    assert generate(model, ":", raw=True, engine="xla").text == reply.text
    first_prompt = model.tokenizer.encode_chat(chat.messages[:1])
    assert chat.send("Sure?").statistics.reused_tokens >= len(first_prompt) + len(reply.tokens) - 1


def test_variables_for_the_template(tmp_path):
    model = load(write_scripted(tmp_path, [":", "7", "!", "4", "<|end|>"]))
    options = {"chat_template_kwargs": {"enable_thinking": False}, "engine": "xla"}
    assert generate(model, "2+2?", engine="xla").text == "7!4"
    assert generate(model, "2+2?", **options).text == "4"
    assert Chat(model, capacity=256, **options).send("2+2?").text == "4"


def test_chat_needs_a_template(tmp_path):
    (write_checkpoint(tmp_path) / "tokenizer_config.json").unlink()
    with pytest.raises(CheckpointError, match="no chat template"):
        Chat(load(tmp_path))


@pytest.mark.slow
def test_smollm2_answers_a_question():
    completion = generate(load_or_skip(SMOLLM2, "bfloat16"), "What is the capital of France?", max_tokens=12)
    assert "Paris" in completion.text
