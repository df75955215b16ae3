"""From text, messages or token ids to a prompt's checked tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .checks import OptionError, checked_tokens
from .served import Served, require_tokenizer, tokenizer_of

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


class Encoded(NamedTuple):
    """A prompt's tokens, checked already. The requests that are made from it share them."""

    tokens: list[int]
    is_templated: bool


def as_list(value: Any) -> Any:
    if isinstance(value, np.ndarray | jax.Array):
        return value.tolist()
    return list(value) if isinstance(value, tuple | range) else value


def is_templated(model: Served, prompt: Any, raw: bool) -> bool:
    """Whether a prompt goes through the chat template."""
    if isinstance(prompt, list):
        return bool(prompt) and isinstance(prompt[0], Mapping)
    tokenizer = tokenizer_of(model)
    return isinstance(prompt, str) and not raw and tokenizer is not None and tokenizer.template is not None


def encoded(
    model: Served, prompt: Any, raw: bool, variables: Mapping[str, Any], tools: Any = None
) -> Encoded:
    if isinstance(prompt, Encoded):
        return prompt
    prompt = as_list(prompt)
    if not isinstance(prompt, str | list):
        raise TypeError(f"A prompt must be text or a list of token ids, not {type(prompt).__name__}.")
    templated = is_templated(model, prompt, raw)
    if templated:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        tokenizer = require_tokenizer(model)
        variables = {**variables, "tools": tokenizer.as_text(tools)} if tools else variables
        if tools and tokenizer.template and not tokenizer.template.chosen_for(variables).reads("tools"):
            raise OptionError("tools", "the model's chat template takes none")
        prompt = tokenizer.encode_chat(messages, variables)
    elif tools:
        raise OptionError("tools", "they need a prompt that goes through a chat template")
    elif variables:
        raise ValueError(
            "Variables for the chat template were given, but the prompt goes through none: "
            "it is raw or token ids, or the checkpoint has no template."
        )
    elif isinstance(prompt, str):
        prompt = require_tokenizer(model).encode(prompt)
    elif prompt and isinstance(prompt[0], jax.Array):
        prompt = list(map(as_list, prompt))
    if not prompt:
        raise ValueError("The prompt is empty: the model needs at least one token to continue.")
    return Encoded(checked_tokens(prompt, model.vocabulary), templated)
