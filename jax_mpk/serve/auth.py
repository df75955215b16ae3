"""What every request passes first: the check of its key, and the count of its response."""

from __future__ import annotations

import hashlib
import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import ApiError, path_of, route_of
from .metrics import Metrics


def checked_key(key: str | None, source: str = "The API key") -> str | None:
    """An empty key is most likely a secret that failed to arrive, and must not open the server."""
    if key is not None and not (key.strip() and key.isascii() and key.strip().isprintable()):
        raise ValueError(f"{source} must be printable ASCII, and not empty.")
    return key and key.strip()


class AuthMiddleware:
    """Plain ASGI, since Starlette's class for middleware would pass each event through a queue."""

    def __init__(self, app: ASGIApp, api_key: str | None, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics
        self._digest = None if api_key is None else _digest(api_key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.responses.labels(route_of(scope), message["status"]).inc()
            await send(message)

        if self._admits(scope):
            await self._app(scope, receive, counting)
        else:
            _refusal().log_refusal(scope)
            await _refusal()(scope, receive, counting)

    def _admits(self, scope: Scope) -> bool:
        if self._digest is None or path_of(scope) == "/health":
            return True
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        return any(hmac.compare_digest(_digest(key.strip()), self._digest) for key in keys)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()  # so that the comparison does not show the key's length


def _refusal() -> ApiError:
    message = "The API key is missing or wrong: send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
    return ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
