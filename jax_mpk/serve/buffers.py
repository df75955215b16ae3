"""Bounds the bytes that wait on clients: bodies on their way in, and answers on their way out."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_RECENT_SECONDS = 1


class Evicted(Exception):
    """A buffer had to make room for others."""


class Buffer:
    """The account of one client's bytes. The bytes themselves stay with its owner."""

    def __init__(self, pool: BufferPool, timeout: asyncio.Timeout) -> None:
        self._pool, self._timeout, self._loop = pool, timeout, asyncio.get_running_loop()
        self.size = 0
        self.moved = self._loop.time()  # when its client last did its part
        self.is_pinned = False  # it waits for the server and not for its client, so it is never evicted
        self.is_evicted = False

    def grow(self, count: int) -> None:
        if not self.is_evicted:
            self.size += count
            self._pool.size += count
            if count > 0:
                self._pool.make_room(self._loop.time())

    def touch(self) -> None:
        self.moved = self._loop.time()

    def expire_in(self, seconds: float | None) -> None:
        if not (self.is_evicted or self._timeout.expired()):
            self._timeout.reschedule(None if seconds is None else self._loop.time() + seconds)

    def evict(self) -> None:
        self.expire_in(0)
        self.close()
        self.is_evicted = True

    def close(self) -> None:
        self.grow(-self.size)


class BufferPool:
    """It belongs to the event loop's thread."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes, self.size = most_bytes, 0
        self._buffers: set[Buffer] = set()

    @asynccontextmanager
    async def buffer(self) -> AsyncIterator[Buffer]:
        """The block ends in TimeoutError once the buffer expires, or in Evicted."""
        buffer = Buffer(self, timeout := asyncio.timeout(None))
        self._buffers.add(buffer)
        try:
            async with timeout:
                yield buffer
        except TimeoutError:
            if buffer.is_evicted:
                raise Evicted from None
            raise
        finally:
            self._buffers.remove(buffer)
            buffer.close()

    def make_room(self, now: float) -> None:
        """Evicts those whose clients have stalled longest, so that they cannot lock out the others."""
        if self.size <= self.most_bytes:
            return
        # One that is beyond the bound by itself could never pass otherwise.
        largest = max(self._buffers, key=lambda each: each.size)
        is_moving = largest.is_pinned or now - largest.moved < _RECENT_SECONDS
        spared = largest if largest.size > self.most_bytes and is_moving else None
        for each in sorted(self._buffers, key=lambda each: each.moved):
            if self.size - (spared.size if spared else 0) <= self.most_bytes:
                break
            if each.size and not each.is_pinned and each is not spared:
                each.evict()
