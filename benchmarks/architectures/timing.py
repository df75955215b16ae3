"""An architecture as a step for the runner."""

from typing import Any
from unittest.mock import patch

import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.runner import Case
from jax_mpk.compiler import ops
from jax_mpk.compiler.ops import attention, recurrence
from jax_mpk.runtime import plans

from .architecture import Architecture

STEPS = 32
SAMPLED_LOGITS = 1024  # of each row
MOST_ERROR_WITH_EXPERTS = 0.15  # since a rounding may change a token's experts


def match_products_only() -> None:
    """For the rest of this process, attention and recurrent state take the general path."""
    kept = tuple(each for each in ops.matchers() if each not in (attention.MATCHER, recurrence.MATCHER))
    patch.object(ops, "matchers", lambda: kept).start()
    patch.object(plans, "_COMPILER", f"{plans._COMPILER} for products only").start()  # keys the cached plans


def case_of(model: Architecture, products_only: bool = False) -> Case:
    """Both engines get the same tokens, whatever they choose, and new ones in each step."""
    if products_only:
        match_products_only()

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
