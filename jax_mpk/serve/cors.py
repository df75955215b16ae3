"""The origins whose pages a browser lets call the server."""

from __future__ import annotations

import re
from collections.abc import Iterable

from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/?#*\s]+")


def checked_origins(origins: Iterable[str]) -> list[str]:
    """A browser sends only the scheme, host and port, in lower case, so anything else would never match."""
    listed = [origin.lower() for origin in ([origins] if isinstance(origins, str) else origins)]
    for origin in listed:
        if not _ORIGIN.fullmatch(origin):
            raise ValueError(f"An origin is * or like http://localhost:3000, with no path: not {origin!r}.")
    return listed


def cors_for(origins: list[str]) -> list[Middleware]:
    if not origins:
        return []
    return [
        Middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    ]
