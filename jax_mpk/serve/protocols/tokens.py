"""The bodies of /tokenize and /detokenize. With `messages`, /tokenize takes a chat's body."""

from __future__ import annotations

from .base import Body, Listed


class TokenizeBody(Body):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    tokens: Listed[int]
