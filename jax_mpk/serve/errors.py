"""Refusals and failures, in the body that OpenAI's clients expect."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from fastapi import Response
from starlette.types import Scope

log = logging.getLogger("jax_mpk.serve")

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_LONGEST_MESSAGE = 1000  # since one may quote a request
_FIELD = re.compile(r"[a-z_]{1,40}(\[\d+\]|\.[a-z_]{1,40}){0,8}")

# All ASCII: some clients end a line at U+2028, and a lone surrogate has no UTF-8.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, "application/json")


def route_of(scope: Scope) -> str:
    return getattr(scope.get("route"), "path", "other")  # never the client's own text


def loggable(field: str) -> str:
    """A client may put any text where a field's name belongs."""
    return field if _FIELD.fullmatch(field) else "(withheld)"


class ApiError(Exception):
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

    def log_refusal(self, scope: Scope) -> None:
        """Without the message, which may quote the request."""
        code = f" {self.code}" if self.code else ""
        field = f", field {loggable(self.param)}" if self.param else ""
        log.warning("Refused a request (route %s): %d%s%s.", route_of(scope), self.status, code, field)

    def response(self) -> Response:
        return json_response(self.body, self.status, self.headers)


def unsupported(param: str, reason: str) -> ApiError:
    return ApiError(400, f"{param} is not supported: {reason}.", param, "unsupported_parameter")


def too_long(param: str, length: str, most: float) -> ApiError:
    message = f"The prompt has {length}, but the limit is {most:,} tokens: shorten it."
    return ApiError(400, message, param, "context_length_exceeded")


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, f"{param} is invalid: {problem.rstrip('.')}.", param, "invalid_value")
