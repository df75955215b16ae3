"""The engine's decode loop, compiled for a workload's arguments."""

from __future__ import annotations

import functools
from typing import Any

import jax

from jax_mpk.generation.runner.decode_loop import DecodeLoop, Fed, Progress, Round
from jax_mpk.generation.sampling import Controls, Features
from jax_mpk.generation.step import Layout, ModelStep, Weights, kernel_wrapper, shapes_of
from jax_mpk.models import Cache, Decoder
from jax_mpk.models.parallel import BY_HEAD, WHOLE, Devices, weight_specs


def step_specs(model: Decoder) -> tuple[Any, Any]:
    """Where a step's arguments and its results lie, if the model is on several devices."""
    return (weight_specs(model), BY_HEAD, *[WHOLE] * 4), (BY_HEAD, WHOLE, WHOLE)


def compile_loop(
    model: Decoder, engine: str, steps: int, *arguments: Any, fallback: bool = False
) -> jax.stages.Compiled:
    """Compiles for a step's arguments after the weights, real or abstract.

    The loop takes them all, and donates the cache. It gives the new cache, and each step's tokens.
    """
    weights, structure = jax.tree.flatten(model)
    shapes, nesting = jax.tree.flatten(shapes_of((weights, *arguments)))
    return _compile_loop(structure, engine, fallback, steps, nesting, tuple(shapes))


@functools.lru_cache(maxsize=32)
def _compile_loop(
    structure: Any, engine: str, fallback: bool, steps: int, nesting: Any, shapes: Any
) -> jax.stages.Compiled:
    arguments = nesting.unflatten(shapes)
    model = structure.unflatten(arguments[0])
    loop = DecodeLoop(model, ModelStep(structure, kernel_wrapper(engine, fallback)), steps, Features())

    def run(
        weights: Weights,
        cache: Cache,
        tokens: jax.Array,
        positions: jax.Array,
        controls: Controls,
        layout: Layout,
    ) -> tuple[Cache, jax.Array]:
        lanes = len(layout.last_positions)
        progress, fed = (
            Progress(tokens[:lanes], positions[:lanes]),
            Fed(tokens, positions) if len(tokens) > lanes else None,
        )
        (cache,), _, given = loop([weights], [cache], Round(progress, controls, layout, fed))
        return cache, given.chosen

    jitted = Devices(model.devices).jit(run, step_specs(model)[0], (BY_HEAD, WHOLE), donate_argnums=1)
    return jitted.lower(*arguments).compile()
