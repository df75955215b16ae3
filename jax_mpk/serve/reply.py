"""Runs a request and sends its answer, whole or as a stream of events, for as long as the client stays."""

from __future__ import annotations

import asyncio
import functools
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from .admission import Queue
from .buffers import BufferPool, Evicted
from .errors import ApiError, log
from .metrics import Metrics
from .transfer import Outbox, while_connected
from .writers import Writer

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]

_Result = TypeVar("_Result")


class _Waker:
    """Wakes a loop once for all the requests of a batch: each waking hands it the GIL."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._due, self._is_waking = loop, deque[asyncio.Event](), False

    def set_soon(self, event: asyncio.Event) -> None:
        self._due.append(event)
        if not self._is_waking:
            self._is_waking = True
            self._loop.call_soon_threadsafe(self._set_all)

    def _set_all(self) -> None:
        self._is_waking = False
        while self._due:
            self._due.popleft().set()


_waker_of = functools.lru_cache(maxsize=1)(_Waker)


class Notifier:
    """Carries word of new tokens from the engine's thread to the event loop, and notes when they came."""

    def __init__(self) -> None:
        self._waker, self._has_news = _waker_of(asyncio.get_running_loop()), asyncio.Event()
        self.first: float | None = None
        self.begin()

    def begin(self) -> None:
        """Times count from here."""
        self.arrived = self.last = time.perf_counter()

    def notify(self) -> None:
        self.last = time.perf_counter()
        self.first = self.first or self.last
        if not self._has_news.is_set():  # a reader that is behind has yet to look
            self._waker.set_soon(self._has_news)

    async def wait(self) -> None:
        await self._has_news.wait()
        self._has_news.clear()


class _Delivery(Response):
    """What a slow client has not read waits in an outbox, as bytes."""

    def __init__(self, unread: BufferPool, seconds: float) -> None:
        super().__init__()
        self._unread, self._seconds = unread, seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with self._unread.buffer() as buffer:
                with closing(Outbox(buffer, self._seconds)) as outbox:
                    await while_connected(receive, self._write(outbox), outbox.deliver(send))
        except TimeoutError:
            log.warning("Dropped an answer of which nothing was read for %g seconds.", self._seconds)
        except Evicted:
            log.warning(
                "Dropped an answer, since more than %s bytes were unread.", f"{self._unread.most_bytes:,}"
            )

    async def _write(self, outbox: Outbox) -> None:
        raise NotImplementedError


class Document(_Delivery):
    """An answer that is complete already."""

    def __init__(self, text: str, unread: BufferPool, seconds: float) -> None:
        super().__init__(unread, seconds)
        self._text = text

    async def _write(self, outbox: Outbox) -> None:
        _write_json(outbox, self._text)
        del self._text


class Reply(_Delivery):
    """The engine never waits for it."""

    def __init__(
        self,
        writer: Writer,
        progress: Notifier,
        queue: Queue,
        metrics: Metrics,
        unread: BufferPool,
        seconds: float,
    ) -> None:
        super().__init__(unread, seconds)
        self._writer, self._progress, self._queue, self._metrics = writer, progress, queue, metrics

    async def _write(self, outbox: Outbox) -> None:
        try:
            with self._queue.running([choice.request for choice in self._writer.choices]):
                await (self._stream(outbox) if self._writer.is_stream else self._write_whole(outbox))
        finally:
            del self._writer  # its requests hold far more than the bytes that were written

    async def _write_whole(self, outbox: Outbox) -> None:
        with self._measured():
            while not self._writer.is_finished:
                await self._next(self._writer.gather)
        _write_json(outbox, self._writer.whole())

    async def _stream(self, outbox: Outbox) -> None:
        writer = self._writer
        try:
            with self._measured():
                outbox.start(_STREAM_HEADERS)
                outbox.write(writer.opening())
                while not writer.is_finished:
                    if events := await self._next(writer.news):
                        outbox.write(events)
        except ApiError as error:  # the status has been sent, so the error goes as the last event
            outbox.write(writer.failure(error), has_more=False)
            return
        outbox.write(writer.closing(), has_more=False)

    async def _next(self, read: Callable[[], _Result]) -> _Result:
        await self._progress.wait()
        return await asyncio.to_thread(read) if self._writer.has_much_to_write else read()

    @contextmanager
    def _measured(self) -> Iterator[None]:
        unfinished_as = "cancelled"
        try:
            yield
        except Exception:
            unfinished_as = "error"
            raise
        finally:
            progress = self._progress
            self._metrics.record(self._writer, unfinished_as, progress.arrived, progress.first, progress.last)


def _write_json(outbox: Outbox, text: str) -> None:
    outbox.start([(b"content-type", b"application/json"), (b"content-length", b"%d" % len(text))])
    outbox.write(text, has_more=False)
