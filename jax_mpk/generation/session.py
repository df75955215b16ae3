"""Generation at the level of tokens: limits, the cache, and the loop that drives the device."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal

import jax
import numpy as np

import jax_mpk
from jax_mpk.models import Cache, Decoder
from jax_mpk.models.memory import shortage, size_in_bytes

from .prefill import prefill
from .sampling import NO_TOKEN, Sampling
from .step import bytes_per_step, compile_loop, require_batch, require_engine

Finish = Literal["stop", "length", "context"]
Phase = Literal["compiling", "prefilling", "decoding"]
_SMALLEST_CACHE = 256


@dataclass(frozen=True)
class Statistics:
    """What one call cost, for the whole batch."""

    engine: str
    compile_seconds: float
    prefill_seconds: float
    decode_seconds: float
    steps: int  # whole chunks are run, so this may exceed the tokens kept
    batch: int
    bytes_per_step: int
    reused_tokens: int  # how much of the prompt was in the cache already

    @property
    def tokens_per_second(self) -> float:
        return self.steps * self.batch / self.decode_seconds

    @property
    def gigabytes_per_second(self) -> float:
        return self.steps * self.bytes_per_step / self.decode_seconds / 1e9


@dataclass
class Row:
    """One prompt, and what has been generated after it."""

    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    finish: Finish | None = None


class Session:
    """Owns a cache. A single prompt that extends the previous call's text pays only for its new tokens."""

    def __init__(self, model: Decoder, engine: str = "mpk", capacity: int = _SMALLEST_CACHE) -> None:
        if not isinstance(model, Decoder):
            raise TypeError(
                f"Expected a model from jax_mpk.load, not {type(model).__name__}: "
                "for a model of your own, use jax_mpk.megakernel or jax_mpk.convert."
            )
        require_engine(engine)
        self._model, self._engine = model, engine
        self._least_capacity = _positive("capacity", capacity)
        self._weights = jax.tree.leaves(model)
        if not all(isinstance(weight, jax.Array | np.ndarray) for weight in self._weights):
            raise ValueError("This model has shapes but no weights: use jax_mpk.load or with_random_weights.")
        self._cache: Cache | None = None
        self._cached: list[int] = []

    def run(
        self,
        prompts: Sequence[Sequence[int]],
        max_tokens: int,
        sampling: Sampling,
        stop_tokens: Iterable[int] | None = None,
        on_token: Callable[[int, int], None] = lambda row, token: None,
        on_phase: Callable[[Phase], None] = lambda phase: None,
    ) -> tuple[list[Row], Statistics]:
        model, context = self._model, self._model.config.context
        require_batch(len(prompts))
        rows = [Row(self._checked_prompt(prompt)) for prompt in prompts]
        stops = set(self._checked_tokens(model.stop_tokens if stop_tokens is None else stop_tokens))
        max_tokens = _positive("max_tokens", max_tokens)
        lengths = np.array([len(row.prompt) for row in rows], np.int32)
        cache, reused = self._take_cache(rows, min(int(lengths.max()) + max_tokens, context))
        capacity = cache[0][0].shape[2]

        on_phase("compiling")
        started = time.perf_counter()
        controls, chunk = jax.device_put(sampling.controls()), _chunk_steps()
        loop = compile_loop(model, self._engine, chunk, len(rows), capacity, controls)

        on_phase("prefilling")
        compiled = time.perf_counter()
        # The last token is left to the first decode step, so that prefill needs no logits and no sampler.
        cache = prefill(model, cache, [row.prompt[:-1] for row in rows], reused)
        state: Any = (cache, np.array([row.prompt[-1] for row in rows], np.int32), lengths - 1)

        on_phase("decoding")
        prefilled = time.perf_counter()
        most_steps, steps = min(max_tokens, context - int(lengths.min())), 0
        state, queued = loop(self._weights, *state, controls)
        while any(row.finish is None for row in rows):
            ready, steps = queued, steps + chunk
            if steps < most_steps:  # the device runs the next chunk while the host reads this one
                state, queued = loop(self._weights, *state, controls)
            for tokens in self._read(ready):
                for index, (row, token) in enumerate(zip(rows, tokens, strict=True)):
                    if row.finish is None and self._accept(row, token, stops, max_tokens):
                        on_token(index, token)
        decoded = time.perf_counter()
        self._read(queued)

        # Steps past the end of the cache all land in its last slot, so that one is never trusted.
        self._cache, self._cached = state[0], (rows[0].prompt + rows[0].tokens)[:-1][: capacity - 1]
        return rows, Statistics(
            engine=self._engine,
            compile_seconds=compiled - started,
            prefill_seconds=prefilled - compiled,
            decode_seconds=decoded - prefilled,
            steps=steps,
            batch=len(rows),
            bytes_per_step=bytes_per_step(model, len(rows), float(lengths.mean()) + steps / 2),
            reused_tokens=reused,
        )

    def _read(self, chunk: jax.Array) -> list[list[int]]:
        tokens: list[list[int]] = np.asarray(chunk).tolist()
        if self._engine == "mpk":
            jax_mpk.check()
        return tokens

    def _accept(self, row: Row, token: int, stops: Collection[int], max_tokens: int) -> bool:
        if token == NO_TOKEN:
            overflow = self._model.dtype == np.float16
            cure = (
                "float16 may have overflowed, so try bfloat16" if overflow else "its weights may be damaged"
            )
            position = len(row.prompt) + len(row.tokens) - 1
            raise FloatingPointError(
                f"The model's logits are NaN or infinite at position {position}: {cure}."
            )
        if token in stops:
            row.finish = "stop"
            return False
        row.tokens.append(token)
        if len(row.tokens) == max_tokens:
            row.finish = "length"
        elif len(row.prompt) + len(row.tokens) == self._model.config.context:
            row.finish = "context"
        return True

    def _take_cache(self, rows: Sequence[Row], needed: int) -> tuple[Cache, int]:
        """A cache of at least so many slots, and how many already hold the prompt's first tokens."""
        # Forgotten until the call succeeds: after an error or Ctrl-C its contents are unknown.
        cache, self._cache = self._cache, None
        if cache is not None and len(rows) == len(cache[0][0]) == 1 and cache[0][0].shape[2] >= needed:
            pairs = list(zip(self._cached, rows[0].prompt[:-1], strict=False))
            return cache, next((slot for slot, (old, new) in enumerate(pairs) if old != new), len(pairs))
        del cache  # freed before its successor is allocated

        bucket = max(self._least_capacity, 1 << (needed - 1).bit_length())
        capacity = min(bucket, self._model.config.context)
        if problem := shortage(size_in_bytes(self._model.cache_shapes(len(rows), capacity))):
            raise MemoryError(
                f"A cache of {len(rows)} x {capacity:,} tokens {problem}: ask for fewer tokens or rows."
            )
        return self._model.empty_cache(len(rows), capacity), 0

    def _checked_prompt(self, prompt: Sequence[int]) -> list[int]:
        context = self._model.config.context
        if len(prompt) == 0:
            raise ValueError("The prompt is empty: the model needs at least one token to continue.")
        if len(prompt) >= context:
            raise ValueError(
                f"The prompt has {len(prompt):,} tokens, which leaves no room in the model's context "
                f"of {context:,}: shorten it."
            )
        return self._checked_tokens(prompt)

    def _checked_tokens(self, tokens: Iterable[Any]) -> list[int]:
        vocabulary, listed = self._model.config.vocabulary, list(tokens)
        for token in listed:
            if not _is_integer(token):
                raise TypeError(f"Token ids must be integers, not {token!r}.")
            if not 0 <= token < vocabulary:
                raise ValueError(f"Token id {token} is outside the vocabulary, 0 to {vocabulary - 1:,}.")
        return [int(token) for token in listed]


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _positive(name: str, value: int) -> int:
    if not _is_integer(value) or value < 1:
        raise ValueError(f"{name} must be a whole number, 1 or more, not {value!r}.")
    return int(value)


def _chunk_steps() -> int:
    """Enough steps to hide a dispatch, and few enough that text flows and little is run past a stop token."""
    return 4 if jax.default_backend() == "cpu" else 16
