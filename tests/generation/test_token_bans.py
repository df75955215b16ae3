"""No way of generating writes a token that generation_config.json forbids."""

import math

import numpy as np
import pytest
from scipy.special import log_softmax
from support.tiers import slow, slow_but_for
from texts import compilations, logits_before, never_in_passes
from tiny_checkpoints import CONFIG, random_tensors, write_checkpoint, write_json

from jax_mpk import Engine
from jax_mpk.generation import Chat, generate
from jax_mpk.models import CheckpointError, TokenBans, load

SHAPE = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
FAVOURED, END = range(1, 9), 6  # so few that every ban comes into play
PROMPTS = [[1], [2, 3], [7, 7, 8, 5, 4, 1], [3, 1, 4, 1, 5, 2, 6, 5, 3, 5, 8] * 2, [6] * 5, [8, 2]]
PAIRS = [[a, b] for a in FAVOURED for b in FAVOURED]
KEYS = {
    "suppress_tokens": [2, 5, 999],
    "begin_suppress_tokens": [1, 2, 3, 4, 5, 7],
    "bad_words_ids": [
        [END],
        [3],
        *PAIRS[::5],
        *([first, *pair] for first in (1, 7, 8) for pair in PAIRS[::3]),
    ],
    "sequence_bias": [[pair, -math.inf] for pair in PAIRS[1::3]],
    "min_length": 30,
    "min_new_tokens": 25,
    "no_repeat_ngram_size": 3,
    "encoder_no_repeat_ngram_size": 2,
}
XLA, LOOKUP = {"engine": "xla"}, {"speculate": "lookup", "guess_cost": 0}


def write(folder, keys):
    tensors = random_tensors(CONFIG | SHAPE)
    head = tensors["lm_head.weight"]
    head[9:] *= 0.1
    head[5:9] = -head[1:5]
    write_checkpoint(folder, tensors, **SHAPE, eos_token_id=END)
    write_json(folder / "generation_config.json", {"eos_token_id": END} | keys)
    return folder


def texts_of_transformers(folder, **options):
    torch = pytest.importorskip("torch", reason="it needs the `reference` extra")
    model, texts = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(folder), []
    for prompt in PROMPTS:
        ids = torch.tensor([prompt])
        whole = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=40, **options)
        new = whole[0, len(prompt) :].tolist()
        texts.append(new[:-1] if new[-1] == END else new)
    return texts


def texts_of(engine, **options):
    requests = [engine.submit(prompt, max_tokens=40, **options) for prompt in PROMPTS]
    return [request.result().tokens for request in requests]


def engine_of(model, **options):
    return Engine(model, max_batch=3, batch_sizes=[], context=64, page_size=8, cache_tokens=72, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("bans"), KEYS)


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)


@pytest.fixture(scope="module")
def expected(folder):
    return texts_of_transformers(folder)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, XLA | LOOKUP], ids=str)
@pytest.mark.parametrize(
    "keys",
    [*({key: value} for key, value in KEYS.items()), {"no_repeat_ngram_size": 1}],
    ids=lambda keys: min(keys),
)
def test_each_key_means_what_it_does_in_transformers(keys, options, tmp_path):
    texts = texts_of(engine_of(load(write(tmp_path / "with", keys)), **options))
    assert texts == texts_of_transformers(tmp_path / "with")
    assert texts != texts_of_transformers(write(tmp_path / "without", {}))


@pytest.mark.parametrize(
    "options",
    slow_but_for([{}, XLA | LOOKUP, LOOKUP, XLA | LOOKUP | {"guess_cost": 1.3}], [{}, XLA | LOOKUP]),
    ids=str,
)
def test_all_keys_together_through_preemption_and_speculation(model, expected, options):
    engine = engine_of(model, **options)
    assert texts_of(engine) == expected
    assert engine.status().totals.guessing_steps if options else engine.status().preemptions


@pytest.mark.slow
def test_prompts_that_ride_in_steps_have_their_bans(model, expected):
    engine = engine_of(model, step_tokens=16, **XLA)
    assert texts_of(never_in_passes(engine)) == expected


def test_logprobs_stay_the_models_own(model, expected):
    completion = engine_of(model).submit(PROMPTS[2], max_tokens=40, logprobs=1).result()
    assert completion.tokens == expected[2]
    own = log_softmax(logits_before(model, PROMPTS[2], completion.tokens), -1)
    found = [each.logprob for each in completion.logprobs]
    np.testing.assert_allclose(found, own[range(len(own)), completion.tokens], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_a_draft_model_and_several_devices(folder, expected, devices):
    model = load(folder, devices=devices)
    assert texts_of(engine_of(model, **XLA)) == expected
    assert texts_of(engine_of(model, draft=load(folder), guess_cost=0, **XLA)) == expected


@pytest.mark.slow
def test_bans_come_before_the_sampler_and_a_warm_engine_compiles_nothing(folder, model, expected):
    engine, penalised = engine_of(model), texts_of_transformers(folder, repetition_penalty=1.5)
    engine.warm_up()
    with compilations() as compiled:
        for narrowest in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}):
            assert texts_of(engine, temperature=5, **narrowest) == expected
        assert texts_of(engine, repetition_penalty=1.5) == penalised
        sampled = texts_of(engine, temperature=2, seed=0)
    assert not compiled and not {2, 3, 5} & {token for text in sampled for token in text}


@pytest.mark.parametrize("options", [XLA, slow({})], ids=str)
def test_generate_and_chat_obey_suppress_tokens(options, tmp_path):
    model = load(write(tmp_path, {"suppress_tokens": list(FAVOURED)}))
    replies = [generate(model, "a", max_tokens=9, **options), Chat(model, max_tokens=9, **options).send("a")]
    assert all(reply.tokens and not {*reply.tokens} & {*FAVOURED} for reply in replies)


@pytest.mark.slow
def test_a_ban_of_every_token_is_named(tmp_path):
    with pytest.raises(FloatingPointError, match="may forbid every token"):
        generate(load(write(tmp_path, {"suppress_tokens": list(range(259))})), [1], **XLA)


def test_keys_that_forbid_nothing_are_no_bans(tmp_path):
    idle = {"suppress_tokens": [], "begin_suppress_tokens": None, "bad_words_ids": [[END], [], [1, 999]]}
    idle |= {"min_length": 5, "min_new_tokens": 0, "no_repeat_ngram_size": 0, "sequence_bias": []}
    assert load(write(tmp_path, idle)).token_bans == TokenBans()


def test_config_json_stands_in_for_a_missing_generation_config(tmp_path):
    assert load(write_checkpoint(tmp_path, suppress_tokens=[5])).token_bans == TokenBans((5,))
    write_json(tmp_path / "generation_config.json", {"do_sample": False})
    assert not load(tmp_path).token_bans


@pytest.mark.parametrize(
    ("key", "value"),
    [("suppress_tokens", ["a"]), ("bad_words_ids", [1, 2]), ("bad_words_ids", "a"), ("min_new_tokens", -1)],
)
def test_a_malformed_ban_is_refused_by_name(key, value, tmp_path):
    with pytest.raises(CheckpointError, match=f"generation_config.json gives {key} as"):
        load(write(tmp_path, {key: value}))


@pytest.mark.parametrize(
    "keys",
    [
        {"num_beams": 4, "typical_p": 0.9, "top_h": 0.4, "guidance_scale": 2, "stop_strings": ["a"]},
        {"forced_bos_token_id": 0, "forced_eos_token_id": 0, "exponential_decay_length_penalty": [1, 2]},
        {"sequence_bias": [[[1], -2.0]], "encoder_repetition_penalty": 2, "token_healing": True},
    ],
)
def test_any_other_key_that_would_change_the_text_is_named(keys, tmp_path):
    with pytest.warns(UserWarning, match="generation_config.json are not followed") as caught:
        load(write(tmp_path, keys))
    assert all(f"{key}=" in str(caught[0].message) for key in keys)
