"""What the engine asks of a source of draft tokens."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ...sampling import Controls
from ...sampling.sampler import scores_of
from ...step import Layout, Weights
from ..trees import Tree
from ..verification import Texts

_LEAST_LOGPROB, _MOST_LOGPROB = -12.0, -1e-3  # a child must rank below its parent, even in a broken draft


class Drafting(NamedTuple):
    """What a proposer carries from step to step."""

    pool: Any = None
    memory: Any = None  # [B, ...], which is zeros for a request that has not just speculated


class Proposer:
    """Weights come as a list, with the model's and then any draft's."""

    taps: tuple[int, ...] = ()  # the model's layers whose outputs `commit` needs, after every kind of step
    memory: jax.ShapeDtypeStruct | None = None  # for one request
    lag = 0  # tokens by which its cache may trail the model's. One that trails skips plain steps

    def depth(self, size: int) -> int:
        """The most draft tokens on one path, in a tree of so many nodes."""
        raise NotImplementedError

    def slots(self, size: int) -> int:
        """That a step writes in either cache, from the text's last token on."""
        return size

    def passes(self, size: int) -> list[int]:
        """The tokens that each pass of the draft takes, for one request."""
        return []

    def propose(
        self, weights: list[Weights], held: Drafting, texts: Texts, controls: Controls, pages: Any, size: int
    ) -> tuple[Tree, Drafting]:
        """A tree under each text's last token."""
        raise NotImplementedError

    def commit(
        self,
        weights: list[Weights],
        held: Drafting,
        tapped: Any,
        following: jax.Array,
        slots: jax.Array,
        layout: Layout,
    ) -> Drafting:
        """After the model took some tokens [B, T] into these slots [B] on. Negative ones follow junk."""
        return held


class Choices(NamedTuple):
    """The likeliest next tokens, [..., K], best first."""

    tokens: Any
    logprobs: Any


def likeliest(
    logits: jax.Array,
    positions: jax.Array,
    controls: Controls,
    count: int,
    ids: Any = None,
    vocabulary: int = 0,
) -> Choices:
    """For a draft's logits [B, T, V] at these positions [B, T]. ids are its tokens in a larger vocabulary.

    With the noise that the model will get at each position, the two tend to draw the same token.
    """
    batch, tokens, _ = logits.shape
    own = controls._replace(penalties=None, counts=None, banned=None)
    own = jax.tree.map(lambda rows: jnp.repeat(rows, tokens, 0), own)
    scores = scores_of(logits.reshape(batch * tokens, -1), own, positions.ravel(), ids, vocabulary)
    best, found = jax.lax.top_k(scores, count)
    # The draft's doubt is in its logits, and does not grow as they are divided by the temperature.
    scale = 1 if own.key is None else 1 / jnp.maximum(own.inverse_temperature, 1)
    peak = best[:, :1].astype(jnp.float32)
    total = jnp.exp((scores - peak) * scale).sum(-1, keepdims=True)
    logprobs = (best - peak) * scale - jnp.log(total)
    logprobs = jnp.where(logprobs > _LEAST_LOGPROB, jnp.minimum(logprobs, _MOST_LOGPROB), _LEAST_LOGPROB)
    found = found if ids is None else jnp.take(ids, found, mode="clip")
    return Choices(*(array.reshape(batch, tokens, count) for array in (found, logprobs)))
