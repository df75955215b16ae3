"""Which tokens a request may write next, as the bits that the sampler reads. No JAX."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par

from .grammars import problem_of

_executor = functools.cache(LLExecutor)


@dataclass
class Constraint:
    """A request's grammar and its `min_tokens`, as far as its text has come."""

    stops: Collection[int]
    least: int  # tokens before any of those
    matcher: LLMatcher | None = None
    vocabulary: LLTokenizer | None = None
    ends: Collection[int] = ()  # the tokens with which the grammar may end

    @property
    def binds(self) -> bool:
        return self.matcher is not None or self.least > 0

    @property
    def is_complete(self) -> bool:
        """Whether the grammar allows nothing more."""
        return self.matcher is not None and self.matcher.is_stopped()

    def accept(self, token: int) -> None:
        self.least -= 1
        if self.matcher is not None:
            self.matcher.consume_token(token)

    def error(self) -> ValueError | None:
        """Some grammars prove too complex only part of the way through a text."""
        if self.matcher is not None and self.matcher.is_error():
            return ValueError(f"The grammar could not be followed any further: {problem_of(self.matcher)}.")
        return None

    def copy(self) -> Constraint:
        return replace(self, matcher=self.matcher and self.matcher.deep_copy())

    def after(self, token: int) -> Constraint | None:
        """A copy that has taken a draft token, unless no text goes on after that."""
        own = self.copy()
        own.accept(token)
        return None if own.is_complete else own

    def settle(self, mask: np.ndarray) -> None:
        """In a mask that holds the grammar's own."""
        if self.error():  # the request fails by that, and must not spoil its batch with a row of no tokens
            mask[:] = 0xFFFFFFFF
        elif self.matcher and self.matcher.is_accepting():
            _allow(mask, self.ends)
        elif self.matcher and self.vocabulary:
            # Where forced text spells a special token, llguidance forces that token, and then refuses it.
            forced = self.matcher.compute_ff_tokens()[:1]
            if forced and not self.matcher.validate_tokens(forced):
                mask[:] = 0
                letter = self.matcher.compute_ff_bytes().decode(errors="ignore")[:1]
                _allow(mask, self.vocabulary.greedy_tokenize(letter)[:1])
        if self.least > 0:
            kept = mask.copy()
            for token in self.stops:
                kept[token >> 5] &= ~np.uint32(1 << (token & 31))
            if kept.any():  # or the grammar has no other way on
                mask[:] = kept


def _allow(mask: np.ndarray, tokens: Collection[int]) -> None:
    for token in tokens:
        mask[token >> 5] |= 1 << (token & 31)


class MaskedTree(NamedTuple):
    """A request's tokens in a step. The first is its text's last, and any others are draft tokens."""

    constraint: Constraint
    first_row: int
    tokens: Sequence[int] = (0,)
    parents: Sequence[int] = (0,)


def masks_for(trees: Sequence[MaskedTree], rows: int, vocabulary: int) -> np.ndarray:
    """[rows, words], with a bit for each token that is allowed. Other rows allow all."""
    # A tokenizer may have more tokens than its model.
    sizes = [tree.constraint.vocabulary.vocab_size for tree in trees if tree.constraint.vocabulary]
    masks = np.full((rows, words_for(max([vocabulary, *sizes]))), 0xFFFFFFFF, np.uint32)
    level = [(tree, 0, tree.constraint) for tree in trees]
    while level:
        matchers = [(own.matcher, tree.first_row + node) for tree, node, own in level if own.matcher]
        if matchers:
            fill_next_token_bitmask_par(_executor(), matchers, masks.view(np.int32))
        above, level = level, []
        for tree, node, own in above:
            own.settle(mask := masks[tree.first_row + node])
            for child in range(node + 1, len(tree.tokens)):
                token = tree.tokens[child]
                is_allowed = tree.parents[child] == node and mask[token >> 5] >> (token & 31) & 1
                if is_allowed and (after := own.after(token)):
                    level.append((tree, child, after))
    return masks[:, : words_for(vocabulary)]


def words_for(vocabulary: int) -> int:
    return -(-vocabulary // 32)
