"""The recurrent state of the requests that decode together, in arrays with just one row for each.

A kernel updates those in place with one read, which it cannot do for rows that data picks. So a request
keeps its row of the batch, its lane, and its state moves only when it joins or the batch changes its size.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_mpk.models.caches import Split, State, with_rows

from ..kv_cache.manager import Copy
from .inputs import NO_SLOT

States = dict[int, State]  # by layer


def states_of(pool: Sequence[Any]) -> States:
    return {depth: cache for depth, cache in enumerate(pool) if isinstance(cache, State)}


def with_states(pool: Sequence[Any], states: States) -> list[Any]:
    return [states.get(depth, cache) for depth, cache in enumerate(pool)]


def joined(decoding: States, prompt: States) -> States:
    """For a mixed step."""
    return jax.tree.map(Split, decoding, prompt)


def parted(states: States) -> tuple[States, States]:
    def part(index: int) -> States:
        return jax.tree.map(lambda split: split[index], states, is_leaf=lambda node: isinstance(node, Split))

    return part(0), part(1)


def without_detours(copies: Sequence[Copy], fresh: Iterable[int]) -> tuple[list[Copy], dict[int, int]]:
    """The copies that must run, and the row with the state of each of these request slots.

    A snapshot goes straight to a lane, unless a later copy needs the slot or overwrites the snapshot.
    """
    needed, rows, later = list[Copy](), {slot: slot for slot in fresh}, set[int]()
    overwritten = set[int]()
    for copy in reversed(copies):
        is_detour = copy.target in rows and copy.target not in later and copy.source not in overwritten
        if copy.is_state and is_detour:
            rows[copy.target] = copy.source
        else:
            needed.append(copy)
        if copy.is_state:
            later |= {copy.source, copy.target}
            overwritten.add(copy.target)
    return needed[::-1], rows


class Moves(NamedTuple):
    """The programs that move state between the request slots and so many lanes."""

    lanes: int
    fill: Any
    join: Any
    leave: Any

    @staticmethod
    def compile(by_slot: States, lanes: int) -> Moves:
        by_lane = {depth: with_rows(state, lanes) for depth, state in by_slot.items()}
        one, every = (jax.ShapeDtypeStruct((count,), np.int32) for count in (1, lanes))
        move = jax.jit(_with_rows_of, donate_argnums=0)
        programs = (
            jax.jit(_rows_of).lower(by_slot, every),
            move.lower(by_lane, one, by_slot, one),
            move.lower(by_slot, every, by_lane, every),
        )
        return Moves(lanes, *(program.compile() for program in programs))


class Lanes:
    def __init__(self) -> None:
        self.states: States = {}
        self._slots: list[int] = []  # for each lane
        self._moves: Moves | None = None

    def arrange(
        self, moves: Moves, by_slot: States, slots: Sequence[int], fresh: Mapping[int, int]
    ) -> tuple[States, list[int]]:
        """Consumes the state that is held by request slot, and gives it back with each of these slots' lanes.

        A fresh slot comes with its state's row. One that is left out comes back, if ever, as a fresh one.
        """
        staying = {*slots} - {*fresh}
        self._slots = [slot if slot in staying else NO_SLOT for slot in self._slots]
        if moves.lanes != len(self._slots):
            if self._moves:
                lanes = np.arange(len(self._slots), dtype=np.int32)
                by_slot = self._moves.leave(by_slot, np.array(self._slots, np.int32), self.states, lanes)
            self.states, self._slots = {}, [*slots, *[NO_SLOT] * (moves.lanes - len(slots))]
            rows = np.array([fresh.get(slot, slot) for slot in self._slots], np.int32)
            self.states, self._moves = moves.fill(by_slot, rows), moves
        for slot in slots:
            if slot not in self._slots:
                self._slots[lane := self._slots.index(NO_SLOT)] = slot
                target, source = np.array([[lane], [fresh.get(slot, slot)]], np.int32)
                self.states = moves.join(self.states, target, by_slot, source)
        return by_slot, [self._slots.index(slot) for slot in slots]

    def lend(self, mover: Moves | None, by_slot: States, slot: int) -> States:
        """What a step takes. A mixed one comes with the moves for one lane, and gets that slot's too."""
        return joined(self.states, mover.fill(by_slot, np.array([slot], np.int32))) if mover else self.states

    def take_back(self, mover: Moves | None, by_slot: States, slot: int, lent: States) -> States:
        """Consumes the state that is held by request slot, and gives it back."""
        if not mover:
            self.states = lent
            return by_slot
        self.states, prompt = parted(lent)
        return mover.leave(by_slot, np.array([slot], np.int32), prompt, np.zeros(1, np.int32))


def _rows_of(states: States, rows: jax.Array) -> States:
    return jax.tree.map(lambda array: array.at[rows].get(mode="clip"), states)


def _with_rows_of(target: States, places: jax.Array, source: States, rows: jax.Array) -> States:
    return jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), target, _rows_of(source, rows))
