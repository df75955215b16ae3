"""Reads a text that arrives in pieces as if it were whole.

A parser is a generator that yields when it needs more text. So it is written as plain recursive descent,
looks at each character about once, and finds the same however the text was cut.
"""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Write = Callable[[str], object]

SPACES = " \t\r\n"
_SPACES = re.compile(f"[{SPACES}]*")


class Malformed(Exception):
    """The text is not what a parser expects."""


class Cursor:
    def __init__(self) -> None:
        self._whole = io.StringIO(newline="")
        self._text, self._offset, self._at = "", 0, 0  # the end of the whole, where it starts, a place in it
        self._is_complete = False
        self.rewound_from = 0  # the furthest position that a parser has gone back from

    @property
    def position(self) -> int:
        return self._offset + self._at

    def feed(self, piece: str, is_last: bool) -> None:
        self._whole.seek(0, io.SEEK_END)
        self._whole.write(piece)
        self._text, self._offset, self._at = self._text[self._at :] + piece, self.position, 0
        self._is_complete = is_last

    def between(self, start: int, end: int) -> str:
        self._whole.seek(start)
        return self._whole.read(max(0, end - start))

    def rewind(self, position: int) -> None:
        self.rewound_from = max(self.rewound_from, self.position)
        if position < self._offset:
            self._text, self._offset = self.between(position, self._offset) + self._text, position
        self._at = position - self._offset

    def next_character(self) -> Reading[str]:
        """Without passing it. It is empty at the end."""
        while self._at == len(self._text) and not self._is_complete:
            yield
        return self._text[self._at : self._at + 1]

    def peek(self, *markers: str) -> Reading[str]:
        """The longest of the markers that comes next, or "" if none does."""
        yield from self.next_character()
        while (found := _pattern(markers, self._is_complete).match(self._text, self._at)) and not found[1]:
            yield
        return found[1] if found else ""

    def take(self, *markers: str) -> Reading[str]:
        marker = yield from self.peek(*markers)
        self._at += len(marker)
        return marker

    def take_spaced(self, *markers: str) -> Reading[str]:
        """As take, after any whitespace, which is passed in either case."""
        yield from self.skip_spaces()
        return (yield from self.take(*markers))

    def expect(self, *markers: str) -> Reading[str]:
        if not (marker := (yield from self.take_spaced(*markers))):
            raise Malformed
        return marker

    def skip_spaces(self) -> Reading[str]:
        return self.run(_SPACES)

    def run(self, characters: re.Pattern[str], most: int | None = None) -> Reading[str]:
        """Passes what a pattern of the form [...]* matches."""
        start = self.position
        while True:
            end = len(self._text) if most is None else start + most - self._offset
            found = characters.match(self._text, self._at, end)
            self._at = found.end() if found else self._at
            if self._at < len(self._text) or self._is_complete:
                return self.between(start, self.position)
            yield

    def until(self, markers: tuple[str, ...], passed: Write | None = None) -> Reading[str]:
        """Goes up to the first marker and returns it, or "" at the end. passed hears the text on the way."""
        while True:
            found = _pattern(markers, self._is_complete).search(self._text, self._at)
            start, self._at = self._at, found.start() if found else len(self._text)
            if passed and start < self._at:
                passed(self._text[start : self._at])
            if found and found[1]:
                return found[1]
            if self._is_complete:
                return ""
            yield


@lru_cache(maxsize=512)
def _pattern(markers: tuple[str, ...], is_complete: bool) -> re.Pattern[str]:
    """Matches a marker as group 1 or, while more may come, the start of one at the text's end."""
    markers = tuple(sorted(filter(None, markers), key=len, reverse=True))
    if not markers:
        return re.compile("((?!))")
    starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
    unfinished = "" if is_complete or not starts else rf"(?:{'|'.join(map(re.escape, starts))})\Z|"
    firsts = re.escape("".join({marker[0] for marker in markers}))
    return re.compile(f"(?=[{firsts}])(?:{unfinished}({'|'.join(map(re.escape, markers))}))")
