"""Collects what the parsers find in a reply, until a splitter hands it out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from .cursor import Cursor, Reading
from .parts import CallDelta, Parts

Kind = Literal["reasoning", "answer", "markup"]


class Transcript:
    """A parser moves the cursor, and settles the text behind it once it knows what kind that is."""

    def __init__(self, cursor: Cursor, takes_many_calls: bool = True) -> None:
        self.cursor, self._takes_many_calls = cursor, takes_many_calls
        self.settled = self._spanned = cursor.position
        self.is_in_call, self.finished_calls = False, 0
        self._texts: dict[Kind, list[str]] = {"reasoning": [], "answer": []}
        self._separators: dict[Kind, str] = {}  # for the kinds that have had some text
        self._spans: list[tuple[str, bool]] = []
        self._deltas: list[tuple[int, str | None, list[str]]] = []
        self._index = -1

    def settle(self, kind: Kind, end: int | None = None) -> None:
        """Up to end, or to the cursor."""
        end = self.cursor.position if end is None else end
        if end <= self.settled:
            return
        if kind != "markup":
            self._texts[kind].append(self._separators.get(kind, "") + self.cursor.between(self.settled, end))
            self._separators[kind] = ""
        self._span(end, kind == "answer")
        self.settled = end

    def settle_but_for(self, kind: Kind, spaces: str, passed: str) -> None:
        """Holds back the spaces at the end of what the cursor has just passed: a marker may follow them."""
        if kept := len(passed.rstrip(spaces)):
            self.settle(kind, self.cursor.position - len(passed) + kept)

    def begin_message(self, kind: Kind) -> None:
        if kind in self._separators:
            self._separators[kind] = "\n"

    def begin_call(self, name: str) -> None:
        self.is_in_call = True
        if self._is_call_wanted:
            self._index += 1
            self._deltas.append((self._index, name, []))

    def write_arguments(self, fragment: str) -> None:
        if self._is_call_wanted:
            if not self._deltas:
                self._deltas.append((self._index, None, []))
            self._deltas[-1][2].append(fragment)

    def finish_call(self) -> None:
        self.is_in_call, self.finished_calls = False, self.finished_calls + 1
        self.settle("markup")

    def abandon_call(self) -> None:
        """What was streamed cannot be taken back, but the call's text need not be lost."""
        self._span(self.cursor.position, False)
        self.is_in_call = False
        self.settle("answer")

    def take(self) -> tuple[Parts, list[tuple[str, bool]]]:
        """What is new, both parted and as spans."""
        if self.is_in_call:
            self._span(self.cursor.position, False)
        calls = [CallDelta(index, name, "".join(fragments)) for index, name, fragments in self._deltas]
        parts, spans = (
            Parts("".join(self._texts["reasoning"]), "".join(self._texts["answer"]), calls),
            self._spans,
        )
        self._texts, self._spans, self._deltas = {"reasoning": [], "answer": []}, [], []
        return parts, spans

    @property
    def _is_call_wanted(self) -> bool:
        return self._takes_many_calls or not self.finished_calls

    def _span(self, end: int, is_answer: bool) -> None:
        if end > self._spanned:
            self._spans.append((self.cursor.between(self._spanned, end), is_answer))
            self._spanned = end


class ParsingSplitter:
    """The Splitter that runs a parser."""

    def __init__(self, parse: Callable[[Transcript], Reading[None]], takes_many_calls: bool) -> None:
        self._transcript = Transcript(Cursor(), takes_many_calls)
        self._parser = parse(self._transcript)

    def push(self, piece: str, is_last: bool = False) -> Parts:
        return self._read(piece, is_last)[0]

    def spans(self, piece: str, is_last: bool = False) -> list[tuple[str, bool]]:
        return self._read(piece, is_last)[1]

    def _read(self, piece: str, is_last: bool) -> tuple[Parts, list[tuple[str, bool]]]:
        self._transcript.cursor.feed(piece, is_last)
        next(self._parser, None)
        return self._transcript.take()
