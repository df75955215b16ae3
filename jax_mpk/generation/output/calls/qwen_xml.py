"""The format of Qwen3-Coder, Qwen3.5 and Nemotron 3. A string has no quotes, so the schema decides each type.

<tool_call>
<function=f>
<parameter=x>
1
</parameter>
</function>
</tool_call>
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any

from ..cursor import Cursor, Malformed, Reading, Write
from ..lark import NOTHING, Lark, either, literal, without
from ..transcript import Transcript
from .base import CallFormat, Functions, read_name, repeated
from .json_calls import read_json_calls
from .json_formats import HERMES
from .members import any_of, arguments_rule
from .raw_strings import is_free_string, raw_string
from .schemas import LONGEST_NAME, Function, Schema, Schemas, parameter_types, spellable
from .values import WORDS, ValueReader, escaped, has_type, words_for

_FUNCTION, _FUNCTION_END, _PARAMETER, _PARAMETER_END = (
    "<function=",
    "</function>",
    "<parameter=",
    "</parameter>",
)
_AFTER_VALUE = (_PARAMETER, _FUNCTION_END, HERMES.closer)
_VALUE_ENDS = (_PARAMETER_END, f"\n{_PARAMETER}", f"\n{_FUNCTION_END}")  # a model may forget the first
_NAME = re.compile(r"[^<>\n]*")
_TEXT_TYPES = {"string", "null"}


def _read(reply: Transcript, functions: Functions) -> Reading[None]:
    cursor = reply.cursor
    yield from cursor.skip_spaces()
    if not (yield from cursor.peek(_FUNCTION)):
        return (yield from read_json_calls(reply, functions))
    while (yield from cursor.take_spaced(_FUNCTION)):
        yield from _read_function(reply, functions)


def _read_unopened(reply: Transcript, functions: Functions) -> Reading[None]:
    """Qwen3-Coder may leave <tool_call> out. Then only a tool's name makes a call."""
    start = reply.cursor.position
    if (yield from read_name(reply.cursor, _NAME, functions)) not in functions:
        raise Malformed
    reply.cursor.rewind(start)
    yield from _read_function(reply, functions)


def _read_function(reply: Transcript, functions: Functions) -> Reading[None]:
    cursor, write = reply.cursor, reply.write_arguments
    name = yield from read_name(cursor, _NAME, functions)
    yield from cursor.expect(">")
    types_of, separator = parameter_types(functions.get(name)), ""
    yield from cursor.skip_spaces()
    if not (yield from cursor.peek(*_AFTER_VALUE)):
        raise Malformed
    reply.begin_call(name)
    write("{")
    while (yield from cursor.expect(*_AFTER_VALUE)) == _PARAMETER:
        key = (yield from cursor.run(_NAME, LONGEST_NAME)).strip()
        yield from cursor.expect(">")
        yield from cursor.take("\n")
        write(f'{separator}"{escaped(key)}": ')
        yield from _read_value(cursor, write, types_of(key))
        separator = ", "
    write("}")
    reply.finish_call()


def _read_value(cursor: Cursor, write: Write, types: Collection[str]) -> Reading[None]:
    """Text that spells a value of one of the types is that value. Any other is a string."""
    start = cursor.position
    if "string" not in types:
        yield from cursor.skip_spaces()
        if (yield from cursor.peek("[", "{")):
            yield from ValueReader(cursor).value(write)
            yield from cursor.take_spaced(_PARAMETER_END)
            return
    try:
        if _TEXT_TYPES.issuperset(types):
            value = WORDS.get((yield from cursor.take("null", "None")), "")
        else:
            value = yield from ValueReader(cursor).whole_value()
        if value and has_type(value, types) and (yield from _ends_value(cursor)):
            write(value)
            return
    except Malformed:
        pass
    cursor.rewind(start)
    yield from _read_string(cursor, write)


def _ends_value(cursor: Cursor) -> Reading[bool]:
    spaces = yield from cursor.skip_spaces()
    if (yield from cursor.take(_PARAMETER_END)):
        yield from cursor.skip_spaces()
        return bool((yield from cursor.peek(*_AFTER_VALUE)))
    return spaces.endswith("\n") and bool((yield from cursor.peek(_PARAMETER, _FUNCTION_END)))


def _read_string(cursor: Cursor, write: Write) -> Reading[None]:
    write('"')
    while (yield from cursor.until((f"\n{_PARAMETER_END}", *_VALUE_ENDS), lambda text: write(escaped(text)))):
        start = cursor.position
        if (yield from _ends_value(cursor)):
            write('"')
            return
        write(escaped(cursor.between(start, cursor.position)))
    raise Malformed


def _grammar(lark: Lark, functions: Sequence[Function], is_single: bool) -> str:
    call = lark.rule(either(_Rules(lark, each).call() for each in functions))
    whole = rf'"\n" {call} {lark.marker(_FUNCTION_END)} "\n" {lark.marker(HERMES.closer)}'
    return repeated(whole, rf"/\n{{1,2}}/ {lark.marker(HERMES.opener)}", is_single) + r" /\n{1,2}/?"


class _Rules:
    def __init__(self, lark: Lark, function: Function) -> None:
        self._lark, self._schemas, self._function = lark, Schemas(function, lark.spend), function
        self._types_of = parameter_types(function, lark.spend)

    def call(self) -> str:
        arguments = arguments_rule(self._lark, self._schemas, self._member, NOTHING)
        return f"{self._tag(_FUNCTION, self._function.name)} {arguments}"

    def _tag(self, opener: str, name: str | None) -> str:
        spelled = r"/[\w.-]{1,64}/" if name is None else literal(spellable(name, _NAME, self._function))
        return rf'{self._lark.marker(opener)} {spelled} ">\n"'

    def _member(self, key: str | None, schema: Any) -> str:
        return rf'{self._tag(_PARAMETER, key)} {self._value(schema, self._types_of(key or ""))} "\n"'

    def _value(self, schema: Any, types: Collection[str]) -> str:
        """With its closer. types are those that the parser will try."""
        lark, schemas = self._lark, self._schemas
        branches = [] if {"string", "null", "boolean"}.isdisjoint(types) else schemas.branches(schema)
        is_text, options = _TEXT_TYPES.issuperset(types), []
        if not is_text:
            as_json = lark.json(schemas.standalone(schema), self._function.is_strict)
            options.append(rf'{as_json} "\n" {lark.marker(_PARAMETER_END)}')
        unlike_others = _unlike_other_values(types, branches)
        for branch in branches:
            if branch["type"] == "string":
                text = " & ".join([raw_string(schemas, branch, _VALUE_ENDS), *unlike_others])
                is_free = is_text and is_free_string(branch)
                lead_in = lark.lead_in(without(_VALUE_ENDS), *_VALUE_ENDS) if is_free else ""
                options.append(lead_in + lark.closed(rf'({text}) "\n"', _PARAMETER_END))
            elif words := words_for(branch):
                options.append(lark.closed(rf'{either(map(literal, words))} "\n"', _PARAMETER_END))
        return lark.rule(any_of(schemas, options))


def _unlike_other_values(types: Collection[str], branches: list[Schema]) -> list[str]:
    """What keeps a string from being read as another value. One that begins as such has to be quoted."""
    conditions = []
    if words := [literal(word) for word, value in WORDS.items() if has_type(value, types)]:
        conditions.append(rf"~(/\s*/ {either(words)} /\s*/)")
    if not _TEXT_TYPES.issuperset(types):
        firsts = r"""\s"'""" + r"(\[" * ("array" in types) + "{" * ("object" in types)
        # If every number is valid, digits may begin a string: it does no harm to read one as a number.
        if any(kind in types and {"type": kind} not in branches for kind in ("integer", "number")):
            firsts += "0-9-"
        conditions.append(f"~/[{firsts}](?s:.*)/")
    return conditions


QWEN_XML = CallFormat(
    HERMES.opener,
    HERMES.closer,
    _read,
    _grammar,
    variants=(CallFormat(_FUNCTION, HERMES.closer, _read_unopened, _grammar),),
)
