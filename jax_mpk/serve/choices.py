"""Turns what an engine's request has written into a choice of the API: whole, or as the chunks of a stream.

Each reading joins all the tokens that have come since the last, so a busy server does less for each.
"""

from __future__ import annotations

import secrets
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from jax_mpk.generation import Logprob, Request
from jax_mpk.generation.output.channels import ChannelSplitter, Parts, opens_channels
from jax_mpk.generation.output.reasoning import ReasoningSplitter
from jax_mpk.generation.output.tool_calls import ToolCallSplitter

from .errors import ApiError, log
from .logprobs import Spell, TextLogprobs, chat_logprobs

Entry = dict[str, Any]  # an element of "choices"


class Choice(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, index: int, request: Request) -> None:
        self.index, self.request = index, request
        self.finish_reason: str | None = None  # until its end has been read

    def opening(self) -> list[Entry]:
        return []

    @abstractmethod
    def news(self) -> list[Entry]:
        """One entry for each chunk to send."""

    @abstractmethod
    def whole(self) -> Entry:
        """For a request that is done, and that nothing has been read from."""

    def _read(self) -> tuple[str, list[Logprob]]:
        is_done = self.request.is_done  # asked first, or a last piece could slip in between
        pieces = self.request.take()
        if is_done:
            self.finish_reason = _finish_reason(self.request)
        rated = [] if self.request.logprobs is None else [each.logprob for each in pieces if each.logprob]
        return "".join([piece.text for piece in pieces]), rated

    def _entry(self, logprobs: Any = None, finish_reason: str | None = None, **fields: Any) -> Entry:
        return {"index": self.index, **fields, "logprobs": logprobs, "finish_reason": finish_reason}


def _finish_reason(request: Request) -> str:
    try:
        finish = request.result().finish
    except Exception as error:
        log.error("A request failed: %r", error)
        raise ApiError.failure(error) from None
    if finish == "cancelled":  # by the engine, since a client that cancels reads no more
        raise ApiError(503, "The server was stopped before the answer was finished.")
    return "stop" if finish == "stop" else "length"


class TextChoice(Choice):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, index: int, request: Request, echoed: str, logprobs: TextLogprobs | None) -> None:
        super().__init__(index, request)
        self._echoed, self._logprobs = echoed, logprobs

    def opening(self) -> list[Entry]:
        return [self._entry(text=self._echoed)] if self._echoed else []

    def news(self) -> list[Entry]:
        text, rated = self._read()
        if not (text or rated or self.finish_reason):
            return []
        return [self._entry(self._logprobs and self._logprobs.format(rated), self.finish_reason, text=text)]

    def whole(self) -> Entry:
        [entry] = self.news()
        return entry | {"text": self._echoed + entry["text"]}


class _TagSplitter:
    """For the models that put reasoning and calls between tags."""

    def __init__(self, prompt_end: str, takes_calls: bool) -> None:
        self._reasoning = ReasoningSplitter(prompt_end)
        self._tools = ToolCallSplitter() if takes_calls else None

    def push(self, piece: str, is_last: bool) -> Parts:
        reasoning, answer = self._reasoning.push(piece, is_last)
        return Parts(reasoning, *self._tools.push(answer, is_last) if self._tools else (answer, []))


class ChatChoice(Choice):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self, index: int, request: Request, spell: Spell, prompt_end: str, most_calls: float
    ) -> None:
        super().__init__(index, request)
        self._spell, self._most_calls, self._calls = spell, most_calls, 0
        takes_calls = most_calls > 0
        self._splitter = (
            ChannelSplitter(takes_calls)
            if opens_channels(prompt_end)
            else _TagSplitter(prompt_end, takes_calls)
        )

    def opening(self) -> list[Entry]:
        return [self._entry(delta={"role": "assistant", "content": ""})]

    def news(self) -> list[Entry]:
        first_call = self._calls
        fields, rated = self._read_fields()
        for index, call in enumerate(fields.get("tool_calls", ()), first_call):
            call["index"] = index
        # Some clients read only one field of a delta, and none of the delta that finishes.
        deltas = [{name: value} for name, value in fields.items()] or ([{}] if rated else [])
        entries = [self._entry(delta=delta) for delta in deltas]
        if rated:
            entries[0]["logprobs"] = chat_logprobs(self._spell, rated)
        if self.finish_reason:
            entries.append(self._entry(None, self.finish_reason, delta={}))
        return entries

    def whole(self) -> Entry:
        fields, rated = self._read_fields()
        message = {"role": "assistant", "content": None if self._calls else "", "refusal": None} | fields
        logprobs = None if self.request.logprobs is None else chat_logprobs(self._spell, rated)
        return self._entry(logprobs, self.finish_reason, message=message)

    def _read_fields(self) -> tuple[dict[str, Any], list[Logprob]]:
        text, rated = self._read()
        reasoning, content, found = self._splitter.push(text, self.finish_reason is not None)
        calls = [
            {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": call._asdict()}
            for count, call in enumerate(found, self._calls)
            if count < self._most_calls
        ]
        self._calls += len(calls)
        if self._calls and self.finish_reason == "stop":
            self.finish_reason = "tool_calls"
        fields = {"reasoning_content": reasoning, "content": content, "tool_calls": calls}
        return {name: value for name, value in fields.items() if value}, rated
