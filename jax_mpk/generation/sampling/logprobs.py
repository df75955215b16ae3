"""Log-probabilities, which the kernel that samples works out too."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

MAX_LOGPROBS = 20
_ROWS = 64


class Logprob(NamedTuple):
    """A token's log-probability under the model, by default before any ban, penalty or temperature."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens there, best first


class LogprobArrays(NamedTuple):
    """For a step's rows, or with a leading axis for a chunk's steps."""

    chosen: Any  # [B]
    top_tokens: Any = None  # [B, MAX_LOGPROBS]
    top: Any = None

    def listed(self, index: Any, tokens: list[int], count: int) -> list[Logprob]:
        """For the tokens at an index into a chunk on the host, each with so many of the likeliest."""
        tops: list[list[tuple[int, float]]] = [[] for _ in tokens]
        if count:
            ids, values = (array[index][:, :count].tolist() for array in (self.top_tokens, self.top))
            tops = [list(zip(*step, strict=True)) for step in zip(ids, values, strict=True)]
        return list(map(Logprob, tokens, self.chosen[index].tolist(), tops))


def logprobs_of(logits: jax.Array, chosen: jax.Array, with_top: bool) -> LogprobArrays:
    """For logits [B, V]."""
    wide = logits.astype(jnp.float32)
    peak = wide.max(-1, keepdims=True)
    total = peak + jnp.log(jnp.exp(wide - peak).sum(-1, keepdims=True))
    own = (jnp.take_along_axis(wide, chosen[:, None], 1, mode="clip") - total)[:, 0]
    if not with_top:
        return LogprobArrays(own)
    best, tokens = jax.lax.top_k(logits, min(MAX_LOGPROBS, logits.shape[-1]))
    return LogprobArrays(own, tokens, best.astype(jnp.float32) - total)


def prompt_logprobs(logits: jax.Array, following: jax.Array) -> LogprobArrays:
    """A few rows at a time, since finding the likeliest tokens takes several copies of their logits."""
    rows = math.gcd(len(logits), _ROWS)
    blocks = logits.reshape(-1, rows, logits.shape[1]), following.reshape(-1, rows)
    rated = jax.lax.map(lambda block: logprobs_of(block[0], block[1], with_top=True), blocks)
    return LogprobArrays(*(array.reshape(-1, *array.shape[2:]) for array in rated))
