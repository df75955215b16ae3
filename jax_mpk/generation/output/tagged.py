"""Parts a reply whose reasoning and calls lie between markers, as every family's but gpt-oss's do."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial

from .calls import HERMES, CallFormat
from .calls.schemas import Function
from .calls.values import text_until
from .cursor import SPACES, Malformed, Reading
from .transcript import Transcript

REASONING_CLOSERS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
_NEWLINES, _WHITESPACE = re.compile(r"\n*"), re.compile(r"\s*")


def open_reasoning(prompt_end: str) -> str:
    """The closer of the reasoning that the prompt has opened, if it has."""
    ends = prompt_end.rstrip().endswith
    return next((closer for opener, closer in REASONING_CLOSERS.items() if ends(opener)), "")


class TaggedParser:
    """The newlines around the markers of reasoning are dropped, and so is the whitespace around calls.

    Where a grammar binds calls, only what it binds is read as one. Elsewhere other spellings are forgiven.
    """

    def __init__(
        self, prompt_end: str, calls: CallFormat | None, functions: Mapping[str, Function], is_bound: bool
    ) -> None:
        self._closer, self._calls = open_reasoning(prompt_end), calls
        self._functions, self._is_bound = functions, is_bound
        formats = [] if calls is None else [calls] if is_bound else [HERMES, *calls.variants, calls]
        self._formats = {each.opener: each for each in formats}

    def parse(self, reply: Transcript) -> Reading[None]:
        cursor, closer = reply.cursor, self._closer
        yield from cursor.run(_WHITESPACE)
        if opener := (yield from cursor.take(*REASONING_CLOSERS)):
            closer = REASONING_CLOSERS[opener]
            reply.settle("markup")
        else:
            cursor.rewind(0)
        is_repeated = opener and self._closer
        if closer and not (self._is_bound and not is_repeated and (yield from cursor.peek(*self._formats))):
            yield from self._read_reasoning(reply, closer)
        yield from self._read_answer(reply)

    def _read_reasoning(self, reply: Transcript, closer: str) -> Reading[None]:
        cursor, has_begun = reply.cursor, False

        def passed(text: str) -> None:
            nonlocal has_begun
            if not has_begun:
                reply.settle("markup", cursor.position - len(text.lstrip("\n")))
                has_begun = bool(text.strip("\n"))
            reply.settle_but_for("reasoning", "\n", text)

        # A grammar takes an opener for a call only at the start of a line, so that reasoning may mention it.
        openers = ["\n" + opener if self._is_bound else opener for opener in self._formats]
        while (marker := (yield from cursor.until((closer, *openers), passed))) in openers:
            if self._is_bound:
                return reply.settle("markup")
            start = cursor.position
            if start >= cursor.rewound_from and (yield from self._are_last_calls(Transcript(cursor), closer)):
                cursor.rewind(start)
                yield from self._are_last_calls(reply, closer)
                return reply.settle("markup")
            cursor.rewind(start)
            passed((yield from cursor.take(marker)))
        if not marker:
            return reply.settle("reasoning")
        yield from cursor.take(closer)
        yield from cursor.run(_NEWLINES)
        reply.settle("markup")

    def _are_last_calls(self, reply: Transcript, closer: str) -> Reading[bool]:
        """Calls within reasoning are meant if the reply ends with them. Otherwise they were drafts."""
        while opener := (yield from reply.cursor.take(*self._formats)):
            if not (yield from self._read_calls(reply, self._formats[opener])):
                return False
        yield from reply.cursor.take(closer)
        yield from reply.cursor.skip_spaces()
        return not (yield from reply.cursor.next_character())

    def _read_answer(self, reply: Transcript) -> Reading[None]:
        cursor = reply.cursor
        if self._calls is None:
            yield from cursor.until((), lambda text: reply.settle("answer"))
            return
        start, openers = cursor.position, tuple(self._formats)
        if self._calls.bare:
            is_call = yield from self._calls.bare.comes_next(cursor, self._functions)
            cursor.rewind(start)
            if is_call:
                yield from self._read_calls(reply, self._calls)
        start, passed = cursor.position, partial(reply.settle_but_for, "answer", SPACES)
        opener = yield from text_until(cursor, openers, passed)
        # A grammar may have bound a call from an opener within quotes. Then this one lies in its arguments.
        if self._is_bound and self._calls.opener in cursor.between(start, cursor.position):
            opener = yield from cursor.until((), passed)
        while opener:
            yield from cursor.take(opener)
            yield from self._read_calls(reply, self._formats[opener])
            opener = yield from cursor.until(openers, passed)
        reply.settle("answer")

    def _read_calls(self, reply: Transcript, calls: CallFormat) -> Reading[bool]:
        """What follows an opener, and whether it was calls. What is none joins the answer."""
        cursor, start, finished = reply.cursor, reply.cursor.position, reply.finished_calls
        try:
            yield from calls.read(reply, self._functions)
        except Malformed:
            if reply.is_in_call:
                reply.abandon_call()
                return False
            cursor.rewind(max(start, reply.settled))
        if reply.finished_calls == finished:
            cursor.rewind(start)
            reply.settle("answer")
            return False
        yield from cursor.take_spaced(calls.closer)
        yield from cursor.skip_spaces()
        reply.settle("markup")
        return True
