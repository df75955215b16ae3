"""Tells from a template which format its model writes tool calls in, and writes calls in that format."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

# The first format for which the text has every sign.
_SIGNS = (
    ("harmony", "<|channel|>", "<|message|>"),
    ("harmony", "to=functions."),
    ("gemma4", "<|tool_call>"),
    ("qwen-xml", "<function=", "<parameter="),
    ("nemotron-json", "<TOOLCALL>"),
    ("olmo3", "<function_calls>"),
    ("lfm2", "<|tool_call_start|>"),
    ("lfm2", "<|tool_list_start|>"),
    ("phi4-mini", "<|tool|>", "<|/tool|>"),
    ("granite3", "<|start_of_role|>", "<|tool_call|>"),
    ("hermes", "<tool_call>"),
    ("lfm2", "<|im_start|>", "List of tools: ["),
    ("granite3", "<|start_of_role|>"),
    ("mistral", "[TOOL_CALLS]", "[ARGS]"),
    ("mistral-list", "[TOOL_CALLS]"),
    ("llama3", "<|python_tag|>"),
    ("llama3", "<|start_header_id|>", "ipython"),
)


@lru_cache(maxsize=64)
def call_format_in(text: str | frozenset[str]) -> str | None:
    """The text is a template, a prompt that it has rendered, or a tokenizer's added tokens."""
    return next((name for name, *signs in _SIGNS if all(sign in text for sign in signs)), None)


def written_calls(call_format: str | None, calls: Sequence[Mapping[str, Any]]) -> str:
    """For the families whose templates leave calls to a message's content. Each has a name and arguments."""
    if call_format == "lfm2" and all(isinstance(call["arguments"], Mapping) for call in calls):
        return f"<|tool_call_start|>[{', '.join(map(_pythonic, calls))}]<|tool_call_end|>"
    if call_format == "granite3":
        return f"<|tool_call|>{as_json(calls)}"
    if call_format == "phi4-mini":
        return f"<|tool_call|>{as_json(calls)}<|/tool_call|>"
    return "\n".join(f"<tool_call>\n{as_json(call)}\n</tool_call>" for call in calls)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _pythonic(call: Mapping[str, Any]) -> str:
    def spelled(value: Any) -> str:
        return str(value) if value is None or isinstance(value, bool) else as_json(value)

    arguments = ", ".join(f"{key}={spelled(value)}" for key, value in call["arguments"].items())
    return f"{call['name']}({arguments})"
