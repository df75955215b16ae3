"""What a reply is parted into."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, Protocol


class ToolCall(NamedTuple):
    name: str
    arguments: str  # the JSON of an object


class CallDelta(NamedTuple):
    index: int  # type: ignore[assignment]  # OpenAI's word, though it hides tuple.index
    name: str | None  # only in a call's first delta
    arguments: str  # a call's fragments join to the JSON of an object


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
    names: dict[int, str] = {}
    fragments: dict[int, list[str]] = {}
    for index, name, arguments in deltas:
        if name is not None:
            names[index] = name
        fragments.setdefault(index, []).append(arguments)
    return [ToolCall(name, "".join(fragments[index])) for index, name in names.items()]
