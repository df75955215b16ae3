"""Calls that are JSON objects with a name and arguments, alone or in a list. Several formats share them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

from ..cursor import Cursor, Malformed, Reading
from ..lark import Lark, either, literal
from ..transcript import Transcript
from .base import Functions, repeated
from .schemas import Function, arguments_schema
from .values import ValueReader, parsed, read_arguments

_ARGUMENTS = ("arguments", "parameters")
_WHITESPACE = r"/[ \t\r\n]*/"


def read_json_calls(reply: Transcript, functions: Functions) -> Reading[None]:
    cursor = reply.cursor
    yield from cursor.take_spaced("[")
    while True:
        yield from _read_call(reply, functions)
        reply.settle("markup")
        yield from cursor.take_spaced(",", ";")
        if (yield from cursor.take_spaced("]")) or not (yield from cursor.peek("{")):
            return


def _read_call(reply: Transcript, functions: Functions) -> Reading[None]:
    cursor, reader, finished = reply.cursor, ValueReader(reply.cursor), reply.finished_calls
    name, held, has_other_keys = "", None, False
    yield from cursor.expect("{")
    while True:
        key = yield from reader.whole_string()
        yield from cursor.expect(":")
        yield from cursor.skip_spaces()
        if reply.finished_calls > finished:
            yield from reader.whole_value()
        elif key == "name":
            name = yield from reader.whole_string()
        elif key in _ARGUMENTS and name and (yield from cursor.peek("{")):
            yield from read_arguments(reply, name, functions)
        elif key in _ARGUMENTS:  # before the name, or as a string
            held = yield from reader.whole_value()
            held = (
                (parsed(json.loads(held) or "{}") or "")
                if held[0] == '"'
                else "{}"
                if held == "null"
                else held
            )
        else:
            yield from reader.whole_value()
            has_other_keys |= key not in ("id", "type")
        if (yield from cursor.expect(",", "}")) == "}" or (yield from cursor.take_spaced("}")):
            break
    if reply.finished_calls == finished:
        # Any other key might hold the arguments, which must not go missing.
        arguments = "{}" if held is None and not has_other_keys else held or ""
        if not name or not arguments.startswith("{"):
            raise Malformed
        reply.begin_call(name)
        reply.write_arguments(arguments)
        reply.finish_call()


def json_call(lark: Lark, functions: Sequence[Function], key: str = "arguments", more: str = "") -> str:
    """more is what may follow the arguments within the object."""
    named = either(f"{literal(_quoted(each))} {_after_name(lark, each, key)}" for each in functions)
    # In the lexemes of JSON, so that an answer in JSON stays possible for as long as it reads the same.
    return lark.rule(rf'"{{" "\"name\"" ":" " "? {named} {more} "}}"')


def json_list(lark: Lark, functions: Sequence[Function], is_single: bool, more: str = "") -> str:
    return '"[" ' + repeated(json_call(lark, functions, more=more), '"," " "?', is_single) + ' "]"'


def _after_name(lark: Lark, function: Function, key: str) -> str:
    arguments = lark.json(arguments_schema(function), function.is_strict)
    return f'"," " "? {literal(json.dumps(key))} ":" " "? {arguments}'


def _quoted(function: Function) -> str:
    return json.dumps(function.name, ensure_ascii=False)


class BareJson(NamedTuple):
    """An answer that begins {"name": "a tool's name", and goes on to the arguments."""

    key: str
    is_list: bool

    def comes_next(self, cursor: Cursor, functions: Functions) -> Reading[bool]:
        def follow(*parts: str) -> Reading[bool]:
            for part in parts:
                if not (yield from cursor.take_spaced(part)):
                    return False
            return True

        if not (yield from follow(*["["] * self.is_list, "{")):
            return False
        typed = [":", '"function"', ","] if (yield from follow('"type"')) else []
        if not (yield from follow(*typed, '"name"', ":")):
            return False
        yield from cursor.skip_spaces()
        start = cursor.position
        try:
            name = yield from ValueReader(cursor).whole_string()
        except Malformed:
            return False
        # A grammar knows only the plain spelling.
        if name not in functions or cursor.between(start, cursor.position) != _quoted(functions[name]):
            return False
        return (yield from follow(",")) and bool(
            (yield from cursor.take_spaced(*map(json.dumps, _ARGUMENTS)))
        )

    def grammar(self, lark: Lark, functions: Sequence[Function], is_single: bool, is_free: bool) -> str:
        call = json_call(lark, functions, self.key)
        rest = ("" if is_single else f'("," " "? {call})* ') + '"]"' if self.is_list else ""
        if not is_free:
            return f'"[" {call} {rest}' if self.is_list else call

        def spaced(*parts: str) -> str:
            return " ".join(f"{_WHITESPACE} {literal(part)}" for part in parts)

        # Beside free text, only a lazy rule can tell that a call has begun.
        opening = spaced(*["["] * self.is_list, "{")
        head = lark.terminal(
            f"""{opening} ({spaced('"type"', ":", '"function"', ",")})? {spaced('"name"', ":")}"""
        )
        keys = either(spaced(json.dumps(key)) for key in _ARGUMENTS)
        calls = either(
            lark.lazy(f"{head} {spaced(_quoted(each), ',')} {keys}")
            + f' ":" " "? {lark.json(arguments_schema(each), each.is_strict)}'
            for each in functions
        )
        return f'{calls} "}}" {rest}'
