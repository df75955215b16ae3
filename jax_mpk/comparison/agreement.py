"""Judges a megakernel's results against XLA's, by the measures of `jax_mpk.tolerance`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from jax_mpk.comparison.flat_step import FlatStep
from jax_mpk.comparison.reference import coarsest_type
from jax_mpk.compiler.importer.compat import open_jaxpr
from jax_mpk.tolerance import FLOAT32_TOLERANCE, POOL, narrow_tolerance, relative_error, widened


@dataclass(frozen=True)
class Agreement:
    error: (
        float  # from the float32 run, relatively, of the result that is nearest to its bound or furthest past
    )
    allowed: float
    faults: tuple[str, ...]  # a sentence for each result that is wrong
    notes: tuple[str, ...]  # and for each in which a choice differs, as a rounding may make it


def to_host(array: Any) -> np.ndarray:
    """A PRNG key becomes its data."""
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array)


def judge(
    step: FlatStep,
    arrays: Sequence[Any] | Mapping[int, Any],
    ours: Sequence[Any],
    xla: Sequence[Any],
    truth: Sequence[Any],
    least_allowed: float = 0,
) -> Agreement:
    """`truth` is from the float32 run. Of `arrays`, it reads only those that results replace."""
    narrow = coarsest_type(step.jaxpr)
    errors, faults, notes, small = [(0.0, FLOAT32_TOLERANCE)], list[str](), list[str](), []

    def judge_floats(name: str, got: np.ndarray, want: np.ndarray, true: np.ndarray) -> None:
        # Where XLA's types overflow and float32 does not, or the reverse, either result will do.
        if not (is_comparable := np.isfinite(want) == np.isfinite(true)).all():
            is_comparable |= np.isfinite(want) & ~np.isfinite(got)
            got, want, true = got[is_comparable], want[is_comparable], true[is_comparable]
        error = float(np.nan_to_num(relative_error(got, true), nan=np.inf, posinf=np.inf))
        allowed = FLOAT32_TOLERANCE if narrow is None else narrow_tolerance(want, true, narrow)
        errors.append((error, max(least_allowed, float(np.nan_to_num(allowed, nan=FLOAT32_TOLERANCE)))))
        if error > errors[-1][1]:
            faults.append(f"{name}: off by {error:.2g}, where {errors[-1][1]:.2g} is allowed")

    for at in step.computed:
        name, (got, want, true) = step.names[at], (to_host(each[at]).ravel() for each in (ours, xla, truth))
        if at in step.replaced:  # a cache's other slots would hide a fault in the new one
            old = _bits(to_host(arrays[step.replaced[at]]).ravel())
            written = np.flatnonzero((_bits(got) != old) | (_bits(want) != old))
            got, want, true = got[written], want[written], true[written]
        if not jnp.issubdtype(got.dtype, jnp.inexact):
            if differing := np.count_nonzero((got != want) & (got != true)):
                # Choices made from floats: those near a tie may fall either way.
                ties = 2 * np.count_nonzero(want != true) + (
                    math.ceil(got.size / 10) if narrow else got.size // 100
                )
                is_fault = differing > ties or not _is_made_from_floats(step.jaxpr, at)
                (faults if is_fault else notes).append(f"{name}: {differing:,} of {got.size:,} values differ")
        elif narrow is not None and got.size < POOL:
            small.append((name, *map(widened, (got, want, true))))
        else:
            judge_floats(name, got, want, true)
    if small:
        names, *values = zip(*small, strict=True)
        judge_floats(names[0] + " and other small results" * (len(names) > 1), *map(np.concatenate, values))
    return Agreement(*max(errors, key=lambda each: each[0] / each[1]), tuple(faults), tuple(notes))


def _bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.itemsize}") if array.itemsize <= 8 else array


def _is_made_from_floats(closed: Any, result: int) -> bool:
    jaxpr = open_jaxpr(closed)[0]
    _, used = dce_jaxpr(jaxpr, [at == result for at in range(len(jaxpr.outvars))])
    return any(
        jnp.issubdtype(var.aval.dtype, jnp.inexact)
        for var, is_used in zip(jaxpr.invars, used, strict=True)
        if is_used
    )
