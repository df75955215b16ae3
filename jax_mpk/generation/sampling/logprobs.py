"""Log-probabilities, which the kernel that samples works out too."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

MAX_LOGPROBS = 20
_ROWS, _GROUP = 64, 64


Top = list[tuple[int, float]]  # the likeliest tokens at a position, best first


class Logprob(NamedTuple):
    """A token's log-probability under the model, by default before any ban, penalty or temperature."""

    token: int
    logprob: float
    top: Top


class LogprobColumns(NamedTuple):
    """For a run of tokens. A rollout's many `Logprob`s would set off a full garbage collection."""

    values: list[float]
    tops: list[Top]  # or none at all

    def at(self, index: int, token: int) -> Logprob:
        return Logprob(token, self.values[index], self.tops[index] if self.tops else [])

    def listed(self, tokens: Sequence[int]) -> list[Logprob]:
        return [self.at(index, token) for index, token in enumerate(tokens)]

    def take(self, source: LogprobColumns, index: int) -> None:
        self.values.append(source.values[index])
        if source.tops:
            self.tops.append(source.tops[index])


class LogprobArrays(NamedTuple):
    """For a step's rows, or with a leading axis for a chunk's steps."""

    chosen: Any  # [B]
    top_tokens: Any = None  # [B, MAX_LOGPROBS]
    top: Any = None

    def columns(self, index: Any, count: int) -> LogprobColumns:
        """At an index into a chunk on the host, with so many of the likeliest tokens."""
        tops: list[Top] = []
        if count:
            ids, values = (array[index][:, :count].tolist() for array in (self.top_tokens, self.top))
            tops = [list(zip(*step, strict=True)) for step in zip(ids, values, strict=True)]
        return LogprobColumns(self.chosen[index].tolist(), tops)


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
    """Under XLA, a few rows at a time, since each takes some float32 copies of its logits."""

    def rate(block: tuple[jax.Array, jax.Array]) -> LogprobArrays:
        wide, chosen = block[0].astype(jnp.float32), block[1]
        total, (best, tokens) = jax.nn.logsumexp(wide, -1, keepdims=True), _likeliest(wide)
        own = jnp.take_along_axis(wide, chosen[:, None], 1, mode="clip")
        return LogprobArrays((own - total)[:, 0], tokens, best - total)

    rows = math.gcd(len(logits), _ROWS)
    rated = jax.lax.map(rate, (logits.reshape(-1, rows, logits.shape[1]), following.reshape(-1, rows)))
    return LogprobArrays(*(array.reshape(-1, *array.shape[2:]) for array in rated))


def _likeliest(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """XLA may sort a whole row for `top_k`. The likeliest lie in the groups with the highest peaks."""
    rows, size = logits.shape
    groups = jnp.pad(logits, ((0, 0), (0, -size % _GROUP)), constant_values=-jnp.inf).reshape(
        rows, -1, _GROUP
    )
    kept = jnp.sort(jax.lax.top_k(groups.max(-1), min(MAX_LOGPROBS, groups.shape[1]))[1])  # for ties
    best, places = jax.lax.top_k(
        jnp.take_along_axis(groups, kept[..., None], 1).reshape(rows, -1), min(MAX_LOGPROBS, size)
    )
    return best, jnp.take_along_axis(kept, places // _GROUP, 1) * _GROUP + places % _GROUP
