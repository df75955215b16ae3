"""The phases of one step, each of which gives its part of the step's line."""

import math
import time
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_mpk
from benchmarks.architectures.architecture import Random, abstract, needed_bytes
from benchmarks.decoder.draws import from_pool, pool_offset, random_pool
from benchmarks.tuning import retuned
from jax_mpk.comparison.agreement import judge
from jax_mpk.comparison.flat_step import ENGINES, FlatStep
from jax_mpk.comparison.loop import Loop
from jax_mpk.comparison.reference import in_float32

from .jobs import Case, Line

_PASS_SECONDS = 0.03
_QUICK_US = 5000  # a step under this is timed twice, since a process that starts or ends may stall the device
# For programs whose speed does not matter. They then compile sooner, and without the device.
_UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


class Trial:
    def __init__(self, case: Case) -> None:
        self._case, self._leaves = case, jax.tree.leaves(case.args)
        self._random = [leaf for leaf in self._leaves if isinstance(leaf, Random)]
        self._abstract = abstract(tuple(case.args))

    def explain(self, target: str | None) -> Line:
        card, started = self._card(target), time.perf_counter()
        report = jax_mpk.explain(self._case.step, *self._abstract, target=card)
        notes = [(f"{note.source}: {note.text}", note.is_warning) for note in report.slow_paths]
        needed = self._case.bytes_needed or needed_bytes(self._random)
        return {
            "plan_s": round(time.perf_counter() - started, 1),
            "estimate_us": report.estimate_us and round(report.estimate_us, 1),
            "floor_us": round(needed / card.bandwidth * 1e6, 2),
            "bytes_needed": needed,
            "bytes_read": report.bytes_read,
            "stages": report.stages,
            "hops": report.hops,
            "warnings": [text for text, is_warning in notes if is_warning],
            "slow_paths": [text for text, is_warning in notes if not is_warning],
        }

    def compile_kernel(self) -> Line:
        """And all else that leaves the device alone."""
        self._step = step = FlatStep(
            self._case.step, self._abstract, donate_argnums=self._case.donate_argnums, target=self._card(None)
        )
        started = time.perf_counter()
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # `explain` has them
            self._loops = {"mpk": Loop(step, "mpk", self._case.steps)}
        self._loops["mpk"].compile()
        seconds = time.perf_counter() - started
        self._once = {"mpk": jax.jit(step.function("mpk")).lower(*step.arrays).compile()}
        self._once["float32"] = jax.jit(in_float32(step.jaxpr)).lower(*step.arrays).compile(_UNTUNED)
        self._fill = jax.jit(self._filled).lower(*abstract((random_pool(), self._draws()))).compile(_UNTUNED)
        return {"mpk_compile_s": round(seconds, 1)}

    def compile_xla(self) -> Line:
        started = time.perf_counter()
        self._loops["xla"] = Loop(self._step, "xla", self._case.steps)
        self._loops["xla"].compile()
        seconds = time.perf_counter() - started
        self._once["xla"] = jax.jit(self._step.function("xla")).lower(*self._step.arrays).compile()
        return {"xla_compile_s": round(seconds, 1)}

    def time(self) -> Line:
        """Keeps what `check` needs, and frees the weights."""
        started, drawn = time.perf_counter(), iter(self._fill(random_pool(), self._draws()))
        closed_over = self._step.arrays[: len(self._step.arrays) - len(self._leaves)]
        leaves = jax.tree.leaves(self._case.draw()) if self._case.draw else self._leaves
        arrays = jax.device_put(
            [*closed_over, *(next(drawn) if isinstance(x, Random) else x for x in leaves)]
        )
        self._results = [self._once[name](*arrays) for name in (*ENGINES, "float32")]
        jax_mpk.check(self._results)
        self._before = {at: arrays[at] for at in self._step.replaced.values()}
        us = dict.fromkeys(ENGINES, math.inf)
        for engine in ENGINES * 2:
            if not _QUICK_US < us[engine] < math.inf:
                us[engine] = min(us[engine], self._loops[engine].microseconds_within(arrays, _PASS_SECONDS))
        return {f"{engine}_us": round(us[engine], 1) for engine in ENGINES} | {
            "speedup": round(us["xla"] / us["mpk"], 2),
            "device": jax.devices()[0].device_kind,
            "alone_s": round(time.perf_counter() - started, 2),
        }

    def check(self) -> Line:
        found = judge(self._step, self._before, *self._results, self._case.least_allowed)
        faults = list(found.faults)
        floats = (x for x in self._results[-1] if jnp.issubdtype(x.dtype, jnp.floating))
        if any(np.isnan(x).all() for x in map(np.asarray, floats) if x.size):
            faults.append("a result is all NaN in float32 too, which proves nothing")
        del self._before, self._results
        figures = {"error": min(found.error, 1e9), "allowed": found.allowed}  # JSON has no infinity
        return {name: float(f"{x:.2g}") for name, x in figures.items()} | {
            "agrees": not faults,
            "faults": faults,
        }

    def _card(self, name: str | None) -> jax_mpk.Target:
        return retuned(jax_mpk.runtime.resolve_target(name), **self._case.tuning)

    def _draws(self) -> list[np.ndarray]:
        return [np.float32([pool_offset(n), each.mean, each.spread]) for n, each in enumerate(self._random)]

    def _filled(self, pool: jax.Array, draws: Sequence[jax.Array]) -> list[Any]:
        """One program draws all, and its numbers are arguments, so arrays of one shape share a kernel."""
        return [
            from_pool(each.shape, jnp.dtype(each.dtype), pool, draw[0].astype(jnp.uint32), draw[1], draw[2])
            for each, draw in zip(self._random, draws, strict=True)
        ]
