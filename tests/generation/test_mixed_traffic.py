"""Among any neighbours, and through cancels and restarts, a request gets what it gets alone."""

import random

import numpy as np
import pytest
from own_steps import CONTEXT, attention
from texts import HYBRIDS, restless, small_model
from tiny_checkpoints import END, byte_tokenizer

from jax_mpk import Engine, StepModel
from jax_mpk.models import Tokenizer

pytestmark = pytest.mark.slow

SIZES = {"engine": "xla", "context": 56, "page_size": 4, "prefill_chunk": 32}
LOOKUP = {"speculate": "lookup", "guess_cost": 2, "tree_size": 4}


def model_of(family):
    if family == "step":
        return StepModel(*attention(), context=CONTEXT, tokenizer=byte_tokenizer(), stop_tokens=[END])
    model = small_model(family, **HYBRIDS.get(family, {}))
    model.tokenizer, model.stop_tokens = Tokenizer(byte_tokenizer()), (END,)
    return model


def drawn_request(draw, earlier):
    prompt = (draw.choice(earlier)[0] if earlier and draw.random() < 0.5 else [])[: draw.choice([3, 30])]
    prompt = [*prompt, *draw.choices(range(4), k=draw.choice([0, 1, 6, 20]))] or [1]
    options = {"max_tokens": draw.choice([1, 5, 40]), "seed": draw.randrange(99), "logprobs": 0}
    for more in (
        {"structured_outputs": {"regex": "(ab|ba|c){2,9}d"}},
        {"logit_bias": {END: 4, 64: 3}},
        {"min_tokens": min(3, options["max_tokens"])},
        {"temperature": 0.8, "top_k": 9},
        {"frequency_penalty": 0.5},
        {"prompt_logprobs": 1},
        {"prompt_logprobs": 0, "max_tokens": 0, "min_tokens": 0},
    ):
        options |= more if draw.random() < 0.2 else {}
    return prompt, options


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("step", {}),
        ("step", LOOKUP),
        ("gemma-3-1b", {"cache_tokens": 100, "step_tokens": 8}),
        ("llama-3.2-1b", {"cache_tokens": 100} | LOOKUP),
        ("lfm2-1.2b", LOOKUP),
    ],
)
def test_a_request_gets_what_it_gets_alone(family, options, monkeypatch):
    restless(monkeypatch)
    model, draw, asked, requests = model_of(family), random.Random(0), [], []
    engine = Engine(model, max_batch=4, batch_sizes=[2], **SIZES | options)
    alone = Engine(model, max_batch=1, **SIZES)
    for each in (engine, alone):
        each.warm_up()
    for _ in range(300):
        asked.append(drawn_request(draw, asked[-5:]))
        requests.append(engine.submit(asked[-1][0], **asked[-1][1]))
        for _ in range(draw.choice([0, 0, 3, 20])):
            engine.step()
        if draw.random() < 0.1:
            draw.choice(requests[-4:]).cancel()
        if draw.random() < 0.03:
            engine.release()
    for (prompt, own), request in zip(asked, requests, strict=True):
        alone.release()
        found, expected = request.result(), alone.submit(prompt, **own).result()
        if found.finish == "cancelled":
            assert found.tokens == expected.tokens[: len(found.tokens)]
            continue
        assert found == expected
        ours, theirs = (
            [each.logprob for each in (*one.logprobs, *(one.prompt_logprobs or [0])[1:])]
            for one in (found, expected)
        )
        np.testing.assert_allclose(ours, theirs, atol=2e-4)
    while engine.step():
        pass
    assert engine.status()[:2] == (0, 0) and not engine.status().pages_held and not engine.status().failures
