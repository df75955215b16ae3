"""The threads that turn bodies into requests. They are few, since each takes much more memory than a body."""

from __future__ import annotations

import asyncio
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from .errors import ApiError

_SMALL_BYTES = 1 << 18

_Result = TypeVar("_Result")


class _NeedsCompiler(Exception):
    pass


class Work(NamedTuple):
    data: bytes
    cancelled: threading.Event
    may_compile: bool

    def require_compiler(self) -> None:
        """Starts the work again where it may compile a grammar. Meanwhile it holds only the body's bytes."""
        if not self.may_compile:
            raise _NeedsCompiler


class Workers:
    """Large bodies and grammars have threads of their own, so that no plain request waits behind them."""

    def __init__(self) -> None:
        self._small = _Lane(8, may_compile=False), _Lane(4, may_compile=True)
        self._large = _Lane(2, may_compile=False), _Lane(1, may_compile=True)

    async def run(self, prepare: Callable[[Work], _Result], body: bytearray) -> _Result:
        """Cancelling it sets the work's event."""
        plain, compiling = self._small if len(body) <= _SMALL_BYTES else self._large
        try:
            return await plain.run(prepare, body)
        except _NeedsCompiler:
            return await compiling.run(prepare, body)


class _Lane:
    def __init__(self, count: int, may_compile: bool) -> None:
        self._threads = ThreadPoolExecutor(count, "jax_mpk grammar" if may_compile else "jax_mpk tokenizer")
        self._free = asyncio.Semaphore(count)  # the executor's own queue would keep cancelled bodies
        self._may_compile = may_compile

    async def run(self, prepare: Callable[[Work], _Result], body: bytearray) -> _Result:
        await self._free.acquire()
        cancelled, loop = threading.Event(), asyncio.get_running_loop()
        running = loop.run_in_executor(
            self._threads, _without_frames, prepare, Work(bytes(body), cancelled, self._may_compile)
        )
        running.add_done_callback(lambda _: self._free.release())
        try:
            outcome = await asyncio.shield(running)
        finally:
            cancelled.set()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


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
