"""The recurrent state of the rows that decode together, in arrays with just one row for each.

A kernel updates those in place with one read, which it cannot do for rows that data picks. So a request
keeps its row of the batch, its lane, and its state moves only when it joins or the batch changes its size.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_mpk.models.caches import State

NO_SEAT = 1 << 30  # out of range, so nothing is stored there

States = dict[int, State]  # by layer


def states_of(pool: Sequence[Any]) -> States:
    return {depth: cache for depth, cache in enumerate(pool) if isinstance(cache, State)}


def with_states(pool: Sequence[Any], states: States) -> list[Any]:
    return [states.get(depth, cache) for depth, cache in enumerate(pool)]


class Lanes:
    def __init__(self) -> None:
        self.states: States = {}
        self._seats: list[int] = []  # for each lane

    def arrange(
        self, seated: States, seats: Sequence[int], are_fresh: Sequence[bool], batch: int
    ) -> tuple[States, list[int]]:
        """Consumes the state that is held by seat, and gives it back with each of these seats' lanes.

        A fresh row's state is in its seat. A row that is left out comes back, if ever, as a fresh one.
        """
        staying = {seat for seat, is_fresh in zip(seats, are_fresh, strict=True) if not is_fresh}
        self._seats = [seat if seat in staying else NO_SEAT for seat in self._seats]
        if batch != len(self._seats):
            if self._seats:
                lanes = np.arange(len(self._seats), dtype=np.int32)
                seated = _with_rows_of(seated, np.array(self._seats, np.int32), self.states, lanes)
            self.states, self._seats = {}, [*seats, *[NO_SEAT] * (batch - len(seats))]
            self.states = _rows_of(seated, np.array(self._seats, np.int32))
        for seat in seats:
            if seat not in self._seats:
                self._seats[lane := self._seats.index(NO_SEAT)] = seat
                target, source = np.array([[lane], [seat]], np.int32)
                self.states = _with_rows_of(self.states, target, seated, source)
        return seated, [self._seats.index(seat) for seat in seats]

    def rehearse(self, seated: States, batch: int) -> States:
        """Compiles every move into and out of a batch of this size. It is for lanes that no row has."""
        seated, _ = self.arrange(seated, [], [], batch)
        seated, _ = self.arrange(seated, [0], [True], batch)
        return _with_rows_of(
            seated, np.full(batch, NO_SEAT, np.int32), self.states, np.zeros(batch, np.int32)
        )


@jax.jit
def _rows_of(states: States, rows: jax.Array) -> States:
    return jax.tree.map(lambda array: array.at[rows].get(mode="clip"), states)


@functools.partial(jax.jit, donate_argnums=0)
def _with_rows_of(target: States, places: jax.Array, source: States, rows: jax.Array) -> States:
    return jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), target, _rows_of(source, rows))
