"""The body of /v1/responses. The server keeps nothing, so `input` holds the whole conversation."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from ..errors import invalid, unsupported
from .base import Alternatives, Count, Listed, Object, Parts, text_as
from .completions import Part, text_of
from .translation import (
    Fields,
    Transcript,
    TranslatedBody,
    function_tool,
    named_choice,
    required,
    schema_format,
)

_STATELESS = "the server keeps no responses, so send the whole conversation as input"
_TEXTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")


class Item(Object):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts[Part] | None = None
    summary: Listed[Part] = Field(default_factory=list)
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str = ""
    output: Parts[Part] | None = None


class Tool(Object):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    tools: Listed[Tool] = Field(default_factory=list)  # of a namespace


class Reasoning(Object):
    effort: str | None = None
    mode: Literal["standard"] = "standard"


class Text(Object):
    format: dict[str, Any] = Field(default_factory=lambda: {"type": "text"})
    verbosity: str = "medium"


class ResponsesBody(TranslatedBody):
    IGNORED = TranslatedBody.IGNORED | {
        "access_programs",
        "client_metadata",
        "storage_routing",
        "max_tool_calls",  # of hosted tools alone
        "truncation",  # a prompt that is too long is refused either way
    }
    IDLE = TranslatedBody.IDLE | {
        "previous_response_id": ([], _STATELESS),
        "conversation": ([], _STATELESS),
        "background": ([False], "the server keeps no responses"),
        "prompt": ([], "the server keeps no prompts"),
        "context_management": ([[]], "the server never compacts a conversation"),
    }
    CONVERSATION = "input"
    NAMES = {  # noqa: RUF012
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
        "verbosity": "text.verbosity",
        "reasoning_effort": "reasoning.effort",
    }

    input: Annotated[Listed[Item], text_as(lambda text: [{"role": "user", "content": text}])]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Listed[Tool] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    include: Listed[str] = Field(default_factory=list)
    top_logprobs: Alternatives = 0

    def translate(self, transcript: Transcript) -> Fields:
        if self.instructions:
            transcript.add("instructions", "system", [self.instructions])
        for at, item in enumerate(self.input):
            _transcribe(item, f"input[{at}]", transcript)
        form = self.text.format
        return {
            "max_tokens": self.max_output_tokens,
            "tools": [
                function_tool(_qualified(namespace, name), tool.description, tool.parameters, tool.strict)
                for namespace, name, tool in self._functions()
            ],
            "tool_choice": _tool_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": schema_format(form.get("schema"))
            if form.get("type") == "json_schema"
            else form,
            "verbosity": self.text.verbosity,
            "reasoning_effort": self.reasoning.effort,
            "logprobs": bool(self.top_logprobs) or "message.output_text.logprobs" in self.include,
            "top_logprobs": self.top_logprobs,
        }

    def namespaced(self) -> dict[str, Fields]:
        """The `namespace` and `name` of each function that has both, by the name that the model knows."""
        return {
            _qualified(namespace, name): {"namespace": namespace, "name": name}
            for namespace, name, _ in self._functions()
            if namespace
        }

    def _functions(self) -> Iterator[tuple[str | None, str, Tool]]:
        for at, tool in enumerate(self.tools):
            param = f"tools[{at}]"
            if tool.type == "namespace":
                for inner, each in enumerate(tool.tools):
                    yield required(tool, param, "name"), _name(each, f"{param}.tools[{inner}]"), each
            else:
                yield None, _name(tool, param), tool


def _name(tool: Tool, param: str) -> str:
    if tool.type != "function":
        raise unsupported(f"{param}.type", f"the model calls only functions, not {tool.type[:40]!r}")
    return str(required(tool, param, "name"))


def _qualified(namespace: Any, name: Any) -> Any:
    return f"{namespace}__{name}" if namespace else name


def _transcribe(item: Item, param: str, transcript: Transcript) -> None:
    def texts(name: str, parts: list[Part]) -> list[str]:
        return [text_of(part, f"{param}.{name}[{at}]", _TEXTS) for at, part in enumerate(parts)]

    match item.type:
        case "message":
            role, content = required(item, param, "role"), required(item, param, "content")
            transcript.add(param, role, texts("content", content))
        case "reasoning":
            transcript.add_reasoning(
                param, texts("content", item.content or []) or texts("summary", item.summary)
            )
        case "function_call":
            name = _qualified(item.namespace, required(item, param, "name"))
            transcript.add_call(param, required(item, param, "call_id"), name, item.arguments)
        case "function_call_output":
            output = texts("output", required(item, param, "output"))
            transcript.add(param, "tool", output, tool_call_id=required(item, param, "call_id"))
        case "item_reference":
            raise unsupported(f"{param}.type", _STATELESS)
        case other:
            raise unsupported(f"{param}.type", f"the model has no use for {other[:40]!r}")


def _tool_choice(choice: Any) -> Any:
    def named(tool: Any) -> Fields:
        if not isinstance(tool, dict) or tool.get("type") != "function":
            raise invalid("tool_choice", 'a tool is chosen as {"type": "function", "name": ...}')
        return named_choice(_qualified(tool.get("namespace"), tool.get("name")))

    match choice:
        case str():
            return choice
        case {"type": "allowed_tools", "tools": [*tools]}:
            allowed = {"mode": choice.get("mode", "auto"), "tools": list(map(named, tools))}
            return {"type": "allowed_tools", "allowed_tools": allowed}
    return named(choice)
