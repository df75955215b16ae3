"""The host's part in a masked batch: each step's allowed tokens, and each request's logit biases."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from weakref import WeakKeyDictionary

import jax
import numpy as np

from jax_mpk.runtime.host_call import Answerer

from ..sampling.masks import Constraint, MaskedTree, masks_for
from ..scheduler import Entry, RequestState
from .decode_loop import Masks
from .programs import Programs, Variant, with_row


@dataclass
class _Follower:
    """A request's constraint as far as its text has come on the device, which is ahead of the request."""

    constraint: Constraint
    position: int  # of the last token that it has taken
    has_stopped: bool = False
    error: ValueError | None = None  # that the grammar met there

    def advance(self, position: int, latest: list[int]) -> None:
        """To a position, with the tokens that end there."""
        for token in latest[len(latest) - (position - self.position) :]:
            if not self.has_stopped:
                self.has_stopped = token < 0 or token in self.constraint.stops
            if not self.has_stopped:
                self.constraint.accept(token)
                self.position, self.has_stopped = self.position + 1, self.constraint.is_complete


class BatchMasks:
    """Answers each step of one batch, on whichever thread runs its program."""

    def __init__(self, followers: dict[int, _Follower], lanes: int, rows: int, vocabulary: int) -> None:
        self._followers, self._lanes, self._rows, self._vocabulary = followers, lanes, rows, vocabulary

    def __call__(self, message: np.ndarray) -> np.ndarray:
        """For a message from `DecodeLoop`."""
        table, bound = message.reshape(self._lanes, -1).tolist(), []
        for lane, follower in self._followers.items():
            position, count, *rest = table[lane]
            follower.advance(position, rest[:count])
            if follower.constraint.binds and not follower.has_stopped:
                own = follower.constraint
                bound.append((follower, _tree(own, rest[count:]) if rest[count:] else MaskedTree(own, lane)))
        masks = masks_for([tree for _, tree in bound if tree.tokens], self._rows, self._vocabulary)
        for follower, _ in bound:
            if error := follower.constraint.error():
                follower.error, follower.has_stopped = error, True
        return masks


class Masker:
    def __init__(self, programs: Programs) -> None:
        self._programs, self._shapes = programs, cache(programs.masks)
        self._biases: jax.Array | None = None  # by request slot. The last row stays zero
        self._followers: WeakKeyDictionary[RequestState, _Follower] = WeakKeyDictionary()

    def masks(
        self, variant: Variant, lanes: Sequence[int], decodes: Sequence[Entry]
    ) -> tuple[Masks | None, Answerer | None]:
        if not variant.is_masked:
            return None, None
        slots, vocabulary = self._shapes(variant).biases.shape
        bias_rows, followers = np.full(variant.batch, slots - 1, np.int32), {}
        for lane, entry in zip(lanes, decodes, strict=True):
            state, request = entry.state, entry.state.request
            if entry.tokens and request.constraint.binds:  # none of its tokens is on its way
                self._followers[state] = _Follower(request.constraint.copy(), len(entry.tokens) - 1)
            if request.constraint.binds:
                followers[lane] = self._followers[state]
            if request.logit_bias:
                bias_rows[lane] = entry.slot
        rows = self._programs.sampled_rows(variant)
        answerer = Answerer(BatchMasks(followers, variant.batch, rows, vocabulary))
        words = np.append(np.int32(answerer.number), bias_rows)
        return Masks(words, self._sent_biases(variant, decodes)), answerer

    def has_stopped(self, state: RequestState) -> bool:
        """Whether its last token is known to lie in a batch that has been sent."""
        return state in self._followers and self._followers[state].has_stopped

    def error_of(self, state: RequestState) -> ValueError | None:
        """If its grammar could give no mask after the tokens that it has now."""
        follower = self._followers.get(state)
        return follower.error if follower and follower.position < len(state.tokens) else None

    def _sent_biases(self, variant: Variant, decodes: Sequence[Entry]) -> jax.Array:
        """With those of the requests that have just been admitted."""
        shape = self._shapes(variant).biases
        if self._biases is None:
            zeros = self._programs.devices.put(np.zeros(shape.shape, shape.dtype))
            self._biases = with_row(
                zeros, np.int32(0), np.zeros(shape.shape[1], shape.dtype)
            )  # to compile it
        for entry in decodes:
            if entry.is_fresh and (given := entry.state.request.logit_bias):
                row = np.zeros(shape.shape[1], shape.dtype)
                row[list(given)] = list(given.values())
                self._biases = with_row(self._biases, np.int32(entry.slot), row)
        return self._biases


def _tree(constraint: Constraint, row: list[int]) -> MaskedTree:
    """From a row of `Proposal.for_host`, without the tokens that are only fed again."""
    first_row, count, root, *nodes = row
    tokens, parents = nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]
    return MaskedTree(
        constraint, first_row + root, tokens[root:count], [parent - root for parent in parents[root:count]]
    )
