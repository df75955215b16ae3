"""`compare`, and what it finds."""

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jax_mpk.comparison.agreement import judge
from jax_mpk.comparison.flat_step import ENGINES, FlatStep
from jax_mpk.comparison.loop import Loop
from jax_mpk.comparison.reference import in_float32
from jax_mpk.runtime import check

_MOST_STEPS = 64  # more would carry a cache's cursor far from where the caller put it
_RUN_SECONDS = 0.1
_ENGINE_SECONDS = 0.7
_NOTED_COPY_BYTES = 2**20
_MOST_LISTED = 5


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. Print it, or read its attributes."""

    device: str
    mpk_us: float  # a step
    xla_us: float
    steps: int  # in each loop that was timed
    error: float  # from XLA's run in float32, relatively, of the worst result of floats
    allowed: float
    faults: tuple[str, ...] = ()  # a sentence for each result that is wrong
    notes: tuple[str, ...] = ()

    @property
    def speedup(self) -> float:
        """XLA's time over the megakernel's."""
        return self.xla_us / self.mpk_us

    @property
    def agrees(self) -> bool:
        return not self.faults

    def __repr__(self) -> str:
        verdict = (
            f"The results match XLA's: an error of {self.error:.2g}, where {self.allowed:.2g} is allowed."
        )
        pace = f"{self.speedup:.2f}x as fast" + ", so XLA is faster" * (self.speedup < 0.995)
        times = f"{self.mpk_us:,.1f} us, against {self.xla_us:,.1f} under XLA"
        return "\n".join(
            [
                verdict if self.agrees else _listed("THE RESULTS DIFFER FROM XLA'S:", self.faults),
                f"A step on {self.device} takes {times}: {pace}.",
                *([_listed("Notes:", self.notes)] if self.notes else []),
            ]
        )


def _listed(title: str, lines: Sequence[str]) -> str:
    rest = [f"and {len(lines) - _MOST_LISTED} more"] if len(lines) > _MOST_LISTED else []
    return "\n  ".join([title, *lines[:_MOST_LISTED], *rest])


def compare(
    fn: Callable[..., Any],
    /,
    *args: Any,
    donate_argnums: int | Sequence[int] = (),
    fallback: bool = False,
    **kwargs: Any,
) -> Comparison:
    """Checks one step of `megakernel(fn)` against XLA, and times both in a loop on the device.

    The arguments are left as they are, donated or not. If the results differ, it also warns.

    Args:
        fn: A step, as `megakernel` takes it.
        donate_argnums: As for `jax.jit`: the arguments, such as a cache, that results replace. Each step of
            the loop takes them from the one before, and updates them in place.
        fallback: As for `megakernel`.
    """
    if not callable(fn):
        raise TypeError(f"compare needs a function, not {type(fn).__name__}.")
    _require_values(args, kwargs)
    step = FlatStep(fn, args, kwargs, donate_argnums, fallback)
    if not step.computed:
        raise ValueError("This step computes no array, so there is nothing to compare.")
    arrays = jax.device_put(step.arrays)
    (ours, xla), seconds = zip(*(_run_once(step.function(engine), arrays) for engine in ENGINES), strict=True)
    agreement = judge(step, arrays, ours, xla, jax.jit(in_float32(step.jaxpr))(*arrays))
    device = min(ours[step.computed[0]].devices(), key=lambda device: device.id)
    del ours, xla

    steps = max(2, min(int(_RUN_SECONDS / max(seconds)), _MOST_STEPS))
    loops = [Loop(step, engine, steps) for engine in ENGINES]
    mpk_us, xla_us = (loop.microseconds_within(arrays, _ENGINE_SECONDS) for loop in loops)
    notes = *(f"{note}, as near ties may" for note in agreement.notes), *_copies(step)
    found = Comparison(
        device.device_kind, mpk_us, xla_us, steps, agreement.error, agreement.allowed, agreement.faults, notes
    )
    if not found.agrees:
        warnings.warn(_listed("This megakernel's results differ from XLA's:", found.faults), stacklevel=2)
    return found


def _require_values(args: Sequence[Any], kwargs: Any) -> None:
    for path, leaf in jax.tree.leaves_with_path((args, kwargs)):
        name = f"argument {jax.tree_util.keystr(path[1:])}"
        if isinstance(leaf, jax.ShapeDtypeStruct):
            raise TypeError(
                f"compare runs the step, so it needs arrays, and {name} is a ShapeDtypeStruct. "
                "`explain` estimates the time from shapes alone."
            )
        if isinstance(leaf, jax.core.Tracer):
            raise TypeError(f"compare runs the step, and {name} is a tracer. Call it outside jit and vmap.")
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise ValueError(
                f"The {name} has been deleted, as a donated array is. Pass the one that replaced it."
            )


def _run_once(function: Callable[..., list[Any]], arrays: Sequence[Any]) -> tuple[list[Any], float]:
    """The results, and about how many seconds they take."""
    run = jax.jit(function)
    check(run(*arrays))
    started = time.perf_counter()
    check(results := run(*arrays))
    return results, time.perf_counter() - started


def _copies(step: FlatStep) -> list[str]:
    avals = (step.jaxpr.out_avals[at] for at in step.replaced.keys() - step.carried.keys())
    copied = sum(aval.size * aval.dtype.itemsize for aval in avals)
    note = f"{copied / 1e6:,.0f} MB of results look like undonated arguments: a cache needs donate_argnums"
    return [note] if copied >= _NOTED_COPY_BYTES else []
