"""How a request samples, and those options as the arrays that a kernel takes."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from ..checks import is_number

CONTROL_WORDS = 9
_TINY = 1e-30  # stays clear of the subnormal numbers that XLA flushes to zero
_MOST_PENALTY = 1e12  # a repetition penalty beyond this, or its inverse, could overflow a logit
_ROW_STRIDE = 0x9E3779B97F4A7C15  # between the seeds of a batch's rows


class Features(NamedTuple):
    """The parts of the sampler that a program holds. With none, it is greedy."""

    temperature: bool = False
    top_k: bool = False
    top_p: bool = False
    min_p: bool = False
    penalties: bool = False
    logprobs: bool = False  # of the chosen token
    top_logprobs: bool = False

    @staticmethod
    def union(several: Iterable[Features]) -> Features:
        return Features(*map(any, zip(*set(several), strict=True)))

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
    counts: Any = None  # [request slots, V], for the penalties
    request_slots: Any = None  # [B]: each row's place in those
    allowed: Any = None  # uint32[B, words], from the host: a bit for each token that a grammar allows
    biases: Any = None  # [request slots, V]
    bias_rows: Any = None  # [B]: each row's place in those

    @staticmethod
    def of(words: Any, features: Features) -> Controls:
        """From each row's `Sampling.words`, on the host or on the device."""
        numbers = words.view(np.float32)
        every = words[:, :2].view(np.uint32), *(numbers[:, at : at + 1] for at in range(2, 6)), numbers[:, 6:]
        wanted = features.temperature, *features
        return Controls(
            *(array if is_wanted else None for array, is_wanted in zip(every, wanted, strict=False))
        )


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen.

    temperature: 0 is greedy. The default is 0, or 1 if top_k, top_p or min_p is given.
    top_k: samples from the k likeliest tokens.
    top_p: samples from the fewest likeliest tokens that hold this share of the probability.
    seed: makes sampling repeatable.
    min_p: samples from the tokens that are at least this share as likely as the likeliest.
    repetition_penalty: divides a positive logit, and multiplies a negative one, of any token so far.
    presence_penalty: is taken from the logit of each token that has been generated.
    frequency_penalty: is taken from it once for each time.
    """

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
        words = [row.words() for row in self.seeded().for_rows(rows)]
        return Controls.of(np.array(words, np.int32), self.features)

    def words(self) -> list[int]:
        """Its row of Controls, as int32 bits. A feature that it lacks gets a value that does nothing."""
        numbers = (
            0 if self.greedy else 1 / min(max(self.temperature or 1, _TINY), 1 / _TINY),
            min(self.top_k or 2**24, 2**24),
            2 if self.top_p in (None, 1) else max(self.top_p or 1, _TINY),
            math.log(self.min_p) if self.min_p else -math.inf,
            *self._penalties,
        )
        parts = np.array(divmod(int(self.seed or 0), 2**32), np.uint32), np.array(numbers, np.float32)
        return [word for part in parts for word in part.view(np.int32).tolist()]
