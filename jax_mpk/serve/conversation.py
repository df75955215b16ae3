"""A chat request's messages, tools and variables, in the form that chat templates expect."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from typing import Any

from jax_mpk.models import Tokenizer
from jax_mpk.models.chat_template import ChatTemplate

from .bodies import Call, ChatBody, Message, Part
from .errors import ApiError, invalid, log, unsupported


def conversation_of(
    body: ChatBody, tokenizer: Tokenizer, preset: Mapping[str, Any]
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The messages and the variables. Only those in `preset`, the server's own, may hold control tokens."""
    if tokenizer.template is None:
        raise ApiError(400, "The model has no chat template: use /v1/completions.", "messages")
    if "messages" in body.chat_template_kwargs:
        raise invalid("chat_template_kwargs", "messages are the conversation, so they cannot be set there")
    fields = {"tools": _tools(body), "reasoning_effort": body.reasoning_effort}
    template = tokenizer.template.chosen_for(fields)
    variables = {**preset, **_as_text(tokenizer, "chat_template_kwargs", body.chat_template_kwargs)}
    for name, value in fields.items():
        if value and not template.reads(name):
            raise unsupported(name, "the model's chat template never reads it")
        if value:
            variables[name] = _as_text(tokenizer, name, value)
    messages = [_message(each, f"messages[{at}]", template) for at, each in enumerate(body.messages)]
    return messages, read_by(template, variables)


def read_by(template: ChatTemplate, variables: Mapping[str, Any]) -> dict[str, Any]:
    """Clients send the same variables to every model, so one that this template lacks is only logged."""
    if unread := [name for name in variables if not template.reads(name)]:
        _log_once(f"The chat template never reads {ascii(unread)[1:-1][:200]}.")
    return {name: value for name, value in variables.items() if template.reads(name)}


@functools.lru_cache(maxsize=64)
def _log_once(message: str) -> None:
    log.warning(message)


def _as_text(tokenizer: Tokenizer, param: str, value: Any) -> Any:
    try:
        return tokenizer.as_text(value)
    except (ValueError, RecursionError) as error:
        raise invalid(param, str(error)) from None


def _tools(body: ChatBody) -> list[dict[str, Any]]:
    """They go on as they came, since templates print them with their keys in order."""
    if body.tool_choice not in ("auto", "none"):
        raise unsupported("tool_choice", 'decoding cannot be held to a call, so it must be "auto" or "none"')
    if body.tool_choice == "none":
        return []
    for at, tool in enumerate(body.tools):
        function = tool.get("function")
        if tool.get("type") != "function":
            raise unsupported(f"tools[{at}].type", 'it must be "function"')
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise invalid(f"tools[{at}].function", "it must be an object with a name")
        if function.get("strict"):
            raise unsupported(f"tools[{at}].function.strict", "decoding cannot be held to a schema")
    return body.tools


def _message(message: Message, param: str, template: ChatTemplate) -> dict[str, Any]:
    if message.audio is not None:
        raise unsupported(f"{param}.audio", "the model reads only text")
    if message.function_call is not None:
        raise unsupported(f"{param}.function_call", "use tool_calls")
    if message.content is None and message.role != "assistant":
        raise invalid(f"{param}.content", "only the assistant's may be left out")
    if message.tool_calls and (message.role != "assistant" or "tool_calls" not in template.source):
        raise unsupported(f"{param}.tool_calls", "the model's chat template would leave them out")
    texts = [_text(part, f"{param}.content[{at}]") for at, part in enumerate(message.content or ())]
    content, reasoning = (
        "\n".join(texts) or message.refusal or "",
        message.reasoning_content or message.reasoning,
    )
    # gpt-oss's template has its own name for reasoning, and beside a call takes either that or content.
    takes_thinking = "message.thinking" in template.source and not (content and message.tool_calls)
    # Templates test for these keys, and most fail on content that is not text.
    optional = {
        "name": message.name,
        "reasoning_content": reasoning,
        "thinking": reasoning if takes_thinking else None,
        "tool_calls": [
            _call(call, f"{param}.tool_calls[{at}]") for at, call in enumerate(message.tool_calls)
        ],
        "tool_call_id": message.tool_call_id,
    }
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": content,
        **{key: value for key, value in optional.items() if value},
    }


def _text(part: Part, param: str) -> str:
    if part.type not in ("text", "refusal"):
        raise unsupported(f"{param}.type", f"the model reads only text, not {part.type[:40]!r}")
    text = part.text if part.type == "text" else part.refusal
    if text is None:
        raise invalid(param, f"it has no {part.type}")
    return text


def _call(call: Call, param: str) -> dict[str, Any]:
    """The API has the arguments as JSON text, and templates have them as an object."""
    arguments = call.function.arguments
    try:
        arguments = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise invalid(f"{param}.function.arguments", "it must be the JSON of an object")
    function = {"name": call.function.name, "arguments": arguments}
    return {**({"id": call.id} if call.id else {}), "type": "function", "function": function}
