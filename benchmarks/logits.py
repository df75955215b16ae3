"""Times work on logits against XLA, each case in one device loop, and checks its result.

python -m benchmarks.logits
python -m benchmarks.logits --batch 16 top_k_50 penalty_set
python -m benchmarks.logits --explain h100 sort
"""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_mpk
from jax_mpk.comparison.flat_step import FlatStep
from jax_mpk.comparison.loop import Loop
from jax_mpk.generation.sampling import Sampling, choose
from jax_mpk.tolerance import FLOAT32_TOLERANCE, relative_error

SEEN_IDS = 4096
PAGES, PAGE_SIZE, ROWS = 768, 64, 64


class Case(NamedTuple):
    step: Callable[..., Any]
    args: tuple[Any, ...]
    is_in_place: bool = False  # whether its result replaces its first argument


def penalty(op: str, logits: jax.Array, ids: jax.Array) -> jax.Array:
    seen, rows = jnp.take_along_axis(logits, ids, 1), jnp.arange(len(ids))[:, None]
    lowered = jnp.where(seen < 0, seen * 2, seen / 2)
    return getattr(logits.at[rows, ids], op)({"add": -0.25, "multiply": 0.5}.get(op, lowered))


def top_p(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    order = jnp.argsort(logits, descending=True)
    return order, jax.nn.softmax(jnp.take_along_axis(logits, order, 1)).cumsum(1)


def make_cases(batch: int, vocabulary: int) -> dict[str, Case]:
    generator = np.random.default_rng(0)
    logits = 3 * generator.standard_normal((batch, vocabulary), np.float32)
    # As in a text, a few ids recur very often.
    ranks = generator.zipf(1.2, (batch, SEEN_IDS)) % vocabulary
    ids = generator.permutation(vocabulary)[ranks].astype(np.int32)
    routers = generator.standard_normal((batch, 512), np.float32)
    slots = np.divmod(generator.permutation(PAGES * PAGE_SIZE)[:ROWS].astype(np.int32), PAGE_SIZE)
    pool, new = np.zeros((PAGES, 8, PAGE_SIZE, 64), jnp.bfloat16), generator.normal(size=(ROWS, 8, 64))
    counted = np.zeros((ROWS, vocabulary), np.int32), np.arange(ROWS, dtype=np.int32), ids[0, :ROWS]
    controls = Sampling(0.7, 40, 0.9, seed=0).controls(batch)
    ops = "set", "add", "multiply", "min", "max"
    return {
        **{f"penalty_{op}": Case(partial(penalty, op), (logits, ids), True) for op in ops},
        "counts": Case(lambda counts, rows, ids: counts.at[rows, ids].add(2), counted, True),
        "pool": Case(
            lambda pool, a, b, new: pool.at[a, :, b].set(new), (pool, *slots, new.astype(pool.dtype)), True
        ),
        **{f"top_k_{k}": Case(partial(jax.lax.top_k, k=k), (logits,)) for k in (5, 50, 1000)},
        "router_8_of_128": Case(partial(jax.lax.top_k, k=8), (routers[:, :128],)),
        "router_10_of_512": Case(partial(jax.lax.top_k, k=10), (routers,)),
        "sort": Case(jnp.sort, (logits,)),
        "argsort_bfloat16": Case(jnp.argsort, (logits.astype(jnp.bfloat16),)),
        "top_p": Case(top_p, (logits,)),
        "sampler": Case(choose, (logits.astype(jnp.bfloat16), controls, np.int32(0))),
    }


def check(name: str, ours: Any, xla: Any) -> None:
    for got, want in zip(*map(jax.tree.leaves, jax.device_get((ours, xla))), strict=True):
        is_rounded = got.dtype == jnp.float32
        if not (relative_error(got, want) <= FLOAT32_TOLERANCE if is_rounded else np.array_equal(got, want)):
            raise SystemExit(f"{name} differs from XLA.")


def run_case(case: Case, engine: str, steps: int) -> tuple[Any, float, float]:
    """The results of one step, the seconds that compiling took, and a step's microseconds."""
    step = FlatStep(case.step, jax.device_put(case.args), donate_argnums=[0] if case.is_in_place else [])
    started = time.perf_counter()
    results = jax.block_until_ready(jax.jit(step.function(engine))(*step.arrays))
    compile_seconds = time.perf_counter() - started
    return (
        results,
        round(compile_seconds, 1),
        round(Loop(step, engine, steps).microseconds(step.arrays, 5), 1),
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help="all of them by default")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--vocabulary", type=int, default=128_256)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--explain", metavar="CARD", help="print each plan for this card, and run nothing")
    options = parser.parse_args(argv)
    if options.vocabulary < 1000 or min(options.batch, options.steps) < 1:
        parser.error("the vocabulary must be 1,000 or more, and the batch and the steps 1 or more")
    cases = make_cases(options.batch, options.vocabulary)
    if unknown := set(options.cases) - cases.keys():
        parser.error(f"no case {', '.join(sorted(unknown))}: choose from {', '.join(cases)}")
    for name in options.cases or cases:
        case = cases[name]
        if options.explain:
            print(name, jax_mpk.explain(case.step, *case.args, target=options.explain), sep="\n")
            continue
        ours, compile_s, mpk_us = run_case(case, "mpk", options.steps)
        xla, _, xla_us = run_case(case, "xla", options.steps)
        check(name, ours, xla)
        row = {"case": name, "batch": options.batch, "mpk_us": mpk_us, "xla_us": xla_us}
        print(
            json.dumps(row | {"speedup": round(xla_us / mpk_us, 2), "mpk_compile_s": compile_s}), flush=True
        )


if __name__ == "__main__":
    main()
