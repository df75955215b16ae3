"""What lookup would have proposed, worked out on the host while the device takes plain steps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .proposers import LONGEST_MATCH, chain_length


class LookupReplay:
    """A `Replay` for one text, which only grows. It leaves out the tree's short rival branch."""

    def __init__(self, tree_size: int) -> None:
        self._depth = chain_length(tree_size, has_draft=False)
        self._text = np.zeros(0, np.int32)

    def __call__(self, text: Sequence[int], length: int) -> list[int]:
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
