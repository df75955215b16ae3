"""One engine as the routes see it: its life, and what each route answers."""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import fastapi
import prometheus_client
from fastapi import Response

from jax_mpk.generation import Engine
from jax_mpk.generation.served import require_tokenizer

from .admission import Limits, Queue
from .api_requests import Notify, RequestParser
from .buffers import BufferPool
from .errors import ApiError, json_response
from .metrics import Metrics
from .prompts import Prompts
from .reply import Document, Notifier, Reply
from .token_routes import TokenRoutes
from .transfer import uploaded, while_connected
from .workers import Work, Workers
from .writers import Writer

# The engine's thread gives up the GIL at each call to JAX, and by default may wait 5 ms to get it back.
_SWITCH_SECONDS = 0.0002
_MOST_FAILURES = 3  # some faults of CUDA last until the process ends

_Result = TypeVar("_Result")
Endpoint = Callable[[fastapi.Request], Awaitable[Response]]


def not_ready() -> ApiError:
    return ApiError(503, "The server is still warming up.", code="not_ready", headers={"Retry-After": "5"})


class Service:
    def __init__(
        self,
        engine: Engine,
        name: str,
        limits: Limits,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tool_call_format: str | None = None,
    ) -> None:
        self._engine, self._limits = engine, limits
        self._prompts = Prompts(engine.model, name, chat_template_kwargs)
        self._parser = RequestParser(engine, self._prompts, limits, tool_call_format)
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
        with self.metrics.counting_compilations(), _short_pauses(self._engine), self._engine:
            self._is_running = True
            try:
                yield
            finally:
                self._is_running = False

    def posts(self) -> dict[str, Endpoint]:
        """The routes that take a body."""
        parser, tokens = self._parser, TokenRoutes(self._prompts, self._engine.context)
        return {
            "/v1/chat/completions": self._generating(parser.chat),
            "/v1/completions": self._generating(parser.text),
            "/v1/responses": self._generating(parser.responses),
            "/v1/messages": self._generating(parser.messages),
            "/v1/messages/count_tokens": self._answering(tokens.count_tokens),
            "/tokenize": self._answering(tokens.tokenize),
            "/detokenize": self._answering(tokens.detokenize),
        }

    async def models(self) -> Response:
        return json_response({"object": "list", "data": [self._card]})

    async def model(self, name: str) -> Response:
        self._prompts.require_model(name)
        return json_response(self._card)

    async def health(self) -> Response:
        self._require_running()
        if (failures := self._engine.status().failures) >= _MOST_FAILURES:
            raise ApiError(503, f"The device has failed {failures} times in a row.", code="device_failure")
        return json_response({"status": "ok"})

    async def report(self) -> Response:
        return Response(self.metrics.render(), media_type=prometheus_client.CONTENT_TYPE_LATEST)

    def _generating(self, parse: Callable[[Notify, Work], Writer]) -> Endpoint:
        async def endpoint(request: fastapi.Request) -> Response:
            progress = Notifier()
            writer = await self._prepared(request, partial(parse, progress.notify), progress.begin)
            return Reply(
                writer, progress, self.queue, self.metrics, self._unread, self._limits.client_timeout
            )

        return endpoint

    def _answering(self, answer: Callable[[Work], str]) -> Endpoint:
        async def endpoint(request: fastapi.Request) -> Response:
            return Document(await self._prepared(request, answer), self._unread, self._limits.client_timeout)

        return endpoint

    async def _prepared(
        self,
        request: fastapi.Request,
        prepare: Callable[[Work], _Result],
        on_upload: Callable[[], None] = lambda: None,
    ) -> _Result:
        self._require_running()
        async with uploaded(request, self._uploads, self._limits) as body:
            on_upload()
            with self.queue.preparing():
                prepared = await while_connected(request.receive, self._workers.run(prepare, body))
        if prepared is None:
            raise ApiError.hung_up()
        return prepared[0]

    def _require_running(self) -> None:
        if not self._is_running:
            raise not_ready()


@contextmanager
def _short_pauses(engine: Engine) -> Iterator[None]:
    """The device idles whenever the engine's thread is kept waiting for longer than a chunk of steps."""
    usual, is_compiling = sys.getswitchinterval(), True

    def set_aside(phase: str, collection: dict[str, int]) -> None:
        """Or each full collection would walk all that tracing left, with the GIL held."""
        nonlocal is_compiling
        if is_compiling and phase == "stop" and collection["generation"] == 2:
            gc.freeze()
            is_compiling = engine.status().compiling > 0

    sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
    gc.callbacks.append(set_aside)
    gc.collect()
    try:
        yield
    finally:
        gc.callbacks.remove(set_aside)
        gc.unfreeze()
        sys.setswitchinterval(usual)
