"""The interface of a format of tool calls."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from ..cursor import Cursor, Malformed, Reading
from ..lark import Lark
from ..transcript import Transcript
from .schemas import LONGEST_NAME, Function

Functions = Mapping[str, Function]

_USUAL_NAME = re.compile(r"[\w.:/-]+")


class BareCalls(Protocol):
    """Calls that make up a whole answer, with no opener. Only a tool's name tells them from text."""

    def comes_next(self, cursor: Cursor, functions: Functions) -> Reading[bool]: ...

    def grammar(self, lark: Lark, functions: Sequence[Function], is_single: bool, is_free: bool) -> str:
        """is_free says that the answer may be any text instead."""


class CallFormat(NamedTuple):
    opener: str
    closer: str
    # Reads the calls between the two into the transcript, or raises Malformed.
    read: Callable[[Transcript, Functions], Reading[None]]
    # All that follows the first opener, given the functions and whether there may be only one call.
    grammar: Callable[[Lark, Sequence[Function], bool], str]
    stop: str = ""  # the token with which the model awaits a result, where that is not its usual end
    bare: BareCalls | None = None
    variants: tuple[CallFormat, ...] = ()  # also read, unless a grammar binds the calls


def read_name(cursor: Cursor, characters: re.Pattern[str], functions: Functions) -> Reading[str]:
    """A name that no tool has is passed on too, so that the client can tell the model."""
    name = (yield from cursor.run(characters, LONGEST_NAME)).strip()
    if name not in functions and not _USUAL_NAME.fullmatch(name):
        raise Malformed
    return name


def repeated(call: str, between: str, is_single: bool) -> str:
    return call if is_single else f"{call} ({between} {call})*"
