"""Times a workload under each engine, after checking its result."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax

import jax_mpk
from jax_mpk.comparison.loop import time_loops
from jax_mpk.generation.config import require_engine

from .loop import compile_loop
from .parity import Reference
from .workload import Workload

STEPS = 64
REPEATS = 7


@dataclass(frozen=True)
class Timing:
    step_us: float
    tokens_per_second: float
    gigabytes_per_second: float
    compile_seconds: float
    parity_error: float
    parity_allowed: float


@dataclass(frozen=True)
class Result:
    shape: str
    dtype: str
    features: list[str]  # what sets it apart from the plain step
    batch: int
    tokens: int
    position: int
    capacity: int
    bytes_per_step: int  # on each device, as are the floor and the gigabytes a second
    floor_us: float  # the time to read those bytes at the measured bandwidth
    timings: dict[str, Timing]  # by engine
    speedup: float | None  # XLA's time over ours
    devices: int = 1
    fallback: bool = False


def _run(loop: Callable[..., Any], weights: Any, inputs: Sequence[Any], cache: Any) -> Any:
    return loop(weights, cache, *inputs)


def measure(
    workload: Workload,
    bandwidth: float,
    engines: Sequence[str] = ("mpk", "xla"),
    repeats: int = REPEATS,
    on_phase: Callable[[str], None] = lambda phase: None,
) -> Result:
    """Runs workload.steps steps in one device loop, and takes the median over repeats.

    Raises:
        ParityError: if an engine's first step is wrong. Nothing is timed then.
    """
    workload.require_parity_check()
    on_phase("drawing weights")
    batch, steps = workload.batch, workload.steps
    weights, cache, *inputs = workload.random_arguments()
    model = jax.tree.unflatten(jax.tree.structure(workload.model), weights)
    step_bytes = workload.bytes_per_step()
    on_phase("running the reference")
    reference = Reference(model, cache, *inputs)

    timings = {}
    for engine in engines:
        require_engine(engine)
        on_phase(f"compiling for {engine}")
        started = time.perf_counter()
        loop = compile_loop(model, engine, steps, cache, *inputs, fallback=workload.fallback)
        compile_seconds = time.perf_counter() - started

        on_phase(f"timing {engine}")
        # The warm-up run is the one judged, so what is checked is what is timed.
        judged = loop
        if model.config.is_recurrent:  # but later steps overwrite state, so the same kernel takes just one
            judged = compile_loop(model, engine, 1, cache, *inputs, fallback=workload.fallback)
            del cache
            cache = workload.random_cache()
        cache, chosen = jax.block_until_ready(judged(weights, cache, *inputs))
        jax_mpk.check()
        parity = reference.judge(cache, chosen[0])
        seconds, cache = time_loops(partial(_run, loop, weights, inputs), cache, repeats)
        step = seconds / steps
        timings[engine] = Timing(
            step * 1e6,
            batch * workload.tokens / step,
            step_bytes / step / 1e9,
            compile_seconds,
            parity.error,
            parity.allowed,
        )

    return Result(
        shape=workload.name,
        dtype=model.dtype.name,
        features=workload.features,
        batch=batch,
        tokens=workload.tokens,
        position=workload.position,
        capacity=workload.slots,
        bytes_per_step=step_bytes,
        floor_us=step_bytes / bandwidth * 1e6,
        timings=timings,
        speedup=timings["xla"].step_us / timings["mpk"].step_us if len(timings) == 2 else None,
        devices=model.devices,
        fallback=workload.fallback,
    )
