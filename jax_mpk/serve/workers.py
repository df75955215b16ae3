"""The threads that turn bodies into requests. They are few, since each takes much more memory than a body."""

from __future__ import annotations

import asyncio
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple, TypeVar

from .errors import ApiError

_SMALL_BYTES = 1 << 18

_Result = TypeVar("_Result")


class _NeedsCompiler(Exception):
    pass


class Work(NamedTuple):
    data: bytes
    cancelled: threading.Event
    # To be called before a grammar is compiled. It may raise, to have the work started again later.
    require_compiler: Callable[[], None]


class Workers:
    """Large bodies have threads of their own, and grammars may take few, so no plain request waits long.

    A grammar that finds those few taken waits for a second lane, holding only its body's bytes.
    """

    def __init__(self) -> None:
        self._small = _Lane(8, compilers=2), _Lane(2, compilers=2)
        self._large = _Lane(2, compilers=0), _Lane(1, compilers=1)

    async def run(self, prepare: Callable[[Work], _Result], body: bytearray) -> _Result:
        """Cancelling it sets the work's event."""
        first, second = self._small if len(body) <= _SMALL_BYTES else self._large
        try:
            return await first.run(prepare, body)
        except _NeedsCompiler:
            return await second.run(prepare, body)


class _Lane:
    def __init__(self, count: int, compilers: int) -> None:
        self._threads = ThreadPoolExecutor(count, "jax_mpk tokenizer")
        self._free = asyncio.Semaphore(count)  # the executor's own queue would keep cancelled bodies
        self._compilers = threading.Semaphore(compilers)

    async def run(self, prepare: Callable[[Work], _Result], body: bytearray) -> _Result:
        await self._free.acquire()
        cancelled, loop = threading.Event(), asyncio.get_running_loop()
        running = loop.run_in_executor(self._threads, self._work, prepare, bytes(body), cancelled)
        running.add_done_callback(lambda _: self._free.release())
        try:
            outcome = await asyncio.shield(running)
        finally:
            cancelled.set()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _work(
        self, prepare: Callable[[Work], _Result], data: bytes, cancelled: threading.Event
    ) -> _Result | Exception:
        def require_compiler() -> None:
            if not self._compilers.acquire(blocking=False):
                raise _NeedsCompiler
            held.callback(self._compilers.release)

        with ExitStack() as held:
            return _without_frames(prepare, Work(data, cancelled, require_compiler))


def _without_frames(prepare: Callable[[Work], _Result], work: Work) -> _Result | Exception:
    """A refusal's traceback would keep the parsed body until the next full garbage collection."""
    try:
        return prepare(work)
    except (ApiError, _NeedsCompiler) as error:
        cause: BaseException | None = error
        while cause is not None:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        error.__context__ = None
        return error.with_traceback(None)
    except CancelledError:
        return ApiError.hung_up()
