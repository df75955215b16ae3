"""The fields that steer or bind what the model writes, as options of the engine's request."""

from __future__ import annotations

from typing import Any

from jax_mpk.generation.checks import OptionError

from .errors import invalid
from .protocols import ChatBody, CompletionBody

_GUIDED = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")  # vLLM's older spellings


def constraints_of(body: CompletionBody) -> dict[str, Any]:
    structured = body.structured_outputs
    if field := _guided_field(body):
        structured = {field.removeprefix("guided_"): getattr(body, field)}
    options = {
        "logit_bias": body.logit_bias,
        "min_tokens": body.min_tokens,
        "response_format": body.response_format,
        "structured_outputs": structured,
    }
    given = {name: value for name, value in options.items() if value}
    if isinstance(body, ChatBody) and (tools := body.offered_tools):
        given |= {
            "tools": tools,
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
        }
    return given


def field_at_fault(error: OptionError, body: CompletionBody) -> str:
    if error.option == "structured_outputs":
        return _guided_field(body) or error.option
    return error.option


def _guided_field(body: CompletionBody) -> str | None:
    given = [name for name in _GUIDED if getattr(body, name) is not None]
    if given and (body.structured_outputs or given[1:]):
        raise invalid(given[-1], "a request may have only one constraint")
    return given[0] if given else None


def needs_grammar(body: CompletionBody) -> bool:
    if body.response_format.get("type", "text") != "text" or body.structured_outputs or _guided_field(body):
        return True
    if not (isinstance(body, ChatBody) and (tools := body.offered_tools)):
        return False
    return body.tool_choice != "auto" or any(tool["function"].get("strict") for tool in tools)
