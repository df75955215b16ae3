"""The formats that differ only in the markers around calls in JSON.

Hermes         <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>
Llama 3        <|python_tag|>{"name": "f", "parameters": {"x": 1}}, or with no tag
Granite 3      <|tool_call|>[{"name": "f", "arguments": {"x": 1}}]
Phi-4-mini     <|tool_call|>[{"name": "f", "arguments": {"x": 1}}]<|/tool_call|>, or with no markers
Nemotron Nano 2  <TOOLCALL>[{"name": "f", "arguments": {"x": 1}}]</TOOLCALL>
"""

from __future__ import annotations

from collections.abc import Sequence

from ..lark import Lark
from .base import CallFormat, repeated
from .json_calls import BareJson, json_call, json_list, read_json_calls
from .schemas import Function


def _hermes(lark: Lark, functions: Sequence[Function], is_single: bool) -> str:
    call = rf'"\n"? {json_call(lark, functions)} "\n"? {lark.marker(HERMES.closer)}'
    return repeated(call, rf'"\n"? {lark.marker(HERMES.opener)}', is_single)


def _llama(lark: Lark, functions: Sequence[Function], is_single: bool) -> str:
    """Its template takes one call a message."""
    return json_call(lark, functions, "parameters")


def _listed(opener: str, closer: str) -> CallFormat:
    def grammar(lark: Lark, functions: Sequence[Function], is_single: bool) -> str:
        return f"{json_list(lark, functions, is_single)} {lark.marker(closer)}"

    return CallFormat(opener, closer, read_json_calls, grammar)


HERMES = CallFormat("<tool_call>", "</tool_call>", read_json_calls, _hermes)
LLAMA = CallFormat(
    "<|python_tag|>", "", read_json_calls, _llama, "<|eom_id|>", BareJson("parameters", is_list=False)
)
GRANITE = _listed("<|tool_call|>", "")
PHI = _listed("<|tool_call|>", "<|/tool_call|>")._replace(
    bare=BareJson("arguments", is_list=True), variants=(_listed("functools", ""),)
)
NEMOTRON = _listed("<TOOLCALL>", "</TOOLCALL>")
