"""A prompt's logprobs are those of one pass over it, however the engine cuts, packs and caches it."""

import numpy as np
import pytest
from scipy.special import log_softmax
from support.tiers import slow
from texts import BORROWERS, HYBRIDS, assert_greedy, logits_before, small_model

from jax_mpk import Engine, generate
from jax_mpk.generation.sampling.logprobs import prompt_logprobs

TEXT = np.random.default_rng(0).integers(0, 256, 120).tolist()
SIZES = {"max_batch": 4, "batch_sizes": [], "context": 120, "page_size": 8, "prefill_chunk": 32}


def assert_scored(model, prompt, completion, top):
    first, *others = completion.prompt_logprobs
    assert first is None and [each.token for each in others] == prompt[1:]
    for found, row in zip(others, log_softmax(logits_before(model, prompt[:1], prompt[1:]), -1), strict=True):
        np.testing.assert_allclose(found.logprob, row[found.token], atol=1e-4)
        np.testing.assert_allclose([value for _, value in found.top], np.sort(row)[::-1][:top], atol=1e-4)
        np.testing.assert_allclose(
            [row[token] for token, _ in found.top], np.sort(row)[::-1][:top], atol=1e-4
        )


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("gemma-3-1b", {}, {}),
        slow("gpt2", {}, {"step_tokens": 16}),
        slow("gemma-4-e4b", BORROWERS, {}),
        slow("qwen3.5-27b", HYBRIDS["qwen3.5-27b"], {"prefill_chunk": 128}),
        slow("nemotron-3-nano", HYBRIDS["nemotron-3-nano"], {}),
        slow("llama-3.2-1b", {"num_attention_heads": 4, "devices": 2}, {}),
        slow("llama-3.2-1b", {}, {"draft": True, "guess_cost": 0}),
    ],
)
def test_prompts_are_scored_among_others(family, changes, options):
    model = small_model(family, **changes)
    options = options | {"draft": model} if "draft" in options else options
    engine = Engine(model, engine="xla", **SIZES | options)
    engine.submit(TEXT[:50], max_tokens=1).result()  # which the prefix cache now holds
    asked = [(70, 2, 5), (3, 0, 0), (60, None, 9), (120, 20, 0), (1, 1, 0), (1, 1, 2), (9, 1, 3), (2, 0, 1)]
    requests = [engine.submit(TEXT[:size], prompt_logprobs=top, max_tokens=new) for size, top, new in asked]
    for _ in range(3):
        engine.step()
    engine.release()
    for (size, top, new), request in zip(asked, requests, strict=True):
        completion = request.result()
        assert (len(completion.tokens), completion.finish) == (new, "length")
        if new:
            assert_greedy(model, TEXT[:size], completion.tokens)
        if top is None:
            assert completion.prompt_logprobs is None
        else:
            assert_scored(model, TEXT[:size], completion, top)
    assert not engine.status().pages_held


@pytest.mark.slow
def test_generate_scores_without_decoding():
    model, prompts = small_model("llama-3.2-1b"), [TEXT[:40], TEXT[50:55]]
    for prompt, completion in zip(
        prompts, generate(model, prompts, max_tokens=0, prompt_logprobs=1), strict=True
    ):
        assert_scored(model, prompt, completion, 1)
        assert not completion.statistics.steps


@pytest.mark.parametrize("vocabulary", [7, 100, 5003])
def test_the_likeliest_tokens_are_found_without_sorting_all(vocabulary):
    logits = np.random.default_rng(0).normal(size=(6, vocabulary)).round(1).astype(np.float32)  # with ties
    rated, order = prompt_logprobs(logits, np.arange(6)), np.argsort(-logits, stable=True)[:, :20]
    assert (np.asarray(rated.top_tokens) == order).all()
    np.testing.assert_allclose(rated.top, np.take_along_axis(log_softmax(logits, -1), order, 1), atol=1e-5)
