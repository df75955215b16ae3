"""Which tokens a request may write next, as the bits that the sampler reads. No JAX."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par

from .grammars import problem_of

_executor = functools.cache(LLExecutor)


class Constraint:
    """A request's grammar and its `min_tokens`, as far as its text has come."""

    def __init__(
        self, matcher: LLMatcher | None, words: int, ends: Collection[int], stops: Collection[int], least: int
    ) -> None:
        """The grammar ends with one of `ends`. None of `stops` comes until there are `least` tokens."""
        self.matcher, self.words, self.ends, self._stops, self._least = matcher, words, ends, stops, least

    @property
    def binds(self) -> bool:
        return self.matcher is not None or self._least > 0

    @property
    def is_complete(self) -> bool:
        """Whether the grammar allows nothing more."""
        return self.matcher is not None and self.matcher.is_stopped()

    def accept(self, token: int) -> None:
        self._least -= 1
        if self.matcher is not None:
            self.matcher.consume_token(token)

    def error(self) -> ValueError | None:
        """Some grammars prove too complex only part of the way through a text."""
        if self.matcher is not None and self.matcher.is_error():
            return ValueError(f"The grammar could not be followed any further: {problem_of(self.matcher)}.")
        return None

    def after(self, token: int) -> Constraint | None:
        """A copy that has taken a draft token, unless no text goes on after that."""
        own = Constraint(
            self.matcher and self.matcher.deep_copy(), self.words, self.ends, self._stops, self._least
        )
        own.accept(token)
        return None if own.is_complete else own

    def settle_stops(self, mask: np.ndarray) -> None:
        """In a mask that holds the grammar's own."""
        if self.error():  # the request fails by that, and must not spoil its batch with a row of no tokens
            mask[:] = 0xFFFFFFFF
        for token in self.ends if self.matcher is not None and self.matcher.is_accepting() else ():
            mask[token >> 5] |= 1 << (token & 31)
        if self._least > 0:
            kept = mask.copy()
            for token in self._stops:
                kept[token >> 5] &= ~np.uint32(1 << (token & 31))
            if kept.any():  # or the grammar has no other way on
                mask[:] = kept


class MaskedTree(NamedTuple):
    """A request's tokens in a step. The first is its text's last, and any others are draft tokens."""

    constraint: Constraint
    first_row: int
    tokens: Sequence[int] = (0,)
    parents: Sequence[int] = (0,)


def masks_for(trees: Sequence[MaskedTree], rows: int, vocabulary: int) -> np.ndarray:
    """[rows, words], with a bit for each token that is allowed. Other rows allow all."""
    words = words_for(vocabulary)  # a tokenizer may have more tokens than its model
    masks = np.full((rows, max([words, *(tree.constraint.words for tree in trees)])), 0xFFFFFFFF, np.uint32)
    level = [(tree, 0, tree.constraint) for tree in trees]
    while level:
        matchers = [(own.matcher, tree.first_row + node) for tree, node, own in level if own.matcher]
        if matchers:
            fill_next_token_bitmask_par(_executor(), matchers, masks.view(np.int32))
        above, level = level, []
        for tree, node, own in above:
            own.settle_stops(mask := masks[tree.first_row + node])
            for child in range(node + 1, len(tree.tokens)):
                token = tree.tokens[child]
                is_allowed = tree.parents[child] == node and mask[token >> 5] >> (token & 31) & 1
                if is_allowed and (after := own.after(token)):
                    level.append((tree, child, after))
    return masks[:, :words]


def words_for(vocabulary: int) -> int:
    return -(-vocabulary // 32)
