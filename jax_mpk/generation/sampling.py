"""Chooses the next token with nothing but pointwise work and reductions, so that it fits in the kernel.

Top-k and top-p each keep the logits at or above some threshold. Sorting a vocabulary to find it would
cost more than a small model's layers, so it is found digit by digit in the logits' own bits.
"""

from __future__ import annotations

import math
import secrets
from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

NO_TOKEN = -1  # chosen when the logits have no finite maximum
_DIGIT_BITS = 6  # at most: up to 64 results a row, a reduction costs less than one more round would
_TINY = 1e-30  # stays clear of the subnormal numbers that XLA flushes to zero


class Controls(NamedTuple):
    """The sampler's run-time arguments. A None leaves that work out of the program; all None is greedy."""

    key: ArrayLike | None = None  # uint32[2]
    inverse_temperature: ArrayLike | None = None
    top_k: ArrayLike | None = None
    top_p: ArrayLike | None = None


@dataclass(frozen=True)
class Sampling:
    """How to choose tokens. The temperature defaults to 0, greedy, or to 1 if top_k or top_p is given."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        heat, top_k, top_p, seed = self.temperature, self.top_k, self.top_p, self.seed
        if heat is not None and not (_is(Real, heat) and 0 <= heat < math.inf):
            raise ValueError(f"The temperature must be a finite number, 0 or more, not {heat!r}.")
        if top_k is not None and not (_is(Integral, top_k) and top_k >= 1):
            raise ValueError(f"top-k must be a whole number, 1 or more, not {top_k!r}.")
        if top_p is not None and not (_is(Real, top_p) and 0 < top_p <= 1):
            raise ValueError(f"top-p must be above 0 and at most 1, not {top_p!r}.")
        if seed is not None and not (_is(Integral, seed) and 0 <= seed < 2**64):
            raise ValueError(f"The seed must be a whole number from 0 to 2**64 - 1, not {seed!r}.")

    @property
    def greedy(self) -> bool:
        if self.temperature is None:
            return self.top_k is None and self.top_p is None
        return self.temperature == 0

    def controls(self) -> Controls:
        """Without a seed, each call draws a new one."""
        if self.greedy:
            return Controls()
        seed = secrets.randbits(64) if self.seed is None else int(self.seed)
        return Controls(
            np.array(divmod(seed, 2**32), np.uint32),
            np.float32(1 / min(max(self.temperature or 1, _TINY), 1 / _TINY)),
            None if self.top_k is None else np.float32(min(self.top_k, 2**24)),
            None if self.top_p in (None, 1) else np.float32(max(self.top_p or 1, _TINY)),
        )


def _is(kind: type, value: object) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def choose(logits: jax.Array, controls: Controls, counter: ArrayLike) -> jax.Array:
    """A token for each row of logits [B, V]. Each value of counter gives independent draws."""
    best = jax.lax.argmax(scores_of(logits, controls, counter), 1, jnp.int32)
    return jnp.where(jnp.abs(logits.max(-1).astype(jnp.float32)) < jnp.inf, best, NO_TOKEN)


def scores_of(logits: jax.Array, controls: Controls, counter: ArrayLike) -> jax.Array:
    """What choose takes the highest of."""
    if controls.key is None:
        return logits
    key = jax.random.wrap_key_data(jnp.asarray(controls.key), impl="threefry2x32")
    scaled = _scale(logits, logits.max(-1).astype(jnp.float32), controls)
    scores = scaled + jax.random.gumbel(jax.random.fold_in(key, counter), logits.shape, jnp.float32)
    if controls.top_k is None and controls.top_p is None:
        return scores
    return jnp.where(_kept(logits, scaled, controls), scores, -jnp.inf)


def candidates(logits: jax.Array, controls: Controls) -> jax.Array:
    """Which tokens choose could pick. Tokens that tie with the last one kept are all kept."""
    peak = logits.max(-1)
    if controls.key is None:
        return logits == peak[:, None]
    return _kept(logits, _scale(logits, peak.astype(jnp.float32), controls), controls)


def _scale(logits: jax.Array, peak: jax.Array, controls: Controls) -> jax.Array:
    assert controls.inverse_temperature is not None
    return (logits.astype(jnp.float32) - peak[:, None]) * controls.inverse_temperature


def _kept(logits: jax.Array, scaled: jax.Array, controls: Controls) -> jax.Array:
    ranks, bits = _sortable(logits), 8 * logits.dtype.itemsize
    kept = jnp.ones(logits.shape, bool)
    if controls.top_k is not None:
        kept = ranks >= _threshold(ranks, bits, jnp.float32(1), controls.top_k, relative=False)
    if controls.top_p is not None:
        mass = jnp.where(kept, jnp.exp(scaled), 0)[:, None]
        kept &= ranks >= _threshold(ranks, bits, mass, controls.top_p, relative=True)
    return kept


def _sortable(logits: jax.Array) -> jax.Array:
    """Unsigned integers in the same order as the floats."""
    bits = 8 * logits.dtype.itemsize
    raw = jax.lax.bitcast_convert_type(logits, f"uint{bits}").astype(jnp.uint32)
    sign = np.uint32(1 << (bits - 1))
    return jnp.where(raw > sign, raw ^ np.uint32((1 << bits) - 1), raw | sign)  # -0 ties with +0


def _threshold(ranks: jax.Array, bits: int, weights: jax.Array, goal: ArrayLike, relative: bool) -> jax.Array:
    """The highest rank [B, 1] at or above which the weights reach goal, or that share of their total."""
    found = jnp.zeros((len(ranks), 1), jnp.uint32)
    for digit in reversed(np.array_split(np.arange(bits), math.ceil(bits / _DIGIT_BITS))):
        trials = found + (np.arange(1 << len(digit), dtype=np.uint32) << int(digit[0]))
        reached = jnp.where(ranks[:, None] >= trials[:, :, None], weights, 0).sum(-1)
        if relative:  # the first trial of the first round admits every token, so the total comes free
            goal, relative = goal * reached[:, :1], False
        found = jnp.where(reached >= goal, trials, found).max(-1, keepdims=True)
    return found
