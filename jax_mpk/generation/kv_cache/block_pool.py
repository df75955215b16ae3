"""Hands out blocks: the pages of a KV cache, or the rows that keep snapshots of recurrent state. No JAX."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

BLANK = (
    0  # the page that fills the rest of a request's table. It holds zeros, since a masked NaN would spread
)
SINK = 1  # where rows without a request write
RESERVED = 2


class BlockPool:
    """A block is free, held by some requests, or idle and cached.

    Idle blocks are evicted least recently used first, and those that were released as valued last.
    `evict` is told of the block's entry in `cached`, and must `uncache` it.
    """

    def __init__(self, blocks: range, evict: Callable[[BlockPool, Any], None]) -> None:
        self.size, self._evict = len(blocks), evict
        self.cached: dict[int, Any] = {}  # each block whose contents are settled, with what they are
        self._free, self._holders = list(reversed(blocks)), [0] * blocks.stop
        self._valued: set[int] = set()
        self._idle: tuple[OrderedDict[int, None], ...] = (OrderedDict(), OrderedDict())  # by being valued

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle[0]) + len(self._idle[1])

    def holders(self, block: int) -> int:
        return self._holders[block]

    def allocate(self, count: int) -> list[int]:
        """At most `available` blocks, for one writer."""
        while len(self._free) < count:
            self._evict(self, self.cached[next(iter(self._idle[0] or self._idle[1]))])
        blocks = [self._free.pop() for _ in range(count)]
        self.hold(blocks)
        return blocks

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] += 1
            self._idle[block in self._valued].pop(block, None)

    def release(self, blocks: Iterable[int], is_valued: bool = False) -> None:
        for block in blocks:
            self._holders[block] -= 1
            if is_valued and block in self.cached:
                self._valued.add(block)
            if not self._holders[block] and block in self.cached:
                self._idle[block in self._valued][block] = None
            elif not self._holders[block]:
                self._free.append(block)

    def uncache(self, block: int) -> None:
        del self.cached[block]
        if not self._holders[block]:
            del self._idle[block in self._valued][block]
            self._free.append(block)
        self._valued.discard(block)
