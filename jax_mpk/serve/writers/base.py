"""What a reply needs of an API's format."""

from __future__ import annotations

import secrets
from abc import ABC, abstractmethod
from typing import NamedTuple

from ..choices import Choice
from ..errors import ApiError
from ..protocols import GenerationBody

_PADDED_BYTES = 32


class Usage(NamedTuple):
    prompt: int
    cached: int  # of the prompt's tokens, those that were a prefix-cache hit
    written: int


class Writer(ABC):
    """For one body's choices: n for each prompt. Until they are finished, it is asked at each new token.

        a stream:    opening  news  news ...  closing, or failure
        otherwise:   gather  gather ...  whole

    It keeps little of the body, which once parsed may take many times its size.
    """

    def __init__(self, body: GenerationBody, choices: list[Choice], n: int = 1) -> None:
        self.choices, self._n = choices, n
        self.is_stream, self._options = body.stream, body.stream_options

    @property
    def is_finished(self) -> bool:
        return all(choice.finish_reason for choice in self.choices)

    @property
    def has_much_to_write(self) -> bool:
        """Whether the next reading would take so long that it belongs off the event loop."""
        return False

    def usage(self) -> Usage:
        """Once every choice is done. A prompt counts once, however many choices it has."""
        firsts = [choice.request for choice in self.choices[:: self._n]]
        return Usage(
            sum(len(request.prompt) for request in firsts),
            sum(request.result().statistics.reused_tokens for request in firsts),
            sum(len(choice.request.tokens) for choice in self.choices),
        )

    @abstractmethod
    def opening(self) -> str: ...

    @abstractmethod
    def news(self) -> str: ...

    @abstractmethod
    def closing(self) -> str: ...

    @abstractmethod
    def failure(self, error: ApiError) -> str: ...

    @abstractmethod
    def gather(self) -> None: ...

    @abstractmethod
    def whole(self) -> str: ...

    def _obfuscation(self, event: str) -> str:
        """A last field for an event, so that its size does not show an eavesdropper a token's length."""
        if not self._options.include_obfuscation:
            return ""
        return f',"obfuscation":"{secrets.token_urlsafe(_PADDED_BYTES)[: -len(event) % _PADDED_BYTES]}"'


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
