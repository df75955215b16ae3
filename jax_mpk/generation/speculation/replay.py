"""What lookup would have proposed, worked out on the host while the device takes plain steps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .proposers.lookup import LONGEST_MATCH


class LookupReplay:
    """For one text, which only grows. It follows a tree's first branch, of this depth."""

    def __init__(self, depth: int) -> None:
        self._depth, self._text, self._replayed = depth, np.zeros(0, np.int32), 0

    def since(self, text: Sequence[int], length: int) -> list[int]:
        """For a text that is plain from that length on. It goes on with what the last call left."""
        start = self._replayed if length == len(self._text) else length
        counts = self(text, start)
        self._replayed = start + sum(counts)
        return counts

    def __call__(self, text: Sequence[int], length: int) -> list[int]:
        """The tokens that speculative steps would have given from that length on, as far as can be told."""
        self._text = np.concatenate([self._text, np.array(text[len(self._text) :], np.int32)])
        counts = []
        while length < len(text):
            start, right = self._best_match(length), 0
            while right < min(self._depth, len(text) - length):
                if text[length + right] != text[start + right % (length - start)]:
                    break
                right += 1
            if length + right == len(text):  # the model's own token is yet to come
                break
            counts.append(right + 1)
            length += right + 1
        return counts

    def _best_match(self, length: int) -> int:
        """The slot from which `look_up` copies."""
        text, best = self._text, length - 1
        slots = np.flatnonzero(text[: length - 1] == text[length - 1]) + 1
        for back in range(2, LONGEST_MATCH + 2):
            if not len(slots):
                break
            best, slots = int(slots[-1]), slots[slots >= back]
            slots = slots[text[slots - back] == text[length - back]]
        return best
