"""Takes the calls out of an answer as it arrives: <tool_call>{"name": ..., "arguments": ...}</tool_call>"""

from __future__ import annotations

import json

from .channels import ToolCall
from .markers import split_before

_OPENER, _CLOSER, _SPACES = "<tool_call>", "</tool_call>", " \t\r\n"


class ToolCallSplitter:
    """A call is held until it is whole, since a malformed one stays content. The spaces around it go."""

    def __init__(self) -> None:
        self._held = ""
        self._follows_call = False

    def push(self, piece: str, is_last: bool = False) -> tuple[str, list[ToolCall]]:
        """The content and the calls that are now certain."""
        text, content, calls = self._held + piece, "", []
        while True:
            before, rest = split_before(text, _OPENER, _SPACES)
            content += self._trimmed(before)
            if _OPENER not in rest:
                break
            start = rest.index(_OPENER) + len(_OPENER)
            end = _end_of_call(rest, start)
            if end is None and not is_last:
                break
            # A model may end its turn without the closer.
            call = _parse(rest[start:end])
            if call is None:
                content += self._trimmed(rest[:start])
                text = rest[start:]
            else:
                calls.append(call)
                text, self._follows_call = "" if end is None else rest[end + len(_CLOSER) :], True
        self._held = "" if is_last else rest
        return content + self._trimmed(rest) if is_last else content, calls

    def _trimmed(self, text: str) -> str:
        if self._follows_call:
            text = text.lstrip(_SPACES)
            self._follows_call = not text
        return text


def _end_of_call(text: str, start: int) -> int | None:
    """Where the first closer is that does not lie within a string of the JSON."""
    at = start
    while (at := text.find(_CLOSER, at)) >= 0:
        try:
            json.loads(text[start:at])
        except (ValueError, RecursionError) as error:
            if str(error).startswith("Unterminated string"):
                at += len(_CLOSER)
                continue
        return at
    return None


def _parse(text: str) -> ToolCall | None:
    try:
        call = json.loads(text)
        if not isinstance(call, dict) or not isinstance(call.get("name"), str) or not call["name"]:
            return None
        # Any other key might hold the arguments, which must not go missing.
        arguments = call.get("arguments", {} if len(call) == 1 else None)
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict):
            return None
        return ToolCall(call["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    except (ValueError, RecursionError):
        return None
