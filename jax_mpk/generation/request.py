"""One prompt on its way through an engine: what it asks for, and the text that it has so far."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jax_mpk.models.tokenizer.chat_template import checked_variables

from .checks import checked_tokens, is_number, positive
from .output.detokenizer import TextStream, end_of
from .output.stop_strings import StopStrings
from .sampling import MAX_LOGPROBS, Logprob, Sampling
from .served import Served, require_tokenizer, tokenizer_of
from .statistics import Statistics, Totals

Finish = Literal["stop", "length", "context", "cancelled"]
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


class Encoded(NamedTuple):
    """A prompt's tokens, checked already. The requests that are made from it share them."""

    tokens: list[int]
    is_templated: bool


class Piece(NamedTuple):
    """A new token, with the text that it completes. A last piece may have only text that was held back."""

    text: str
    token: int | None = None
    logprob: Logprob | None = None


@dataclass(frozen=True)
class Completion:
    text: str  # the new text alone, special tokens included; empty if the model has no tokenizer
    tokens: list[int]  # the new tokens, without the stop token
    finish: Finish  # "stop": a stop token or string; "length": max_tokens; "context": the context is full
    statistics: Statistics = field(compare=False, repr=False)
    logprobs: list[Logprob] | None = field(default=None, compare=False, repr=False)  # one for each token
    reasoning: str = ""  # in a Chat with a model that has a channel for it; text is then the answer alone

    def __str__(self) -> str:
        return self.text


class Request:
    """Iterate over it for pieces as they come, or wait for its `result`. Any thread may cancel it.

    The options are those of `generate`. `on_update` is called, on whichever thread runs the engine, when
    there are new pieces and when the request ends. It must not block.
    """

    def __init__(
        self,
        model: Served,
        prompt: Prompt | Encoded,
        *,
        max_tokens: int = 256,
        stop_tokens: Iterable[int] | None = None,
        stop: str | Iterable[str] | None = None,
        logprobs: int | None = None,
        raw: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        on_update: Callable[[], None] | None = None,
        **sampling: Any,
    ) -> None:
        self.sampling = Sampling(**sampling).seeded()
        self.has_own_seed = sampling.get("seed") is not None
        self.max_tokens, self.logprobs = positive("max_tokens", max_tokens), _checked_logprobs(logprobs)
        self.controls = self.sampling.words()
        self.features = self.sampling.features._replace(
            logprobs=self.logprobs is not None, top_logprobs=bool(self.logprobs)
        )
        self.prompt, is_templated = encoded(model, prompt, raw, checked_variables(chat_template_kwargs))
        ends = getattr(model, "stop_tokens", ()) if stop_tokens is None else stop_tokens
        self._stop_tokens = frozenset(checked_tokens(ends, model.vocabulary))
        self._stop_strings = StopStrings(stop)
        tokenizer = require_tokenizer(model) if self._stop_strings else tokenizer_of(model)
        self._stream = tokenizer and TextStream(tokenizer, () if is_templated else self.prompt)
        if self._stop_strings and is_templated:
            self._stop_strings.skip_reasoning(end_of(require_tokenizer(model), self.prompt))

        self.tokens: list[int] = []
        self.is_cancelled = False
        self.began = Totals()  # the engine's, when it took this request on
        self._texts: list[str] = []
        self._logprobs: list[Logprob] = []
        self._unread: deque[Piece] = deque()
        self._outcome: Completion | BaseException | None = None
        self._on_update = on_update
        self._updated = threading.Event()
        self._wait: Callable[[threading.Event], None] = _never_submitted

    @property
    def is_done(self) -> bool:
        return self._outcome is not None

    def take(self) -> list[Piece]:
        """The pieces that have come since the last were taken. Never waits."""
        return [self._unread.popleft() for _ in range(len(self._unread))]

    def __iter__(self) -> Iterator[Piece]:
        while not self.is_done or self._unread:
            self._wait_until(lambda: self.is_done or bool(self._unread))
            yield from self.take()
        self.result()

    def result(self) -> Completion:
        """Waits for the end. Raises whatever made the request fail."""
        self._wait_until(lambda: self.is_done)
        if not isinstance(self._outcome, Completion):
            raise self._outcome or AssertionError
        return self._outcome

    def cancel(self) -> None:
        """Frees its slot and its pages. It ends with what it has, and a `finish` of "cancelled"."""
        self.is_cancelled = True

    def _wait_until(self, holds: Callable[[], bool]) -> None:
        while True:
            self._updated.clear()
            if holds():
                return
            self._wait(self._updated)

    # The rest is for the engine.

    def attach(self, wait: Callable[[threading.Event], None]) -> None:
        self._wait = wait

    def accept(self, token: int, logprob: Logprob | None, context: int) -> Finish | None:
        """Takes the model's next token, and says whether the text ends with it."""
        if token in self._stop_tokens:
            return "stop"
        self.tokens.append(token)
        self._logprobs += [logprob] if logprob else []
        self._show(
            Piece(self._stop_strings.push(self._stream.push(token)) if self._stream else "", token, logprob)
        )
        if self._stop_strings.is_found:
            return "stop"
        if len(self.tokens) == self.max_tokens:
            return "length"
        return "context" if len(self.prompt) + len(self.tokens) == context else None

    def finish(self, reason: Finish, statistics: Statistics) -> None:
        if self._stream and not self._stop_strings.is_found:
            if rest := self._stop_strings.push(self._stream.finish(cut_short=reason != "stop"), is_last=True):
                self._show(Piece(rest))
            reason = "stop" if self._stop_strings.is_found else reason
        logprobs = None if self.logprobs is None else self._logprobs
        self._outcome = Completion("".join(self._texts), self.tokens, reason, statistics, logprobs)

    def fail(self, error: BaseException) -> None:
        self._outcome = error

    def announce(self) -> None:
        if not self._updated.is_set():
            self._updated.set()
        if self._on_update is not None:
            try:
                self._on_update()
            except Exception as error:  # one caller's fault must not end its neighbours' requests
                self._on_update = None
                self.fail(error)

    def _show(self, piece: Piece) -> None:
        self._texts.append(piece.text)
        self._unread.append(piece)


def _never_submitted(_: threading.Event) -> None:
    raise RuntimeError("This request was never given to an engine.")


def _checked_logprobs(count: int | None) -> int | None:
    if isinstance(count, bool):
        return 0 if count else None
    if count is not None and not (is_number(Integral, count) and 0 <= count <= MAX_LOGPROBS):
        raise ValueError(f"logprobs must be a whole number from 0 to {MAX_LOGPROBS}, not {count!r}.")
    return count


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


def encoded(model: Served, prompt: Any, raw: bool, variables: Mapping[str, Any]) -> Encoded:
    if isinstance(prompt, Encoded):
        return prompt
    prompt = as_list(prompt)
    if not isinstance(prompt, str | list):
        raise TypeError(f"A prompt must be text or a list of token ids, not {type(prompt).__name__}.")
    templated = is_templated(model, prompt, raw)
    if templated:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        prompt = require_tokenizer(model).encode_chat(messages, variables)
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
