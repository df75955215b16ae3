"""A chat request's messages, tools and variables, in the form that chat templates expect."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from typing import Any

from jax_mpk.models import Tokenizer
from jax_mpk.models.tokenizer.adaptations import parsed_arguments
from jax_mpk.models.tokenizer.chat_template import ChatTemplate

from .errors import ApiError, invalid, log, loggable, unsupported
from .protocol import Call, ChatBody, Message, Part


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
    given = _as_text(tokenizer, "chat_template_kwargs", read_by(template, body.chat_template_kwargs))
    variables = read_by(template, preset) | given
    for name, value in fields.items():
        if value and not template.reads(name):
            raise unsupported(name, "the model's chat template never reads it")
        if value:
            variables[name] = _as_text(tokenizer, name, value)
    messages = [_message(each, f"messages[{at}]", template) for at, each in enumerate(body.messages)]
    return messages, variables


def read_by(template: ChatTemplate, variables: Mapping[str, Any]) -> dict[str, Any]:
    """Clients send the same variables to every model, so one that this template lacks is only logged."""
    if unread := [name for name in variables if not template.reads(name)]:
        _log_once(f"The chat template never reads {str(list(map(loggable, unread[:5])))[1:-1]}.")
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
    if message.tool_calls and message.role != "assistant":
        raise invalid(f"{param}.tool_calls", "only the assistant makes calls")
    texts = [_text(part, f"{param}.content[{at}]") for at, part in enumerate(message.content or ())]
    content = "\n".join(filter(None, ["\n".join(texts), message.refusal]))
    reasoning = message.reasoning_content or message.reasoning
    # gpt-oss's template has its own name for reasoning.
    takes_thinking = "message.thinking" in template.source
    # Templates test for these keys, and most fail on content that is not text.
    optional = {
        "name": message.name,
        "reasoning_content": reasoning,
        "thinking": reasoning if takes_thinking else None,
        "tool_calls": list(map(_call, message.tool_calls)),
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


def _call(call: Call) -> dict[str, Any]:
    """The API has the arguments as JSON text, and templates have them as an object."""
    arguments = call.function.arguments
    if not isinstance(arguments, dict):
        arguments = parsed_arguments(arguments if isinstance(arguments, str) else json.dumps(arguments))
    function = {"name": call.function.name, "arguments": arguments}
    return {**({"id": call.id} if call.id else {}), "type": "function", "function": function}
