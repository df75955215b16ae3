"""Guesses change how many steps are taken, and never the text."""

import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from texts import compilations
from tiny_checkpoints import CONFIG, random_tensors, write_checkpoint

from jax_mpk import explain
from jax_mpk.generation import Chat, Engine, Sampling, generate
from jax_mpk.generation.speculation import speculator
from jax_mpk.generation.speculation.policy import SpeculationPolicy
from jax_mpk.generation.speculation.proposers import look_up
from jax_mpk.generation.speculation.replay import LookupReplay
from jax_mpk.generation.speculation.trees import Tree, ancestors_of, confirmed_path, graft
from jax_mpk.generation.speculation.verification import Texts, verify_function
from jax_mpk.generation.step import Layout, step_function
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
@pytest.mark.parametrize("size", [None, *(pytest.param(size, marks=slow) for size in (2, 3, 5, 16))])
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
    """Makes requests switch at random. Lists the steps and the tokens of each chunk that guessed."""
    draw, chunks = random.Random(0), []

    class Restless(SpeculationPolicy):
        def speculated(self, steps, tokens):
            chunks.append((steps, tokens))
            self.wants_drafts &= draw.random() < 0.6

        def stepped(self, tokens, text, left):
            self.wants_drafts |= draw.random() < 0.6

    monkeypatch.setattr(speculator, "SpeculationPolicy", Restless)
    return chunks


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
    def counts(**cost):
        return assert_same_text(model, PROMPT, {"speculate": "lookup", **cost}, max_tokens=200).statistics

    always, dear, never, measured = counts(guess_cost=1), counts(guess_cost=5), counts(guess_cost=6), counts()
    assert always.guessing_steps == always.steps and 0 < dear.guessing_steps < dear.steps / 4
    assert (never.guessing_steps, never.tokens_per_step) == (0, 1)
    assert never.bytes_per_step < always.bytes_per_step and measured.guess_cost > 1


@slow
@both_methods
def test_a_warm_engine_compiles_and_measures_nothing(model, options, guessing_chunks, monkeypatch):
    engine = Engine(model, **options | {"guess_cost": None}, engine="xla")
    engine.warm_up()
    monkeypatch.delattr(speculator, "remembered_cost")
    with compilations() as compiled:
        for sampling in ({}, {"top_p": 0.9}):
            counts = engine.submit(PROMPT, max_tokens=200, stop_tokens=[], **sampling).result().statistics
            assert 0 < counts.guessing_steps < counts.steps
    assert not compiled


@slow
def test_in_16_bits_a_seeds_text_hangs_on_no_timing(tmp_path, monkeypatch):
    model, costs = load(write_checkpoint(tmp_path, peaked_tensors()), "bfloat16"), iter([1.1, 9.0])
    monkeypatch.setattr(speculator, "cost_on_device", lambda *_: next(costs))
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


@pytest.mark.host
def test_accepting_adds_no_hop_to_the_step():
    model = abstract_model("smollm2-135m", num_hidden_layers=2)
    weights, structure = jax.tree.flatten(model)
    cache, controls = model.cache_shapes(1, 256), Sampling(0).controls()
    nodes, slot = np.zeros(8, np.int32), np.int32(0)

    plain = (nodes[None], slot[None], controls, Layout(ancestors=nodes[None, :, None]))
    texts, layout = (
        Texts(np.zeros((1, 256), np.int32), slot[None], slot[None]),
        Layout(last_positions=slot[None]),
    )
    accepting = (texts, Tree(nodes[None], nodes[None]), controls, layout)
    step = explain(step_function(structure), weights, cache, *plain, target="h100")
    verify = explain(verify_function(structure), weights, cache, *accepting, target="h100")
    assert verify.hops == step.hops and not verify.slow_paths


def test_lookup_offers_the_longest_match_and_its_rival():
    def guesses(*text):
        tree = jax.jit(look_up, static_argnums=2)(np.pad(text, (0, 24 - len(text))), len(text), 8)
        assert tree.ancestors.tolist() == [1, 3, 7, 15, 31, 63, 65, 193]
        return tree.tokens.tolist()

    assert guesses(1, 2, 3, 4, 5, 6, 7, 9, 2, 8, 9, 1, 2) == [2, 3, 4, 5, 6, 7, 8, 9]
    assert guesses(5, 1, 2, 1, 2, 1)[:6] == [1, 2, 1, 2, 1, 2]


def test_replay_counts_what_lookups_first_branch_gets_right():
    text, guess = (
        np.random.default_rng(0).choice(3, 200, p=[0.7, 0.2, 0.1]),
        jax.jit(look_up, static_argnums=2),
    )
    replay, length = LookupReplay(8), 1
    for known in range(2, 201, 3):
        for count in replay(text[:known].tolist(), length):
            chain = guess(text, length, 8).tokens.tolist()[1:6]
            assert count == 1 + [*np.equal(chain, np.resize(text[length:], 5)), False].index(False)
            length += count
    assert length > 190


def test_the_confirmed_path_is_the_one_that_a_walk_finds():
    @jax.jit
    def confirmed(known, root, guesses, chosen):
        tree = graft(known, root, guesses)
        return tree, confirmed_path(tree, chosen, root)

    generator, size = np.random.default_rng(0), 16
    for root, _ in itertools.product(range(size), range(10)):
        parents = [int(generator.integers(node + 1)) for node in range(size - 1)]
        tokens = [
            0,
            *(parents[:node].count(parent) for node, parent in enumerate(parents)),
        ]  # siblings differ
        chosen = generator.integers(0, 2, size)
        tree, path = confirmed(np.full(size, 9), root, Tree(np.array(tokens), ancestors_of(parents)), chosen)
        assert tree.tokens.tolist() == ([9] * root + tokens)[:size]

        walked = [0]
        for node, parent in enumerate(parents[: size - 1 - root], 1):
            if parent == walked[-1] and tokens[node] == chosen[root + parent]:
                walked.append(node)
        assert path == 2**root - 1 + sum(2 ** (root + node) for node in walked)


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([[1], [2]], {"speculate": "lookup"}, "not supported for a batch"),
        ([1], {"speculate": "medusa"}, "'lookup', not 'medusa'"),
        ([1], {"speculate": "lookup", "draft": {}}, "cannot be combined"),
        ([1], {"guess_cost": 2}, "guess cost needs speculation"),
        ([1], {"speculate": "lookup", "guess_cost": float("nan")}, "finite number, 0 or more, not nan"),
        ([1], {"tree_size": 4}, "needs speculation"),
        ([1], {"speculate": "lookup", "tree_size": 17}, "from 2 to 16, not 17"),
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
