"""Compiling on threads, beside an engine that goes on serving.

Each thread that runs Python makes the engine's wait longer for the GIL. So they take turns to trace and to
lower, and other processes plan their kernels.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import jax

from jax_mpk._native import usable_cores
from jax_mpk.api.primitive import compile_kernels

_SPARE_FROM_CORES = 4

_Job = TypeVar("_Job")


class _Turns:
    """A lock that goes to the job that was asked for first, and before all to a thread that has none."""

    def __init__(self) -> None:
        self._changed, self._is_held = threading.Condition(), False
        self._waiting: list[int] = []
        self.numbers, self.own = itertools.count(1), threading.local()

    @contextmanager
    def mine(self) -> Iterator[None]:
        number = getattr(self.own, "number", 0)
        with self._changed:
            self._waiting.append(number)
            try:
                self._changed.wait_for(lambda: not self._is_held and number == min(self._waiting))
                self._is_held = True
            finally:
                self._waiting.remove(number)
                self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._is_held = False
                self._changed.notify_all()


_turns = _Turns()


def lowered(jitted: Any, *arguments: Any) -> jax.stages.Lowered:
    """A later trace finds the kernels of an earlier one."""
    with _turns.mine():
        traced = jitted.trace(*arguments)
    own: jax.stages.Lowered
    if not (is_compiler_thread() and has_spare_cores()):
        own = traced.lower()
        return own
    compile_kernels(traced.jaxpr)
    with _turns.mine():
        own = traced.lower()
    return own


def compile_in_order(
    run: Callable[[_Job], None], jobs: Sequence[_Job], share: float = 1
) -> list[Future[None]]:
    """On threads for that share of the cores."""

    def run_numbered(number: int, job: _Job) -> None:
        _turns.own.number = number
        run(job)

    threads = ThreadPoolExecutor(max(1, int(share * usable_cores())), "jax_mpk compiler")
    futures = [threads.submit(run_numbered, next(_turns.numbers), job) for job in jobs]
    threads.shutdown(wait=False)
    return futures


def has_spare_cores() -> bool:
    return usable_cores() >= _SPARE_FROM_CORES


@contextmanager
def rehearsing() -> Iterator[None]:
    """What this thread compiles meanwhile is part of the warm-up."""
    _turns.own.is_rehearsing = True
    try:
        yield
    finally:
        _turns.own.is_rehearsing = False


def is_warming_up() -> bool:
    """Of this thread."""
    return is_compiler_thread() or getattr(_turns.own, "is_rehearsing", False)


def is_compiler_thread() -> bool:
    return hasattr(_turns.own, "number")
