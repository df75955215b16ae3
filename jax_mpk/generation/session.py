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

from .loops import PlainLoop, SpeculativeLoop
from .prefill import prefill
from .sampling import NO_TOKEN, Sampling
from .speculation import NOTHING, Speculation
from .step import require_batch, require_engine
from .trees import MAX_TREE_SIZE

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
    tokens: int  # that those steps gave
    speculated: bool
    tokens_per_step: float  # for each row: 1 without speculation
    batch: int
    bytes_per_step: int
    reused_tokens: int  # how much of the prompt was in the cache already

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.decode_seconds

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

    def __init__(
        self,
        model: Decoder,
        engine: str = "mpk",
        capacity: int = _SMALLEST_CACHE,
        *,
        speculate: str | None = None,
        draft: Decoder | None = None,
        tree_size: int | None = None,
    ) -> None:
        if not isinstance(model, Decoder):
            raise TypeError(
                f"Expected a model from jax_mpk.load, not {type(model).__name__}: "
                "for a model of your own, use jax_mpk.megakernel or jax_mpk.convert."
            )
        require_engine(engine)
        self._model, self._engine = model, engine
        self._least_capacity = _positive("capacity", capacity)
        self._speculation = Speculation.of(model, speculate, draft, tree_size)
        self._models = [model] if draft is None else [model, draft]
        if not all(isinstance(weight, jax.Array | np.ndarray) for weight in jax.tree.leaves(self._models)):
            raise ValueError("This model has shapes but no weights: use jax_mpk.load or with_random_weights.")
        self._caches: list[Cache] = []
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
        if self._speculation and len(prompts) > 1:
            raise ValueError("Speculation is not supported for a batch: give one prompt at a time.")
        rows = [Row(self._checked_prompt(prompt)) for prompt in prompts]
        stops = set(self._checked_tokens(model.stop_tokens if stop_tokens is None else stop_tokens))
        max_tokens = _positive("max_tokens", max_tokens)
        lengths = np.array([len(row.prompt) for row in rows])
        limit = min(int(lengths.max()) + max_tokens, context)
        caches, reused = self._take_caches(rows, limit)

        on_phase("compiling")
        started = time.perf_counter()
        controls, prompts = jax.device_put(sampling.controls()), [row.prompt for row in rows]
        loop: PlainLoop | SpeculativeLoop
        if self._speculation is None:
            loop = PlainLoop(model, self._engine, caches, prompts, controls)
        else:
            size = self._speculation.tree_size
            loop = SpeculativeLoop(self._models, self._engine, caches, prompts[0], controls, size, limit)

        on_phase("prefilling")
        compiled = time.perf_counter()
        # The last token is left to the first decode step, so that prefill needs no logits and no sampler.
        for index, each in enumerate(self._models):
            caches[index] = prefill(each, caches[index], [prompt[:-1] for prompt in prompts], reused)

        on_phase("decoding")
        prefilled = time.perf_counter()
        wanted = min(max_tokens, context - int(lengths.min()))
        yields: list[int] = []  # how many tokens each step gave a row
        queued = loop.advance()
        while any(row.finish is None for row in rows):
            ready = queued
            if (
                sum(yields) + len(ready) < wanted
            ):  # the device runs the next chunk while the host reads this one
                queued = loop.advance()
            for step in self._read(ready):
                yields.append(sum(token != NOTHING for token in step[0]))
                for index, (row, tokens) in enumerate(zip(rows, step, strict=True)):
                    for token in tokens[: yields[-1]]:
                        if row.finish is None and self._accept(row, token, stops, max_tokens):
                            on_token(index, token)
        decoded = time.perf_counter()
        self._read(queued)

        self._caches, self._cached = caches, (rows[0].prompt + rows[0].tokens)[:-1][: loop.trusted_slots()]
        return rows, Statistics(
            engine=self._engine,
            compile_seconds=compiled - started,
            prefill_seconds=prefilled - compiled,
            decode_seconds=decoded - prefilled,
            steps=len(yields),
            tokens=sum(yields) * len(rows),
            speculated=self._speculation is not None,
            tokens_per_step=sum(yields) / int(np.count_nonzero(yields)),
            batch=len(rows),
            bytes_per_step=loop.bytes_per_step(float(lengths.mean()) + sum(yields) / 2),
            reused_tokens=reused,
        )

    def _read(self, chunk: jax.Array) -> list[list[list[int]]]:
        """The new tokens, by step and then by row."""
        tokens = np.asarray(chunk)
        if self._engine == "mpk":
            jax_mpk.check()
        return list(np.expand_dims(tokens, 1 if self._speculation else 2).tolist())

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

    def _take_caches(self, rows: Sequence[Row], needed: int) -> tuple[list[Cache], int]:
        """Each model's cache for so many tokens, and how many slots already hold the prompt's first ones."""
        spare = self._speculation.tree_size if self._speculation else 0
        # Forgotten until the call succeeds: after an error or Ctrl-C their contents are unknown.
        caches, self._caches = self._caches, []
        batch, _, capacity, _ = caches[0][0][0].shape if caches else (0, 0, 0, 0)
        if len(rows) == batch == 1 and capacity >= needed + spare:
            pairs = list(zip(self._cached, rows[0].prompt[:-1], strict=False))
            return caches, next((slot for slot, (old, new) in enumerate(pairs) if old != new), len(pairs))
        del caches  # freed before their successors are allocated

        bucket = max(self._least_capacity, 1 << (needed + spare - 1).bit_length())
        capacity = min(bucket, self._model.config.context + (MAX_TREE_SIZE if spare else 0))
        if problem := shortage(
            size_in_bytes([each.cache_shapes(len(rows), capacity) for each in self._models])
        ):
            raise MemoryError(
                f"A cache of {len(rows)} x {capacity:,} tokens {problem}: ask for fewer tokens or rows."
            )
        return [each.empty_cache(len(rows), capacity) for each in self._models], 0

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
