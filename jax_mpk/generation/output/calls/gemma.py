"""Gemma 4's format, in which keys are bare, and strings lie unescaped between two tokens:

<|tool_call>call:f{x:1,y:[<|"|>a<|"|>]}<tool_call|>
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from ..cursor import Reading
from ..lark import NOTHING, Lark, either, literal, without
from ..transcript import Transcript
from .base import CallFormat, Functions, read_name, repeated
from .members import any_of, arguments_rule, members_rule
from .raw_strings import is_free_string, raw_string
from .schemas import Function, Schema, Schemas, Unfollowable, can_spell, spellable
from .values import Syntax, read_arguments

_QUOTE = '<|"|>'
_NAME, _KEY = re.compile(r"[^{<\n]*"), re.compile(r"""[^:,{}\[\]<"'\n]*""")
_SYNTAX = Syntax((_QUOTE, '"', "'"), _QUOTE, _KEY)


def _read(reply: Transcript, functions: Functions) -> Reading[None]:
    yield from reply.cursor.expect("call:")
    name = yield from read_name(reply.cursor, _NAME, functions)
    yield from read_arguments(reply, name, functions, _SYNTAX)


def _grammar(lark: Lark, functions: Sequence[Function], is_single: bool) -> str:
    call = lark.rule(either(_Rules(lark, each).call() for each in functions))
    return repeated(f"{call} {lark.marker(GEMMA.closer)}", lark.marker(GEMMA.opener), is_single)


class _Rules:
    """Keys are sorted, as the template shows them to the model."""

    def __init__(self, lark: Lark, function: Function) -> None:
        self._lark, self._schemas, self._function = lark, Schemas(function, lark.spend), function

    def call(self) -> str:
        name = spellable(self._function.name, _NAME, self._function)
        arguments = arguments_rule(self._lark, self._schemas, self._member, '","', is_sorted=True)
        return f'{literal(f"call:{name}{{")} {arguments} "}}"'

    def _member(self, key: str | None, schema: Any) -> str:
        if key is None:
            name = r"/[\w$@#.-]([\w$@#.\/ -]{0,62}[\w$@#.-])?:/"
        elif can_spell(key, _KEY):
            name = literal(f"{key}:")
        else:
            name = self._string({"const": key}) + ' ":"'
        return f"{name} {self._value(schema)}"

    def _value(self, schema: Any) -> str:
        def body() -> str:
            return any_of(self._schemas, [self._branch(each) for each in self._schemas.branches(schema)])

        text = json.dumps(schema, default=dict)
        owner = self._function.name if "$ref" in text else self._function.is_strict
        return self._lark.recursive((GEMMA.opener, owner, text), body)

    def _branch(self, branch: Schema) -> str:
        match branch["type"]:
            case "string":
                return self._string(branch)
            case "object":
                members = members_rule(self._lark, self._schemas, branch, self._member, '","', is_sorted=True)
                return f'"{{" {members} "}}"'
            case "array":
                return f'"[" {self._items(branch)} "]"'
            case "null":
                return '("null" | "None")'  # most of its templates write Python's
        return self._lark.json(self._schemas.standalone(branch), self._function.is_strict)

    def _string(self, branch: Schema) -> str:
        lark = self._lark
        lead_in = lark.lead_in(without([_QUOTE]), _QUOTE) if is_free_string(branch) else ""
        text = raw_string(self._schemas, branch, (_QUOTE,))
        return f"{lark.marker(_QUOTE)} {lead_in}{lark.closed(text, _QUOTE)}"

    def _items(self, branch: Schema) -> str:
        least, most, others = branch.get("minItems", 0), branch.get("maxItems"), branch.get("items", True)
        firsts = branch.get("prefixItems", [])[:most]
        if others is False:
            most = len(firsts)
        elif not firsts and most != 0:
            firsts = [others]  # the one that no comma precedes
        if most is not None and least > most:
            raise Unfollowable(self._function, "an array needs more items than it may have")
        rest = NOTHING
        if most is None or most > len(firsts):
            counts = f"{max(0, least - len(firsts))},{'' if most is None else most - len(firsts)}"
            rest = f'("," {self._value(others)}){{{counts}}}'
        for at, item in reversed(list(enumerate(firsts))):
            comma = '"," ' if at else ""
            rest = self._lark.rule(f"({comma}{self._value(item)} {rest}){'' if at < least else '?'}")
        return rest


GEMMA = CallFormat("<|tool_call>", "<tool_call|>", _read, _grammar, stop="<|tool_response>")
