"""Keeps a template's control tokens apart from their spellings in the messages that it renders."""

from __future__ import annotations

import re
import secrets
from bisect import bisect_right
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import accumulate

import tokenizers

_LONG_TEXT = 4096  # characters, which take a few milliseconds


def encoding_of(inner: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
    """Only a batch is encoded without the GIL, which a running engine cannot spare for long."""
    if len(text) < _LONG_TEXT:
        return inner.encode(text, add_special_tokens=add_special_tokens)
    return inner.encode_batch([text], add_special_tokens=add_special_tokens)[0]


class ControlTokens:
    """A tokenizer's special tokens. encode reads as plain text each spelling that went through hide."""

    def __init__(self, inner: tokenizers.Tokenizer) -> None:
        self._inner = inner
        added = inner.get_added_tokens_decoder()
        self._tokens = {index: token for index, token in added.items() if token.special}
        self._ids = {token.content: index for index, token in self._tokens.items()}
        self._secret = f"{secrets.randbits(128):039}"
        # Digits, which no filter of a template and no normaliser changes. They are few, since a text may be
        # all spellings, and since a guessed placeholder would yield only text.
        self._prefix, width = str(10**14 + secrets.randbelow(9 * 10**14)), len(str(len(self._ids)))
        self._placeholders = {text: f"{self._prefix}{at:0{width}}" for at, text in enumerate(self._ids)}
        self._revealed = {placeholder: text for text, placeholder in self._placeholders.items()}
        self._hidden = re.compile(rf"{self._prefix}\d{{{width}}}")
        self._hidden_length = len(self._prefix) + width

    def spelled_in(self, text: str) -> set[str]:
        return set(self.spellings.findall(text))

    def hide(self, text: str, only: Collection[str] | None = None) -> str:
        """The text with a placeholder for each spelling of a control token, or of only some."""

        def placeholder(found: re.Match[str]) -> str:
            return self._placeholders[found[0]] if only is None or found[0] in only else found[0]

        return self.spellings.sub(placeholder, text)

    def reveal(self, text: str) -> str:
        """The text with the spellings that hide took out."""
        return self._hidden.sub(lambda found: self._revealed[found[0]], text)

    def warm_up(self) -> None:
        """Builds now what the first hidden spelling would, which takes a second for a large vocabulary."""
        self.encode(self.hide(next(iter(self._ids), "")))

    def encode(self, text: str) -> list[int]:
        if self._prefix not in text:
            return list(encoding_of(self._inner, text, add_special_tokens=False).ids)
        # The text is encoded whole, since a piece on its own would get SentencePiece's prefix space and
        # keep the spaces that its neighbours strip. So the true control tokens go in under other names.
        parts, done = [], 0
        for token, start, end in self._true_tokens(text):
            span = text[max(start, done) : end]
            parts += [text[done:start], span.replace(self._tokens[token].content, self._alias(token))]
            done = end
        aliased = self.reveal("".join(parts) + text[done:])
        literal, true_ids = self._literal
        encoding = encoding_of(literal, aliased, add_special_tokens=False)
        tokens: list[int] = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self._tokens and self._tokens[token].content in aliased[start:end]:
                # The vocabulary itself has this spelling as a piece, as a Unigram model's does.
                letters = self._tokens[token].content
                tokens += [piece.id for letter in letters for piece in literal.model.tokenize(letter)]
            else:
                tokens.append(true_ids.get(token, token))
        return tokens

    def _true_tokens(self, text: str) -> Iterator[tuple[int, int, int]]:
        """Each control token with its span. A placeholder goes in as one digit, since each may be a token."""
        around = self._hidden.split(text)
        ends = list(accumulate(len(each) + 1 for each in around[:-1]))

        def in_text(offset: int) -> int:
            return offset + (self._hidden_length - 1) * bisect_right(ends, offset)

        encoding = encoding_of(self._inner, "0".join(around), add_special_tokens=False)
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self._tokens:
                yield token, in_text(start), in_text(end)

    def _alias(self, token: int) -> str:
        return f"<{token}:{self._secret}>"

    @cached_property
    def spellings(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)")

    @cached_property
    def _literal(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A copy that knows the control tokens by their aliases alone, and the true id of each alias's."""
        copy = tokenizers.Tokenizer.from_str(self._inner.to_str())
        copy.encode_special_tokens = True
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        copy.add_tokens(
            [
                tokenizers.AddedToken(self._alias(index), **{flag: getattr(token, flag) for flag in flags})
                for index, token in self._tokens.items()
            ]
        )
        ids = {token.content: index for index, token in copy.get_added_tokens_decoder().items()}
        return copy, {ids[self._alias(index)]: index for index in self._tokens}
