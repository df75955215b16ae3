"""A model on several devices generates what it does on one, and can be timed."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from support.tiers import slow
from texts import compilations
from tiny_checkpoints import CONFIG, SMOLLM2, load_or_skip, random_tensors, write_checkpoint

from jax_mpk import megakernel
from jax_mpk.bench import Workload, measure
from jax_mpk.generation import Chat, Engine, generate
from jax_mpk.models import abstract_model, load

SIZES = {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 64, "intermediate_size": 128}
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
PROMPT = "Once upon a time, and once upon another time, there was"
XLA, KERNEL, BETWEEN = {"engine": "xla"}, {"engine": "mpk"}, {"fallback": True}


def write(folder, tensors=None):
    return write_checkpoint(folder, tensors or random_tensors(CONFIG | SIZES), **SIZES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("sharded"))


@pytest.fixture(scope="module")
def whole(folder):
    return load(folder)


@pytest.fixture(scope="module")
def split(folder):
    return load(folder, devices=2)


@pytest.mark.parametrize("options", [KERNEL, slow(BETWEEN)], ids=str)
def test_the_text_is_that_on_one_device(whole, split, options):
    ours, expected = (
        generate(split, PROMPT, max_tokens=30, **options),
        generate(whole, PROMPT, max_tokens=30, **XLA),
    )
    assert ours.tokens == expected.tokens
    assert 0.5 < ours.statistics.bytes_per_step / expected.statistics.bytes_per_step < 0.53


def test_threads_share_the_devices(split):
    def run(_):
        return generate(split, PROMPT, max_tokens=30, logprobs=0).tokens

    alone = run(0)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(run, range(24))) == [alone] * 24


@pytest.mark.slow
def test_a_warm_engine_serves_any_sampling_and_compiles_nothing(whole, folder):
    settings = [
        {},
        {"top_k": 9, "seed": 2, "logprobs": 3},
        {"top_p": 0.8, "seed": 3, "frequency_penalty": 1.5},
    ]
    sizes = {"max_batch": 3, "batch_sizes": (), "context": 96, "page_size": 16, "prefill_chunk": 32}
    engine = Engine(load(folder, devices=4), **sizes, **XLA)
    engine.warm_up()
    with compilations() as compiled:
        first = engine.submit(PROMPT, max_tokens=20, raw=True).result()
        requests = [engine.submit(PROMPT, max_tokens=20, raw=True, **options) for options in settings]
        results = [request.result() for request in requests]
    assert not compiled and results[0].tokens == first.tokens and results[0].statistics.reused_tokens
    for ours, options in zip(results, settings, strict=True):
        assert ours.tokens == generate(whole, PROMPT, max_tokens=20, raw=True, **options, **XLA).tokens


@pytest.mark.slow
@pytest.mark.parametrize(
    ("guesser", "options"), [("lookup", XLA), ("whole", KERNEL), ("split", XLA)], ids=str
)
def test_speculation_keeps_the_text(whole, split, guesser, options):
    guessing = {
        "lookup": {"speculate": "lookup"},
        "whole": {"draft": whole, "guess_cost": 0},
        "split": {"draft": split, "guess_cost": 0},
    }
    ours = generate(split, PROMPT, max_tokens=30, tree_size=4, **guessing[guesser], **options)
    assert ours.tokens == generate(whole, PROMPT, max_tokens=30, **XLA).tokens
    assert guesser == "lookup" or ours.statistics.tokens_per_step > 2


def test_the_forward_pass_is_a_megakernel_as_it_is(whole, split):
    inputs = np.array([[5, 6]], np.int32), np.zeros(1, np.int32)
    logits, _ = jax.jit(megakernel(type(split).__call__))(split, *inputs, split.empty_cache(1, 16))
    np.testing.assert_allclose(
        logits, jax.jit(type(whole).__call__)(whole, *inputs, whole.empty_cache(1, 16))[0], atol=1e-4
    )


def test_a_draft_on_other_devices_is_refused(whole, split):
    with pytest.raises(ValueError, match="draft model is on 2 devices, and the model on 1"):
        generate(whole, PROMPT, draft=split)


@pytest.mark.slow
def test_a_chat_goes_on_from_its_cache(whole, split):
    ours, expected = (Chat(model, max_tokens=10, capacity=256, **XLA) for model in (split, whole))
    for message in (PROMPT, "And then?"):
        reply = ours.send(message)
        assert reply.text == expected.send(message).text
    assert reply.statistics.reused_tokens


@pytest.mark.slow
def test_prefill_sees_a_nan_that_only_the_second_device_stores(tmp_path):
    tensors = random_tensors(CONFIG | SIZES)
    tensors["model.layers.1.self_attn.v_proj.weight"][-1] = np.nan
    engine = Engine(load(write(tmp_path, tensors), devices=2), max_batch=1, **XLA)
    with pytest.raises(FloatingPointError, match="NaN or infinite"):
        engine.submit(PROMPT).result()
    assert engine.status().totals.steps == 0


def test_a_step_for_more_devices_than_there_are_is_one_shard_map():
    workload = Workload("large", abstract_model("llama-3.1-70b", devices=16, num_hidden_layers=2))
    (equation,) = jax.make_jaxpr(workload.step())(*workload.abstract_arguments()).eqns
    names = [inner.primitive.name for inner in equation.params["jaxpr"].eqns]
    assert (names.count("psum"), names.count("all_gather")) == (1 + 2 * 2, 1)
    with pytest.raises(ValueError, match="16 devices were asked for"):
        workload.random_arguments()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "step"),
    [
        (EXPERTS | {"quantize": "gptq-ordered+int4", "tie_word_embeddings": True}, {"tokens": 3}),
        (
            {"quantize": "lossless", "hidden_size": 256, "intermediate_size": 2048},
            {"batch": 2, "page_size": 16, "kv_cache_dtype": "int8"},
        ),
    ],
    ids=str,
)
def test_a_benchmark_passes_its_parity_check(changes, step):
    model = abstract_model(CONFIG | SIZES, devices=2, num_hidden_layers=1, **changes)
    result = measure(Workload("tiny", model, position=20, steps=2, **step), bandwidth=1e9, repeats=1)
    assert result.devices == 2
    assert all(timing.parity_error <= timing.parity_allowed < 0.05 for timing in result.timings.values())


@pytest.mark.slow
def test_smollm2_on_three_devices_writes_its_text_on_one():
    prompt = "Explain why the sky is blue, in simple words."
    expected = generate(load_or_skip(SMOLLM2, "float32"), prompt, max_tokens=48)
    ours = generate(load(SMOLLM2, "float32", devices=3), prompt, max_tokens=48)
    assert ours.text == expected.text and len(ours.tokens) > 20
