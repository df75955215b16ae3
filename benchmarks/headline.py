"""Times the step of benchmarks/tuned_step.py under jax_mpk and XLA, and prints the tables "Against XLA".

    python -m benchmarks.headline
    python -m benchmarks.headline llama-3.2-1b:8 qwen3-30b-a3b

A row is SHAPE[:BATCH[:POSITION]], by default at batch 1 and position 128. With none, both tables run.
"""

import argparse
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_mpk
from benchmarks.decoder import SHAPES
from benchmarks.tuned_step import TunedModel
from jax_mpk.bench import REPEATS, STEPS, ParityError
from jax_mpk.comparison.flat_step import FlatStep
from jax_mpk.comparison.loop import Loop
from jax_mpk.tolerance import relative_error

SPARE_SLOTS = 128
NAMES = {
    "smollm2-135m": "SmolLM2-135M",
    "qwen3-0.6b": "Qwen3-0.6B",
    "llama-3.2-1b": "Llama-3.2-1B",
    "qwen3-8b": "Qwen3-8B",
    "qwen3-30b-a3b": "Qwen3-30B-A3B",
}
TABLES = [
    [
        "smollm2-135m",
        "qwen3-0.6b",
        *("llama-3.2-1b", "llama-3.2-1b:1:4096", "llama-3.2-1b:1:32000", "llama-3.2-1b:8"),
        *("qwen3-8b", "qwen3-8b:8"),
        "qwen3-30b-a3b",
    ],
    [f"{shape}:{batch}" for shape in ("llama-3.2-1b", "qwen3-8b") for batch in (16, 32, 64)]
    + ["qwen3-8b:128", "qwen3-8b:256", "qwen3-30b-a3b:8"],
]
HEADER = "| Shape | Batch | Position | jax_mpk | XLA | Speed-up | Weights read, TB/s |\n" + "|---" * 7 + "|"


class Row(NamedTuple):
    name: str
    model: TunedModel
    position: int


def parse_row(text: str) -> Row:
    shape, *numbers = text.split(":")
    if shape not in NAMES:
        raise ValueError(f"the shape must be one of {', '.join(NAMES)}, not {shape!r}")
    batch, position, *extra = [*numbers, *["1", "128"][len(numbers) :]]
    if extra or not (batch.isdecimal() and position.isdecimal() and int(batch)):
        raise ValueError(f"a row is SHAPE[:BATCH[:POSITION]] with a batch of 1 or more, not {text!r}")
    sizes = SHAPES[shape].replace(batch=int(batch), capacity=int(position) + SPARE_SLOTS)
    model = TunedModel(sizes, norms_heads=shape.startswith("qwen3"), has_experts=shape == "qwen3-30b-a3b")
    return Row(NAMES[shape], model, int(position))


def check_step(model: TunedModel, step: Callable[..., Any], *args: Any, expected: Any = None) -> None:
    """A coarse guard against timing a wrong kernel.

    The tests' tolerance needs a float32 copy of the weights, and a rounding may change a token's experts.
    """
    most_error, worst_rank = (0.5, 500) if model.has_experts else (0.15, 20)
    xla_cache, logits = expected or jax.jit(model.forward)(*args)
    cache, token, _ = jax.jit(step)(*args)
    jax_mpk.check(token)
    error = relative_error(*(np.asarray(each[-1][1][:, :, args[-1]]) for each in (cache, xla_cache)))
    rank = int((logits > jnp.take_along_axis(logits, token[:, None], -1)).sum(-1).max())
    if not (error < most_error and rank < worst_rank):
        raise ParityError(f"The last layer's new values are off by {error:.2g}, and a token ranks {rank}.")


def time_step(step: Callable[..., Any], engine: str, *args: Any) -> float:
    """Microseconds a step, with each loop's dispatch. The cache, the token and the position are carried."""
    flat = FlatStep(step, args, donate_argnums=(1, 2, 3))
    return Loop(flat, engine, STEPS).microseconds(flat.arrays, REPEATS, with_dispatch=True)


def measure(row: Row) -> str:
    """One line of a table. Both engines run on the same arrays."""
    model, ours = row.model, jax_mpk.megakernel(row.model.step)
    weights, cache = model.random_arrays()
    start = jnp.arange(model.sizes.batch, dtype=jnp.int32), jnp.int32(row.position)
    check_step(model, ours, weights, cache, *start)
    xla_us, our_us = (time_step(model.step, engine, weights, cache, *start) for engine in ("xla", "mpk"))
    cells = [row.name, model.sizes.batch, f"{row.position:,}", f"{our_us:,.0f}", f"{xla_us:,.0f}"]
    cells += [f"{xla_us / our_us:.2f}\N{MULTIPLICATION SIGN}", f"{model.weight_bytes() / our_us / 1e6:.2f}"]
    return f"| {' | '.join(map(str, cells))} |"


def _reserve_memory(has_experts: bool) -> None:
    # The experts' 60 GB need more than JAX's usual share of an 80 GB card, and in one piece.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "true" if has_experts else "false")
    # jaxlib refuses the old name and the new one together.
    if has_experts and "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.92")


def measure_apart(row: Row, measure: Callable[[Row], str] = measure) -> str:
    """In a process of its own, whose end frees the device's memory."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _reserve_memory, (row.model.has_experts,)) as process:
        return process.submit(measure, row).result()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW")
    chosen = parser.parse_args(argv).rows
    try:
        tables = [[parse_row(text) for text in table] for table in ([chosen] if chosen else TABLES)]
    except ValueError as error:
        parser.error(str(error))
    for table in tables:
        print(HEADER, flush=True)
        for row in table:
            print(measure_apart(row), flush=True)
        print()


if __name__ == "__main__":
    main()
