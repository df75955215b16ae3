"""The example's model learns, from samples that are its own, on programs that were compiled once."""

import runpy
from pathlib import Path

import jax
import numpy as np
from texts import compilations


def test_the_reward_rises_with_true_logprobs_and_no_compiling():
    steps = runpy.run_path(str(Path(__file__).parents[2] / "examples/grpo.py"))["training"]()
    with jax.default_matmul_precision("highest"):
        with compilations() as at_first:
            first = next(steps)
        with compilations() as later:
            rewards, gaps = np.transpose([first, *steps])
    assert at_first and not later
    assert rewards[:5].mean() < 0.2 and rewards[-5:].mean() > 0.6
    assert gaps.max() < 1e-4
