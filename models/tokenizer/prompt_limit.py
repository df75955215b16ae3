"""Refuses a text that is far too long, after work that depends on the limit and not on the text."""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from functools import cached_property
from typing import NamedTuple

import tokenizers

from .control_tokens import ControlTokens

_PIECE = 1 << 15  # characters that are tokenised at a time
_RUN_OF_SPACES = re.compile(r"(?<!\s)\s{1024}")


class PromptTooLong(ValueError):
    """Raised only where that is certain. A text that passes may still be too long."""

    def __init__(self, least_tokens: int) -> None:
        super().__init__(f"The prompt has {least_tokens:,} tokens or more, which is beyond the limit.")
        self.least_tokens = least_tokens


class PromptLimit(NamedTuple):
    tokens: float = math.inf
    cancelled: threading.Event | None = None  # once it is set, the work ends in CancelledError

    def check(self, least_tokens: int = 0) -> None:
        if self.cancelled is not None and self.cancelled.is_set():
            raise CancelledError
        if least_tokens > self.tokens:
            raise PromptTooLong(least_tokens)


NO_LIMIT = PromptLimit()


class TokenCounter:
    def __init__(self, inner: tokenizers.Tokenizer, controls: ControlTokens) -> None:
        self._inner, self._controls = inner, controls

    def join(self, chunks: Iterable[str], limit: PromptLimit) -> str:
        """The text of the chunks. No more are drawn once it is known to be too long."""
        if limit == NO_LIMIT:
            return "".join(chunks)
        if not self._swallows_spaces:
            return self._join(chunks, limit, lambda piece: piece)
        # Until the text is whole, spaces at a piece's end might lie beside a token that swallows them.
        text = self._join(chunks, limit, str.strip)
        if _RUN_OF_SPACES.search(text):
            self._join(map(str.strip, self._added.split(text)), limit, lambda piece: piece)
        return text

    def warm_up(self) -> None:
        self._least_tokens("")

    def _join(self, chunks: Iterable[str], limit: PromptLimit, trim: Callable[[str], str]) -> str:
        counted: list[str] = []
        pending: list[str] = []
        least = length = 0  # the tokens that `counted` has for certain, and the characters of `pending`

        def is_worth_counting() -> bool:
            """A text near the limit in size costs little to tokenise whole, so that is not done twice."""
            return least + length > 2 * limit.tokens and length >= _PIECE and length >= self._piece_size

        for chunk in chunks:
            limit.check()
            pending.append(chunk)
            length += len(chunk)
            if is_worth_counting():
                text = "".join(pending)
                while is_worth_counting():
                    start = len(text) - length
                    counted.append(text[start : start + self._piece_size])
                    least, length = least + self._least_tokens(trim(counted[-1])), length - self._piece_size
                    limit.check(least)
                pending = [text[len(text) - length :]]
        return "".join(counted + pending)

    def _least_tokens(self, piece: str) -> int:
        """What a piece adds to the whole. At each end, the cut may have broken a long token into bytes."""
        count, longest = len(self._controls.encode(piece)), self._longest
        return max(0, count - 2 * longest, min(count, len(piece) // longest) - 2)

    @cached_property
    def _piece_size(self) -> int:
        return max(_PIECE, 4 * self._longest)

    @cached_property
    def _longest(self) -> int:
        return max(128, *(len(token.encode()) for token in self._inner.get_vocab()))

    @cached_property
    def _swallows_spaces(self) -> bool:
        added = self._inner.get_added_tokens_decoder().values()
        return any(token.lstrip or token.rstrip for token in added) or "Strip" in repr(self._inner.normalizer)

    @cached_property
    def _added(self) -> re.Pattern[str]:
        added = self._inner.get_added_tokens_decoder().values()
        return re.compile(f"({'|'.join(re.escape(token.content) for token in added) or '(?!)'})")
