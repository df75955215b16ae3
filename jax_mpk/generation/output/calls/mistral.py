"""Mistral's two formats. Either is read as the other too.

Up to Nemo and Small 3.1   [TOOL_CALLS][{"name": "f", "arguments": {"x": 1}, "id": "a1b2c3d4e"}]
Since                      [TOOL_CALLS]f[ARGS]{"x": 1}, in Small 3.2 with [CALL_ID]a1b2c3d4e before [ARGS]
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..cursor import Reading
from ..lark import Lark, either, literal
from ..transcript import Transcript
from .base import CallFormat, Functions, read_name, repeated
from .json_calls import json_list, read_json_calls
from .schemas import LONGEST_NAME, Function, arguments_schema, spellable
from .values import read_arguments

_OPENER, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_NAME, _ID = re.compile(r"[^\[{\n]*"), "[a-zA-Z0-9]{9}"


def _read(reply: Transcript, functions: Functions) -> Reading[None]:
    cursor = reply.cursor
    yield from cursor.skip_spaces()
    if (yield from cursor.peek("[", "{")):
        return (yield from read_json_calls(reply, functions))
    name = yield from read_name(cursor, _NAME, functions)
    if (yield from cursor.take(_CALL_ID)):
        yield from cursor.run(_NAME, LONGEST_NAME)
    yield from cursor.take(_ARGS)
    yield from read_arguments(reply, name, functions)


def _grammar(lark: Lark, functions: Sequence[Function], is_single: bool) -> str:
    call_id = f"({token} /{_ID}/)?" if (token := lark.token(_CALL_ID)) else ""
    call = either(
        f"{literal(spellable(each.name, _NAME, each))} {call_id} {lark.marker(_ARGS)} "
        + lark.json(arguments_schema(each), each.is_strict)
        for each in functions
    )
    return repeated(lark.rule(call), lark.marker(_OPENER), is_single)


def _list_grammar(lark: Lark, functions: Sequence[Function], is_single: bool) -> str:
    return '" "? ' + json_list(lark, functions, is_single, more=f'/, ?"id": ?"{_ID}"/?')


MISTRAL = CallFormat(_OPENER, "", _read, _grammar)
MISTRAL_LIST = CallFormat(_OPENER, "", _read, _list_grammar)
