"""How much the server takes on. Whatever is beyond a limit is refused at once."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real

from jax_mpk.generation import Engine, Request
from jax_mpk.generation.checks import is_number, positive

from .errors import ApiError


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_body_bytes: int = 4 << 20
    max_prompt_tokens: int | None = None  # by default, whatever leaves room in the context for one token
    max_queue: int = 128  # choices that may wait, beyond those that the engine runs together
    max_buffered_bytes: int = 128 << 20  # of all the bodies that it holds, and again of all unread answers
    client_timeout: float = 60  # seconds in which to send a body, or to read more of an answer

    def __post_init__(self) -> None:
        positive("max_body_bytes", self.max_body_bytes)
        positive("max_buffered_bytes", self.max_buffered_bytes)
        if not (is_number(Real, self.client_timeout) and 0 < self.client_timeout < math.inf):
            raise ValueError(
                f"client_timeout must be a number of seconds above 0, not {self.client_timeout!r}."
            )
        if self.max_prompt_tokens is not None:
            positive("max_prompt_tokens", self.max_prompt_tokens)
        if type(self.max_queue) is not int or self.max_queue < 0:
            raise ValueError(f"max_queue must be a whole number, 0 or more, not {self.max_queue!r}.")

    def longest_prompt(self, engine: Engine) -> int:
        return min(self.max_prompt_tokens or engine.context, engine.context - 1)

    def most_choices(self, engine: Engine) -> int:
        return engine.max_batch + self.max_queue


class Queue:
    """Counts the choices that the engine has yet to finish. It belongs to the event loop's thread."""

    def __init__(self, engine: Engine, size: int) -> None:
        self._engine, self._size = engine, size
        self._requests: set[Request] = set()
        self._preparing = 0

    def __len__(self) -> int:
        """One that is done takes no place, however slowly its client reads."""
        return self._preparing + sum(not request.is_done for request in self._requests)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Holds a place while a body is tokenised, so that such work cannot pile up either."""
        self._require_room(1)
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    @contextmanager
    def running(self, requests: Sequence[Request]) -> Iterator[None]:
        """Gives the engine all of them or none. Any that is unfinished at the end is cancelled."""
        self._require_room(len(requests))
        self._requests.update(requests)
        try:
            for request in requests:
                self._engine.add(request)
            yield
        finally:
            self._requests.difference_update(requests)
            for request in requests:
                request.cancel()

    def _require_room(self, count: int) -> None:
        if len(self) + count > self._size:
            message = f"The queue is full: the server holds at most {self._size:,} choices. Try again soon."
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
