"""What a reply is parted into."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import NamedTuple, Protocol


class ToolCall(NamedTuple):
    name: str
    arguments: str  # the JSON of an object


class CallDelta(NamedTuple):
    """A call's fragments join to the JSON of an object, unless it breaks off after it began to stream.

    Then the JSON stays open, so that no client runs half a call, and the call's text comes as the answer.
    """

    index: int  # type: ignore[assignment]  # OpenAI's word, though it hides tuple.index
    name: str | None  # only in a call's first delta
    arguments: str


class Parts(NamedTuple):
    reasoning: str
    answer: str
    calls: list[CallDelta]


class Splitter(Protocol):
    """Reads one reply, with its special tokens spelled out, by one of the two methods."""

    def push(self, piece: str, is_last: bool = False) -> Parts:
        """What is now certain."""

    def spans(self, piece: str, is_last: bool = False) -> list[tuple[str, bool]]:
        """As push, but the text as it was written, each span with whether it belongs to the answer."""


def whole_calls(deltas: Iterable[CallDelta]) -> list[ToolCall]:
    """The calls of a reply, without any that broke off."""
    names: dict[int, str] = {}
    fragments: dict[int, list[str]] = {}
    for index, name, arguments in deltas:
        if name is not None:
            names[index] = name
        fragments.setdefault(index, []).append(arguments)
    calls = (ToolCall(name, "".join(fragments[index])) for index, name in names.items())
    return [call for call in calls if _is_json(call.arguments)]


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=str)  # int refuses a very long number
    except ValueError:
        return False
    return True
