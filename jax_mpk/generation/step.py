"""The decode step as a pure function, and its compiled loop."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import jax_mpk
from jax_mpk.models import Cache, Decoder, Span
from jax_mpk.models.caches import State as LayerState
from jax_mpk.models.caches import capacity_of
from jax_mpk.models.experts import Experts
from jax_mpk.models.memory import size_in_bytes
from jax_mpk.models.parallel import BY_HEAD, WHOLE, Devices, shard_shapes, weight_specs

from .bans import without_banned
from .sampling import Controls, choose
from .served import dtype_of, run_model
from .trees import MAX_TREE_SIZE, tree_positions, tree_span

ENGINES = ("mpk", "xla")
MAX_ROWS = 64

Weights = list[jax.Array]
State = tuple[Cache, jax.Array, jax.Array]  # the cache, and each row's next token to feed and its position


class Layout(NamedTuple):
    """What sets a step apart from one token a row in a contiguous cache."""

    ancestors: Any = None  # [B, T, W], as from ancestor_words. The tokens fed and chosen are then [B, T]
    pages: Any = None  # [B, N]: each row's pages, if the cache is a pool
    window_pages: Any = None  # as in a Span

    def span(self, positions: jax.Array, capacity: int) -> Span:
        if self.ancestors is None:
            span = Span.causal(positions, 1, capacity, self.pages)
        else:
            span = tree_span(positions, self.ancestors, capacity, self.pages)
        return span._replace(window_pages=self.window_pages)


def split_pages(table: jax.Array, width: int) -> tuple[jax.Array, jax.Array | None]:
    """Each row's pages in the main pool, and those of its windowed layers if they follow."""
    return table[:, :width], table[:, width:] if table.shape[1] > width else None


Step = Callable[[Weights, Cache, jax.Array, jax.Array, Controls, Layout], State]


def require_engine(engine: str) -> None:
    if engine not in ENGINES:
        raise ValueError(f"The engine must be {' or '.join(ENGINES)}, not {engine!r}.")


def require_batch(batch: int, most: int = MAX_ROWS) -> None:
    if not 1 <= batch <= most:
        raise ValueError(f"A batch must have 1 to {most} rows, not {batch}: run several batches instead.")


def require_tree(model: Any, size: int, most: int = MAX_TREE_SIZE) -> None:
    if not 1 <= size <= most:
        raise ValueError(f"A step takes 1 to {most} tokens a row, not {size}.")
    if size > 1 and not isinstance(model, Decoder):
        raise TypeError(f"Speculation needs a model from jax_mpk.load, not {type(model).__name__}.")
    if size > 1 and model.config.is_recurrent:
        raise ValueError(
            "Speculation is not supported for a model with recurrent layers, whose state cannot take back "
            "a wrong guess: feed one token a step."
        )
    # A window is counted in slots, which within a tree are not positions.
    if size > 1 and (window := min(kind.window or size for kind in model.config.layers)) < size:
        raise ValueError(
            f"A tree of {size} tokens is not supported with a sliding window of {window}: use a smaller tree."
        )


def on_engine(engine: str, step: Callable[..., Any], fallback: bool = False) -> Callable[..., Any]:
    return jax_mpk.megakernel(step, fallback=fallback) if engine == "mpk" else step


def full_precision(dtype: Any) -> contextlib.AbstractContextManager[Any]:
    """Keeps XLA from multiplying float32 as TensorFloat-32, which it does by default on a GPU."""
    return jax.default_matmul_precision("highest") if dtype == jnp.float32 else contextlib.nullcontext()


def logits_of(
    structure: Any, weights: Weights, cache: Any, tokens: jax.Array, positions: jax.Array, layout: Layout
) -> tuple[jax.Array, Any]:
    """Feeds tokens to a model that jax.tree.flatten took apart. Gives logits [B, T, V] and the new cache."""
    model, nesting = structure.unflatten(weights), jax.tree.structure(cache)
    span = layout.span(positions, capacity_of(cache, layout.pages))
    with full_precision(dtype_of(model)):
        logits, cache = run_model(model, tokens.reshape(len(tokens), -1), span, cache)
    return logits, jax.tree.unflatten(nesting, jax.tree.leaves(cache))


def step_function(structure: Any) -> Step:
    """For a model flattened by jax.tree.flatten: feeds tokens, and chooses the one to follow each."""

    def decode_step(
        weights: Weights,
        cache: Cache,
        tokens: jax.Array,
        positions: jax.Array,
        controls: Controls,
        layout: Layout,
    ) -> State:
        logits, cache = logits_of(structure, weights, cache, tokens, positions, layout)
        logits = without_banned(logits, controls.banned)
        if layout.ancestors is None:
            return cache, choose(logits[:, 0], controls, positions), positions + 1
        places = tree_positions(positions, layout.ancestors)
        return cache, jax.vmap(choose, (1, None, 1), 1)(logits, controls, places), positions + 1

    return decode_step


def step_specs(model: Decoder) -> tuple[Any, Any]:
    """Where a Step's arguments and its results lie, if the model is on several devices."""
    return (weight_specs(model), BY_HEAD, *[WHOLE] * 4), (BY_HEAD, WHOLE, WHOLE)


def shapes_of(arrays: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arrays)


def compile_loop(
    model: Decoder, engine: str, steps: int, *arguments: Any, fallback: bool = False
) -> jax.stages.Compiled:
    """Compiles for a step's arguments after the weights, real or abstract.

    The loop takes them all, and donates the cache. It gives the final State, and each step's tokens.
    """
    weights, structure = jax.tree.flatten(model)
    shapes, nesting = jax.tree.flatten(shapes_of((weights, *arguments)))
    return _compile_loop(structure, engine, fallback, steps, nesting, tuple(shapes))


@functools.lru_cache(maxsize=32)
def _compile_loop(
    structure: Any, engine: str, fallback: bool, steps: int, nesting: Any, shapes: Any
) -> jax.stages.Compiled:
    step = on_engine(engine, step_function(structure), fallback)

    def decode_loop(
        weights: Weights,
        cache: Cache,
        tokens: jax.Array,
        positions: jax.Array,
        controls: Controls,
        layout: Layout,
    ) -> tuple[State, jax.Array]:
        def advance(state: State, _: None) -> tuple[State, jax.Array]:
            state = step(weights, *state, controls, layout)
            return state, state[1]

        return jax.lax.scan(advance, (cache, tokens, positions), length=steps)

    arguments = nesting.unflatten(shapes)
    model = structure.unflatten(arguments[0])
    in_specs, state_specs = step_specs(model)
    loop = Devices(model.devices).jit(decode_loop, in_specs, (state_specs, WHOLE), donate_argnums=1)
    return loop.lower(*arguments).compile()


def bytes_per_step(
    model: Decoder, batch: int, position: float, tokens: int = 1, kv_cache_dtype: str | None = None
) -> int:
    """What each device reads in a step: the visible cache, and the weights less unused rows and experts."""
    row_bytes = cache_bytes(model, kv_cache_dtype)(position, tokens)
    return round(weight_bytes(model, batch * tokens) + batch * row_bytes)


def weight_bytes(model: Decoder, fed: int) -> float:
    model = shard_shapes(model)
    weights: float = size_in_bytes(model)
    for table in model.lookup_tables():
        weights -= max(0, 1 - fed / table.embedding.shape[0]) * size_in_bytes(table)
    if routing := model.config.routing:
        experts = [module for _, module in nnx.iter_graph(model) if isinstance(module, Experts)]
        weights -= (1 - routing.share_read(fed)) * size_in_bytes(experts)
    return weights


def cache_bytes(model: Decoder, kv_cache_dtype: str | None = None) -> Callable[[float, int], float]:
    """What one row reads of its cache on each device, by its position and the tokens that it feeds."""
    shapes, state_bytes, token_bytes = model.cache_shapes(1, 1, kv_cache_dtype), 0, Counter[float]()
    for depth, kind in enumerate(model.config.layers):
        cache = shapes[model.config.owner_of(depth)]
        if isinstance(cache, LayerState):
            state_bytes += size_in_bytes(cache)
        else:
            token_bytes[kind.window or math.inf] += size_in_bytes(cache) // model.devices
    return lambda position, tokens: (
        state_bytes
        + sum(size * (min(position + 1, window) + tokens - 1) for window, size in token_bytes.items())
    )
