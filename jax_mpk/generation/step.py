"""The decode step as a pure function: forward, then sample. The engine and `jax-mpk bench` both run it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jax_mpk
from jax_mpk.models import Cache, Span
from jax_mpk.models.caches import capacity_of

from .sampling import Controls, Features, choose
from .sampling.bans import without_banned
from .sampling.logprobs import LogprobArrays, logprobs_of
from .sampling.sampler import processed
from .served import dtype_of, run_model
from .speculation.trees import tree_span

Weights = list[jax.Array]
Step = Callable[..., Any]
Wrapper = Callable[[Step], Step]

_MANY_LOGITS = 2_000_000  # numbers; for 16 rows of 151,936, the kernel takes 87 us and XLA 70


class Layout(NamedTuple):
    """What sets a step apart from one token for each of B requests in a contiguous cache.

    A mixed step feeds N > B tokens, and samples after the first B. Here B is 4, and two requests decode:

        tokens   a b c c c d d .
        owners   0 1 4 4 4 5 5 -    (rows of `pages`, which lists the prompts' after the B)
        sampled  ^ ^ ^ ^
    """

    ancestors: Any = None  # [B, T, W], as from in_words. The tokens fed and chosen are then [B, T]
    pages: Any = None  # each request's pages, if the cache is a pool
    window_pages: Any = None  # as in a Span
    last_positions: Any = None  # [B]: a request that has ended stays there, in a slot that no token needs
    owners: Any = None  # [N], in a mixed step, or where trees are ragged
    prompt_lengths: Any = None  # [N]: of the prompts that a mixed step's tokens are part of, or 0
    hidden: Any = None  # [N, W], where trees are ragged
    kept: Any = None  # [B], with ancestors: as in a Span, and by default 1

    def span(self, slots: jax.Array, capacity: int, count: int = 1) -> Span:
        """For rows that begin at these slots, with so many tokens each if they are no trees."""
        if self.owners is not None:
            span = Span.ragged(self.owners, slots, capacity, self.pages, self.hidden, self.window_pages)
            sampled = None if self.last_positions is None else len(self.last_positions)
            return span._replace(lengths=self.prompt_lengths, sampled=sampled)
        if self.ancestors is None:
            return Span.causal(slots, count, capacity, self.pages)._replace(window_pages=self.window_pages)
        span = tree_span(slots, self.ancestors, self.ancestors.shape[1], capacity, self.pages)
        kept = jnp.ones_like(slots) if self.kept is None else self.kept
        return span._replace(window_pages=self.window_pages, kept=kept)


class Extras(NamedTuple):
    """What a step gives beside its cache and its tokens."""

    positions: jax.Array  # of those tokens
    logprobs: LogprobArrays | None  # for each of them, flattened
    tapped: list[jax.Array]  # each tap's output for every token that was fed, [N, width]


def listening(span: Span, taps: Sequence[int]) -> tuple[Span, Callable[[], list[jax.Array]]]:
    """A span that hears these layers' outputs, and what gives them once the model has run."""
    heard: dict[int, jax.Array] = {}
    return span._replace(listener=heard.__setitem__ if taps else None), lambda: [heard[tap] for tap in taps]


def kernel_wrapper(engine: str, fallback: bool = False) -> Wrapper:
    return lambda step: jax_mpk.megakernel(step, fallback=fallback) if engine == "mpk" else step


def full_precision(dtype: Any) -> contextlib.AbstractContextManager[Any]:
    """Keeps XLA from multiplying float32 as TensorFloat-32, which it does by default on a GPU."""
    return jax.default_matmul_precision("highest") if dtype == jnp.float32 else contextlib.nullcontext()


def shapes_of(arrays: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arrays)


def logits_of(
    structure: Any, weights: Weights, cache: Any, tokens: jax.Array, span: Span
) -> tuple[jax.Array, Any]:
    """Feeds tokens to a model that jax.tree.flatten took apart. Gives logits [B, T, V] and the new cache."""
    model, nesting = structure.unflatten(weights), jax.tree.structure(cache)
    with full_precision(dtype_of(model)):
        logits, cache = run_model(model, tokens.reshape(len(tokens), -1), span, cache)
    return logits[: span.sampled], jax.tree.unflatten(nesting, jax.tree.leaves(cache))


class Scored(NamedTuple):
    """For each row that is sampled."""

    logits: jax.Array
    positions: jax.Array


class ModelStep:
    """For a model flattened by jax.tree.flatten: feeds tokens, and chooses the one to follow each.

    The controls have a row for each token that is chosen.

    One token, or a greedy batch, is one kernel. Any other batch runs that greedy kernel and then a sampler,
    so that a model is compiled once for each shape, however its requests sample.
    """

    def __init__(
        self,
        structure: Any,
        as_kernel: Wrapper = lambda step: step,
        taps: Sequence[int] = (),
        rates_processed: bool = False,
    ) -> None:
        def sample(scored: Scored, controls: Controls, logprobs: bool, top: bool) -> tuple[Any, Any]:
            logits = without_banned(scored.logits, controls.banned, controls.allowed)
            chosen = choose(logits, controls, scored.positions)
            if not logprobs:
                return chosen, None
            return chosen, logprobs_of(
                processed(logits, controls) if rates_processed else scored.logits, chosen, top
            )

        def decode_step(
            weights: Weights,
            cache: Cache,
            tokens: jax.Array,
            positions: jax.Array,
            controls: Controls,
            layout: Layout,
            gives_logits: bool,
            *logprobs: bool,
        ) -> tuple[Any, ...]:
            span, heard = listening(layout.span(positions, capacity_of(cache, layout.pages)), taps)
            logits, cache = logits_of(structure, weights, cache, tokens, span)
            scored = Scored(logits.reshape(-1, logits.shape[-1]), span.positions[: len(logits)].ravel())
            chosen, rated = sample(scored, controls, *logprobs)
            following = positions[: len(logits)] + 1
            if layout.last_positions is not None:
                following = jnp.minimum(following, layout.last_positions)
            extras = Extras(following, rated, [each.reshape(tokens.size, -1) for each in heard()])
            return cache, chosen.reshape(-1, *tokens.shape[1:]), extras, scored if gives_logits else None

        self._decode, self._sample, self._sample_in_xla = as_kernel(decode_step), as_kernel(sample), sample

    def __call__(
        self,
        weights: Weights,
        cache: Cache,
        tokens: jax.Array,
        positions: jax.Array,
        controls: Controls,
        layout: Layout,
        features: Features | None = None,
    ) -> tuple[Cache, jax.Array, Extras]:
        fed, features = (weights, cache, tokens, positions, controls, layout), features or Features()
        if tokens.size == 1 or (
            controls.key is None and controls.penalties is None and not features.logprobs
        ):
            return self._decode(*fed, tokens.size > 1, features.logprobs, features.top_logprobs)[:3]
        cache, scored, extras = self.forward(*fed)
        chosen, extras = self.sample(scored, extras, controls, features)
        return cache, chosen.reshape(-1, *tokens.shape[1:]), extras

    def forward(
        self,
        weights: Weights,
        cache: Cache,
        tokens: jax.Array,
        positions: jax.Array,
        controls: Controls,
        layout: Layout,
    ) -> tuple[Cache, Scored, Extras]:
        greedy = Controls(banned=controls.banned)
        cache, _, extras, scored = self._decode(
            weights, cache, tokens, positions, greedy, layout, True, False, False
        )
        return cache, scored, extras

    def sample(
        self, scored: Scored, extras: Extras, controls: Controls, features: Features
    ) -> tuple[jax.Array, Extras]:
        # The kernel is many times quicker at selecting, but XLA has more threads for noise and masks.
        selects = controls.top_k is not None or controls.top_p is not None or features.top_logprobs
        is_busy = controls.key is not None or controls.allowed is not None
        is_for_xla = (
            is_busy and scored.logits.size >= _MANY_LOGITS and not selects and jax.default_backend() != "cpu"
        )
        sample = self._sample_in_xla if is_for_xla else self._sample
        chosen, rated = sample(scored, controls, features.logprobs, features.top_logprobs)
        return chosen, extras._replace(logprobs=rated)
