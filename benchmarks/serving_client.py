"""A client that times streams from any OpenAI server. It needs only the standard library.

While it is timed it parses nothing, so that one process can keep up with hundreds of streams.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import urlsplit

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
_CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
_STREAMING = {"stream": True, "stream_options": {"include_usage": True}}


class ServerError(Exception):
    """The server could not be reached, refused a request, or broke off a stream."""


class Timing(NamedTuple):
    """Of one request, in seconds."""

    ttft: float
    tpot: float | None  # None for an answer of one token
    stall: float  # the longest wait between two events with tokens
    prompt_tokens: int
    tokens: int


class Stream(NamedTuple):
    sent: float
    pieces: list[tuple[float, bytes]]  # each with the time at which it came

    def events(self) -> Iterator[tuple[float, dict[str, Any]]]:
        rest = b""
        for at, piece in self.pieces:
            *lines, rest = (rest + piece).split(b"\n")
            data = (line.removeprefix(b"data:").strip() for line in lines if line.startswith(b"data:"))
            yield from ((at, json.loads(each)) for each in data if each != b"[DONE]")

    def timing(self) -> Timing:
        times, usage = [], None
        for at, event in self.events():
            if "error" in event:
                raise ServerError(f"A stream ended with the error {event['error']}.")
            usage = event.get("usage") or usage
            if not all(map(_is_only_a_role, event.get("choices") or ())):
                times.append(at)
        if not times or not usage:
            raise ServerError("A stream had no tokens, or no usage: the server must take stream_options.")
        tokens = usage["completion_tokens"]
        tpot = (times[-1] - times[0]) / (tokens - 1) if tokens > 1 else None
        stall = max((later - earlier for earlier, later in itertools.pairwise(times)), default=0.0)
        return Timing(times[0] - self.sent, tpot, stall, usage["prompt_tokens"], tokens)


def _is_only_a_role(choice: dict[str, Any]) -> bool:
    """A chat's first event, which a server sends before it has a token."""
    return [key for key, value in choice.get("delta", {}).items() if value] == ["role"]


def require_done(events: bytes) -> None:
    if not events.rstrip().endswith(b"[DONE]"):
        raise ServerError(f"A stream ended with {events[-400:]!r}.")


@dataclass(frozen=True)
class Server:
    """It is asked directly: no proxy is used, and no redirect followed."""

    url: str  # with or without /v1
    key: str | None = field(default=None, repr=False)
    timeout: float = 600  # for each read

    def __post_init__(self) -> None:
        parts = urlsplit(self.url)
        if parts.scheme not in _CONNECTIONS or not parts.hostname or parts.port == 0:
            raise ValueError(f"the URL must be like http://127.0.0.1:8000, not {self.url!r}")

    @property
    def root(self) -> str:
        return self.url.rstrip("/").removesuffix("/v1")

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}

    def first_model(self) -> str:
        with self._response("/v1/models") as response:
            try:
                return str(json.load(response)["data"][0]["id"])
            except (ValueError, LookupError, TypeError):
                raise ServerError(f"{self.url} lists no model: name one.") from None

    def run(self, path: str, bodies: Sequence[dict[str, Any]], clients: int) -> tuple[list[Timing], float]:
        """Each client sends a request as soon as its last has ended. Gives their timings, and the seconds."""
        encoded = [json.dumps(body | _STREAMING).encode() for body in bodies]
        stopped = threading.Event()

        def ask(body: bytes) -> Stream:
            stream = Stream(time.perf_counter(), [])
            with self._response(path, body) as response:
                while not stopped.is_set() and (piece := response.read1()):
                    stream.pieces.append((time.perf_counter(), piece))
            require_done(b"".join(piece for _, piece in stream.pieces[-16:]))
            return stream

        with ThreadPoolExecutor(clients) as threads:
            try:
                began, streams = time.perf_counter(), list(threads.map(ask, encoded))
                seconds = time.perf_counter() - began
            finally:
                stopped.set()  # after a failure or Ctrl-C, the others hang up
        return [stream.timing() for stream in streams], seconds

    @contextlib.contextmanager
    def _response(self, path: str, body: bytes | None = None) -> Iterator[http.client.HTTPResponse]:
        parts, headers = urlsplit(self.root), {"Content-Type": "application/json"} | self.headers
        path = parts.path + path
        try:
            with contextlib.closing(
                _CONNECTIONS[parts.scheme](parts.netloc, timeout=self.timeout)
            ) as connection:
                connection.request("GET" if body is None else "POST", path, body, headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        text = response.read(1000).decode(errors="replace")
                        raise ServerError(f"The server answered {response.status} to {path}: {text}")
                    yield response
        except (OSError, http.client.HTTPException) as error:
            raise ServerError(f"The request to {self.url} failed: {error!r}.") from None


def server_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url", help="such as http://127.0.0.1:8000")
    parser.add_argument("--key-variable", metavar="NAME", help="the environment variable with its API key")
    return parser


def named_server(parser: argparse.ArgumentParser, options: argparse.Namespace) -> Server:
    if options.key_variable and not os.environ.get(options.key_variable):
        parser.error(f"--key-variable names {options.key_variable}, which is not set")
    try:
        return Server(options.url, options.key_variable and os.environ[options.key_variable])
    except ValueError as error:
        parser.error(str(error))
