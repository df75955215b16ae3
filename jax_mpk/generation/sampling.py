"""Chooses the next token with pointwise work, reductions and histograms, all within the kernel.

Top-k and top-p each keep the logits at or above some threshold. It is found byte by byte in the logits' own
bits, which takes a batch a fraction of the time that sorting them would.
"""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .checks import is_number

NO_TOKEN = -1  # chosen when the logits have no finite maximum
_TINY = 1e-30  # stays clear of the subnormal numbers that XLA flushes to zero
MAX_LOGPROBS = 20
_MOST_PENALTY = 1e12  # a repetition penalty beyond this, or its inverse, could overflow a logit
_BINS = 256  # the values of a byte
_PIECE = 4096
_ROW_STRIDE = 0x9E3779B97F4A7C15  # between the seeds of a batch's rows


class Features(NamedTuple):
    """The parts of the sampler that a program holds. With none, it is greedy."""

    temperature: bool = False
    top_k: bool = False
    top_p: bool = False
    min_p: bool = False
    penalties: bool = False

    @staticmethod
    def union(several: Iterable[Features]) -> Features:
        return Features(*map(any, zip(*several, strict=True)))

    def covers(self, other: Features) -> bool:
        return Features.union([self, other]) == self


class Controls(NamedTuple):
    """The sampler's run-time arguments, for each row. A None leaves that work out of the program."""

    key: Any = None  # uint32[B, 2]
    inverse_temperature: Any = None  # [B, 1], as are the next three; 0 is greedy
    top_k: Any = None
    top_p: Any = None
    log_min_p: Any = None
    penalties: Any = None  # [B, 3]: for repetition, presence and frequency
    prompt_lengths: Any = None  # [B], where the model bans tokens
    banned: Any = None  # a mask over the logits, made afresh for each step


@dataclass(frozen=True)
class Sampling:
    """How to choose tokens. The temperature defaults to 0, greedy, or to 1 with top_k, top_p or min_p."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None

    def __post_init__(self) -> None:
        rules: list[tuple[str, Any, type, Any, str]] = [
            (
                "The temperature",
                self.temperature,
                Real,
                lambda x: 0 <= x < math.inf,
                "a finite number, 0 or more",
            ),
            ("top-k", self.top_k, Integral, lambda x: x >= 1, "a whole number, 1 or more"),
            ("top-p", self.top_p, Real, lambda x: 0 < x <= 1, "above 0 and at most 1"),
            ("The seed", self.seed, Integral, lambda x: 0 <= x < 2**64, "a whole number from 0 to 2**64 - 1"),
            ("min-p", self.min_p, Real, lambda x: 0 <= x <= 1, "from 0 to 1"),
            (
                "repetition-penalty",
                self.repetition_penalty,
                Real,
                lambda x: 0 < x < math.inf,
                "finite, above 0",
            ),
            ("presence-penalty", self.presence_penalty, Real, lambda x: -2 <= x <= 2, "from -2 to 2"),
            ("frequency-penalty", self.frequency_penalty, Real, lambda x: -2 <= x <= 2, "from -2 to 2"),
        ]
        for name, value, kind, holds, wanted in rules:
            if value is not None and not (is_number(kind, value) and holds(value)):
                raise ValueError(f"{name} must be {wanted}, not {value!r}.")

    @property
    def greedy(self) -> bool:
        if self.temperature is None:
            return self.top_k is None and self.top_p is None and self.min_p is None
        return self.temperature == 0

    @property
    def features(self) -> Features:
        penalties = self._penalties != (1, 0, 0)
        if self.greedy:
            return Features(penalties=penalties)
        return Features(
            True, self.top_k is not None, self.top_p not in (None, 1), bool(self.min_p), penalties
        )

    @property
    def _penalties(self) -> tuple[float, float, float]:
        repetition = min(max(self.repetition_penalty or 1, 1 / _MOST_PENALTY), _MOST_PENALTY)
        return repetition, self.presence_penalty or 0, self.frequency_penalty or 0

    def seeded(self) -> Sampling:
        """The same, with a new seed if it needs one and has none."""
        return self if self.greedy or self.seed is not None else replace(self, seed=secrets.randbits(64))

    def for_rows(self, rows: int) -> list[Sampling]:
        """For a batch whose rows draw independently. The first has this very seed, if there is one."""
        if (seed := self.seed) is None:
            return [self] * rows
        return [replace(self, seed=(int(seed) + row * _ROW_STRIDE) % 2**64) for row in range(rows)]

    def controls(self, rows: int = 1) -> Controls:
        """Without a seed, each call draws a new one."""
        return controls_of(self.seeded().for_rows(rows), self.features)


def controls_of(rows: Sequence[Sampling], features: Features) -> Controls:
    """A row that lacks one of the features gets a value that changes nothing."""

    def column(values: Iterable[float]) -> np.ndarray:
        return np.array(list(values), np.float32)[:, None]

    heats = (min(max(row.temperature or 1, _TINY), 1 / _TINY) for row in rows)
    every = Controls(
        np.array([divmod(int(row.seed or 0), 2**32) for row in rows], np.uint32),
        column(0 if row.greedy else 1 / heat for row, heat in zip(rows, heats, strict=True)),
        column(min(row.top_k or 2**24, 2**24) for row in rows),
        column(2 if row.top_p in (None, 1) else max(row.top_p or 1, _TINY) for row in rows),
        column(math.log(row.min_p) if row.min_p else -math.inf for row in rows),
        np.array([row._penalties for row in rows], np.float32),
    )
    wanted = (features.temperature, *features)
    return Controls(*(array if is_wanted else None for array, is_wanted in zip(every, wanted, strict=False)))


def counts_of(prompt: Sequence[int], generated: Sequence[int], vocabulary: int) -> np.ndarray:
    """For each token, twice the times that it was generated, plus one if the prompt has it."""
    counts = 2 * np.bincount(np.array(generated, np.int64), minlength=vocabulary).astype(np.int32)
    counts[np.array(prompt)] |= 1
    return counts


def counted(counts: jax.Array, seats: jax.Array, chosen: jax.Array) -> jax.Array:
    """Each seat's counts [seats, V], with the tokens that their rows have chosen."""
    return counts.at[seats, jnp.maximum(chosen, 0)].add(2)


def choose(logits: jax.Array, controls: Controls, counter: ArrayLike, counts: Any = None) -> jax.Array:
    """A token for each row of logits [B, V]. Each value of a row's counter gives independent draws."""
    best = jax.lax.argmax(scores_of(logits, controls, counter, counts), 1, jnp.int32)
    peak = _penalised(logits, controls, counts).max(-1)
    return jnp.where(jnp.abs(peak.astype(jnp.float32)) < jnp.inf, best, NO_TOKEN)


def scores_of(logits: jax.Array, controls: Controls, counter: ArrayLike, counts: Any = None) -> jax.Array:
    """What choose takes the highest of."""
    penalised = _penalised(logits, controls, counts)
    if controls.key is None:
        return penalised

    def noise(key: jax.Array, counter: jax.Array) -> jax.Array:
        folded = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), counter)
        return jax.random.gumbel(folded, logits.shape[1:], jnp.float32)

    scaled = _scale(penalised, controls)
    scores = scaled + jax.vmap(noise)(controls.key, jnp.broadcast_to(counter, len(controls.key)))
    if any(control is not None for control in (controls.top_k, controls.top_p, controls.log_min_p)):
        scores = jnp.where(_kept(penalised.astype(logits.dtype), scaled, controls), scores, -jnp.inf)
    return jnp.where(controls.inverse_temperature == 0, penalised, scores)


def candidates(logits: jax.Array, controls: Controls) -> jax.Array:
    """Which tokens choose could pick, without penalties. Tokens that tie with the last one kept are kept."""
    if controls.key is None:
        return logits == logits.max(-1, keepdims=True)
    return _kept(logits, _scale(logits, controls), controls)


def _penalised(logits: jax.Array, controls: Controls, counts: Any) -> jax.Array:
    if controls.penalties is None or counts is None:
        return logits
    wide, times = logits.astype(jnp.float32), counts >> 1
    repetition, presence, frequency = jnp.split(controls.penalties, 3, 1)
    wide = jnp.where(counts > 0, wide * jnp.where(wide < 0, repetition, 1 / repetition), wide)
    return wide - jnp.where(times > 0, presence + frequency * times, 0)


def _scale(logits: jax.Array, controls: Controls) -> jax.Array:
    peak = logits.max(-1, keepdims=True).astype(jnp.float32)
    return (logits.astype(jnp.float32) - peak) * controls.inverse_temperature


def _kept(logits: jax.Array, scaled: jax.Array, controls: Controls) -> jax.Array:
    ranks, bits = _sortable(logits), 8 * logits.dtype.itemsize
    kept = jnp.ones(logits.shape, bool)
    if controls.top_k is not None:
        kept = ranks >= _threshold(ranks, bits, jnp.int32(1), controls.top_k, relative=False)
    if controls.top_p is not None:
        mass = jnp.where(kept, jnp.exp(scaled), 0)
        kept &= ranks >= _threshold(ranks, bits, mass, controls.top_p, relative=True)
    return kept if controls.log_min_p is None else kept & (scaled >= controls.log_min_p)


def _sortable(logits: jax.Array) -> jax.Array:
    """Unsigned integers in the same order as the floats."""
    bits = 8 * logits.dtype.itemsize
    raw = jax.lax.bitcast_convert_type(logits, f"uint{bits}").astype(jnp.uint32)
    sign = np.uint32(1 << (bits - 1))
    return jnp.where(raw > sign, raw ^ np.uint32((1 << bits) - 1), raw | sign)  # -0 ties with +0


def _threshold(ranks: jax.Array, bits: int, weights: jax.Array, goal: ArrayLike, relative: bool) -> jax.Array:
    """The highest rank [B, 1] at or above which the weights reach goal, or that share of their total."""
    found, above = jnp.zeros((len(ranks), 1), jnp.uint32), jnp.zeros((), weights.dtype)
    bins = jnp.arange(_BINS, dtype=jnp.uint32)
    for shift in reversed(range(0, bits, 8)):
        # A rank whose higher bytes are not those found falls outside the bins.
        totals = _histogram(jnp.minimum((ranks >> shift) - (found >> shift), _BINS), weights)
        if relative:
            goal, relative = goal * totals.sum(-1, keepdims=True), False
        byte = jnp.zeros_like(found)
        for stride in (16, 1):
            trials = byte + stride * bins[:16]
            reached = above + jnp.where(bins >= trials[..., None], totals[:, None], 0).sum(-1)
            byte = jnp.where(reached >= goal, trials, byte).max(-1, keepdims=True)
        found += byte << shift
        above += jnp.where(bins > byte, totals, 0).sum(-1, keepdims=True)
    return found


def _histogram(digits: jax.Array, weights: jax.Array) -> jax.Array:
    """The weights [B, V] summed by digit. A row is summed in pieces, so that fewer terms meet at once."""
    rows, size = digits.shape
    piece = min(size, _PIECE)

    def in_pieces(x: jax.Array) -> jax.Array:
        return jnp.pad(x, ((0, 0), (0, -size % piece))).reshape(rows, -1, piece)

    by_digit = jax.vmap(jax.vmap(partial(jax.ops.segment_sum, num_segments=_BINS)))
    return by_digit(
        in_pieces(jnp.broadcast_to(weights, digits.shape)), in_pieces(digits.astype(jnp.int32))
    ).sum(1)
