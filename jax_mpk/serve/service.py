"""One engine as the routes see it: its life, and what each route answers."""

from __future__ import annotations

import gc
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import fastapi
import prometheus_client
from fastapi import Response

from jax_mpk.generation import Engine
from jax_mpk.generation.served import require_tokenizer

from .admission import Limits, Queue
from .api_requests import ApiRequest, Notify, RequestParser
from .buffers import BufferPool
from .errors import ApiError, json_response
from .metrics import Metrics
from .reply import Notifier, Reply
from .transfer import uploaded, while_connected
from .workers import Workers

# The engine's thread gives up the GIL at each call to JAX, and by default may wait 5 ms to get it back.
_SWITCH_SECONDS = 0.0005
_MOST_FAILURES = 3  # some faults of CUDA last until the process ends


def not_ready() -> ApiError:
    return ApiError(503, "The server is still warming up.", code="not_ready", headers={"Retry-After": "5"})


class Service:
    def __init__(
        self, engine: Engine, name: str, limits: Limits, chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        self._engine, self._name, self._limits = engine, name, limits
        self._parser = RequestParser(engine, name, limits, chat_template_kwargs)
        self.queue, self.metrics = Queue(engine, limits.most_choices(engine)), Metrics(engine)
        self._uploads, self._unread = (
            BufferPool(limits.max_buffered_bytes),
            BufferPool(limits.max_buffered_bytes),
        )
        self._workers = Workers()
        self._is_running = False
        self._card = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "jax-mpk",
            "max_model_len": engine.context,
        }

    @contextmanager
    def running(self) -> Iterator[None]:
        """Runs the engine on its own thread, as soon as it can serve any request. It goes on warming up."""
        require_tokenizer(self._engine.model).warm_up()
        self._engine.warm_up(background=True)
        with self.metrics.counting_compilations(), _short_pauses(), self._engine:
            self._is_running = True
            try:
                yield
            finally:
                self._is_running = False

    async def chat_completions(self, request: fastapi.Request) -> Response:
        return await self._answer(request, self._parser.chat)

    async def completions(self, request: fastapi.Request) -> Response:
        return await self._answer(request, self._parser.text)

    async def models(self) -> Response:
        return json_response({"object": "list", "data": [self._card]})

    async def model(self, name: str) -> Response:
        self._parser.require_model(name)
        return json_response(self._card)

    async def health(self) -> Response:
        self._require_running()
        if (failures := self._engine.status().failures) >= _MOST_FAILURES:
            raise ApiError(503, f"The device has failed {failures} times in a row.", code="device_failure")
        return json_response({"status": "ok"})

    async def report(self) -> Response:
        return Response(self.metrics.render(), media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _answer(
        self, request: fastapi.Request, prepare: Callable[[Notify, bytes, threading.Event], ApiRequest]
    ) -> Response:
        self._require_running()
        async with uploaded(request, self._uploads, self._limits) as body:
            progress = Notifier()
            with self.queue.preparing():
                work = self._workers.run(partial(prepare, progress.notify), body)
                prepared = await while_connected(request.receive, work)
        if prepared is None:
            raise ApiError.hung_up()
        seconds = self._limits.client_timeout
        return Reply(prepared[0], progress, self._name, self.queue, self.metrics, self._unread, seconds)

    def _require_running(self) -> None:
        if not self._is_running:
            raise not_ready()


@contextmanager
def _short_pauses() -> Iterator[None]:
    """The device idles whenever the engine's thread is kept waiting for longer than a chunk of steps."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
    gc.collect()
    gc.freeze()  # or each full collection would walk all that tracing left, with the GIL held
    try:
        yield
    finally:
        gc.unfreeze()
        sys.setswitchinterval(usual)
