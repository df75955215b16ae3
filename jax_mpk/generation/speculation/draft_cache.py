"""A draft model's KV cache has the main model's pages, but plain steps leave it behind. No JAX."""

from __future__ import annotations

from collections.abc import Sequence


class DraftGaps:
    """For each page in which the draft lacks some slots, the first of them."""

    def __init__(self, page_size: int) -> None:
        self._size, self._gaps = page_size, dict[int, int]()

    def skipped(self, pages: Sequence[int], start: int, end: int) -> None:
        for index in range(start // self._size, (end - 1) // self._size + 1):
            page, slot = pages[index], max(start - index * self._size, 0)
            self._gaps[page] = min(slot, self._gaps.get(page, slot))

    def prefilled(self, pages: Sequence[int], start: int, end: int) -> None:
        for index in range(start // self._size, (end - 1) // self._size + 1):
            if index * self._size + self._gaps.get(pages[index], 0) >= start:
                self._gaps.pop(pages[index], None)

    def copied(self, source: int, target: int) -> None:
        if source in self._gaps:
            self._gaps[target] = self._gaps[source]
        else:
            self._gaps.pop(target, None)

    def take_first(self, pages: Sequence[int], end: int) -> int:
        """The first slot that these pages lack, or else the end. The caller prefills the draft from there."""
        gaps = [at * self._size + self._gaps.pop(page) for at, page in enumerate(pages) if page in self._gaps]
        return min(gaps, default=end)
