"""The decode step as a pure function, and its compiled loop."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jax_mpk
from jax_mpk.models import Cache, Decoder
from jax_mpk.models.experts import Experts
from jax_mpk.models.memory import size_in_bytes

from .sampling import Controls, choose

ENGINES = ("mpk", "xla")
MAX_BATCH = 16

Weights = list[jax.Array]
State = tuple[Cache, jax.Array, jax.Array]  # the cache, and each row's next token to feed and its position
Step = Callable[[Weights, Cache, jax.Array, jax.Array, Controls], State]


def require_engine(engine: str) -> None:
    if engine not in ENGINES:
        raise ValueError(f"The engine must be {' or '.join(ENGINES)}, not {engine!r}.")


def require_batch(batch: int) -> None:
    if not 1 <= batch <= MAX_BATCH:
        raise ValueError(
            f"A batch must have 1 to {MAX_BATCH} rows, not {batch}: run several batches instead."
        )


def full_precision(dtype: Any) -> contextlib.AbstractContextManager[Any]:
    """Keeps XLA from multiplying float32 as TensorFloat-32, which it does by default on a GPU."""
    return jax.default_matmul_precision("highest") if dtype == jnp.float32 else contextlib.nullcontext()


def step_function(structure: Any) -> Step:
    """For a model flattened by jax.tree.flatten: feeds a token to each row, and chooses the next."""

    def decode_step(
        weights: Weights, cache: Cache, tokens: jax.Array, positions: jax.Array, controls: Controls
    ) -> State:
        model = structure.unflatten(weights)
        with full_precision(model.dtype):
            logits, cache = model(tokens[:, None], positions, cache)
        return cache, choose(logits[:, 0], controls, positions[0]), positions + 1

    return decode_step


def abstract_arguments(model: Decoder, batch: int, capacity: int, controls: Controls) -> tuple[Any, ...]:
    """The shapes of a step's arguments."""
    rows = jax.ShapeDtypeStruct((batch,), jnp.int32)
    arguments = (jax.tree.leaves(model), model.cache_shapes(batch, capacity), rows, rows, controls)
    return tuple(jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arguments))


def compile_loop(
    model: Decoder, engine: str, steps: int, batch: int, capacity: int, controls: Controls
) -> jax.stages.Compiled:
    """Takes a step's arguments, donating the cache. Gives the final State and the tokens [steps, B]."""
    shapes, layout = jax.tree.flatten(abstract_arguments(model, batch, capacity, controls))
    return _compile_loop(jax.tree.structure(model), engine, steps, layout, tuple(shapes))


@functools.lru_cache(maxsize=32)
def _compile_loop(structure: Any, engine: str, steps: int, layout: Any, shapes: Any) -> jax.stages.Compiled:
    step = step_function(structure)
    if engine == "mpk":
        step = jax_mpk.megakernel(step)

    def decode_loop(
        weights: Weights, cache: Cache, tokens: jax.Array, positions: jax.Array, controls: Controls
    ) -> tuple[State, jax.Array]:
        def advance(state: State, _: None) -> tuple[State, jax.Array]:
            state = step(weights, *state, controls)
            return state, state[1]

        return jax.lax.scan(advance, (cache, tokens, positions), length=steps)

    return jax.jit(decode_loop, donate_argnums=1).lower(*layout.unflatten(shapes)).compile()


def bytes_per_step(
    model: Decoder, batch: int, position: float, tokens: int = 1, int8_cache: bool = False
) -> int:
    """What a step must read: the visible cache, and the weights less unused table rows and experts."""
    config, fed = model.config, batch * tokens
    weights: float = size_in_bytes(model)
    for table in model.lookup_tables():
        weights -= max(0, 1 - fed / table.num_embeddings) * size_in_bytes(table)
    if config.routing:
        experts = [module for _, module in nnx.iter_graph(model) if isinstance(module, Experts)]
        weights -= (1 - config.routing.share_read(fed)) * size_in_bytes(experts)
    slots = sum(min(position + 1, kind.window or position + 1) + tokens - 1 for kind in config.layers)
    return round(weights + slots * size_in_bytes(model.cache_shapes(batch, 1, int8_cache)[0]))
