"""Calls as Python spells them, with values as Python or JSON does.

LFM2     <|tool_call_start|>[f(x=1, y='a'), g()]<|tool_call_end|>
OLMo 3   <function_calls>f(x=1, y="a")
         g()</function_calls>
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..cursor import Reading
from ..lark import Lark, either, literal
from ..transcript import Transcript
from .base import CallFormat, Functions, read_name, repeated
from .members import arguments_rule
from .raw_strings import is_free_string
from .schemas import Function, Schemas, Unfollowable, spellable
from .values import Syntax, read_arguments, words_for

_NAME = re.compile(r"""[^=,()\[\]<"'\n]*""")
_PYTHON = Syntax(('"', "'", '"""', "'''"), bare_key=_NAME, has_stray_quotes=True)
_SINGLE_QUOTED = r"""/'([^'\\]|\\['"\\nrt])*'/"""


def _read(reply: Transcript, functions: Functions) -> Reading[None]:
    cursor = reply.cursor
    yield from cursor.take_spaced("[")
    while True:
        yield from cursor.skip_spaces()
        name = yield from read_name(cursor, _NAME, functions)
        yield from read_arguments(reply, name, functions, _PYTHON, "(=)")
        yield from cursor.take_spaced(",")
        if (yield from cursor.take_spaced("]")) or (yield from cursor.next_character()) in "<":
            return


def _call(lark: Lark, functions: Sequence[Function]) -> str:
    def one(function: Function) -> str:
        schemas = Schemas(function, lark.spend)
        arguments = arguments_rule(lark, schemas, partial(_member, lark, schemas), "/, ?/")
        return f'{literal(spellable(function.name, _NAME, function) + "(")} {arguments} ")"'

    return lark.rule(either(map(one, functions)))


def _member(lark: Lark, schemas: Schemas, key: str | None, schema: Any) -> str:
    name = (
        r"/[a-zA-Z_][a-zA-Z0-9_-]{0,63}=/"
        if key is None
        else literal(f"{spellable(key, _NAME, schemas.function)}=")
    )
    as_json = lark.json(schemas.standalone(schema), schemas.function.is_strict)
    return f"{name} {either([as_json, *_as_python(schemas, schema)])}"


def _as_python(schemas: Schemas, schema: Any) -> list[str]:
    """JSON can spell every value. These are the spellings that a model may prefer."""
    try:
        branches = schemas.branches(schema)
    except Unfollowable:
        return []
    options: list[str] = []
    for branch in branches:
        if words := words_for(branch):
            options += map(literal, words)
        elif branch["type"] == "string" and is_free_string(branch):
            options.append(_SINGLE_QUOTED)
        elif branch["type"] == "string" and branch.keys() == {"type", "const"}:
            options.append(literal(repr(branch["const"])))
    return options


def _lfm2(lark: Lark, functions: Sequence[Function], is_single: bool) -> str:
    return f'"[" {repeated(_call(lark, functions), "/, ?/", is_single)} "]" {lark.marker(LFM2.closer)}'


def _olmo(lark: Lark, functions: Sequence[Function], is_single: bool) -> str:
    return repeated(_call(lark, functions), r'"\n"', is_single) + f" {lark.marker(OLMO.closer)}"


LFM2 = CallFormat("<|tool_call_start|>", "<|tool_call_end|>", _read, _lfm2)
OLMO = CallFormat("<function_calls>", "</function_calls>", _read, _olmo)
