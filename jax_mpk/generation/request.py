"""One prompt on its way through an engine: what it asks for, and the text that it has so far."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from .checks import checked_tokens, naming
from .config import split_options, takes
from .constraints import constraint_for
from .output.detokenizer import TextStream, end_of
from .output.replies import Parts, ReplyFormat, ToolCall, whole_calls
from .output.stop_strings import StopStrings
from .prompts import Encoded, Prompt, encoded
from .request_options import RequestOptions
from .sampling import Logprob, Sampling
from .sampling.logprobs import LogprobColumns
from .served import Served, require_tokenizer, tokenizer_of
from .statistics import Statistics, Totals

Finish = Literal["stop", "length", "context", "cancelled"]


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
    logprob_columns: LogprobColumns | None = field(default=None, compare=False, repr=False)
    # With tools, a bound answer, or in a Chat with a model that has channels. text is then the answer alone.
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    # One for each of the prompt's tokens, and None for the first.
    prompt_logprobs: list[Logprob | None] | None = field(default=None, compare=False, repr=False)
    stop_token: int | None = field(default=None, compare=False, repr=False)  # if one ended the text
    stop_logprob: Logprob | None = field(default=None, compare=False, repr=False)  # its own, with logprobs
    stop_string: str | None = field(default=None, compare=False, repr=False)  # if one ended the text

    @cached_property
    def logprobs(self) -> list[Logprob] | None:
        """One for each token."""
        return self.logprob_columns and self.logprob_columns.listed(self.tokens)

    def __str__(self) -> str:
        return self.text


class Request:
    """Iterate over it for pieces as they come, or wait for its `result`. Any thread may cancel it.

    The options are those of `generate`. `on_update` is called, on whichever thread runs the engine, when
    there are new pieces and when the request ends. It must not block.
    """

    @takes(RequestOptions, Sampling)
    def __init__(
        self,
        model: Served,
        prompt: Prompt | Encoded,
        *,
        on_update: Callable[[], None] | None = None,
        **options: Any,
    ) -> None:
        sampling, asked = split_options(options, Sampling, RequestOptions)
        self.sampling, self.has_own_seed = sampling.seeded(), sampling.seed is not None
        self.max_tokens, self.logprobs = asked.max_tokens, asked.logprobs
        self.controls = self.sampling.words()
        self.features = self.sampling.features._replace(
            logprobs=self.logprobs is not None, top_logprobs=bool(self.logprobs)
        )
        with naming("logit_bias"):
            checked_tokens(asked.logit_bias, model.vocabulary)
        self.logit_bias: dict[int, float] = asked.logit_bias
        self.prompt_top: int | None = asked.prompt_logprobs  # how many of the likeliest tokens each gets
        self.prompt_logprobs: list[Logprob | None] | None = None if self.prompt_top is None else [None]

        tools = asked.offered_tools()
        self.prompt, is_templated = encoded(
            model, prompt, asked.raw, asked.chat_template_kwargs, tools and tools.definitions
        )
        self._stop_strings, self._min_tokens = StopStrings(asked.stop), asked.min_tokens
        tokenizer = require_tokenizer(model) if self._stop_strings else tokenizer_of(model)
        self._stream = tokenizer and TextStream(tokenizer, () if is_templated else self.prompt)
        self._skipped = tokenizer.special_tokens if tokenizer and asked.skip_special_tokens else ()
        self.reply_format = reply = (
            ReplyFormat(tokenizer, end_of(tokenizer, self.prompt), tools)
            if tokenizer and is_templated
            else None
        )
        if self._stop_strings and reply:
            self._stop_strings.search_only_answer(reply.splitter())
        self._stop_tokens, self.constraint = constraint_for(model, asked, reply)
        self._is_parsed = bool(tools or self.constraint.matcher)

        self.stop_token: int | None = None
        self._stop_logprob: Logprob | None = None
        self.tokens: list[int] = []
        self.is_cancelled = False
        self.began = Totals()  # the engine's, when it took this request on
        self._texts: list[str] = []  # one for each piece
        self._logprobs = None if self.logprobs is None else LogprobColumns([], [])
        self._unread: deque[int] = deque()  # pieces, by number: a rollout never takes its many
        self._outcome: Completion | BaseException | None = None
        self._on_update = on_update
        self._updated = threading.Event()
        self._wait: Callable[[threading.Event], None] = _never_submitted

    @property
    def is_done(self) -> bool:
        return self._outcome is not None

    def take(self) -> list[Piece]:
        """The pieces that have come since the last were taken. Never waits."""
        return [self._piece(self._unread.popleft()) for _ in range(len(self._unread))]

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

    @property
    def is_masked(self) -> bool:
        """Whether the sampler needs more from the host, before its next token."""
        return self.constraint.binds or bool(self.logit_bias)

    @property
    def scored(self) -> int | None:
        """While its prompt is being scored: the tokens whose logits are not needed again."""
        known = self.prompt_logprobs
        return len(known) - 1 if known and len(known) < len(self.prompt) else None

    def attach(self, wait: Callable[[threading.Event], None]) -> None:
        self._wait = wait

    def accept(
        self, token: int, logprobs: LogprobColumns | None, index: int, context: int
    ) -> Finish | Exception | None:
        """Takes the next token, with any logprobs at that index. Says whether the text ends with it."""
        if error := self.constraint.error():
            return error
        if token in self._stop_tokens:
            self.stop_token, self._stop_logprob = token, logprobs and logprobs.at(index, token)
            return "stop"
        self.tokens.append(token)
        if self._logprobs and logprobs:
            self._logprobs.take(logprobs, index)
        text = self._stream.push(token) if self._stream and token not in self._skipped else ""
        self._show(self._searched(text))
        self.constraint.accept(token)
        if error := self.constraint.error():
            return error
        if self._stop_strings.found or self.constraint.is_complete:
            return "stop"
        if len(self.tokens) == self.max_tokens:
            return "length"
        return "context" if len(self.prompt) + len(self.tokens) == context else None

    def finish(self, reason: Finish, statistics: Statistics) -> None:
        if self._stream and not self._stop_strings.found:
            if rest := self._searched(self._stream.finish(cut_short=reason != "stop"), is_last=True):
                self._show(rest)
            reason = "stop" if self._stop_strings.found else reason
        parts = Parts("", "".join(self._texts), [])
        if self.reply_format and self._is_parsed:
            parts = self.reply_format.splitter().push(parts.answer, is_last=True)
        self._outcome = Completion(
            parts.answer,
            self.tokens,
            reason,
            statistics,
            self._logprobs,
            parts.reasoning,
            whole_calls(parts.calls),
            self.prompt_logprobs,
            self.stop_token,
            self._stop_logprob,
            self._stop_strings.found,
        )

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

    def _searched(self, text: str, is_last: bool = False) -> str:
        return self._stop_strings.push(text, is_last, is_early=len(self.tokens) <= self._min_tokens)

    def _show(self, text: str) -> None:
        self._texts.append(text)
        self._unread.append(len(self._texts) - 1)

    def _piece(self, at: int) -> Piece:
        if at == len(self.tokens):
            return Piece(self._texts[at])
        token = self.tokens[at]
        return Piece(self._texts[at], token, self._logprobs and self._logprobs.at(at, token))


def _never_submitted(_: threading.Event) -> None:
    raise RuntimeError("This request was never given to an engine.")
