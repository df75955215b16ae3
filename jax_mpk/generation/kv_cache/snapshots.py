"""The KV cache of a model that brings its own, which the engine can only copy whole. No JAX.

A request's slot holds its cache, and its one page is only a count. After each prompt comes a snapshot, so
further samples of that prompt, and a conversation's next turn, start from a copy.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence

from .manager import Allocation, Copy, KVCacheManager


class SnapshotManager(KVCacheManager):
    """The last row of state stays an empty cache."""

    def clear(self) -> None:
        super().clear()
        self._rows = list(range(self.geometry.request_slots, self.geometry.states - 1))
        self._taken: OrderedDict[tuple[int, ...], int] = OrderedDict()  # least recently used first

    def will_hit(self, tokens: Sequence[int], other: Sequence[int], computed: int) -> bool:
        return len(other) <= len(tokens) and tokens[: len(other) - 1] == other[:-1]

    def hit_of(self, tokens: Sequence[int], most: int | None) -> tuple[int, ...]:
        """The longest start of a text that has a snapshot."""
        known = tuple(tokens[:-1][:most])
        return max((text for text in self._taken if known[: len(text)] == text), key=len, default=())

    def admit(
        self, salt: Hashable, tokens: Sequence[int], length: int, kept_free: int, most_hit: int | None = None
    ) -> Allocation | None:
        if not self._free_slots:
            return None
        hit = self.hit_of(tokens, most_hit)
        held = Allocation(salt, tokens, self._free_slots.pop(0), self.pages.allocate(1), len(hit), 0, [])
        if hit:
            self._taken.move_to_end(hit)
        self._copies.append(Copy(self._taken.get(hit, self.geometry.states - 1), held.slot, is_state=True))
        held.snapshots_due = [len(tokens) - 1] if len(hit) < len(tokens) - 1 else []
        return held

    def commit(self, held: Allocation, length: int) -> None:
        if length in held.snapshots_due:
            held.snapshots_due.clear()
            if (text := tuple(held.tokens[:length])) not in self._taken:
                row = self._taken[text] = (
                    self._rows.pop() if self._rows else self._taken.popitem(last=False)[1]
                )
                self._copies.append(Copy(held.slot, row, is_state=True))

    def free(self, held: Allocation, length: int) -> None:
        super().free(held, 0)
