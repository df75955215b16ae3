"""Refusals and failures, in the body that each API's clients expect."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

log = logging.getLogger("jax_mpk.serve")

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_LONGEST_MESSAGE = 1000  # since one may quote a request
_FIELD = re.compile(r"[a-z_]{1,40}(\[\d+\]|\.[a-z_]{1,40}){0,8}")

# All ASCII: some clients end a line at U+2028, and a lone surrogate has no UTF-8.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def json_fields(**fields: Any) -> str:
    """More fields for an object whose JSON has yet to close."""
    return f",{to_json(fields)[1:-1]}" if fields else ""


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, "application/json")


def route_of(scope: Scope) -> str:
    return getattr(scope.get("route"), "path", "other")  # never the client's own text


def path_of(scope: Scope) -> str:
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


def loggable(field: str) -> str:
    """A client may put any text where a field's name belongs."""
    return field if _FIELD.fullmatch(field) else "(withheld)"


class ApiError(Exception):
    """It is also the ASGI application that answers with it."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.status, self.param, self.code, self.headers = status, param, code, headers

    @staticmethod
    def failure(cause: Exception) -> ApiError:
        return ApiError(500, f"The request failed: {str(cause) or repr(cause)}")

    @staticmethod
    def hung_up() -> ApiError:
        return ApiError(400, "The client left before its request was accepted.", code="client_left")

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        error: dict[str, Any] = {"type": _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")}
        # Claude Code compacts its conversation when it meets these words.
        error["message"] = (
            f"The prompt is too long. {self}" if self.code == "context_length_exceeded" else str(self)
        )
        if self.param == "thread":  # on which the client's tool runner sends whole conversations instead
            error["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": error}

    def renamed(self, names: Mapping[str, str]) -> ApiError:
        """With its field as `names` spells it, or the nearest field around it."""
        param = self.param or ""
        ends = [len(param), *(at for at in reversed(range(len(param))) if param[at] in ".[")]
        if not (name := next((names[param[:end]] for end in ends if param[:end] in names), None)):
            return self
        message = name + str(self).removeprefix(param) if str(self).startswith(param) else str(self)
        return ApiError(self.status, message, name, self.code, self.headers)

    def log_refusal(self, scope: Scope) -> None:
        """Without the message, which may quote the request."""
        code = f" {self.code}" if self.code else ""
        field = f", field {loggable(self.param)}" if self.param else ""
        log.warning("Refused a request (route %s): %d%s%s.", route_of(scope), self.status, code, field)

    def response(self, scope: Scope) -> Response:
        body = self.anthropic_body if path_of(scope).startswith("/v1/messages") else self.body
        return json_response(body, self.status, self.headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.response(scope)(scope, receive, send)


def unsupported(param: str, reason: str) -> ApiError:
    return ApiError(400, f"{param} is not supported: {reason}.", param, "unsupported_parameter")


def too_long(param: str, length: str, most: float) -> ApiError:
    message = f"The prompt has {length}, but the limit is {most:,} tokens: shorten it."
    return ApiError(400, message, param, "context_length_exceeded")


def missing(param: str) -> ApiError:
    return ApiError(400, f"{param} is required.", param, "missing_required_parameter")


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, f"{param} is invalid: {problem.rstrip('.')}.", param, "invalid_value")
