"""Parts a reply in gpt-oss's harmony format into reasoning, answer and calls, as its text arrives.

Such a reply is a run of messages, each with a header that names its channel and perhaps a recipient:

    <|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Four.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

_TURN_OPENER, _BODY_OPENER = "<|start|>assistant", "<|message|>"
_HEADER_OPENERS = ("<|start|>", "<|channel|>", " to=", _BODY_OPENER)
_CLOSERS = ("<|end|>", "<|call|>", "<|return|>")
_CLOSER = re.compile("|".join(map(re.escape, _CLOSERS)))


class ToolCall(NamedTuple):
    name: str
    arguments: str  # the JSON of an object


class Parts(NamedTuple):
    reasoning: str
    answer: str
    calls: list[ToolCall]


def opens_channels(prompt_end: str) -> bool:
    return prompt_end.endswith(_TURN_OPENER)


class ChannelSplitter:
    """A call is held until it is whole. One that is malformed, or that nobody takes, joins the answer."""

    def __init__(self, takes_calls: bool = False) -> None:
        self._takes_calls = takes_calls
        self._held, self._is_in_body = "", False
        self._field: Literal["reasoning", "answer"] = "answer"
        self._function: str | None = None
        self._written: set[str] = set()
        self._separator = ""  # between two messages of one field

    def push(self, piece: str, is_last: bool = False) -> Parts:
        """What is now certain."""
        texts, calls = {"reasoning": "", "answer": ""}, []
        for _, body in self._bodies(self._held + piece, is_last):
            if self._function and (arguments := _arguments(body)):
                calls.append(ToolCall(self._function, arguments))
            elif body:
                texts[self._field] += self._separator + body
                self._written.add(self._field)
                self._separator = ""
        return Parts(texts["reasoning"], texts["answer"], calls)

    def spans(self, piece: str, is_last: bool = False) -> list[tuple[str, bool]]:
        """As push, but the text as it was written, each span with whether it belongs to the answer."""
        text, done, spans = self._held + piece, 0, []
        for start, body in self._bodies(text, is_last):
            spans += [(text[done:start], False), (body, self._field == "answer" and not self._function)]
            done = start + len(body)
        return [*spans, (text[done : None if is_last else len(text) - len(self._held)], False)]

    def _bodies(self, text: str, is_last: bool) -> Iterator[tuple[int, str]]:
        """What is certain of each message's body, and where in the text it starts."""
        self._held = text
        while self._is_in_body or self._read_header(is_last):
            yield len(text) - len(self._held), self._read_body(is_last)
            if self._is_in_body:
                break

    def _read_header(self, is_last: bool) -> bool:
        """Whether a body begins."""
        text = self._held
        if not text.startswith(_HEADER_OPENERS):
            if not text or (not is_last and any(opener.startswith(text) for opener in _HEADER_OPENERS)):
                return False
            self._is_in_body, self._function = True, None  # with no header, the last field goes on
            return True
        header, found, body = text.partition(_BODY_OPENER)
        if not found:
            return False
        recipient = re.search(r" to=([^\s<]+)", header)
        function = recipient and re.fullmatch(r"functions\.(.+)", recipient[1])
        # The model's built-in tools, such as its browser, are a part of its reasoning.
        is_reasoning = not function and (recipient or "<|channel|>analysis" in header)
        self._field = "reasoning" if is_reasoning else "answer"
        self._function = function[1] if function and self._takes_calls else None
        self._separator = "\n" if self._field in self._written else ""
        self._held, self._is_in_body = body, True
        return True

    def _read_body(self, is_last: bool) -> str:
        text = self._held
        if closer := _CLOSER.search(text):
            self._held, self._is_in_body = text[closer.end() :], False
            return text[: closer.start()]
        certain, last = len(text), text.rfind("<")
        if not is_last and self._function:
            certain = 0
        elif not is_last and last >= 0 and any(each.startswith(text[last:]) for each in _CLOSERS):
            certain = last
        self._held = text[certain:]
        return text[:certain]


def _arguments(body: str) -> str | None:
    try:
        value = json.loads(body)
        return json.dumps(value, ensure_ascii=False, allow_nan=False) if isinstance(value, dict) else None
    except (ValueError, RecursionError):
        return None
