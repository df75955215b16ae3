"""Ends a text at a stop string, as it arrives."""

from __future__ import annotations

from collections.abc import Iterable

from .parts import Splitter


class StopStrings:
    """Ends a text before the first of some strings. It holds back whatever could still become one."""

    def __init__(self, strings: str | Iterable[str] | None) -> None:
        self._strings = [strings] if isinstance(strings, str) else list(strings or ())
        if not all(isinstance(string, str) and string for string in self._strings):
            raise ValueError(f"A stop string must be text, and not empty: {strings!r}.")
        self._longest = max(map(len, self._strings), default=0)
        self._splitter: Splitter | None = None
        self._held = ""
        self.found: str | None = None

    def __bool__(self) -> bool:
        return bool(self._strings)

    def search_only_answer(self, splitter: Splitter) -> None:
        """The text is a reply in a chat, whose reasoning and calls are not searched."""
        self._splitter = splitter

    def push(self, piece: str, is_last: bool = False, is_early: bool = False) -> str:
        """The text that is now known to come before any stop string. An early piece is not searched."""
        if not self._strings:
            return piece
        shown = ""
        for text, is_answer in self._splitter.spans(piece, is_last) if self._splitter else [(piece, True)]:
            if text and not self.found:
                shown += self._search(text) if is_answer and not is_early else self._release() + text
        return shown + self._release() if is_last else shown

    def _search(self, piece: str) -> str:
        text = self._held + piece
        if found := [
            (at + len(string), at, string) for string in self._strings if (at := text.find(string)) >= 0
        ]:
            self._held, self.found = "", min(found)[2]
            return text[: min(found)[1]]
        tail = range(max(0, len(text) - self._longest), len(text))
        starts = (at for at in tail if any(one.startswith(text[at:]) for one in self._strings))
        start = next(starts, len(text))
        self._held = text[start:]
        return text[:start]

    def _release(self) -> str:
        held, self._held = self._held, ""
        return held
