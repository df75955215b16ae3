"""Grammars, logit biases and min_tokens give the text of a plain loop that masks each row of logits."""

import random
import re
import threading
import time

import llguidance
import numpy as np
import pytest
from scipy.special import log_softmax
from support.tiers import slow
from texts import HYBRIDS, compilations, logits_before, never_in_passes, restless, small_model
from tiny_checkpoints import END, byte_tokenizer, random_tensors, write_checkpoint
from tiny_drafts import TARGET, write_draft

from jax_mpk import Engine, generate
from jax_mpk.generation import Sampling
from jax_mpk.generation.runner import masking
from jax_mpk.generation.runner.programs import Programs, programs_for
from jax_mpk.generation.sampling import choose
from jax_mpk.models import Tokenizer, load
from jax_mpk.runtime import host_call

SIZES = {"max_batch": 4, "batch_sizes": [], "context": 96, "page_size": 8, "prefill_chunk": 32}
PATTERN = r"([a-c]{2,5}-(yes|no),){3,6}é"
BOUND = {"structured_outputs": {"regex": PATTERN}}
STYLES = [
    BOUND,
    {},
    BOUND | {"temperature": 1.5, "top_k": 2},
    {"logit_bias": {END: 100}, "min_tokens": 5},
    BOUND | {"temperature": 1.0, "top_p": 0.8, "logit_bias": {"65": 1.5}},
    {"logit_bias": {7: 2.5, 9: -100}, "temperature": 0.7},
    {"temperature": 1.0},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load(write_checkpoint(tmp_path_factory.mktemp("target"), random_tensors(TARGET), **TARGET))


def with_text(model):
    model.tokenizer, model.stop_tokens = Tokenizer(byte_tokenizer()), (END,)
    return model


def traffic(engine, count=9):
    draw, requests = random.Random(0), []
    for number in range(count):
        prompt = draw.choices(range(94), k=draw.choice([1, 7, 40]))
        style = STYLES[number % len(STYLES)] | {"max_tokens": draw.choice([9, 50]), "seed": number}
        requests.append((style, engine.submit(prompt, logprobs=0, **style)))
        for _ in range(draw.randrange(5)):
            engine.step()
    return [(style, request.prompt, request.result()) for style, request in requests]


def assert_as_a_plain_loop(model, answers):
    vocabulary = llguidance.LLTokenizer(byte_tokenizer().to_str(), model.vocabulary, END)
    for style, prompt, completion in answers:
        tokens = completion.tokens + [END] * (completion.stop_token is not None)
        raw = logits_before(model, prompt, tokens)
        logits, matcher = raw.astype(np.float32), llguidance.LLMatcher(vocabulary, f"start: /{PATTERN}/")
        for token, bias in style.get("logit_bias", {}).items():
            logits[:, int(token)] += bias
        logits[: style.get("min_tokens", 0), END] = -np.inf
        for row, token in zip(logits, tokens, strict=True) if "structured_outputs" in style else ():
            row[np.frombuffer(matcher.compute_logit_bias(), np.uint8) == 0] = -np.inf
            assert matcher.consume_token(token)
        sampling = Sampling(**{key: style.get(key) for key in ("temperature", "top_k", "top_p", "seed")})
        for at, token in enumerate(tokens):
            assert token == choose(logits[at][None], sampling.controls(), len(prompt) - 1 + at)[0]
        expected = log_softmax(raw, -1)[range(len(tokens)), tokens][: len(completion.tokens)]
        np.testing.assert_allclose([each.logprob for each in completion.logprobs], expected, atol=2e-4)
        if "structured_outputs" in style and completion.finish == "stop":
            assert re.fullmatch(PATTERN, completion.text)
        if "min_tokens" in style:
            assert len(completion.tokens) == style["min_tokens"]


def general(engine):
    """With one masked program and one plain, which serve every style."""
    catalog = engine._core._runner.catalog
    wanted = [*catalog._menu()[:3]]
    catalog._menu = lambda: wanted
    engine.warm_up()
    return engine


@pytest.mark.parametrize("engine", ["mpk", slow("xla")])
def test_bound_and_free_requests_share_batches(model, engine):
    engine = general(Engine(model, engine=engine, cache_tokens=96, **SIZES))
    with compilations() as compiled:
        answers = traffic(engine)
    assert not compiled and engine.status().preemptions
    assert_as_a_plain_loop(model, answers)


@pytest.mark.parametrize(
    ("kind", "size", "engine"),
    [
        ("lookup", 12, "xla"),
        slow("lookup", 8, "mpk"),
        slow("model", 6, "xla"),
        slow("z-lab-dflash", 16, "mpk"),
        slow("specforge-eagle3", 12, "xla"),
    ],
)
def test_each_node_of_a_tree_has_its_own_mask(model, tmp_path, monkeypatch, kind, size, engine):
    restless(monkeypatch)
    options = {"speculate": kind}
    if kind != "lookup":
        options = {"draft": model if kind == "model" else load(write_draft(tmp_path, kind))}
    engine = general(Engine(model, engine=engine, tree_size=size, guess_cost=2, **options, **SIZES))
    assert_as_a_plain_loop(model, traffic(engine))
    totals = engine.status().totals
    assert 0 < totals.guessing_steps < totals.steps
    assert totals.tokens > totals.row_steps or kind not in ("lookup", "model")


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        slow("qwen3.5-27b", HYBRIDS["qwen3.5-27b"], {}),
        slow("qwen3.5-27b", HYBRIDS["qwen3.5-27b"], {"speculate": "lookup", "guess_cost": 0}),
        slow("lfm2-1.2b", HYBRIDS["lfm2-1.2b"], {"step_tokens": 16}),
        slow("gemma-3-1b", {}, {"step_tokens": 16}),
        slow("llama-3.2-1b", {"num_attention_heads": 4, "devices": 2}, {}),
        slow(
            "llama-3.2-1b", {"num_attention_heads": 4, "devices": 2}, {"speculate": "lookup", "guess_cost": 0}
        ),
    ],
)
def test_every_kind_of_model_and_step_is_masked(family, changes, options):
    model = with_text(small_model(family, **changes))
    engine = Engine(model, engine="xla", **options, **SIZES)
    assert_as_a_plain_loop(model, traffic(never_in_passes(engine) if "step_tokens" in options else engine))


def test_a_device_that_lags_gets_its_last_masks(monkeypatch):
    answer, asked = host_call.answer, set()

    def lagging(message):
        time.sleep(0.03 * (message in asked))
        asked.add(message)
        return answer(message)

    monkeypatch.setattr(host_call, "answer", lagging)
    monkeypatch.setattr(host_call, "note_failure", lambda _, error: failures.append(error))
    model, failures = with_text(small_model("llama-3.2-1b", num_attention_heads=4, devices=2)), []
    engine = Engine(model, engine="xla", **SIZES | {"max_batch": 1})
    for _ in range(8):
        assert engine.submit([1], structured_outputs={"regex": "a{4}"}).result().text == "aaaa"
    assert not failures


def test_one_request_alone_and_a_restart(model):
    engine = Engine(model, engine="xla", **SIZES | {"max_batch": 1})
    request = engine.submit([1, 2], max_tokens=60, logprobs=0, **(style := BOUND | {"logit_bias": {65: 3}}))
    while len(request.tokens) < 6:
        engine.step()
    engine.release()
    assert request.result().finish == "stop"
    assert_as_a_plain_loop(model, [(style, request.prompt, request.result())])


def test_a_masked_chunk_has_many_steps_and_none_follows_the_last_token(model, monkeypatch):
    engine, sent = Engine(model, engine="xla", **SIZES | {"max_batch": 1}), []
    runner = engine._core._runner
    run = runner.run

    def run_to_the_end(batch):
        sent.append(batch.steps)
        result = run(batch)()  # as a GPU's call does
        return lambda: result

    monkeypatch.setattr(runner, "run", run_to_the_end)
    longest = engine._core._setup.lengths.plain[-1]
    options = {"structured_outputs": {"regex": f"a{{{2 * longest - 1}}}"}, "max_tokens": 80}
    assert engine.submit([1], **options).result().text == "a" * (2 * longest - 1)
    assert longest in sent and sum(sent) < 3 * longest and sum(sent[:-1]) < 2 * longest


@pytest.mark.parametrize(("options", "is_awaited"), [(BOUND, True), ({"ignore_eos": True}, False)])
def test_a_first_token_comes_before_a_masked_chunk_is_sent(model, monkeypatch, options, is_awaited):
    engine, known = Engine(model, engine="xla", **SIZES | {"max_batch": 1}), []
    request, run = engine.submit([1], max_tokens=12, **options), engine._core._runner.run
    monkeypatch.setattr(
        engine._core._runner, "run", lambda batch: known.append(len(request.tokens)) or run(batch)
    )
    request.result()
    assert bool(known[1]) == is_awaited and known[2] < 1 + engine._core._setup.lengths.plain[-1]


def test_an_interrupt_while_masks_are_made_reaches_the_caller(model, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    engine = Engine(model, engine="xla", **SIZES | {"max_batch": 1})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(masking, "masks_for", interrupt)
        engine.submit([1], **BOUND).result()
    assert re.fullmatch(PATTERN, engine.submit([1], **BOUND).result().text)


def test_a_grammar_that_fails_on_the_way_ends_its_request_there(model, monkeypatch):
    masks_for, made = masking.masks_for, []

    def failing(trees, *sizes):
        made.extend(trees)
        if len(made) == 4 and trees:
            trees[0].constraint.matcher.consume_token(END)
        return masks_for(trees, *sizes)

    monkeypatch.setattr(masking, "masks_for", failing)
    engine = Engine(model, engine="xla", **SIZES)
    bound, free = engine.submit([1], **BOUND), engine.submit([2], max_tokens=9, ignore_eos=True)
    with pytest.raises(ValueError, match="could not be followed any further"):
        bound.result()
    assert len(bound.tokens) == 3 and len(free.result().tokens) == 9


def test_only_a_masked_request_waits_for_its_program(model, monkeypatch):
    programs_for.cache_clear()
    may_compile, compile_now = threading.Event(), Programs.compile

    def held_up(programs, program):
        if getattr(program, "is_masked", False):
            may_compile.wait()
        compile_now(programs, program)

    monkeypatch.setattr(Programs, "compile", held_up)
    engine = Engine(model, engine="xla", **SIZES | {"max_batch": 1})
    engine.warm_up(background=True)
    with engine:
        try:
            bound = engine.submit([1], structured_outputs={"choice": ["yes", "no"]})
            assert len(engine.submit([2], max_tokens=3).result().tokens) == 3 and not bound.is_done
        finally:
            may_compile.set()
        assert bound.result().text in ("yes", "no")


def test_stops_and_special_tokens(model):
    def run(**options):
        options = {"max_tokens": 4, "logit_bias": {END: 100}, "logprobs": 0} | options
        return generate(model, [1], engine="xla", **options)

    stopped = run()
    assert (stopped.tokens, stopped.stop_token, stopped.stop_logprob.token) == ([], END, END)
    assert run(ignore_eos=True).text == "<|end|>" * 4
    assert run(ignore_eos=True, skip_special_tokens=True).text == ""
    assert run(ignore_eos=True, stop_tokens=[END, 64], logit_bias={64: 100}).stop_token == 64
    late = run(logit_bias={64: 100}, stop=["b", "a"], min_tokens=2)
    assert (late.text, late.stop_string) == ("aa", "a")
    assert run(structured_outputs={"choice": ["ab"]}, min_tokens=4, ignore_eos=True).text == "ab"
    assert run(structured_outputs={"regex": "a+"}, min_tokens=2, ignore_eos=True).text == "aa"


def test_processed_logprobs_are_those_of_the_distribution_that_was_sampled(model):
    options = {"temperature": 0.6, "top_k": 5, "logit_bias": {3: 1.0}, "logprobs": 7, "max_tokens": 8}
    completion = generate(model, [1, 2], engine="xla", logprobs_mode="processed_logprobs", **options)
    logits = logits_before(model, [1, 2], completion.tokens)
    logits[:, 3] += 1
    expected = log_softmax(np.where(logits >= np.sort(logits)[:, -5:-4], logits / 0.6, -np.inf), -1)
    for found, row in zip(completion.logprobs, expected, strict=True):
        np.testing.assert_allclose(found.logprob, row[found.token], atol=1e-4)
        np.testing.assert_allclose([value for _, value in found.top], np.sort(row)[:-8:-1], atol=1e-4)
