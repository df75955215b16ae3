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
from .protocols import Call, ChatBody, Message
from .protocols.completions import text_of


def conversation_of(
    body: ChatBody, tokenizer: Tokenizer, preset: Mapping[str, Any]
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The messages and the variables. Only those in `preset`, the server's own, may hold control tokens."""
    if tokenizer.template is None:
        raise ApiError(400, "The model has no chat template: use /v1/completions.", "messages")
    if "messages" in body.chat_template_kwargs:
        raise invalid("chat_template_kwargs", "messages are the conversation, so they cannot be set there")
    fields = {"tools": body.offered_tools, "reasoning_effort": body.reasoning_effort}
    template = tokenizer.template.chosen_for(fields)
    given = _as_text(tokenizer, "chat_template_kwargs", read_by(template, body.chat_template_kwargs))
    variables = read_by(template, preset) | given
    if body.reasoning_effort == "none" and template.reads("enable_thinking"):
        variables["enable_thinking"] = given.get("enable_thinking", False)
        fields["reasoning_effort"] = "none" if template.reads("reasoning_effort") else None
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


def _message(message: Message, param: str, template: ChatTemplate) -> dict[str, Any]:
    if message.audio is not None:
        raise unsupported(f"{param}.audio", "the model reads only text")
    if message.function_call is not None:
        raise unsupported(f"{param}.function_call", "use tool_calls")
    if message.content is None and message.role != "assistant":
        raise invalid(f"{param}.content", "only the assistant's may be left out")
    if message.tool_calls and message.role != "assistant":
        raise invalid(f"{param}.tool_calls", "only the assistant makes calls")
    parts = enumerate(message.content or ())
    texts = [text_of(part, f"{param}.content[{at}]", ("text", "refusal")) for at, part in parts]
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


def _call(call: Call) -> dict[str, Any]:
    """The API has the arguments as JSON text, and templates have them as an object."""
    arguments = call.function.arguments
    if not isinstance(arguments, dict):
        arguments = parsed_arguments(arguments if isinstance(arguments, str) else json.dumps(arguments))
    function = {"name": call.function.name, "arguments": arguments}
    return {**({"id": call.id} if call.id else {}), "type": "function", "function": function}
