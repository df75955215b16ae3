"""Runs a request and sends its answer, whole or as a stream of events, for as long as the client stays."""

from __future__ import annotations

import asyncio
import functools
import secrets
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from .admission import Queue
from .api_requests import ApiRequest
from .buffers import BufferPool, Evicted
from .choices import Entry
from .errors import ApiError, log, to_json
from .metrics import Metrics
from .transfer import Outbox, while_connected

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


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
        self.arrived = time.perf_counter()
        self.first: float | None = None
        self.last = self.arrived

    def notify(self) -> None:
        self.last = time.perf_counter()
        self.first = self.first or self.last
        if not self._has_news.is_set():  # a reader that is behind has yet to look
            self._waker.set_soon(self._has_news)

    async def wait(self) -> None:
        await self._has_news.wait()
        self._has_news.clear()


class Reply(Response):
    """The engine never waits for it: what a slow client has not read waits in an outbox, as bytes."""

    def __init__(
        self,
        request: ApiRequest,
        progress: Notifier,
        model: str,
        queue: Queue,
        metrics: Metrics,
        unread: BufferPool,
        seconds: float,
    ) -> None:
        super().__init__()
        self._request, self._progress, self._queue, self._metrics = request, progress, queue, metrics
        self._unread, self._seconds = unread, seconds
        kind = request.choices[0]
        self._head = {
            "id": f"{kind.id_prefix}-{secrets.token_hex(12)}",
            "object": kind.chunk_object if request.stream else kind.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._opening = f'{to_json(self._head)[:-1]},"choices":['
        self._event_end = '],"usage":null}\n\n' if request.include_usage else "]}\n\n"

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
        try:
            with self._queue.running([choice.request for choice in self._request.choices]):
                await (self._stream(outbox) if self._request.stream else self._write_whole(outbox))
        finally:
            self._request.choices.clear()  # their requests hold far more than the bytes that were written

    async def _write_whole(self, outbox: Outbox) -> None:
        choices = self._request.choices
        entries: dict[int, str] = {}
        with self._measured():
            while len(entries) < len(choices):
                await self._progress.wait()
                for choice in choices:
                    if choice.request.is_done and choice.index not in entries:
                        has_logprobs = choice.request.logprobs is not None  # which take long to write out
                        entry = await asyncio.to_thread(choice.whole) if has_logprobs else choice.whole()
                        entries[choice.index] = to_json(entry)
        listed = ",".join([entries.pop(choice.index) for choice in choices])
        text = f'{self._opening}{listed}],"usage":{to_json(self._request.usage())}}}'
        outbox.start([(b"content-type", b"application/json"), (b"content-length", b"%d" % len(text))])
        outbox.write(text, has_more=False)

    async def _stream(self, outbox: Outbox) -> None:
        unfinished = self._request.choices
        try:
            with self._measured():
                outbox.start(_STREAM_HEADERS)
                outbox.write(self._events([entry for choice in unfinished for entry in choice.opening()]))
                while unfinished:
                    await self._progress.wait()
                    if entries := [entry for choice in unfinished for entry in choice.news()]:
                        outbox.write(self._events(entries))
                    unfinished = [choice for choice in unfinished if choice.finish_reason is None]
        except ApiError as error:  # the status has been sent, so the error goes as the last event
            outbox.write(_event(error.body), has_more=False)
            return
        has_usage = self._request.include_usage
        usage = _event(self._head | {"choices": [], "usage": self._request.usage()}) if has_usage else ""
        outbox.write(f"{usage}data: [DONE]\n\n", has_more=False)

    def _events(self, entries: list[Entry]) -> str:
        return "".join([f"data: {self._opening}{to_json(entry)}{self._event_end}" for entry in entries])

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
            self._metrics.record(
                self._request, unfinished_as, progress.arrived, progress.first, progress.last
            )


def _event(data: dict[str, Any]) -> str:
    return f"data: {to_json(data)}\n\n"
