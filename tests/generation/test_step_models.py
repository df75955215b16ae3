"""A user's own step, unmodified, writes through the engine the text that it writes by itself."""

import random
import re

import jax.numpy as jnp
import numpy as np
import pytest
from own_steps import (
    CONTEXT,
    assert_own_text,
    attention,
    attention_step,
    flax_attention,
    own_logprobs,
    ragged_experts,
    recurrent,
    traffic,
)
from support.tiers import slow
from texts import compilations, restless
from tiny_checkpoints import END, TEMPLATE, byte_tokenizer

from jax_mpk import Engine, StepModel, generate
from jax_mpk.generation.runner.runner import Runner

SIZES = {"max_batch": 4, "batch_sizes": []}


def ring():
    return attention(slots=8)


@pytest.mark.parametrize(
    ("make", "chunks", "options"),
    [
        (flax_attention, False, {}),
        (recurrent, True, {"engine": "xla", "batch_sizes": [1, 2]}),
        slow(recurrent, True, {}),
        slow(ragged_experts, True, {}),
        slow(attention, True, {"batch_sizes": [1]}),
        slow(ring, False, {}),
    ],
)
def test_requests_join_and_leave(make, chunks, options):
    parts = make()
    engine = Engine(StepModel(*parts, context=CONTEXT, chunks=chunks), **SIZES | options)
    answers = traffic(engine)
    for prompt, completion in answers:
        assert_own_text(parts, prompt, completion)
    assert any(completion.statistics.reused_tokens for _, completion in answers)


def test_a_prompt_is_prefilled_once_for_all_its_samples():
    parts, prompts = attention(), [[1, 2, 3] * 7, [4] * 6, [5], [6, 7] * 9]
    engine = Engine(StepModel(*parts, context=CONTEXT, stop_tokens=range(20)), engine="xla", max_batch=12)
    rollouts = engine.rollout(prompts, n=5, max_tokens=16, seed=0, pad=-1)
    assert engine.status().totals.prefill_tokens == sum(len(prompt) - 1 for prompt in prompts)
    assert len({*map(tuple, rollouts.tokens.tolist())}) == 20
    for row, (tokens, logprobs, length) in enumerate(
        zip(rollouts.tokens, rollouts.logprobs, rollouts.lengths, strict=True)
    ):
        expected = own_logprobs(parts, prompts[row // 5] + tokens[:length].tolist())[-length:]
        np.testing.assert_allclose(logprobs[:length], expected[range(length), tokens[:length]], atol=1e-4)
        assert (tokens[length - 1] < 20 or length == 16) and (tokens[: length - 1] >= 20).all()
    assert (rollouts.mask == (rollouts.tokens >= 0)).all() and not rollouts.logprobs[~rollouts.mask].any()
    assert rollouts.lengths.min() < 16

    padded = np.array([[0] * (21 - len(prompt)) + prompt for prompt in prompts])
    with compilations() as compiled:
        again = engine.rollout(padded, prompt_mask=padded > 0, n=5, max_tokens=16, seed=0, pad=-1)
        engine.rollout([[9] * 40], n=2, max_tokens=3)
    assert (again.tokens == rollouts.tokens).all() and not compiled


@pytest.mark.parametrize(("n", "passes"), [(1, [4] * 3), (3, [2] * 6)])
def test_prompts_that_wait_for_slots_share_their_passes(n, passes, monkeypatch):
    parts, draw, pieces = attention(), random.Random(0), []
    engine, run = Engine(StepModel(*parts, context=CONTEXT), engine="xla", **SIZES), Runner.run
    monkeypatch.setattr(Runner, "run", lambda *given: pieces.append(len(given[1].prefills)) or run(*given))
    prompts = [[number, *draw.choices(range(9), k=4)] for number in range(12)]
    requests = [engine.submit(prompt, max_tokens=draw.randint(1, 40)) for prompt in prompts for _ in range(n)]
    for request in requests:
        assert_own_text(parts, request.prompt, request.result())
    assert [count for count in pieces if count] == passes


def test_a_free_slot_is_not_kept_for_long():
    model = StepModel(lambda table, cache, tokens, _: (table[tokens], cache), jnp.eye(4), (), context=1000)
    engine = Engine(model, engine="xla", max_batch=2)
    long = engine.submit([1, 1], max_tokens=900)
    while not long.tokens:
        engine.step()
    _, last = (engine.submit([token, 1], max_tokens=1) for token in (2, 3))
    assert last.result().tokens == [1] and 64 <= len(long.tokens) < 100


@pytest.mark.parametrize("kind", ["xla", slow("mpk")])
def test_a_rollouts_longest_texts_end_in_a_smaller_batch(kind, monkeypatch):
    parts, prompts, batches = attention(), [[1, 2, 3], [4] * 6], []
    engine = Engine(StepModel(*parts, context=CONTEXT, stop_tokens=range(20)), engine=kind, max_batch=32)
    engine.rollout(prompts, n=16, max_tokens=1, logprobs=2)
    chunk = Runner._chunk
    monkeypatch.setattr(Runner, "_chunk", lambda *given: batches.append(given[1].batch) or chunk(*given))
    with compilations() as compiled:
        rollouts = engine.rollout(prompts, n=16, max_tokens=48, logprobs=2, seed=0)
    assert not compiled and max(batches) == 32 and batches[-1] == 8
    for row in np.argsort(rollouts.lengths)[-3:]:
        completion, length = rollouts.completions[row], rollouts.lengths[row]
        tokens = rollouts.tokens[row, :length]
        expected = own_logprobs(parts, prompts[row // 16] + tokens.tolist())[-length:]
        np.testing.assert_allclose(
            rollouts.logprobs[row, :length], expected[range(length), tokens], atol=1e-4
        )
        likeliest = [each.top[0][0] for each in completion.logprobs]
        assert likeliest == expected[: len(completion.tokens)].argmax(1).tolist()


@pytest.mark.parametrize("kind", ["xla", slow("mpk")])
def test_lookup_sets_a_cursor_back(kind, monkeypatch):
    restless(monkeypatch)
    step, weights, cache = attention()
    weights |= {"head": weights["head"] * np.where(np.arange(259) < 3, 4, 0.1)}  # so that texts repeat
    model = StepModel(*(parts := (step, weights, cache)), context=CONTEXT)
    engine = Engine(model, engine=kind, speculate="lookup", guess_cost=2, tree_size=4, **SIZES)
    for prompt, completion in traffic(engine):
        assert_own_text(parts, prompt, completion)
    full = engine.submit([1, 2]).result()
    assert_own_text(parts, [1, 2], full)
    totals = engine.status().totals
    assert (
        full.finish == "context" and totals.tokens > totals.row_steps and totals.guessing_steps < totals.steps
    )


def unmasked():
    def step(weights, cache, tokens, positions):
        logits, cache = attention_step(weights, cache, tokens, positions)
        return logits + cache["keys"].sum(), cache

    return attention(step=step)


@pytest.mark.parametrize(
    ("make", "reason"),
    [(recurrent, "cache/0 does not keep"), (ring, "cache/held does not keep"), (unmasked, "reads slots")],
)
def test_a_cache_that_cannot_go_back_does_not_speculate(make, reason):
    with pytest.raises(ValueError, match=reason):
        Engine(StepModel(*make(), context=CONTEXT), speculate="lookup")


def test_text_grammars_and_scores():
    parts, tokenizer = attention(), byte_tokenizer()
    tokenizer.enable_truncation(2)
    model = StepModel(*parts, context=CONTEXT, tokenizer=tokenizer, stop_tokens=[END])
    options = {
        "structured_outputs": {"regex": "[a-f]{3}!"},
        "temperature": 1.0,
        "prompt_logprobs": 0,
        "seed": 0,
    }
    completions = generate(model, "Hello,", n=2, engine="xla", **options)
    prompt = byte_tokenizer().encode("Hello,").ids
    for completion in completions:
        assert re.fullmatch("[a-f]{3}!", completion.text) and tokenizer.truncation
        found = [each.logprob for each in completion.prompt_logprobs[1:]]
        np.testing.assert_allclose(
            found, own_logprobs(parts, prompt)[range(len(found)), prompt[1:]], atol=1e-4
        )


def test_a_tokenizer_from_transformers_brings_its_template_and_its_end():
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), bos_token="<|start|>", eos_token="<|end|>", chat_template=TEMPLATE
    )
    model, messages = (
        StepModel(*attention(), context=CONTEXT, tokenizer=tokenizer),
        [{"role": "user", "content": "Hi"}],
    )
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert model.tokenizer.encode_chat(messages) == expected and model.stop_tokens == (END,)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda logits, cache: logits, r"\[1, 1\] it returned float32\[1, 1, 259\], and not a pair"),
        (
            lambda logits, cache: (cache, logits),
            r"its logits are a dict, and not floats \[1, 1, vocabulary\]",
        ),
        (lambda logits, cache: (logits[:, 0], cache), r"its logits are float32\[1, 259\]"),
        (
            lambda logits, cache: (logits[:, -1:], cache),
            r"\[1, 4\] its logits are float32\[1, 1, 259\].*chunks=False",
        ),
        (lambda logits, cache: (logits, cache | {"more": 1}), "has a new array cache/more"),
        (lambda logits, cache: (logits, None), "lacks the array cache/cursor"),
        (
            lambda logits, cache: (logits, cache | {"keys": cache["keys"].astype(jnp.float16)}),
            r"cache/keys as float16\[64, 32\], and was given float32\[64, 32\]",
        ),
        (lambda logits: None, "it raised TypeError"),
    ],
)
def test_a_step_that_breaks_the_contract_is_refused(spoil, message):
    with pytest.raises(TypeError, match=rf"Expected step\(weights, cache, tokens, positions\).*{message}"):
        StepModel(*attention(step=lambda *given: spoil(*attention_step(*given))), context=CONTEXT)


def test_a_context_beyond_the_cache_is_refused_unless_that_is_a_ring():
    def writing(slot_of, next_cursor=lambda cursor: cursor + 1):
        def step(weights, cache, tokens, positions):
            slots = cache[0].at[slot_of(cache[1], positions[0])].set(1.0)
            return jnp.zeros((1, 1, 5)), (slots, next_cursor(cache[1]))

        return step, (), (np.zeros(8, np.float32), 0)

    for parts, room in [
        (flax_attention(), 64),
        (attention(), 64),  # by its table of positions
        (writing(lambda cursor, positions: positions), 8),
        (writing(lambda cursor, positions: cursor), 8),
    ]:
        with pytest.raises(ValueError, match=f"context is 100, but the step indexes an array of {room} "):
            StepModel(*parts, context=100, chunks=False)
    for parts in [
        writing(lambda cursor, positions: positions % 8),
        writing(lambda cursor, positions: jnp.minimum(cursor, 7)),
        writing(lambda cursor, positions: cursor, lambda cursor: jnp.where(cursor == 7, 0, cursor + 1)),
        writing(lambda cursor, positions: cursor, lambda cursor: cursor),
    ]:
        assert StepModel(*parts, context=100, chunks=False).context == 100


def test_other_refusals():
    model = StepModel(*attention(), context=CONTEXT)
    with pytest.raises(TypeError, match="chunks=False"):
        StepModel(*flax_attention(), context=CONTEXT)
    with pytest.raises(TypeError, match="weights/name is a str"):
        StepModel(attention_step, {"name": "mine"}, (), context=CONTEXT)
    with pytest.raises(TypeError, match="Expected a tokenizer"):
        StepModel(*attention(), context=CONTEXT, tokenizer="gpt2")
    with pytest.raises(ValueError, match="pass StepModel a tokenizer"):
        generate(model, "Hello")
    with pytest.raises(ValueError, match="kv_cache_dtype is not supported for a StepModel"):
        Engine(model, kv_cache_dtype="fp8")
    with pytest.raises(ValueError, match=r"prompt_mask must both be .*\[1, 2\] and \[2\]"):
        Engine(model).rollout([[1, 2]], prompt_mask=[1, 1])


@pytest.mark.slow
def test_after_a_warm_up_nothing_compiles():
    parts = attention()
    engine = Engine(StepModel(*parts, context=CONTEXT), engine="xla", max_batch=2)
    engine.warm_up()
    with compilations() as compiled:
        answers = traffic(engine, prompt_logprobs=1) + traffic(engine, min_tokens=1, stop_tokens=[258])
    assert not compiled
    for prompt, completion in answers:
        assert_own_text(parts, prompt, completion)
