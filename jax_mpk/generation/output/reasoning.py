"""Parts a model's reasoning from its answer, as the text arrives."""

from __future__ import annotations

from typing import Literal

from .markers import split_before

_CLOSERS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}


class ReasoningSplitter:
    """Reasoning opens a reply, or the prompt's end has opened it. The newlines around markers are dropped."""

    def __init__(self, prompt_end: str = "") -> None:
        opened = (closer for opener, closer in _CLOSERS.items() if prompt_end.rstrip().endswith(opener))
        self._closer = next(opened, "")
        self._state: Literal["start", "reasoning", "answer"] = "start"
        self._follows_marker = bool(self._closer)
        self._held = ""

    def push(self, piece: str, is_last: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that are now certain."""
        text, self._held, reasoning = self._held + piece, "", ""
        if self._state == "start":
            text = self._open(text, is_last)
        if self._state == "reasoning":
            reasoning, text = self._reason(self._trimmed(text), is_last)
        return reasoning, self._trimmed(text) if self._state == "answer" else ""

    def spans(self, piece: str, is_last: bool = False) -> list[tuple[str, bool]]:
        """As push, but the text as it was written, each span with whether it belongs to the answer."""
        text = self._held + piece
        _, answer = self.push(piece, is_last)
        return [(text[: len(text) - len(self._held) - len(answer)], False), (answer, True)]

    def _open(self, text: str, is_last: bool) -> str:
        start = text.lstrip()
        for opener, closer in _CLOSERS.items():
            if start.startswith(opener):
                self._state, self._closer, self._follows_marker = "reasoning", closer, True
                return start.removeprefix(opener)
        if not is_last and any(opener.startswith(start) for opener in _CLOSERS):
            self._held = text
            return ""
        self._state = "reasoning" if self._closer else "answer"
        return text

    def _reason(self, text: str, is_last: bool) -> tuple[str, str]:
        reasoning, rest = split_before(text, self._closer, "\n")
        if self._closer in rest:
            self._state, self._follows_marker = "answer", True
            return reasoning, rest.partition(self._closer)[2]
        if is_last:
            return text, ""
        self._held = rest
        return reasoning, ""

    def _trimmed(self, text: str) -> str:
        if self._follows_marker:
            text = text.lstrip("\n")
            self._follows_marker = not text
        return text
