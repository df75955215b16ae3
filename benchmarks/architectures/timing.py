"""An architecture as a step for the runner."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.runner import Case

from .architecture import Architecture

STEPS = 32
SAMPLED_LOGITS = 1024  # of each row
MOST_ERROR_WITH_EXPERTS = 0.15  # since a rounding may change a token's experts


def case_of(model: Architecture) -> Case:
    """Both engines get the same tokens, whatever they choose, and new ones in each step."""

    def advance(weights: Any, state: Any, number: Array) -> Any:
        tokens = (7919 * number + 101 * jnp.arange(model.batch)[:, None]) % (model.vocabulary - 1) + 1
        logits, state = model.step(weights, state, tokens)
        return state, number + 1, logits[:, 0, :SAMPLED_LOGITS], logits[:, 0].argmax(-1)

    return Case(
        advance,
        (model.weights(), model.state(), np.int32(0)),
        donate_argnums=(1, 2),
        steps=STEPS,
        least_allowed=MOST_ERROR_WITH_EXPERTS if hasattr(model, "experts") else 0,
        facts={"layers": model.layers, "batch": model.batch, "position": model.position},
    )
