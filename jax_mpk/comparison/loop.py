"""Times a step in a loop on the device."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jax_mpk.comparison.flat_step import FlatStep
from jax_mpk.runtime import check

_LARGEST_RESTARTED_BYTES = 2**20  # larger arrays of integers are quantised caches
_LEAST_REPEATS, _MOST_REPEATS = 6, 31

State = TypeVar("State")


def time_loops(
    run: Callable[[State], tuple[State, Any]],
    state: State,
    repeats: int,
    with_dispatch: bool = False,
    span: int = 1,
) -> tuple[float, State]:
    """The median seconds of one run, and the last state. `run` gives the next state and a result to wait for.

    As in generate, each run is sent while the one before it is under way, which hides Python's dispatch.
    `with_dispatch` waits for each run before it sends the next. Each sample is the mean of `span` runs.
    """
    finished = []
    state, running = run(state)
    for _ in range(1 + repeats):
        state, queued = run(state)
        jax.block_until_ready(queued if with_dispatch else running)
        finished.append(time.perf_counter())
        running = queued
    check(running)
    return statistics.median(b - a for a, b in zip(finished, finished[span:], strict=False)) / span, state


class Loop:
    """So many steps in one program, each of which takes its donated arguments from the one before.

    Counters, such as a cache's cursor, start again in every run. Making a loop plans and compiles the
    megakernel, with no work on the device. `compile` is XLA's part, which tunes its own kernels there.
    """

    def __init__(self, step: FlatStep, engine: str, steps: int) -> None:
        self.steps, self._step, self._function = steps, step, step.function(engine)
        self._held = [at for at in step.carried.values() if not _is_counter(step.jaxpr.in_avals[at])]
        self._given = sorted(set(range(len(step.arrays))) - set(self._held))
        given, held = self._split(step.arrays)
        shardings = [getattr(array, "sharding", None) for array in held]
        self._lowered = jax.jit(self._run, donate_argnums=1, out_shardings=(shardings, None)).lower(
            given, held
        )

    def compile(self) -> Any:
        return self._compiled

    def microseconds(self, arrays: Sequence[Any], repeats: int, with_dispatch: bool = False) -> float:
        """A step's time: the median over so many runs. `arrays` are left as they are."""
        return time_loops(*self._start(arrays), repeats, with_dispatch)[0] / self.steps * 1e6

    def microseconds_within(self, arrays: Sequence[Any], seconds: float) -> float:
        """The same, over as many runs as take about so long."""
        run, state = self._start(arrays)
        started = time.perf_counter()
        state, results = run(state)
        check(state, results)
        repeats = max(_LEAST_REPEATS, min(int(seconds / (time.perf_counter() - started)), _MOST_REPEATS))
        # A busy host notices a run's end late, and the next run then seems short.
        return time_loops(run, state, repeats, span=(repeats + 1) // 2)[0] / self.steps * 1e6

    @functools.cached_property
    def _compiled(self) -> Any:
        return self._lowered.compile()

    def _split(self, arrays: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return [arrays[at] for at in self._given], [arrays[at] for at in self._held]

    def _start(self, arrays: Sequence[Any]) -> tuple[Callable[[Any], Any], list[Any]]:
        given, held = self._split(arrays)
        return functools.partial(self._compiled, given), jax.block_until_ready(
            jax.device_put(held, may_alias=False)
        )

    def _run(self, given: list[Any], held: list[Any]) -> tuple[list[Any], Any]:
        step, first = self._step, dict(zip(self._given + self._held, given + held, strict=True))
        fixed = {at: array for at, array in first.items() if at not in step.carried.values()}
        others = [at for at in step.computed if at not in step.carried]

        def advance(_: Any, state: Any) -> Any:
            carried, _, tie = state
            # What passes a barrier beside the loop's state is not invariant, so no work on it is hoisted.
            arrays, tie = jax.lax.optimization_barrier((fixed, tie))
            arrays |= carried
            results = self._function(*(arrays[at] for at in range(len(arrays))))
            return (
                {at: results[result] for result, at in step.carried.items()},
                [results[at] for at in others],
                tie,
            )

        # The other results are part of the state too, so that no work on them is dropped.
        blank = [jnp.zeros_like(step.jaxpr.out_avals[at]) for at in others]
        start = {at: first[at] for at in step.carried.values()}, blank, jnp.int32(0)
        carried, *rest = jax.lax.fori_loop(0, self.steps, advance, start)
        return [carried.pop(at) for at in self._held], (carried, rest)


def _is_counter(aval: Any) -> bool:
    return (
        not jnp.issubdtype(aval.dtype, jnp.inexact)
        and aval.size * aval.dtype.itemsize <= _LARGEST_RESTARTED_BYTES
    )
