"""The two pools beside the main one: windowed layers' pages, and snapshots of recurrent state. No JAX.

A text can only be taken up at a length for which they still hold what those layers need. Lengths are in
whole pages, and each start of a text goes by a digest of its tokens.
"""

from __future__ import annotations

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from .pages import BLANK, RESERVED


class Starts:
    """Names the starts of one growing text."""

    def __init__(self, family: Hashable, tokens: Sequence[int], page_size: int) -> None:
        self._tokens, self._size, self._digests = tokens, page_size, [repr(family).encode()]

    def __getitem__(self, pages: int) -> bytes:
        for done in range(len(self._digests) - 1, pages):
            page = array("I", self._tokens[done * self._size : (done + 1) * self._size])
            self._digests.append(hashlib.sha256(self._digests[-1] + page.tobytes()).digest())
        return self._digests[pages]


class Places:
    """An idle place keeps its contents and their label until it is needed. Valued ones go last."""

    def __init__(self, places: range) -> None:
        self._free, self._holders = list(reversed(places)), Counter[int]()
        self._labels: dict[int, bytes] = {}
        self.labelled: dict[bytes, int] = {}
        self._valued: set[int] = set()
        self._idle: tuple[OrderedDict[int, None], ...] = (OrderedDict(), OrderedDict())  # by being valued

    @property
    def available(self) -> int:
        return len(self._free) + sum(map(len, self._idle))

    def allocate(self) -> int:
        if not self._free:
            self._forget(next(iter(self._idle[0] or self._idle[1])))
        return self.hold(self._free.pop())

    def hold(self, place: int) -> int:
        self._holders[place] += 1
        self._idle[place in self._valued].pop(place, None)
        return place

    def label(self, place: int, label: bytes) -> None:
        """For a held place that nobody will write again."""
        if (earlier := self.labelled.get(label, place)) != place:
            self._forget(earlier)
        self._labels[place], self.labelled[label] = label, place

    def release(self, place: int, is_valued: bool) -> None:
        self._holders[place] -= 1
        if is_valued and place in self._labels:
            self._valued.add(place)
        if not self._holders[place] and place in self._labels:
            self._idle[place in self._valued][place] = None
        elif not self._holders[place]:
            self._free.append(place)

    def _forget(self, place: int) -> None:
        del self.labelled[self._labels.pop(place)]
        if not self._holders[place]:
            del self._idle[place in self._valued][place]
            self._free.append(place)
        self._valued.discard(place)


@dataclass
class Trail:
    """One row's pages in the windowed layers. It lets go of them as its window moves on."""

    starts: Starts
    pages: list[int]  # as in the main pool, but blank before `first`
    first: int
    labelled: int  # the number of whole pages that others can find
    branches: list[int]  # lengths at which later texts may leave this one


class Windows:
    """It never runs out, given as many pages as `pages_needed`."""

    def __init__(self, count: int, page_size: int, window: int) -> None:
        self.places, self._size, self._window = Places(range(RESERVED, count)), page_size, window

    @staticmethod
    def pages_needed(page_size: int, window: int, seats: int, steps_ahead: int, chunk: int) -> int:
        """One prompt is read at a time. A spare window keeps the end of a prompt for a later text."""
        behind, ahead, read = (-(-tokens // page_size) for tokens in (window - 1, steps_ahead, chunk))
        return (seats + 1) * (behind + 1 + ahead) + read

    def resumable(self, starts: Starts, most: int) -> set[int]:
        lengths, run = {0}, 0
        for length in range(1, most + 1):
            run = run + 1 if starts[length] in self.places.labelled else 0
            if length - run <= self._first_seen(length * self._size):
                lengths.add(length)
        return lengths

    def resume(self, starts: Starts, length: int, branches: list[int]) -> Trail:
        first, places = self._first_seen(length * self._size), self.places
        seen = [places.hold(places.labelled[starts[index + 1]]) for index in range(first, length)]
        return Trail(starts, [BLANK] * first + seen, first, length, [length, *branches])

    def cover(self, trail: Trail, tokens: int) -> None:
        trail.pages += [self.places.allocate() for _ in range(len(trail.pages), -(-tokens // self._size))]

    def advance(self, trail: Trail, stored: int) -> None:
        for index in range(trail.labelled, stored // self._size):
            self.places.label(trail.pages[index], trail.starts[index + 1])
        trail.labelled = stored // self._size
        while trail.first < self._first_seen(stored):
            index, trail.first = trail.first, trail.first + 1
            is_valued = any(self._first_seen(end * self._size) <= index < end for end in trail.branches)
            self.places.release(trail.pages[index], is_valued)
            trail.pages[index] = BLANK

    def leave(self, trail: Trail) -> None:
        for page in trail.pages[trail.first :]:
            self.places.release(page, is_valued=True)

    def _first_seen(self, position: int) -> int:
        """The first page that is seen from the start of a position's page, where a text may be taken up."""
        return max(0, position - position % self._size - self._window + 1) // self._size


class Snapshots:
    """Copies of a row's state, taken as its prompt is read. Each one cuts that reading in two."""

    def __init__(self, rows: range, least_gain: int) -> None:
        self._places, self._least_gain = Places(rows), least_gain

    def resumable(self, starts: Starts, most: int) -> set[int]:
        return {0, *(length for length in range(1, most + 1) if starts[length] in self._places.labelled)}

    def worthwhile(self, stored: int, positions: Sequence[int]) -> list[int]:
        """Those of the ascending positions that would each spare enough reading."""
        kept = [stored]
        for position in positions:
            if position - kept[-1] >= self._least_gain:
                kept.append(position)
        return kept[1:]

    def find(self, label: bytes) -> int:
        row = self._places.hold(self._places.labelled[label])
        self._places.release(row, is_valued=True)
        return row

    def add(self, label: bytes) -> int:
        self._places.label(row := self._places.allocate(), label)
        self._places.release(row, is_valued=True)
        return row
