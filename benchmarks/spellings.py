"""Times one decoder through megakernel in each of its spellings, on random weights.

    python -m benchmarks.spellings [FORM ...] [--positions 128 4096] [--capacity 8192] [--layers 16] ...

A form is "default", a part such as "mask" for all its choices, or choices such as "mask=ring,write=where".
With none, every choice is timed alone. The sizes default to Llama-3.2-1B's.
"""

import argparse
import dataclasses
import itertools
import json
import math
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_mpk
from benchmarks.decoder import Arrays, Decoder
from benchmarks.forms import CHOICES, Draw, Form, Sizes, random_cache, random_weights, single_forms
from jax_mpk.bench.timing import time_loops

_POOL = 4_194_301  # a prime, so that no two rows of a weight are alike


def host_draws(seed: int = 0) -> Draw:
    """Draws with NumPy, which compiles nothing."""
    generator = np.random.default_rng(seed)

    def draw(shape: tuple[int, ...], dtype: Any, mean: float, spread: float) -> Any:
        return jnp.asarray(generator.normal(mean, spread, shape).clip(-127, 127).astype(dtype))

    return draw


def device_draws() -> Draw:
    """Fills arrays on the device from one pool of random numbers, whatever their shapes."""
    pool = jnp.asarray(np.random.default_rng(0).standard_normal(_POOL, np.float32))
    offsets = itertools.count(0, 7919)

    @partial(jax.jit, static_argnums=(0, 1))
    def fill(shape: tuple[int, ...], dtype: Any, pool: Any, offset: int, mean: float, spread: float) -> Any:
        values = pool[(jnp.arange(math.prod(shape), dtype=jnp.uint32) + offset) % _POOL]
        return (values * spread + mean).astype(dtype).reshape(shape)

    def draw(shape: tuple[int, ...], dtype: Any, mean: float, spread: float) -> Any:
        return fill(shape, jnp.dtype(dtype), pool, next(offsets) % _POOL, float(mean), float(spread))

    return draw


def time_form(
    form: Form,
    sizes: Sizes,
    positions: Sequence[int],
    draw: Draw,
    dtype: str,
    steps: int,
    engine: str = "mpk",
) -> dict[str, Any]:
    """Microseconds a step at each position, from one compiled loop of greedy steps."""
    decoder = Decoder(form, sizes)
    step, weights = decoder.bind(random_weights(form, sizes, dtype, draw))

    def advance(weights: Any, cache: Arrays, inputs: Arrays) -> tuple[Arrays, Arrays]:
        logits, cache = step(weights, cache, inputs)
        return cache, decoder.inputs(logits.argmax(-1), inputs["position"].reshape(-1)[0] + 1)

    wrapped = jax_mpk.megakernel(advance) if engine == "mpk" else advance

    def loop(weights: Any, *state: Arrays) -> Any:
        return jax.lax.fori_loop(0, steps, lambda _, state: wrapped(weights, *state), state)

    def state_at(position: int) -> Any:
        inputs = decoder.inputs(np.arange(sizes.batch, dtype=np.int32), np.int32(position))
        cache = random_cache(form, sizes, dtype, draw, position)
        return jax.block_until_ready(jax.device_put((cache, inputs), decoder.placement))

    state, start = state_at(positions[0]), time.perf_counter()
    compiled = jax.jit(loop, donate_argnums=1).lower(weights, *state).compile()
    row: dict[str, Any] = {"form": str(form), "compile_s": round(time.perf_counter() - start, 1)}

    def run(counts: Any, inputs: Arrays, cache: Arrays) -> Any:
        # A cache that counts its own tokens must start each run at the same position.
        cache = jax.tree.map(lambda held, first: held if first is None else first.copy(), cache, counts)
        return compiled(weights, cache, inputs)

    for position in positions:
        cache, inputs = state_at(position)
        counts = jax.tree.map(lambda array: array.copy() if array.dtype == np.int32 else None, cache)
        seconds, _ = time_loops(partial(run, counts, inputs), cache, repeats=5)
        row[f"us_at_{position}"] = round(seconds / steps * 1e6, 1)
    return row


def _forms(names: Sequence[str]) -> list[Form]:
    forms = []
    for name in names:
        forms += (
            [Form(**{name: choice}) for choice in CHOICES[name]] if name in CHOICES else [Form.parse(name)]
        )
    return forms or single_forms()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("forms", nargs="*", metavar="FORM")
    parser.add_argument("--positions", nargs="+", type=int, default=[128, 4096])
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--engine", choices=["mpk", "xla"], default="mpk")
    for field in dataclasses.fields(Sizes):
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=int, default=field.default)
    options = parser.parse_args(argv)
    sizes = Sizes(**{field.name: getattr(options, field.name) for field in dataclasses.fields(Sizes)})
    if max(options.positions) + options.steps > sizes.capacity:
        parser.error("the steps would run past the cache's capacity")

    draw, rows = device_draws(), []
    inlines_constants = not jax.config.jax_use_simplified_jaxpr_constants  # type: ignore[attr-defined]
    for form in _forms(options.forms):
        if form.weight_source == "closed_over" and inlines_constants:
            print(json.dumps({"form": str(form), "skipped": "needs JAX_USE_SIMPLIFIED_JAXPR_CONSTANTS=1"}))
            continue
        rows.append(
            time_form(form, sizes, options.positions, draw, options.dtype, options.steps, options.engine)
        )
        print(json.dumps(rows[-1]), flush=True)
    for position in options.positions if rows else ():
        ranked = sorted((row[f"us_at_{position}"], row["form"]) for row in rows)
        (fastest, best), (slowest, worst) = ranked[0], ranked[-1]
        print(
            f"Position {position}: {fastest} us ({best}) to {slowest} us ({worst}), {slowest / fastest:.2f}x"
        )


if __name__ == "__main__":
    main()
