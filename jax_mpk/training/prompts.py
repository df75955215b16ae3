"""The prompts that a model answers for its draft: the user's, and the starts of its own."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from jax_mpk.generation.prompts import Prompt, encoded, is_templated
from jax_mpk.generation.served import Served, tokenizer_of

from .openings import OPENINGS

Tokens = tuple[int, ...]

_LEAST_LENGTH, _MOST_LENGTH, _ANSWER = 384, 2048, 256
_LEAST_CONTEXT = 32


class Prompts(NamedTuple):
    given: list[Tokens]  # the user's, each once, shuffled
    openings: list[Tokens]  # the model goes on from one of these,
    closing: Tokens  # and this ends the user's turn
    length: int  # the most tokens in a text, prompt included


def prompts_for(model: Served, given: Iterable[Prompt] | None, seed: int) -> Prompts:
    if model.context < _LEAST_CONTEXT:
        raise ValueError(
            f"Training a draft needs a context of {_LEAST_CONTEXT} or more, not {model.context}."
        )
    if isinstance(given, str | os.PathLike):
        raise TypeError("prompts must be a list of prompts, not one prompt or the name of a file.")
    generator = np.random.default_rng(seed)
    own = [] if given is None else [_encoded(model, each, number) for number, each in enumerate(given, 1)]
    if given is not None and not own:
        raise ValueError(
            "There are no prompts: give some, or leave them out for the model to invent its own."
        )
    own = list(dict.fromkeys(own))
    generator.shuffle(own)
    # One shape serves all texts, so a few long prompts must not set it.
    typical = int(np.percentile([len(prompt) for prompt in own] or [0], 95))
    length = min(max(_LEAST_LENGTH, (typical + _ANSWER) // 128 * 128), _MOST_LENGTH, model.context)
    openings, closing = _openings(model, generator)
    most = length - min(_ANSWER, length) // 4
    if min(map(len, openings)) + len(closing) >= most:
        raise ValueError(f"The chat template leaves no room for an answer in a text of {length} tokens.")
    fitting = [prompt for prompt in own if len(prompt) <= most]
    if own and not fitting:
        raise ValueError(f"Every prompt has over {most:,} tokens, which leaves no room for an answer.")
    if len(fitting) < len(own):
        warnings.warn(
            f"{len(own) - len(fitting):,} prompts of over {most:,} tokens are left out.", stacklevel=3
        )
    return Prompts(fitting, [each for each in openings if len(each) + len(closing) < most], closing, length)


def _encoded(model: Served, prompt: Any, number: int = 0) -> Tokens:
    try:
        return tuple(encoded(model, prompt, False, {}).tokens)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Prompt {number:,} cannot be used. {error}") from None
    except KeyError as error:
        raise ValueError(f"Prompt {number:,} has a message that lacks {error}.") from None


def _openings(model: Served, generator: np.random.Generator) -> tuple[list[Tokens], Tokens]:
    """A chat model can write the user's turn too, if its template is cut off within that turn."""
    if tokenizer_of(model) is None:
        return list(map(tuple, generator.integers(model.vocabulary, size=(256, 4)).tolist())), ()
    whole = [_encoded(model, opening) for opening in OPENINGS]
    if not is_templated(model, "", False):
        return whole, ()
    ends = zip(*map(reversed, whole), strict=False)
    closing = tuple(column[0] for column in takewhile(lambda column: len(set(column)) == 1, ends))[::-1]
    return [tokens[: len(tokens) - len(closing)] for tokens in whole], closing
