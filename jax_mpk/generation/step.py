"""The decode step as a pure function: forward, then sample. The engine and `jax-mpk bench` both run it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jax_mpk
from jax_mpk.models import Cache, Span
from jax_mpk.models.caches import capacity_of

from .sampling import Controls, Features, choose
from .sampling.bans import without_banned
from .sampling.logprobs import LogprobArrays, logprobs_of
from .served import dtype_of, run_model
from .speculation.trees import tree_positions, tree_span

Weights = list[jax.Array]
Step = Callable[..., Any]
Wrapper = Callable[[Step], Step]


class Layout(NamedTuple):
    """What sets a step apart from one token for each of B requests in a contiguous cache.

    A mixed step feeds N > B tokens, and samples after the first B. Here B is 4, and two requests decode:

        tokens   a b c c c d d .
        owners   0 1 4 4 4 5 5 -    (rows of `pages`, which lists the prompts' after the B)
        sampled  ^ ^ ^ ^
    """

    ancestors: Any = None  # [B, T, W], as from ancestor_words. The tokens fed and chosen are then [B, T]
    pages: Any = None  # each request's pages, if the cache is a pool
    window_pages: Any = None  # as in a Span
    last_positions: Any = None  # [B]: a request that has ended stays there, in a slot that no token needs
    owners: Any = None  # [N], in a mixed step
    prompt_lengths: Any = None  # [N]: of the prompts that those tokens are part of, or 0

    def span(self, positions: jax.Array, capacity: int) -> Span:
        if self.owners is not None:
            span = Span.ragged(self.owners, positions, capacity, self.pages, None, self.window_pages)
            return span._replace(lengths=self.prompt_lengths, sampled=len(self.last_positions))
        if self.ancestors is None:
            span = Span.causal(positions, 1, capacity, self.pages)
        else:
            span = tree_span(positions, self.ancestors, capacity, self.pages)
        return span._replace(window_pages=self.window_pages)


class Extras(NamedTuple):
    """What a step gives beside its cache and its tokens."""

    positions: jax.Array  # of those tokens
    logprobs: LogprobArrays | None


def kernel_wrapper(engine: str, fallback: bool = False) -> Wrapper:
    return lambda step: jax_mpk.megakernel(step, fallback=fallback) if engine == "mpk" else step


def full_precision(dtype: Any) -> contextlib.AbstractContextManager[Any]:
    """Keeps XLA from multiplying float32 as TensorFloat-32, which it does by default on a GPU."""
    return jax.default_matmul_precision("highest") if dtype == jnp.float32 else contextlib.nullcontext()


def shapes_of(arrays: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arrays)


def logits_of(
    structure: Any, weights: Weights, cache: Any, tokens: jax.Array, positions: jax.Array, layout: Layout
) -> tuple[jax.Array, Any]:
    """Feeds tokens to a model that jax.tree.flatten took apart. Gives logits [B, T, V] and the new cache."""
    model, nesting = structure.unflatten(weights), jax.tree.structure(cache)
    span = layout.span(positions, capacity_of(cache, layout.pages))
    with full_precision(dtype_of(model)):
        logits, cache = run_model(model, tokens.reshape(len(tokens), -1), span, cache)
    return logits[: span.sampled], jax.tree.unflatten(nesting, jax.tree.leaves(cache))


def _sample(
    logits: jax.Array, positions: jax.Array, controls: Controls, ancestors: Any, logprobs: bool, top: bool
) -> tuple[jax.Array, LogprobArrays | None]:
    allowed = without_banned(logits, controls.banned)
    if ancestors is not None:
        return jax.vmap(choose, (1, None, 1), 1)(
            allowed, controls, tree_positions(positions, ancestors)
        ), None
    chosen = choose(allowed[:, 0], controls, positions[: len(logits)])
    return chosen, logprobs_of(logits[:, 0], chosen, top) if logprobs else None


def step_function(structure: Any, as_kernel: Wrapper = lambda step: step) -> Step:
    """For a model flattened by jax.tree.flatten: feeds tokens, and chooses the one to follow each.

    One token, or a greedy batch, is one kernel. Any other batch runs that greedy kernel and then a sampler's,
    so that a model is compiled once for each shape, however its requests sample.
    """

    @as_kernel
    def decode_step(
        weights: Weights,
        cache: Cache,
        tokens: jax.Array,
        positions: jax.Array,
        controls: Controls,
        layout: Layout,
        *logprobs: bool,
    ) -> tuple[Any, ...]:
        logits, cache = logits_of(structure, weights, cache, tokens, positions, layout)
        chosen, rated = _sample(logits, positions, controls, layout.ancestors, *logprobs)
        following = positions[: len(logits)] + 1
        if layout.last_positions is not None:
            following = jnp.minimum(following, layout.last_positions)
        return cache, chosen, Extras(following, rated), logits if tokens.size > 1 else None

    sample = as_kernel(_sample)

    def step(
        weights: Weights,
        cache: Cache,
        tokens: jax.Array,
        positions: jax.Array,
        controls: Controls,
        layout: Layout,
        features: Features | None = None,
    ) -> tuple[Cache, jax.Array, Extras]:
        fed = weights, cache, tokens, positions
        logprobs = (features.logprobs, features.top_logprobs) if features else (False, False)
        if tokens.size == 1 or (controls.key is None and controls.penalties is None and not any(logprobs)):
            return decode_step(*fed, controls, layout, *logprobs)[:3]
        cache, _, extras, logits = decode_step(*fed, Controls(banned=controls.banned), layout, False, False)
        chosen, rated = sample(logits, positions, controls, layout.ancestors, *logprobs)
        return cache, chosen, extras._replace(logprobs=rated)

    return step
