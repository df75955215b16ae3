"""Gives requests their blocks in every kind of KV cache, and finds their prefix-cache hits. No JAX.

| Layers        | A request holds                    | A hit needs                         |
| attend to all | a page for every token             | those pages                         |
| have a window | the pages that its window sees     | the window's pages, at a page's end |
| recur         | the state in its request slot      | a snapshot of it, at a page's end   |

The device runs batches in order, so a block may be shared or reused once the batch that writes it is sent.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .block_pool import BLANK, RESERVED, BlockPool
from .geometry import Geometry
from .prefix_index import Node, PrefixIndex


class Copy(NamedTuple):
    source: int
    target: int
    is_state: bool = False  # between a request slot and a snapshot, and not between pages


@dataclass(eq=False)
class Allocation:
    """One running request's share of the device."""

    salt: Hashable
    tokens: Sequence[int]  # its text, which grows
    slot: int  # its place in all that stays on the device between batches
    pages: list[int]
    hit: int  # the tokens that were cached
    shared: int  # the whole pages that others can find
    branches: list[int]  # numbers of pages after which later texts are likely to leave this one
    window_pages: list[int] = field(default_factory=list)  # blank before `first_in_window`
    first_in_window: int = 0
    snapshots_due: list[int] = field(default_factory=list)  # the lengths at which to take one


class KVCacheManager:
    def __init__(self, geometry: Geometry, least_snapshot_gain: int = 0) -> None:
        self.geometry, self._size, self._least_gain = geometry, geometry.page_size, least_snapshot_gain
        self.clear()

    def clear(self) -> None:
        pages, _, _, slots, window_pages, _, states = self.geometry
        self._index = PrefixIndex(range(RESERVED, pages), self._size)
        self.pages = self._index.pages
        self.windows = BlockPool(range(RESERVED, window_pages), self._index.evict) if window_pages else None
        self._snapshots = BlockPool(range(slots, states), self._index.evict) if states else None
        self._free_slots = list(range(slots))
        self._copies: list[Copy] = []

    def take_copies(self) -> tuple[Copy, ...]:
        """Those that must run, in order, before the next batch."""
        copies, self._copies = tuple(self._copies), []
        return copies

    def pages_for(self, length: int) -> int:
        return -(-length // self._size)

    def will_hit(self, tokens: Sequence[int], other: Sequence[int], computed: int) -> bool:
        """Whether a text would probably compute again what another, which has so many, is about to."""
        end = (computed // self._size + 1) * self._size
        return (
            end < min(len(tokens), len(other))
            and tokens[end - self._size : end] == other[end - self._size : end]
        )

    def admit(
        self, salt: Hashable, tokens: Sequence[int], length: int, kept_free: int, most_hit: int | None = None
    ) -> Allocation | None:
        """With pages for `length` tokens, if that leaves so many. The last token is never a hit."""
        if not self._free_slots:
            return None
        pool, (known, partial, hit) = self.pages, self._index.match(salt, tokens[:-1][:most_hit])
        nodes = known
        if self.windows or self._snapshots:
            nodes, partial = known[: self._longest_resumable(known)], None
        whole, sources = [node.blocks[pool] for node in nodes], [] if partial is None else [partial]
        own = self.pages_for(length) - len(whole)
        spare = pool.available - sum(not pool.holders(page) for page in whole) - own - kept_free
        if spare < 0:
            return None
        if sources and not spare and not pool.holders(sources[0]):
            sources = []
        pool.hold([*whole, *sources])
        hit, branches = (
            hit if sources else len(whole) * self._size,
            [len(known), (len(tokens) - 1) // self._size],
        )
        held = Allocation(
            salt, tokens, self._free_slots.pop(0), whole, hit, len(whole), [len(whole), *branches]
        )
        self._resume(held, nodes)
        held.pages += pool.allocate(own)
        self._copies += [Copy(source, held.pages[len(nodes)]) for source in sources]
        pool.release(sources)
        return held

    def lacking(self, held: Allocation, length: int) -> int:
        return max(0, self.pages_for(length) - len(held.pages))

    def grow(self, held: Allocation, length: int) -> None:
        """For a batch that writes up to there. The pages that it lacks must be available."""
        if lacking := self.lacking(held, length):
            held.pages += self.pages.allocate(lacking)
        if self.windows:
            held.window_pages += self.windows.allocate(self.pages_for(length) - len(held.window_pages))

    def commit(self, held: Allocation, length: int) -> None:
        """So many tokens are computed. Shares their whole pages, and lets go of those behind the window."""
        if (whole := length // self._size) <= held.shared:
            return
        node = self._index.insert(held.salt, held.tokens, whole * self._size, held.pages)
        if self._snapshots and length in held.snapshots_due:
            held.snapshots_due.remove(length)
            (row,) = self._snapshots.allocate(1)
            node.attach(self._snapshots, row)
            self._snapshots.release([row])
            self._copies.append(Copy(held.slot, row, is_state=True))
        if self.windows:
            for page in reversed(held.window_pages[held.shared : whole]):
                assert node.parent is not None
                node.attach(self.windows, page)
                node = node.parent
            for index in range(held.first_in_window, self._first_seen(whole)):
                is_valued = any(self._first_seen(end) <= index < end for end in held.branches)
                self.windows.release([held.window_pages[index]], is_valued)
                held.window_pages[index], held.first_in_window = BLANK, index + 1
        held.shared = whole

    def free(self, held: Allocation, length: int) -> None:
        """Its first `length` tokens stay cached."""
        if length:
            self._index.insert(held.salt, held.tokens, length, held.pages)
        self.pages.release(reversed(held.pages))  # so that a text's end is evicted before its start
        if self.windows:
            self.windows.release(held.window_pages[held.first_in_window :], is_valued=True)
        self._free_slots.append(held.slot)

    def _longest_resumable(self, nodes: Sequence[Node]) -> int:
        longest = run = 0
        for count, node in enumerate(nodes, 1):
            run = run + 1 if self.windows in node.blocks else 0
            has_window = not self.windows or count - run <= self._first_seen(count)
            if has_window and (not self._snapshots or self._snapshots in node.blocks):
                longest = count
        return longest

    def _resume(self, held: Allocation, nodes: Sequence[Node]) -> None:
        if self.windows:
            held.first_in_window = self._first_seen(len(nodes))
            seen = [node.blocks[self.windows] for node in nodes[held.first_in_window :]]
            self.windows.hold(seen)
            held.window_pages = [BLANK] * held.first_in_window + seen
        if self._snapshots and nodes:
            row = nodes[-1].blocks[self._snapshots]
            self._snapshots.hold([row])  # which counts as a use
            self._snapshots.release([row])
            self._copies.append(Copy(row, held.slot, is_state=True))
        # Each snapshot cuts a prefill in two, so it must spare a later one enough.
        for length in (pages * self._size for pages in held.branches if self._snapshots):
            if length - max(held.snapshots_due, default=held.hit) >= max(self._least_gain, 1):
                held.snapshots_due.append(length)

    def _first_seen(self, pages: int) -> int:
        """The first page that the token after so many can see."""
        return max(0, pages * self._size - self.geometry.window + 1) // self._size
