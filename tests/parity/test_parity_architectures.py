"""Recent architectures, over enough steps for ring buffers to wrap and for recurrent states to forget."""

import json
from functools import partial

import numpy as np
import pytest
from support.comparison import in_float32
from support.decoding import check_decoding, tokens_at
from support.engines import compiled
from support.plans import card
from support.tiers import slow

from benchmarks.architectures import ARCHITECTURES
from benchmarks.architectures.__main__ import main
from benchmarks.architectures.architecture import drawn
from benchmarks.architectures.mamba2 import chunked_scan
from benchmarks.decoder import host_draws

STEPS = 24
# Where a rounding may change a token's experts, only float32 can be judged.
DENSE = [name for name, model in ARCHITECTURES.items() if not hasattr(model, "experts")]
VARIANTS = {"gemma4-31b", "deepseek-expanded", "deepseek-per-head", "gemma-lora-in-place"}
CASES = [(name, 1, "float32", "host") for name in ARCHITECTURES if name not in VARIANTS]
CASES += [slow(name, 1, "float32", "host") for name in sorted(VARIANTS)]
CASES += [slow(name, 3, "float32", "card") for name in ARCHITECTURES]
CASES += [slow(name, 1, "bfloat16", "card") for name in DENSE]


@pytest.mark.parametrize(("name", "batch", "dtype", "plan"), CASES)
def test_many_steps_give_xlas_results(name, batch, dtype, plan):
    model = ARCHITECTURES[name].tiny().replace(batch=batch)
    arrays = drawn((model.weights(), model.state()), host_draws())
    weights, state = in_float32(arrays) if dtype == "float32" else arrays
    tokens = [tokens_at(step, batch, model.vocabulary - 1)[:, None] + 1 for step in range(STEPS)]
    engine = partial(compiled, donate=1, target=card() if plan == "card" else None)
    check_decoding(engine, lambda weights: (model.step, weights), weights, state, tokens)


@pytest.mark.host
def test_the_chunked_scan_is_the_recurrence():
    random = np.random.default_rng(0)
    x, b, c = (random.normal(size=(1, 7, 2, size)) for size in (3, 5, 5))
    dt, rate, state = random.random((1, 7, 2)), -random.random(2), random.normal(size=(1, 2, 3, 5))
    y, last = chunked_scan(x, dt, rate, b, c, state, chunk=4)
    for t in range(7):
        added = np.einsum("bh,bhp,bhn->bhpn", dt[:, t], x[:, t], b[:, t])
        state = np.exp(dt[:, t] * rate)[..., None, None] * state + added
        np.testing.assert_allclose(y[:, t], np.einsum("bhpn,bhn->bhp", state, c[:, t]), atol=1e-2)
    np.testing.assert_allclose(last, state, atol=1e-2)


@pytest.mark.slow
def test_the_benchmark_checks_and_times_its_rows(capsys):
    main(["t5:20", "llama4::2", "--tiny", "--layers", "1", "--jobs", "2"])
    llama, t5 = sorted(map(json.loads, capsys.readouterr().out.splitlines()), key=lambda line: line["name"])
    assert (t5["name"], t5["layers"], t5["position"], t5["batch"], llama["batch"]) == ("t5", 1, 20, 1, 2)
    assert t5["agrees"] and llama["agrees"] and t5["allowed"] < llama["allowed"]
    assert t5["speedup"] == pytest.approx(t5["xla_us"] / t5["mpk_us"], rel=0.02, abs=0.01)
