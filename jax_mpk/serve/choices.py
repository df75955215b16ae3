"""Reads what an engine's request has written, as reasoning, answer and calls.

Each reading joins all the tokens that have come since the last, so a busy server does less for each.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from jax_mpk.generation import Logprob, Request
from jax_mpk.generation.output.replies import CallDelta, whole_calls
from jax_mpk.generation.request import Piece

from .errors import ApiError, log


class Delta(NamedTuple):
    reasoning: str
    text: str
    calls: list[CallDelta]
    pieces: list[Piece]

    @property
    def tokens(self) -> list[int]:
        return [piece.token for piece in self.pieces if piece.token is not None]

    @property
    def logprobs(self) -> list[Logprob]:
        return [piece.logprob for piece in self.pieces if piece.logprob]


class Choice:
    """`hidden` matches what is left out of a chat's text, once its markers have been parsed."""

    def __init__(self, index: int, request: Request, hidden: re.Pattern[str] | None = None) -> None:
        self.index, self.request, self._hidden = index, request, hidden
        self.finish_reason: str | None = None  # until its end has been read
        self.tokens_read = 0
        self._calls: list[CallDelta] = []
        self._splitter = request.reply_format and request.reply_format.splitter()

    def read(self) -> Delta:
        return self._delta(*self._take())

    def read_each(self) -> list[Delta]:
        """The same, with a delta for each token."""
        pieces, is_last = self._take()
        deltas = [self._delta([piece], False) for piece in pieces]
        return [*deltas, self._delta([], True)] if is_last else deltas

    def _take(self) -> tuple[list[Piece], bool]:
        is_done = self.request.is_done  # asked first, or a last piece could slip in between
        pieces = self.request.take()
        self.tokens_read += len(pieces) - (bool(pieces) and pieces[-1].token is None)
        return pieces, is_done

    def _delta(self, pieces: list[Piece], is_last: bool) -> Delta:
        reason = _finish_reason(self.request) if is_last else None
        text = "".join([piece.text for piece in pieces])
        reasoning, text, calls = self._splitter.push(text, is_last) if self._splitter else ("", text, [])
        if self._hidden:
            reasoning, text = self._hidden.sub("", reasoning), self._hidden.sub("", text)
        self._calls += calls
        self.finish_reason = "tool_calls" if reason == "stop" and whole_calls(self._calls) else reason
        return Delta(reasoning, text, calls, pieces)


def _finish_reason(request: Request) -> str:
    try:
        finish = request.result().finish
    except Exception as error:
        log.error("A request failed: %r", error)
        raise ApiError.failure(error) from None
    if finish == "cancelled":  # by the engine, since a client that cancels reads no more
        raise ApiError(503, "The server was stopped before the answer was finished.")
    return "stop" if finish == "stop" else "length"
