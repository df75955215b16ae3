"""Times a decoder in one compiled loop of greedy steps."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jax_mpk.comparison.flat_step import FlatStep
from jax_mpk.comparison.loop import Loop

from .draws import Arrays, Draw
from .model import Decoder
from .wrappers import placement


class Timing(NamedTuple):
    compile_s: float
    us_at: dict[int, float]  # a step, by position


def time_decoder(
    decoder: Decoder,
    weights: Arrays,
    draw: Draw,
    positions: Sequence[int],
    dtype: str,
    steps: int,
    engine: str,
) -> Timing:
    step, passed = decoder.bind(weights)

    def advance(weights: Any, cache: Arrays, changing: Arrays, inputs: Arrays) -> tuple[Arrays, Arrays]:
        logits, cache = step(weights, cache, inputs | changing)
        return cache, decoder.changing_inputs(changing["position"] + 1, logits.argmax(-1))

    def step_at(position: int) -> FlatStep:
        inputs = decoder.inputs(position)
        changing = decoder.changing_inputs(inputs["position"], inputs["token"])
        state = jax.device_put(
            (decoder.cache(dtype, draw, position), changing, inputs), placement(decoder.form)
        )
        return FlatStep(advance, (passed, *jax.block_until_ready(state)), donate_argnums=(1, 2))

    flat, start = step_at(positions[0]), time.perf_counter()
    loop = Loop(flat, engine, steps)
    loop.compile()
    timing = Timing(round(time.perf_counter() - start, 1), {})
    for position in positions:
        arrays = (flat if position == positions[0] else step_at(position)).arrays
        timing.us_at[position] = round(loop.microseconds(arrays, repeats=5), 1)
    return timing
