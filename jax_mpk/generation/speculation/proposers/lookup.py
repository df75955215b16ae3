"""Looks a text's end up in the text itself."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...sampling import Controls
from ...step import Weights
from ..trees import Tree, ancestors_of
from ..verification import Texts
from .base import Drafting, Proposer

LONGEST_MATCH = 8  # tokens; among matches as long as this, the latest wins


def first_branch(size: int, branches: bool = True) -> int:
    return size - 1 - size // 4 * branches


def look_up(text: jax.Array, length: jax.Array, size: int, branches: bool = True) -> Tree:
    """What followed the best earlier match of the end of text[:length], and the best rival to that."""
    slots = jnp.arange(len(text), dtype=jnp.int32)
    # matched[s] counts the tokens before slot s that equal those at the text's end.
    matched, unbroken = jnp.zeros_like(slots), slots < length
    for back in range(1, LONGEST_MATCH + 1):
        unbroken &= (slots >= back) & (jnp.roll(text, back) == text[length - back])
        matched += unbroken

    def continuation(merit: jax.Array, count: int) -> jax.Array:
        start = jnp.where((merit == merit.max()) & (slots < length), slots, 0).max()
        return text[start + jnp.arange(count) % (length - start)]  # one that reaches the end repeats

    first = continuation(matched, first_branch(size, branches))
    second = continuation(jnp.where(text == first[0], -1, matched), size - 1 - len(first))
    parents = [0 if node == len(first) else node for node in range(size - 1)]
    chance = (matched.max() + 0.1) / (matched.max() + 2)  # that a match of this length goes on
    tokens = jnp.concatenate([text[length - 1][None], first, second])
    return Tree(tokens, jnp.asarray(ancestors_of(parents)), np.arange(size) * jnp.log(chance))


class LookupProposer(Proposer):
    def __init__(self, branches: bool = True) -> None:
        self._branches = branches  # a model's own step takes no tree's mask, so it gets a chain

    def depth(self, size: int) -> int:
        return first_branch(size, self._branches)

    def propose(
        self, weights: list[Weights], held: Drafting, texts: Texts, controls: Controls, pages: Any, size: int
    ) -> tuple[Tree, Drafting]:
        return jax.vmap(partial(look_up, size=size, branches=self._branches))(
            texts.tokens, texts.position + 1
        ), held
