"""The ASGI application."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import ExitStack, asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect

from jax_mpk.generation import Engine

from .admission import Limits
from .auth import AuthMiddleware, checked_key
from .cors import checked_origins, cors_for
from .errors import ApiError
from .service import Service


def create_app(
    engine: Engine,
    name: str,
    *,
    api_key: str | None = None,
    limits: Limits | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    tool_call_format: str | None = None,
    allow_origins: Iterable[str] = (),
) -> FastAPI:
    """An application for an ASGI server, such as uvicorn. Its lifespan warms the engine up and runs it.

    Args:
        engine: one that is not running, for a model that has a tokenizer.
        name: what clients give as `model`.
        api_key: what they must send as a bearer token or as x-api-key, to every route but /health.
        limits: on a body, a prompt, the queue, and what waits on slow clients.
        chat_template_kwargs: variables for the chat template, under those of each request.
        tool_call_format: how the model writes its calls. By default it is found from the checkpoint.
        allow_origins: those whose pages may call the server from a browser (CORS), or "*" for all.
    """
    service = Service(engine, name, limits or Limits(), chat_template_kwargs, tool_call_format)
    return app_of(service, checked_key(api_key), allow_origins)


def app_of(service: Service, api_key: str | None, origins: Iterable[str] = ()) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with ExitStack() as stack:
            await asyncio.to_thread(stack.enter_context, service.running())
            yield

    # CORS comes first, since a browser's preflight request carries no key.
    auth = Middleware(AuthMiddleware, api_key=api_key, metrics=service.metrics)
    middleware = [*cors_for(checked_origins(origins)), auth]
    app = FastAPI(lifespan=lifespan, middleware=middleware, openapi_url=None, redirect_slashes=False)
    for path, endpoint in service.posts().items():
        app.post(path)(endpoint)
    app.get("/v1/models")(service.models)
    app.get("/v1/models/{name:path}")(service.model)
    app.api_route("/health", methods=["GET", "HEAD"])(service.health)
    app.get("/metrics")(service.report)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # from the router: no such path, or no such method
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        error = ApiError(error.status_code, message, headers=error.headers)
    elif isinstance(error, ClientDisconnect):
        error = ApiError.hung_up()
    if not isinstance(error, ApiError):
        return ApiError.failure(error).response(request.scope)
    if error.status < 500:
        error.log_refusal(request.scope)
    return error.response(request.scope)
