"""A body on its way in, and an answer on its way out, each with a deadline."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

import fastapi
from starlette.types import Message, Receive, Send

from .admission import Limits
from .buffers import Buffer, BufferPool, Evicted
from .errors import ApiError

_PIECE_BYTES = 1 << 16  # the HTTP server keeps all that it is given, so it gets little at a time


@asynccontextmanager
async def uploaded(request: fastapi.Request, pool: BufferPool, limits: Limits) -> AsyncIterator[bytearray]:
    """The body, which counts against the pool and is kept until the block ends."""

    def require_within(size: int) -> None:
        if size > limits.max_body_bytes:
            message = f"The body is beyond the limit of {limits.max_body_bytes:,} bytes."
            raise ApiError(413, message, code="request_too_large")

    require_within(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with pool.buffer() as buffer:
            buffer.expire_in(limits.client_timeout)
            async for chunk in request.stream():  # a chunked body declares no length
                require_within(len(body) + len(chunk))
                body += chunk
                buffer.touch()
                buffer.grow(len(chunk))
            buffer.expire_in(None)
            buffer.is_pinned = True
            yield body
    except TimeoutError:
        message = f"The body did not arrive within {limits.client_timeout:g} seconds."
        raise ApiError(408, message, code="request_timeout", headers={"Connection": "close"}) from None
    except Evicted:
        message = f"The server holds at most {pool.most_bytes:,} bytes of bodies at once. Try again soon."
        raise ApiError(429, message, code="uploads_full", headers={"Retry-After": "1"}) from None
    finally:
        body.clear()  # an error's traceback would keep it until the next full garbage collection


class Outbox:
    """Takes an answer as fast as it is written, and sends it as fast as its client reads."""

    def __init__(self, buffer: Buffer, seconds: float) -> None:
        self._buffer, self._seconds = buffer, seconds
        self._messages: deque[Message] = deque()
        self._has_mail = asyncio.Event()

    def start(self, headers: list[tuple[bytes, bytes]]) -> None:
        self._messages.append({"type": "http.response.start", "status": 200, "headers": headers})
        self._has_mail.set()

    def write(self, text: str, has_more: bool = True) -> None:
        """The text is ASCII."""
        for start in range(0, len(text), _PIECE_BYTES):
            end = start + _PIECE_BYTES
            piece = {"body": text[start:end].encode(), "more_body": has_more or end < len(text)}
            self._messages.append({"type": "http.response.body", **piece})
        if not self._buffer.size:
            self._buffer.touch()
        self._buffer.grow(len(text))
        self._has_mail.set()

    async def deliver(self, send: Send) -> None:
        while True:
            await self._has_mail.wait()
            while self._messages:
                message = self._messages.popleft()
                self._buffer.expire_in(self._seconds)
                await send(message)
                self._buffer.touch()
                self._buffer.grow(-len(message.get("body", b"")))
                if not message.get("more_body", True):
                    return
            self._buffer.expire_in(None)
            self._has_mail.clear()

    def close(self) -> None:
        self._messages.clear()


async def while_connected(receive: Receive, *work: Coroutine[Any, Any, Any]) -> list[Any] | None:
    """Runs the work together, and gives its results. If the client hangs up, it is cancelled for None."""
    tasks, leaving = list(map(asyncio.create_task, work)), asyncio.create_task(_hang_up(receive))
    try:
        while unfinished := [task for task in tasks if not task.done()]:
            if leaving.done():
                return None
            done, _ = await asyncio.wait([*unfinished, leaving], return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        return [task.result() for task in tasks]
    finally:
        for task in (*tasks, leaving):
            task.cancel()


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
