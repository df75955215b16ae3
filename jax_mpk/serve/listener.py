"""Holds a port from before the model is loaded until the last answer has been sent."""

from __future__ import annotations

import asyncio
import ipaddress
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence, Sized
from types import TracebackType
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from .app import app_of
from .errors import log
from .service import Service, not_ready

GRACE_SECONDS = 10  # for clients to read their answers, once the engine has finished them all
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that none is closed under them


class Listener:
    """Runs uvicorn on a thread of its own, so that the main one can load, compile and take signals.

    Until `serve`, every request gets a 503.
    """

    def __init__(self, host: str, port: int) -> None:
        self._socket = _bind(host, port)
        address, port = self._socket.getsockname()[:2]
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        self.is_local = ipaddress.ip_address(address).is_loopback
        self._app: ASGIApp = not_ready()
        config = uvicorn.Config(
            self._dispatch,
            interface="asgi3",
            loop="asyncio",  # uvloop never closes if an older uvicorn is stopped while it starts
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._server, self._ended = _Server(config), threading.Event()

    def __enter__(self) -> Listener:
        threading.Thread(target=self._run, name="jax_mpk server", daemon=True).start()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> None:
        self._server.should_exit = self._server.is_cut_short = True
        self._ended.wait()

    def serve(
        self, service: Service, api_key: str | None, on_ready: Callable[[], None], origins: Sequence[str] = ()
    ) -> None:
        """Warms up, and answers until a signal's handler raises. What is running is finished first.

        A second exception, as from Ctrl-C, cuts that short.
        """
        app = app_of(service, api_key, origins)
        with service.running():
            try:
                self._server.queue, self._app = service.queue, app
                on_ready()
                self._wait()
            finally:
                self._server.should_exit = True
                self._wait()
        raise RuntimeError("The HTTP server stopped unasked.")

    def _wait(self) -> None:
        while not self._ended.wait(0.2):  # a signal that another thread got is seen only on waking
            pass

    def _run(self) -> None:
        try:
            self._server.run([self._socket])
        finally:
            self._socket.close()
            self._ended.set()

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


class _Server(uvicorn.Server):
    """uvicorn's own timeout for shutting down would cut long answers, and without it a client could stall."""

    queue: Sized = ()
    is_cut_short = False

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self._idle_since: dict[tuple[Any, Any], float] = {}  # by connection and its last request

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:
            self._drop_idle(time.monotonic())
        return await super().on_tick(counter)

    def _drop_idle(self, now: float) -> None:
        """uvicorn waits for ever for headers, for the rest of a refused body, and to flush a closed one."""
        idle = [
            (each, cycle)
            for each in self.server_state.connections
            if (cycle := getattr(each, "cycle", None)) is None
            or cycle.response_complete
            or each.transport.is_closing()
        ]
        self._idle_since = {key: self._idle_since.get(key, now) for key in idle}
        for (connection, _), since in self._idle_since.items():
            if now - since > self.config.timeout_keep_alive:
                connection.transport.abort()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if unfinished := len(self.queue):
            log.warning(
                "Stopping once the unfinished choices (%d) are done. Ctrl-C ends them now.", unfinished
            )
        dropping = asyncio.create_task(self._drop_stragglers())
        await super().shutdown(sockets)
        dropping.cancel()

    async def _drop_stragglers(self) -> None:
        last_busy = time.monotonic()
        while not self.is_cut_short and time.monotonic() < last_busy + GRACE_SECONDS:
            await asyncio.sleep(0.1)
            last_busy = time.monotonic() if len(self.queue) else last_busy
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _bind(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        bound = socket.create_server(address, family=family)
    except (socket.gaierror, UnicodeError):
        raise ValueError(f"The host {host!r} is neither an address nor a known name.") from None
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise OSError(
            f"Cannot listen on port {port} of {host} ({cause}): choose another --port or --host."
        ) from None
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # each connection inherits it
    return bound
