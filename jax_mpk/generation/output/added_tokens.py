"""Which markers a tokenizer has a token for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from jax_mpk.models import Tokenizer


class AddedTokens(NamedTuple):
    ids: Mapping[str, int]
    # Those of the form <...> that are not special. They are ordinary text to the model, but llguidance
    # takes them for special, and no regular expression matches them.
    tags: Mapping[str, int]


_known: WeakKeyDictionary[Tokenizer, AddedTokens] = WeakKeyDictionary()


def added_tokens_of(tokenizer: Tokenizer) -> AddedTokens:
    if tokenizer not in _known:
        ids = {tokenizer.decode([token], keep_special=True): token for token in tokenizer.added_tokens}
        tags = {
            text: token
            for text, token in ids.items()
            if text[:1] + text[-1:] == "<>"
            and token != tokenizer.end_token
            and token not in tokenizer.special_tokens
        }
        _known[tokenizer] = AddedTokens(ids, tags)
    return _known[tokenizer]
