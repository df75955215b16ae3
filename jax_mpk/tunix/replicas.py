"""An engine on each device of a rollout. Calls that overlap share their batches, and the last frees them."""

from __future__ import annotations

import operator
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby, pairwise
from math import gcd
from typing import Any

import jax
import numpy as np

from jax_mpk.generation import Engine, Sampling, StepModel

from .resharding import replicated
from .step import Policy

Sample = tuple[np.ndarray, np.ndarray]  # tokens, with any stop token, and their logprobs


class Replicas:
    def __init__(self, devices: Sequence[jax.Device], options: Mapping[str, Any]) -> None:
        self._devices, self._options = devices, options
        self._engines: list[Engine] = []
        self._next = 0  # the engine for the next share, so that calls of one prompt are spread too
        self._idle = threading.Condition()
        self._calls = 0  # that are on the engines
        self._rows = 0  # of those, and of the calls that wait
        self._context = self._batch = 0  # the most that was ever needed: shrinking would compile again
        self._fitted: tuple[int, int] | None = None
        self._loaded: list[jax.Array] = []  # the weights that the engines were given
        self._temperature = 1.0

    def sample(
        self, policy: Policy, prompts: Sequence[list[int]], sampling: Sampling, **options: Any
    ) -> list[Sample]:
        """A sample for each prompt, which does not depend on how many devices share the work."""
        rows, shares = sampling.for_rows(len(prompts)), _shares(prompts, len(self._devices))

        def run(engine: Engine, share: range) -> list[Sample]:
            own = prompts[share.start : share.stop]
            n = _samples_per_prompt(own)
            drawn = engine.rollout(own[::n], n=n, **vars(rows[share.start]), **options)
            found = zip(drawn.tokens, drawn.logprobs, drawn.lengths, strict=True)
            return [(tokens[:length], logprobs[:length]) for tokens, logprobs, length in found]

        with self._engines_for(policy, shares) as engines, ThreadPoolExecutor(len(shares)) as threads:
            return [sample for samples in threads.map(run, engines, shares) for sample in samples]

    @contextmanager
    def _engines_for(self, policy: Policy, shares: list[range]) -> Iterator[list[Engine]]:
        def may_start() -> bool:
            fits = self._fitted == (self._context, self._batch)
            return not self._calls or (fits and self._temperature == policy.temperature)

        rows, count = shares[-1].stop, len(self._devices)
        with self._idle:
            self._rows += rows
            batch = max(-(-self._rows // count), *map(len, shares))
            self._batch = max(self._batch, 1 << (batch - 1).bit_length())
            self._context = max(self._context, policy.context)
            try:
                self._idle.wait_for(may_start)
                self._load(policy)
            except BaseException:
                self._leave(rows)
                raise
            engines = [self._engines[(self._next + index) % count] for index in range(len(shares))]
            self._calls, self._next = self._calls + 1, self._next + len(shares)
        try:
            yield engines
        finally:
            with self._idle:
                self._calls -= 1
                self._leave(rows)

    def _load(self, policy: Policy) -> None:
        """Calls share batches only while the engines keep the very same arrays."""
        given = jax.tree.leaves(policy.state)
        if self._calls and all(map(operator.is_, given, self._loaded)):
            return
        state = replicated(policy.state)  # once, for all the engines
        if self._fitted != (size := (self._context, self._batch)):
            model = policy.step_model(self._context)
            self._engines, self._fitted = [self._engine(model, device) for device in self._devices], size
        for engine in self._engines:
            engine.update_weights(replace(policy, state=state).weights)
        self._loaded, self._temperature = given, policy.temperature

    def _engine(self, model: StepModel, device: jax.Device) -> Engine:
        """Its batch is as large as memory allows, but no larger than the calls can fill."""
        engine = Engine(model, device=device, **self._options)
        if "max_batch" in self._options or engine.max_batch <= self._batch:
            return engine
        return Engine(model, device=device, max_batch=self._batch, **self._options)

    def _leave(self, rows: int) -> None:
        self._rows -= rows
        if not self._calls:
            self._loaded = []
            for engine in self._engines:
                # Or the trainer's next step would hold these beside its new ones.
                engine.update_weights(jax.tree.map(_shape_of, engine.model))
                engine.release()
            self._idle.notify_all()


def _shape_of(weight: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(weight.shape, weight.dtype)


def _samples_per_prompt(prompts: Sequence[list[int]]) -> int:
    """A learner repeats each prompt, once for each of its samples."""
    return gcd(*(len(list(copies)) for _, copies in groupby(prompts)))


def _shares(prompts: Sequence[list[int]], devices: int) -> list[range]:
    """Rows for each device. A prompt's samples stay together, unless a device would then have none."""
    group = _samples_per_prompt(prompts)
    if len(prompts) // group < devices:
        group = 1
    ends = [len(prompts) // group * device // devices * group for device in range(devices + 1)]
    return [range(start, end) for start, end in pairwise(ends) if end > start]
