"""Turns tokens into text as they arrive, without ever splitting a character."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from jax_mpk.models import Tokenizer

_INCOMPLETE = "\ufffd"  # what a decoder makes of part of a character
_MOST_HELD = 32  # tokens. A run of bytes that never make a character must not be decoded anew for ever
_PROMPT_END = 24  # tokens, enough to spell an opener of reasoning letter by letter


def end_of(tokenizer: Tokenizer, prompt: Sequence[int]) -> str:
    """The text in which a chat template opens the reply."""
    return tokenizer.decode(prompt[-_PROMPT_END:], keep_special=True)


class TextStream:
    """Decodes new tokens together with the previous ones, since a token's leading space depends on them."""

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int] = ()) -> None:
        self._decode = partial(tokenizer.decode, keep_special=True)
        tails = (list(after[-count:]) for count in range(1, 9))
        self._shown = next((tail for tail in tails if _is_whole(self._decode(tail))), [])
        self._held: list[int] = []

    def push(self, token: int) -> str:
        """The text that this token completes, which may be none yet."""
        self._held.append(token)
        text = self._held_text()
        if not text or text.endswith(_INCOMPLETE):
            return self._release_oldest(text) if len(self._held) > _MOST_HELD else ""
        self._shown, self._held = self._held, []
        return text

    def finish(self, cut_short: bool) -> str:
        """Any text still held. A character that a limit cut in two is dropped."""
        text = self._held_text()
        self._held = []
        return text.rstrip(_INCOMPLETE) if cut_short else text

    def _release_oldest(self, text: str) -> str:
        """Up to a boundary between characters, of which four tokens in a row have one."""
        for cut in range(-4, -8, -1):
            oldest, rest = self._held[:cut], self._held[cut:]
            start = self._text_after(self._shown, oldest)
            if start + self._decode(rest) == text:
                self._shown, self._held = [], rest
                return start
        return ""

    def _held_text(self) -> str:
        return self._text_after(self._shown, self._held)

    def _text_after(self, earlier: list[int], tokens: list[int]) -> str:
        before, after = self._decode(earlier), self._decode(earlier + tokens)
        # One bad byte makes a byte-fallback decoder give up on the bytes before it too.
        return after[len(before) :] if after.startswith(before) else self._decode(tokens)


def _is_whole(text: str) -> bool:
    return bool(text) and _INCOMPLETE not in text
