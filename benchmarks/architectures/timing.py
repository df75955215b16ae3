"""Compiles an architecture's loop for each engine, compares their logits, and times them."""

import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, wait
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_mpk
from benchmarks.decoder.draws import Draw
from jax_mpk.comparison.loop import time_loops
from jax_mpk.report.summary import Report
from jax_mpk.tolerance import relative_error

from .architecture import Architecture, Random, drawn

ENGINES = ("mpk", "xla")
STEPS = 32
REPEATS = 3
SAMPLED_LOGITS = 128  # of each row in each step
# A coarse guard against timing a wrong kernel: the tests' tolerance needs a float32 copy of the weights.
MOST_ERROR = 0.15


class Loop(NamedTuple):
    run: Callable[..., Any]
    compile_seconds: float


def compile_loop(model: Architecture, engine: str) -> Loop:
    """Both engines get the same tokens, whatever they choose, so that every step can be compared."""

    def advance(weights: Any, state: Any, number: Array, samples: Array, _: Array) -> Any:
        tokens = (7919 * number + 101 * jnp.arange(model.batch)[:, None]) % (model.vocabulary - 1) + 1
        logits, state = model.step(weights, state, tokens)
        samples = samples.at[number].set(logits[:, 0, :SAMPLED_LOGITS].astype(jnp.float32))
        return state, number + 1, samples, logits[:, 0].argmax(-1)

    step = jax_mpk.megakernel(advance) if engine == "mpk" else advance

    def loop(weights: Any, state: Any) -> Any:
        # Counters start again in every run.
        state = jax.tree.map(
            lambda now, first: now if isinstance(first, Random) else first, state, model.state()
        )
        samples, chosen = jnp.zeros((STEPS, model.batch, SAMPLED_LOGITS)), jnp.zeros(model.batch, jnp.int32)
        start = state, jnp.int32(0), samples, chosen
        state, _, *results = jax.lax.fori_loop(0, STEPS, lambda _, now: step(weights, *now), start)
        return state, results

    started = time.perf_counter()
    compiled = jax.jit(loop, donate_argnums=1).lower(*model.abstract_arguments()[:2]).compile()
    return Loop(compiled, time.perf_counter() - started)


class Compilation(NamedTuple):
    loops: dict[str, Future[Loop]]
    report: Future[Report]


def start_compiling(model: Architecture, pool: Executor) -> Compilation:
    loops = {engine: pool.submit(compile_loop, model, engine) for engine in ENGINES}

    def explain() -> Report:
        # XLA finishes first, and Python is then free while the kernel's compiler runs.
        wait([loops["xla"]])
        return jax_mpk.explain(model.step, *model.abstract_arguments())

    return Compilation(loops, pool.submit(explain))


def logit_error(ours: np.ndarray, xla: np.ndarray) -> float:
    """The median over steps and rows, because a rounding may change one token's experts."""
    if not (np.isfinite(ours).all() and np.isfinite(xla).all()):
        return np.inf
    rows = (samples.reshape(-1, SAMPLED_LOGITS) for samples in (ours, xla))
    return float(np.median(list(map(relative_error, *rows))))


def measure(model: Architecture, compilation: Compilation, draw: Draw) -> dict[str, Any]:
    """Has times only if the engines agree. The warm-up run is the one compared."""
    weights, first_state = drawn((model.weights(), model.state()), draw)
    loops = {engine: future.result() for engine, future in compilation.loops.items()}
    report = compilation.report.result()
    states, samples = {}, {}
    for engine, loop in loops.items():
        states[engine], (sampled, _) = loop.run(weights, jax.tree.map(jnp.copy, first_state))
        jax_mpk.check(sampled)
        samples[engine] = np.asarray(sampled)
    error = logit_error(samples["mpk"], samples["xla"])
    figures: dict[str, Any] = {"logit_error": float(f"{error:.2g}"), "agrees": error < MOST_ERROR}
    figures |= {f"{engine}_compile_s": round(loop.compile_seconds, 1) for engine, loop in loops.items()}
    figures |= {"bytes_read": report.bytes_read, "hops": report.hops}
    if not figures["agrees"]:
        return figures
    us = {e: time_loops(partial(loops[e].run, weights), states[e], REPEATS)[0] / STEPS * 1e6 for e in loops}
    figures |= {f"{engine}_us": round(us[engine], 1) for engine in us}
    return figures | {"speedup": round(us["xla"] / us["mpk"], 2)}
