"""gpt-oss's harmony format: how a reply is parted, and its grammar.

A reply is a run of messages, each with a header that names its channel and perhaps a recipient:

    <|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Four.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from .calls.schemas import Function, arguments_schema, spellable
from .calls.values import read_arguments, text_until
from .cursor import Malformed, Reading
from .lark import Lark, either, literal, without
from .tools import Tools
from .transcript import Kind, Transcript

CALL_END = "<|call|>"
_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_HEADER_OPENERS = (_START, _CHANNEL, " to=", _MESSAGE)
_CLOSERS = (_END, CALL_END, "<|return|>")
_RECIPIENT = re.compile(r"[^\s<]*")


def opens_channels(prompt_end: str) -> bool:
    return prompt_end.endswith(f"{_START}assistant")


def parse_harmony(functions: Mapping[str, Function], reply: Transcript) -> Reading[None]:
    """A call that is malformed, or that nobody takes, joins the answer."""
    cursor = reply.cursor
    kind: Kind = "answer"  # with no header, the last kind goes on
    header = "final"
    while (yield from cursor.next_character()):
        if (yield from cursor.peek(*_HEADER_OPENERS)):
            start = cursor.position
            yield from cursor.until((_MESSAGE,))
            header = cursor.between(start, cursor.position)
            kind, name = _read_header(header)
            yield from cursor.take(_MESSAGE)
            reply.settle("markup")
            reply.begin_message(kind)
            if name and functions:
                yield from _read_call(reply, name, functions)
        yield from _read_body(reply, kind, is_final=header.endswith("final"))


def _read_header(header: str) -> tuple[Kind, str]:
    recipient = re.search(rf" to=({_RECIPIENT.pattern})", header)
    if recipient and recipient[1].startswith("functions."):
        return "answer", recipient[1].removeprefix("functions.")
    # The model's built-in tools, such as its browser, are a part of its reasoning.
    return "reasoning" if recipient or f"{_CHANNEL}analysis" in header else "answer", ""


def _read_call(reply: Transcript, name: str, functions: Mapping[str, Function]) -> Reading[None]:
    try:
        yield from read_arguments(reply, name, functions)
    except Malformed:
        reply.abandon_call()
    else:
        yield from reply.cursor.skip_spaces()
        reply.settle("markup")


def _read_body(reply: Transcript, kind: Kind, is_final: bool) -> Reading[None]:
    def passed(text: str) -> None:
        reply.settle(kind)

    cursor = reply.cursor
    yield from text_until(cursor, _CLOSERS, passed) if is_final else cursor.until(_CLOSERS, passed)
    yield from cursor.take(*_CLOSERS)
    reply.settle("markup")


def harmony_grammar(lark: Lark, prompt_end: str, tools: Tools | None, has_answer: bool) -> str:
    channel, message = lark.marker(_CHANNEL), lark.marker(_MESSAGE)
    text = without(_CLOSERS)
    lead_in = lark.lead_in(text, *_CLOSERS)
    next_message = f'{lead_in}{lark.closed(text, _END)} {lark.marker(_START)} "assistant"'
    channels, ends = ['"analysis"'], []
    if tools:
        ends.append(either(_call(lark, function) for function in tools.bound))
    if not (tools and tools.is_required):
        answer = "@answer" if has_answer else lead_in + lark.terminal(text)
        if has_answer and not opens_channels(prompt_end):  # the prompt has begun the final message
            return lark.source(answer)
        ends.append(f'{channel} "final" {message} {answer}')
        channels += [] if has_answer else ['"commentary"']
    messages = f"({channel} {either(channels)} {message} {next_message})* {either(ends)}"
    return lark.source(messages if opens_channels(prompt_end) else f"{next_message} {messages}")


def _call(lark: Lark, function: Function) -> str:
    """The recipient may come before the channel or after it."""
    recipient = literal(f"to=functions.{spellable(function.name, _RECIPIENT, function)}")
    channel = f'{lark.marker(_CHANNEL)} ("commentary" | "analysis")'
    content_type = lark.rule(f'(" "? {lark.marker("<|constrain|>")} | " ") "json"')
    header = either([f'{channel} " " {recipient}', f'" " {recipient} {channel}'])
    arguments = lark.json(arguments_schema(function), function.is_strict)
    return f"{header} {content_type}? {lark.marker(_MESSAGE)} {arguments}"
