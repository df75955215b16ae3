"""Decides what the device runs next: which requests are in the batch, and which pages they hold. No JAX.

Requests are admitted in order of arrival, and when pages run out the youngest gives way. So the oldest
always advances, and none starves.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from .pacing import Pacer
from .pages import Match, Pages
from .side_pools import Snapshots, Starts, Trail, Windows

MOST_IN_FLIGHT = 2  # the device runs one chunk while the host reads the one before


@dataclass(eq=False)
class Row:
    """One request's text, and its share of the device."""

    tokens: list[int]  # the prompt, and what has been read back after it
    limit: int  # the length at which it ends
    family: Hashable = None  # as in Pages.match
    pages: list[int] = field(default_factory=list)
    seat: int | None = None  # its place in the state that stays on the device between chunks
    stored: int = 0  # slots that are known to hold their tokens' keys and values
    planned: int = 0  # the most that its length can be, once the chunks in flight are done
    in_flight: int = 0
    is_fresh: bool = True  # whether the device has yet to get its last token
    has_ended: bool = False
    reused: int | None = None  # tokens that the pool had when it was first admitted
    pacer: Pacer | None = None  # with speculation, where a row runs alone
    is_guessing: bool = False  # in the chunks that were sent last
    starts: Starts | None = None  # where there are side pools
    trail: Trail | None = None
    snapshots_due: list[int] = field(default_factory=list)  # the values of `stored` at which to take one
    sequel: tuple[int, Hashable] | None = (
        None  # a further limit, and the family in which it is read again for it
    )

    @property
    def is_reading(self) -> bool:
        """The last token is left to the first decode step, so that prefill needs no logits and no sampler."""
        return self.is_fresh and self.stored < len(self.tokens) - 1

    def restarted(self) -> Row:
        """The same request, with no share of the device."""
        return Row(self.tokens, self.limit, self.family, reused=self.reused, sequel=self.sequel)


@dataclass(frozen=True)
class Copy:
    row: Row
    source: int
    target: int


class CopyState(Copy):
    """Between a row's seat and a snapshot, where a Copy is between pages."""


@dataclass(frozen=True)
class Read:
    """Prefill of `count` tokens from `row.stored` on, padded to `size`."""

    row: Row
    count: int
    size: int


@dataclass(frozen=True)
class Decode:
    rows: list[Row]
    steps: int
    positions: list[int]  # of the first token that each row feeds, at most
    are_fresh: list[bool]
    guesses: bool = False


@dataclass(frozen=True)
class Policy:
    seats: int
    steps: int  # of a full chunk; with speculation, of one that guesses
    chunk_size: Callable[[int], int]  # for so many tokens still to read
    prefill_budget: float  # tokens that may be read between two chunks of decoding
    tokens_a_step: int = 1  # at most, where it guesses
    spare_slots: int = 0  # that a step writes beyond its row's length


class Scheduler:
    """The caller runs each piece of work in order, and reports on it with `read` or `decoded`."""

    def __init__(
        self, pages: Pages, policy: Policy, windows: Windows | None = None, snapshots: Snapshots | None = None
    ) -> None:
        self.pages, self._policy, self._windows, self._snapshots = pages, policy, windows, snapshots
        self._snapshot: CopyState | None = None  # to be taken before anything else runs
        self.waiting: deque[Row] = deque()
        self.running: list[Row] = []  # oldest first
        self.preemptions = 0
        self._seats = list(range(policy.seats))
        self._read_since_decoding = 0

    def add(self, row: Row) -> None:
        assert self._pages_for(row.limit) <= self.pages.usable, "it could never finish"
        self.waiting.append(row)

    def next_work(self) -> Copy | Read | Decode | None:
        """None if nothing can start until a chunk in flight has been reported."""
        if self._snapshot:
            work, self._snapshot = self._snapshot, None
            return work
        ready = [row for row in self.running if self._can_decode(row)]
        if not ready or self._read_since_decoding < self._policy.prefill_budget:
            # One prompt is read at a time, so that the next can share its pages.
            while not (reading := [row for row in self.running if row.is_reading and not row.has_ended]):
                if not self.waiting or (admitted := self._admit()) is False:
                    break
                if isinstance(admitted, Copy):
                    return admitted
            for row in reading:
                left = min(row.snapshots_due, default=len(row.tokens) - 1) - row.stored
                size = self._policy.chunk_size(left)
                self._read_since_decoding += size
                self._cover(row, row.stored + min(left, size))
                return Read(row, min(left, size), size)
        return self._decode()

    def read(self, work: Read) -> None:
        row = work.row
        row.stored += work.count
        self._slide(row)
        if self._snapshots and row.stored in row.snapshots_due:
            assert row.starts is not None and row.seat is not None
            row.snapshots_due.remove(row.stored)
            target = self._snapshots.add(row.starts[row.stored // self.pages.size])
            self._snapshot = CopyState(row, row.seat, target)

    def decoded(self, row: Row, stored: int, exact_length: int | None = None) -> None:
        """After a chunk's new tokens were added to `row.tokens`. A step may give fewer than it could."""
        row.in_flight -= 1
        row.stored = max(row.stored, min(stored, len(row.tokens) - 1))
        if exact_length is not None:
            most = row.in_flight * self._policy.steps * self._policy.tokens_a_step
            row.planned = min(row.planned, exact_length + most)
        self._share(row)
        self._slide(row)
        if row.has_ended:
            self.end(row)
        elif row.sequel and len(row.tokens) >= row.limit and not row.in_flight:
            self._vacate(row)
            (row.limit, row.family), row.sequel, row.starts = row.sequel, None, None
            self.waiting.appendleft(row)

    def end(self, row: Row) -> None:
        """Its pages stay its own until the chunks that write them have been reported."""
        row.has_ended = True
        if row in self.waiting:
            self.waiting.remove(row)
        elif row in self.running and not row.in_flight:
            self._vacate(row)

    def _can_decode(self, row: Row) -> bool:
        return not row.has_ended and not row.is_reading and row.planned < row.limit

    def _pages_for(self, length: int) -> int:
        return self.pages.needed_for(length + self._policy.spare_slots)

    def _admit(self) -> Copy | bool:
        row, pages = self.waiting[0], self.pages
        if not self._seats:
            return False
        for other in self.running:
            self._share(other)
        known = pages.match(row.family, row.tokens[:-1])
        found = self._resumable(row, known)
        sources = [] if found.partial is None else [found.partial]
        idle = sum(not pages.holders(page) for page in found.whole)
        # With room for every row's next page, admitting seldom leads straight to pre-emption.
        own = self._pages_for(min(len(row.tokens) + 1, row.limit)) - len(found.whole)
        growing = sum(len(other.pages) < self._pages_for(other.limit) for other in self.running)
        spare = pages.available - idle - own - growing
        if spare < 0:
            return False
        if sources and not spare and not pages.holders(sources[0]):
            sources = []
        pages.hold([*found.whole, *sources])
        row.pages = [*found.whole, *pages.allocate(own)]
        pages.release(sources)  # whatever overwrites it runs after the copy
        row.stored = found.length if sources else len(found.whole) * pages.size
        row.seat, row.planned, row.is_fresh = self._seats.pop(0), len(row.tokens), True
        row.reused = row.stored if row.reused is None else row.reused
        self.running.append(self.waiting.popleft())
        if sources:
            return Copy(row, sources[0], row.pages[len(found.whole)])
        return self._resume(row, len(known.whole)) or True

    def _resumable(self, row: Row, known: Match) -> Match:
        """The longest part of a known start that the side pools can go on from too."""
        sides = [side for side in (self._windows, self._snapshots) if side]
        if not sides:
            return known
        row.starts = row.starts or Starts(row.family, row.tokens, self.pages.size)
        length = max(set.intersection(*(side.resumable(row.starts, len(known.whole)) for side in sides)))
        return Match(known.whole[:length], None, length * self.pages.size)

    def _resume(self, row: Row, known_pages: int) -> CopyState | None:
        if row.starts is None or row.seat is None:
            return None
        # Later texts are likely to branch off where this one left an earlier one, or near its prompt's end.
        size = self.pages.size
        length, branches = row.stored // size, [known_pages, (len(row.tokens) - 1) // size]
        if self._windows:
            row.trail = self._windows.resume(row.starts, length, branches)
        if self._snapshots is None:
            return None
        row.snapshots_due = self._snapshots.worthwhile(row.stored, [pages * size for pages in branches])
        return CopyState(row, self._snapshots.find(row.starts[length]), row.seat) if length else None

    def _cover(self, row: Row, length: int) -> None:
        if self._windows and row.trail:
            self._windows.cover(row.trail, length)

    def _slide(self, row: Row) -> None:
        if self._windows and row.trail:
            self._windows.advance(row.trail, row.stored)

    def _decode(self) -> Decode | None:
        while rows := [row for row in self.running if self._can_decode(row)]:
            # A new row's first token waits for no chunk, and a nearly finished row wastes little.
            left = max(row.limit - row.planned for row in rows)
            pacer, full = rows[0].pacer, self._policy.steps
            steps = pacer.steps(left) if pacer else 1 if 2 * left <= full else full
            steps = 1 if any(row.is_fresh for row in rows) else steps
            guesses = pacer is not None and pacer.wants_guesses
            # The other kind of step starts from the host's text, so all of that must have come.
            switches = guesses != rows[0].is_guessing
            if switches and rows[0].in_flight:
                return None
            most = steps * self._policy.tokens_a_step if guesses else steps
            lengths = [min(row.planned + most, row.limit) for row in rows]
            more = [max(0, self._pages_for(n) - len(row.pages)) for row, n in zip(rows, lengths, strict=True)]
            if sum(more) <= self.pages.available:
                are_fresh = [row.is_fresh or switches for row in rows]
                work = Decode(rows, steps, [row.planned - 1 for row in rows], are_fresh, guesses)
                rows[0].is_guessing = guesses
                for row, length, count in zip(rows, lengths, more, strict=True):
                    row.pages += self.pages.allocate(count)
                    self._cover(row, length + self._policy.spare_slots)
                    row.planned, row.in_flight, row.is_fresh = length, row.in_flight + 1, False
                self._read_since_decoding = 0
                return work
            if any(row.in_flight for row in self.running):
                return None
            self.preemptions += 1
            self.waiting.appendleft(self.running[-1])
            self._vacate(self.running[-1])
        return None

    def _share(self, row: Row) -> None:
        self.pages.remember(row.family, row.tokens, row.stored - row.stored % self.pages.size, row.pages)

    def _vacate(self, row: Row) -> None:
        assert row.seat is not None
        self.pages.remember(row.family, row.tokens, row.stored, row.pages)
        self.pages.release(row.pages)
        if self._windows and row.trail:
            self._windows.leave(row.trail)
        self.running.remove(row)
        self._seats.append(row.seat)
        row.pages, row.seat, row.stored, row.trail = [], None, 0, None
