"""The tokens that a checkpoint's generation_config.json forbids, with the meanings of transformers."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ..settings import Settings

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class TokenBans:
    """Every way of generating obeys these. A text includes its prompt."""

    suppress_tokens: Tokens = ()
    begin_suppress_tokens: Tokens = ()  # only as the first new token
    bad_words_ids: tuple[Tokens, ...] = ()  # a sequence's last token, where the text ends in its others
    min_length: int = 0  # no stop token while the text is shorter
    min_new_tokens: int = 0
    no_repeat_ngram_size: int = 0  # no token that would complete an n-gram that the text has
    encoder_no_repeat_ngram_size: int = 0  # or one that the prompt has

    def __bool__(self) -> bool:
        return any(vars(self).values())

    @property
    def needs_text(self) -> bool:
        return bool(self.bad_words_ids or self.no_repeat_ngram_size or self.encoder_no_repeat_ngram_size)

    @staticmethod
    def read(settings: Settings, vocabulary: int) -> TokenBans:
        """Refuses a malformed value. An id outside the vocabulary cannot come anyway, and is passed over."""

        def count(key: str) -> int:
            return settings.integer(key, 0, least=0)

        def possible(tokens: Collection[int]) -> Tokens:
            return tuple(token for token in tokens if 0 <= token < vocabulary)

        ends = [(token,) for token in settings.token_ids("eos_token_id")]
        sequences = [each for each in _bad_words(settings) if each not in ends]  # a text can always end
        sequences += [tuple(each[0]) for each in _sequence_biases(settings) if _forbids(each)]
        sequences = [each for each in sequences if possible(each) == each]
        single = [each[0] for each in sequences if len(each) == 1]
        return TokenBans(
            possible([*settings.token_ids("suppress_tokens"), *single]),
            possible(settings.token_ids("begin_suppress_tokens")),
            tuple(each for each in sequences if len(each) > 1),
            0 if "min_new_tokens" in settings else count("min_length"),
            count("min_new_tokens"),
            count("no_repeat_ngram_size"),
            count("encoder_no_repeat_ngram_size"),
        )


def has_other_biases(settings: Settings) -> bool:
    """Whether sequence_bias does more than forbid."""
    return not all(map(_forbids, _sequence_biases(settings)))


def _sequence_biases(settings: Settings) -> list[Any]:
    biases = settings.values.get("sequence_bias") or []
    return biases if isinstance(biases, list) else [biases]


def _forbids(entry: Any) -> bool:
    return isinstance(entry, list) and entry[1:] == [-math.inf] and _is_sequence(entry[0])


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list) and all(type(token) is int for token in value)


def _bad_words(settings: Settings) -> list[Tokens]:
    words = settings.values["bad_words_ids"] if "bad_words_ids" in settings else []
    if not (isinstance(words, list) and all(map(_is_sequence, words))):
        settings.refuse("bad_words_ids", "a list of lists of token ids")
    return list(map(tuple, words))
