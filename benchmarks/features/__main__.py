"""Times a decoder with experts, quantised weights, a paged cache or token trees, on random weights.

    python -m benchmarks.features --shape qwen3-30b-a3b mlp=einsum mlp=ragged,routing=grouped
    python -m benchmarks.features --shape qwen3-8b default weights=int8_after weights=nibbles
    python -m benchmarks.features --batch 8 --position 1024 default cache=paged
    python -m benchmarks.features --shape qwen3-8b --tokens 8 --explain h100 mask=tree

A variant is "default", a part such as "weights" for all its choices, or choices joined by commas.
"""

import argparse
import dataclasses
import json
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax

import jax_mpk
from benchmarks.features.decoder import Arrays, Decoder
from benchmarks.features.variants import CHOICES, SHAPES, Sizes, Variant
from benchmarks.spellings import device_draws
from jax_mpk.bench.timing import time_loops


def time_decoder(decoder: Decoder, position: int, dtype: str, steps: int, engines: Sequence[str]) -> Arrays:
    """Microseconds a step under each engine, from one compiled loop of greedy steps."""

    def advance(weights: Arrays, cache: Any, inputs: Arrays) -> tuple[Any, Any, Any]:
        logits, cache = decoder.step(weights, cache, inputs)
        return cache, logits.argmax(-1), inputs["lengths"] + 1

    draw, inputs = device_draws(), jax.device_put(decoder.inputs(position))
    weights, cache = decoder.weights(dtype, draw), decoder.cache(dtype, draw)
    row: Arrays = {"variant": str(decoder.variant)}
    for engine in engines:
        step = jax_mpk.megakernel(advance) if engine == "mpk" else advance

        def loop(weights: Arrays, inputs: Arrays, cache: Any, step: Any = step) -> Any:
            def body(_: Any, state: Any) -> Any:
                return step(weights, state[0], inputs | {"tokens": state[1], "lengths": state[2]})

            cache, *last = jax.lax.fori_loop(0, steps, body, (cache, inputs["tokens"], inputs["lengths"]))
            return cache, last

        start = time.perf_counter()
        compiled = jax.jit(loop, donate_argnums=2).lower(weights, inputs, cache).compile()
        row[f"{engine}_compile_s"] = round(time.perf_counter() - start, 1)
        seconds, cache = time_loops(partial(compiled, weights, inputs), cache, repeats=5)
        row[f"{engine}_us"] = round(seconds / steps * 1e6, 1)
    return row


def _variants(names: Sequence[str]) -> list[Variant]:
    spelled = [[f"{name}={one}" for one in CHOICES[name]] if name in CHOICES else [name] for name in names]
    return [Variant.parse(text) for texts in spelled for text in texts]


def main(argv: Sequence[str] | None = None) -> None:
    choices = "\n".join(f"{part}: {' '.join(names)}" for part, names in CHOICES.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=choices, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("variants", nargs="+", metavar="VARIANT")
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.2-1b")
    parser.add_argument("--position", type=int, default=128)
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--engines", nargs="+", choices=["mpk", "xla"], default=["mpk"])
    parser.add_argument("--explain", metavar="TARGET", help="print each plan for a card, and time nothing")
    names = [field.name for field in dataclasses.fields(Sizes)]
    for name in names:
        parser.add_argument(f"--{name.replace('_', '-')}", type=int)
    options = parser.parse_args(argv)
    changes = {name: value for name in names if (value := getattr(options, name)) is not None}
    sizes = SHAPES[options.shape].replace(**{"capacity": options.position + 128} | changes)
    if options.position + options.steps + sizes.tokens > sizes.capacity:
        parser.error("the steps would run past the cache's capacity")
    try:
        variants = _variants(options.variants)
    except ValueError as error:
        parser.error(str(error))
    if sizes.capacity % sizes.page and any(variant.cache.startswith("paged") for variant in variants):
        parser.error("the capacity must be a whole number of pages")

    for variant in variants:
        decoder = Decoder(variant, sizes)
        if options.explain:
            arguments = decoder.abstract_arguments(options.dtype)
            print(variant, jax_mpk.explain(decoder.step, *arguments, target=options.explain), "", sep="\n")
        else:
            row = time_decoder(decoder, options.position, options.dtype, options.steps, options.engines)
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
