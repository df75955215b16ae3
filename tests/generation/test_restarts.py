"""Through releases, device faults and new weights, every request ends, with the text that it has alone."""

import random

import numpy as np
import pytest
from flax import nnx
from support.tiers import slow
from texts import HYBRIDS, small_model

from jax_mpk import Engine
from jax_mpk.generation.runner.runner import Runner
from jax_mpk.models import with_random_weights

TEXT = np.random.default_rng(0).integers(0, 256, 60).tolist()
SIZES = {"batch_sizes": [], "context": 96, "page_size": 8, "cache_tokens": 160, "prefill_chunk": 32}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [6.0] * 16}
LONG = {"partial_rotary_factor": 1.0, "original_max_position_embeddings": 32, "rope_scaling": LONGROPE}
DYNAMIC = {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 32}
KINDS = {
    "longrope": ("phi-4-mini", LONG | {"sliding_window": None}),
    "dynamic rope": ("llama-3.2-1b", DYNAMIC),
    "plain": ("llama-3.2-1b", {}),
    "windows": ("gemma-3-1b", {}),
    "longrope in a window": ("phi-4-mini", LONG),
    "recurrent": ("lfm2-1.2b", HYBRIDS["lfm2-1.2b"]),
}


class DeviceFault(Exception):
    pass


@pytest.fixture
def faults(monkeypatch):
    """A list of counts. At each count of calls to the device or waits for it, that one fails."""
    due = []

    def failing(method):
        def run(*arguments):
            if due:
                due[0] -= 1
                if due[0] <= 0:
                    due.pop(0)
                    raise DeviceFault
            return method(*arguments)

        return run

    for name in ("_check", "_chunk", "_prefill", "_copy"):
        monkeypatch.setattr(Runner, name, failing(getattr(Runner, name)))
    return due


@pytest.mark.parametrize(
    ("kind", "guesser"),
    [
        ("longrope", None),
        *(slow(kind, None) for kind in list(KINDS)[1:]),
        *(slow(kind, guesser) for kind in ("longrope", "windows") for guesser in ("lookup", "draft")),
    ],
)
def test_every_request_ends_with_its_own_text(kind, guesser, faults):
    family, changes = KINDS[kind]
    model, draw = small_model(family, **changes), random.Random(0)
    twins = [with_random_weights(nnx.clone(model), seed) for seed in (0, 1)]
    options = SIZES | {"engine": "xla", "max_batch": 3}
    alone = [Engine(twin, **options) for twin in twins]
    guessing = {"lookup": {"speculate": "lookup"}, "draft": {"draft": model}}.get(guesser)
    engine = Engine(model, **options, **guessing | {"guess_cost": 1.5} if guessing else {})
    requests, twin = [], 0
    for _ in range(40):
        if draw.random() < 0.2 or not requests:
            nnx.update(model, nnx.state(twins[twin := 1 - twin]))
        prompt = TEXT[: draw.choice([0, 20, 40])] + draw.choices(range(256), k=draw.randint(1, 10))
        requests.append((engine.submit(prompt, max_tokens=draw.choice([3, 30]), stop_tokens=()), twin))
        faults += [draw.randint(1, 12)] * (draw.random() < 0.2)
        for _ in range(draw.randrange(16)):
            engine.step()
        if draw.random() < 0.4:
            engine.release()
    while engine.step():
        pass
    faults.clear()
    assert engine.status()[:2] == (0, 0) and engine.status().pages_held == 0
    failed = 0
    for request, twin in requests:
        assert request.is_done
        expected = alone[twin].submit(request.prompt, max_tokens=request.max_tokens, stop_tokens=()).result()
        try:
            assert request.result().tokens == expected.tokens
        except DeviceFault:
            failed += 1
            assert request.tokens == expected.tokens[: len(request.tokens)]
    assert 0 < failed < len(requests) / 2


def test_a_fault_that_a_release_finds_fails_the_requests_on_the_device(faults):
    family, changes = KINDS["longrope"]
    engine = Engine(small_model(family, **changes), engine="xla", max_batch=3, **SIZES)
    requests = [engine.submit([row], max_tokens=9, stop_tokens=()) for row in range(4)]
    engine.step()
    faults.append(1)
    engine.release()
    for request in requests[:3]:
        with pytest.raises(DeviceFault):
            request.result()
    assert len(requests[3].result().tokens) == 9
