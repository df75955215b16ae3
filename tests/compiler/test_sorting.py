"""The plan of a long sort, in the interpreter, with tasks so small that short arrays take every path."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.interpreter import interpreted

from jax_mpk.compiler.ir import sorting

pytestmark = pytest.mark.host


def patterns(generator, size):
    ramp = np.arange(size)
    spread = generator.integers(-(2**31), 2**31, size)
    # One run that is sparse among dense ones leaves its blocks far from their places.
    sparse = np.where(ramp < size // 7, spread, spread % 100)
    extremes = generator.choice([-(2**31), 2**31 - 1], size)
    return np.stack([spread, ramp, -ramp, spread % 3, ramp * 0, ramp % 37, sparse, extremes]).astype(np.int32)


@pytest.mark.parametrize("seed", range(12))
def test_any_length_and_count(seed, monkeypatch):
    chooser = random.Random(seed)
    monkeypatch.setattr(sorting, "TASK_KEYS", chooser.choice([64, 96, 160]))
    monkeypatch.setattr(sorting, "_MAX_MERGED_RUNS", chooser.choice([3, 8]))
    monkeypatch.setattr(sorting, "_TASKS_AT_ONCE", chooser.choice([1, 1000]))
    size = chooser.choice([257, 512, 1001, 2999])
    counts = 3, chooser.randint(4, 20), chooser.randint(21, size), size
    x = patterns(np.random.default_rng(seed), size)
    order, tops = interpreted(lambda x: (jnp.argsort(x), [jax.lax.top_k(x, k)[1] for k in counts]))(x)
    np.testing.assert_array_equal(order, np.argsort(x, kind="stable"))
    for k, top in zip(counts, tops, strict=True):
        np.testing.assert_array_equal(top, np.argsort(~x, kind="stable")[:, :k])
