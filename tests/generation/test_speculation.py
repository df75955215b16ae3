"""Guesses change how many steps are taken, and never the text."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from texts import compilations, restless
from tiny_checkpoints import CONFIG, random_tensors, write_checkpoint

from jax_mpk.generation import Chat, Engine, generate
from jax_mpk.generation.speculation import cost
from jax_mpk.models import abstract_model, load, with_random_weights

PROMPT = list(range(40, 51))
slow = pytest.mark.slow


def peaked_tensors(noise=0.0):
    """Few tokens are likely, so the text repeats itself and guesses are sometimes right."""
    tensors, generator = random_tensors(), np.random.default_rng(1)
    tensors["lm_head.weight"][6:] *= 0.1
    tensors["lm_head.weight"] *= 4
    return {
        key: value * (1 + noise * generator.standard_normal(value.shape, np.float32))
        for key, value in tensors.items()
    }


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load(write_checkpoint(tmp_path_factory.mktemp("model"), peaked_tensors()))


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    return load(write_checkpoint(tmp_path_factory.mktemp("draft"), peaked_tensors(noise=0.2)))


@pytest.fixture
def options(request, draft):
    """Every step guesses."""
    return {"guess_cost": 0} | ({"speculate": "lookup"} if request.param == "lookup" else {"draft": draft})


both_methods = pytest.mark.parametrize("options", ["lookup", "draft"], indirect=True)


def assert_same_text(model, prompt, options, **common):
    plain = generate(model, prompt, engine="xla", **common)
    guessed = generate(model, prompt, **options, **common)
    assert guessed == plain
    return guessed


@both_methods
@pytest.mark.parametrize("size", [None, *(pytest.param(size, marks=slow) for size in (2, 3, 5, 16, 64))])
def test_greedy_text_is_plain_greedy_text(model, options, size):
    options |= {"tree_size": size}
    for prompt, count in [([7], 1), ([7], 30), (PROMPT, 2), (PROMPT * 9, 60), (PROMPT, 200)]:
        guessed = assert_same_text(model, prompt, options, max_tokens=count)
    assert 1.05 < guessed.statistics.tokens_per_step < (size or 8)
    assert (
        assert_same_text(model, PROMPT, options, max_tokens=200, stop_tokens=guessed.tokens[40:41]).finish
        == "stop"
    )


@slow
@both_methods
def test_the_context_fills_to_its_last_token(model, options):
    assert assert_same_text(model, PROMPT, options, max_tokens=10**9).finish == "context"


@pytest.fixture
def guessing_chunks(monkeypatch):
    return restless(monkeypatch)


@both_methods
@pytest.mark.parametrize("sampling", [{}, pytest.param({"temperature": 2, "seed": 1}, marks=slow)])
def test_switching_at_any_token_keeps_the_text(model, options, guessing_chunks, sampling):
    for prompt in ([7], PROMPT, PROMPT * 9):
        counts = assert_same_text(model, prompt, options | {"guess_cost": 2}, max_tokens=150, **sampling)
        assert 10 < counts.statistics.guessing_steps < counts.statistics.steps - 10


@slow
def test_a_draft_catches_up_on_plain_steps_even_those_of_earlier_turns(model, guessing_chunks):
    chat = Chat(model, max_tokens=40, capacity=256, draft=model, guess_cost=2)
    plain = Chat(model, max_tokens=40, capacity=256, engine="xla")
    for message in "abc":
        assert chat.send(message) == plain.send(message)
    assert_same_text(model, PROMPT, {"draft": model, "guess_cost": 2}, max_tokens=240)
    assert len(guessing_chunks) > 25 and all(tokens == 5 * steps for steps, tokens in guessing_chunks)


def test_guessing_stops_where_it_does_not_pay(model):
    def counts(**given):
        return assert_same_text(model, PROMPT, {"speculate": "lookup", **given}, max_tokens=200).statistics

    always, dear, never, measured = counts(guess_cost=1), counts(guess_cost=5), counts(guess_cost=6), counts()
    assert always.guessing_steps == always.steps and 0 < dear.guessing_steps < dear.steps / 4
    assert (never.guessing_steps, never.tokens_per_step) == (0, 1)
    assert never.bytes_per_step < always.bytes_per_step and measured.guess_cost > 1


@slow
@both_methods
def test_a_warm_engine_compiles_and_measures_nothing(model, options, guessing_chunks, monkeypatch):
    engine = Engine(model, **options | {"guess_cost": None}, engine="xla", max_batch=2, batch_sizes=[])
    engine.warm_up()
    monkeypatch.delattr(cost, "remembered_cost")
    with compilations() as compiled:
        for sampling in ({}, {"top_p": 0.9}):
            counts = engine.submit(PROMPT, max_tokens=200, stop_tokens=[], **sampling).result().statistics
            assert 0 < counts.guessing_steps < counts.steps
    assert not compiled


@slow
def test_in_16_bits_a_seeds_text_hangs_on_no_timing(tmp_path, monkeypatch):
    model = load(write_checkpoint(tmp_path, peaked_tensors()), "bfloat16")
    monkeypatch.setattr(cost, "cost_on_device", lambda *_: 9.0)  # at which no step would speculate
    options = {"speculate": "lookup", "temperature": 1, "max_tokens": 100}
    first, second = (generate(model, PROMPT, seed=3, **options) for _ in range(2))
    assert first == second and 0 < first.statistics.guessing_steps == second.statistics.guessing_steps
    assert generate(model, PROMPT, **options).statistics.guess_cost == 9  # without a seed, it is measured


def test_a_perfect_draft_is_always_accepted(model):
    completion = assert_same_text(model, PROMPT, {"draft": model, "guess_cost": 0}, max_tokens=100)
    assert completion.statistics.tokens_per_step == 5  # a chain of four, and the model's own choice after it


@slow
@pytest.mark.parametrize("family", ["gpt2", "gemma-3-1b", "qwen3-30b-a3b"])
def test_other_families_with_a_draft_of_another_shape(family, draft):
    sizes = {key: value for key, value in CONFIG.items() if key != "model_type"}
    sizes |= {"n_layer": 2, "n_embd": 48, "head_dim": 16, "sliding_window": 8, "sliding_window_pattern": 2}
    sizes |= {"n_positions": 64, "num_experts": 16, "moe_intermediate_size": 32}
    model = with_random_weights(abstract_model(family, "float32", **sizes))
    for options in ({"speculate": "lookup"}, {"draft": draft}):
        assert_same_text(model, PROMPT, options | {"guess_cost": 0}, max_tokens=100)
        assert_same_text(model, PROMPT, options | {"guess_cost": 2}, max_tokens=100)


@slow
@both_methods
def test_sampling_keeps_the_distribution(model, options):
    """Three tokens at a time, against their exact joint probabilities."""
    heat, kept, prompt, runs = 3.0, 3, [0, 1, 2, 3, 4, 5, 0, 2, 4], 600

    @jax.jit
    def logits_of(text):
        with jax.default_matmul_precision("highest"):
            return model(text[None], jnp.zeros(1, jnp.int32), model.empty_cache(1, len(text)))[0][0]

    exact = {(): 1.0}
    for depth in range(3):
        shorter, exact = exact, {}
        for start, chance in shorter.items():
            logits = np.asarray(logits_of(np.array([*prompt, *start, 0, 0][: len(prompt) + 2])), np.float64)
            logits = logits[len(prompt) - 1 + depth]
            best = np.argsort(-logits)[:kept]
            weights = np.exp(logits[best] / heat)
            exact |= {
                (*start, token): chance * share
                for token, share in zip(best, weights / weights.sum(), strict=True)
            }

    common = {"temperature": heat, "top_k": kept}
    drawn = [generate(model, prompt, max_tokens=3, seed=seed, **common, **options) for seed in range(runs)]
    assert np.mean([one.statistics.tokens_per_step for one in drawn]) > 1.1
    counts = np.array([sum(tuple(one.tokens) == text for one in drawn) for text in exact])
    expected = runs * np.array(list(exact.values()))
    bins = np.where(expected < 5, np.argmin(expected), np.arange(len(exact)))  # the rare texts share a bin
    observed, expected = (np.bincount(bins, values)[np.unique(bins)] for values in (counts, expected))
    assert counts.sum() == runs and len(observed) > 10 and stats.chisquare(observed, expected).pvalue > 0.001

    assert_same_text(model, prompt, options, max_tokens=100, seed=1, **common)


@both_methods
def test_chat_keeps_its_caches(model, options):
    plain = Chat(model, max_tokens=20, engine="xla")
    guessed = Chat(model, max_tokens=20, capacity=256, **options)
    for message in ("one", "two", "three"):
        reply, expected = guessed.send(message), plain.send(message)
        assert reply == expected
        assert 0 <= expected.statistics.reused_tokens - reply.statistics.reused_tokens <= 2


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([1], {"speculate": "medusa"}, "'lookup', not 'medusa'"),
        ([1], {"speculate": "lookup", "draft": {}}, "cannot be combined"),
        ([1], {"guess_cost": 2}, "guess cost needs speculation"),
        ([1], {"speculate": "lookup", "guess_cost": float("nan")}, "finite number, 0 or more, not nan"),
        ([1], {"tree_size": 4}, "needs speculation"),
        ([1], {"speculate": "lookup", "tree_size": 65}, "from 2 to 64, not 65"),
        ([1], {"speculate": "lookup", "tree_size": 4.0}, "whole number"),
        ([1], {"draft": {"vocab_size": 300}}, "different vocabulary"),
        ([1], {"draft": {}}, "no weights"),
    ],
)
def test_what_is_not_supported_is_named(model, prompt, options, cause):
    if "draft" in options:
        options = options | {"draft": abstract_model(CONFIG | options["draft"])}
    with pytest.raises(ValueError, match=cause):
        generate(model, prompt, **options)


def test_a_tree_longer_than_a_window_and_a_name_for_a_draft_are_refused(model):
    with pytest.raises(ValueError, match="sliding window of 5"):
        generate(abstract_model(CONFIG, model_type="mistral", sliding_window=5), [1], speculate="lookup")
    with pytest.raises(TypeError, match=r"model from jax_mpk\.load, not str"):
        generate(model, [1], draft="gpt2")
