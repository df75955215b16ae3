"""The threads that turn bodies into requests. They are few, since each takes much more memory than a body."""

from __future__ import annotations

import asyncio
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor

from .api_requests import ApiRequest
from .errors import ApiError

_SMALL_BYTES = 1 << 18

Prepare = Callable[[bytes, threading.Event], ApiRequest]


class Workers:
    """Small bodies have threads of their own, so that none waits behind a large one."""

    def __init__(self) -> None:
        self._small, self._large = _Lane(8), _Lane(2)

    async def run(self, prepare: Prepare, body: bytearray) -> ApiRequest:
        """Cancelling it sets the event that `prepare` gets."""
        return await (self._small if len(body) <= _SMALL_BYTES else self._large).run(prepare, body)


class _Lane:
    def __init__(self, count: int) -> None:
        self._threads = ThreadPoolExecutor(count, "jax_mpk tokenizer")
        self._free = asyncio.Semaphore(count)  # the executor's own queue would keep cancelled bodies

    async def run(self, prepare: Prepare, body: bytearray) -> ApiRequest:
        await self._free.acquire()
        cancelled, loop = threading.Event(), asyncio.get_running_loop()
        work = loop.run_in_executor(self._threads, _without_frames, prepare, bytes(body), cancelled)
        work.add_done_callback(lambda _: self._free.release())
        try:
            outcome = await asyncio.shield(work)
        finally:
            cancelled.set()
        if isinstance(outcome, ApiError):
            raise outcome
        return outcome


def _without_frames(prepare: Prepare, data: bytes, cancelled: threading.Event) -> ApiRequest | ApiError:
    """A refusal's traceback would keep the parsed body until the next full garbage collection."""
    try:
        return prepare(data, cancelled)
    except ApiError as error:
        cause: BaseException | None = error
        while cause is not None:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        error.__context__ = None
        return error.with_traceback(None)
    except CancelledError:
        return ApiError.hung_up()
