"""Log-probabilities in each route's format."""

from __future__ import annotations

import codecs
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax_mpk.generation import Logprob
from jax_mpk.models import Tokenizer

_LEAST = -9999.0  # the API's stand-in for minus infinity, which JSON lacks


class Spelling(NamedTuple):
    data: bytes
    text: str  # for part of a character, its bytes spelled out, so that no two such tokens look alike


Spell = Callable[[int], Spelling]


def speller(tokenizer: Tokenizer) -> Spell:
    @functools.lru_cache(maxsize=8192)
    def spell(token: int) -> Spelling:
        data = tokenizer.token_bytes(token)
        try:
            return Spelling(data, data.decode())
        except UnicodeDecodeError:
            return Spelling(data, "bytes:" + "".join(f"\\x{byte:02x}" for byte in data))

    return spell


def numbered(spell: Spell) -> Spell:
    return lambda token: Spelling(spell(token).data, f"token_id:{token}")


def chat_logprobs(spell: Spell, logprobs: Sequence[Logprob]) -> list[dict[str, Any]]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        data, text = spell(token)
        return {"token": text, "logprob": max(_LEAST, logprob), "bytes": list(data)}

    return [
        entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top]}
        for token, logprob, top in logprobs
    ]


def prompt_logprobs(spell: Spell, logprobs: Sequence[Logprob | None], count: int) -> list[Any]:
    """As vLLM has them: by token id, the prompt's own first. Its rank is known only among the likeliest."""

    def entries(rated: Logprob) -> dict[int, Any]:
        ranked = {token: (value, rank) for rank, (token, value) in enumerate(rated.top[:count], 1)}
        return {
            token: {"logprob": max(_LEAST, value), "rank": rank, "decoded_token": spell(token).text}
            for token, (value, rank) in ({rated.token: (rated.logprob, None)} | ranked).items()
        }

    return [rated and entries(rated) for rated in logprobs]


class TextLogprobs:
    """For one choice, with `count` alternatives a token. Offsets count characters from the prompt's start."""

    def __init__(self, spell: Spell, prompt: str, count: int) -> None:
        self._spell, self._prompt, self._count, self._offset = spell, prompt, count, len(prompt)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []

    def echo(self, tokens: Sequence[int], logprobs: Sequence[Logprob | None]) -> None:
        """Puts the prompt's tokens first. The text lacks a start token or space that the tokenizer added."""
        offset, is_in_text = 0, False
        for token, rated in zip(tokens, logprobs, strict=True):
            text = self._add(token, rated, min(offset, len(self._prompt)))
            if not is_in_text:
                text = next(each for each in (text, text[1:], "") if self._prompt.startswith(each))
                is_in_text = bool(text)
            offset += len(text)

    def format(self, logprobs: Sequence[Logprob]) -> dict[str, Any]:
        for rated in logprobs:
            self._offset += len(self._add(rated.token, rated, self._offset))
        rows, self._rows = self._rows, []
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[at] for row in rows] for at, name in enumerate(names)}

    def _add(self, token: int, rated: Logprob | None, offset: int) -> str:
        """Gives the text that the token completes."""
        data, text = self._spell(token)
        likeliest: dict[str, float] = {}
        # The API always lists the chosen token.
        for other, value in (*rated.top[: self._count], (token, rated.logprob)) if rated else ():
            likeliest.setdefault(self._spell(other).text, max(_LEAST, value))
        self._rows.append((text, rated and max(_LEAST, rated.logprob), likeliest or None, offset))
        return self._decoder.decode(data)
