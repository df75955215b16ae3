"""The body of Anthropic's /v1/messages, and of its count of tokens."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from ..errors import invalid, unsupported
from .base import Count, Listed, Object, Parts, Stops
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

# Claude Code's first system block is a label for billing. It varies, and so would defeat the prefix cache.
_BILLING = "x-anthropic-billing-header:"
_KEEP_ALL = {"type": "clear_thinking_20251015", "keep": "all"}


class ResultPart(Part):
    tool_name: str | None = None  # of a tool_reference


class Block(Part):
    thinking: str = ""
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str | None = None
    content: Parts[ResultPart] = Field(default_factory=list)
    is_error: bool = False


class Turn(Object):
    role: Literal["system", "user", "assistant"]
    content: Parts[Block]


class Tool(Object):
    type: str = "custom"
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: Listed[Any] = Field(default_factory=list)
    strict: bool = False


class ToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Object):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(Object):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Object):
    effort: str | None = None
    format: OutputFormat | None = None
    task_budget: Any = None


class MessagesBody(TranslatedBody):
    IGNORED = TranslatedBody.IGNORED | {
        "betas",
        "billing_policy",
        "cache_control",
        "diagnostics",
        "inference_geo",
        "speed",
        "user_profile_id",
        "workspace_id",
    }
    IDLE = TranslatedBody.IDLE | {
        "context_management": ([{}, {"edits": []}, {"edits": [_KEEP_ALL]}], "a conversation is never edited"),
        "thread": ([], "the server keeps no conversations"),
        "container": ([], "the server runs no tools"),
        "mcp_servers": ([[]], "the server runs no tools"),
    }
    CONVERSATION = "messages"
    NAMES = {"response_format": "output_config.format", "reasoning_effort": "output_config.effort"}  # noqa: RUF012

    messages: Listed[Turn] = Field(min_length=1)
    system: Parts[Part] = Field(default_factory=list)
    max_tokens: Count | None = None
    stop_sequences: Stops = Field(default_factory=list)
    tools: Listed[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of output_config.format

    def translate(self, transcript: Transcript) -> Fields:
        if self.output_config.task_budget is not None:
            raise unsupported("output_config.task_budget", "use max_tokens")
        system = [text_of(part, f"system[{at}]") for at, part in enumerate(self.system)]
        if system := [text for text in system if text and not text.startswith(_BILLING)]:
            transcript.add("system", "system", system)
        for at, turn in enumerate(self.messages):
            _transcribe(turn, f"messages[{at}]", transcript)
        thinks = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        form, last = self.output_config.format or self.output_format, self.messages[-1]
        return {
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences or self.stop,
            "tools": [_function(tool, f"tools[{at}]") for at, tool in enumerate(self.tools)],
            "tool_choice": self._tool_choice(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "response_format": form and schema_format(form.definition),
            "reasoning_effort": self.output_config.effort,
            "chat_template_kwargs": thinks | self.chat_template_kwargs,
            "continue_final_message": last.role == "assistant"
            and all(each.type == "text" for each in last.content[-1:]),
        }

    def _tool_choice(self) -> Any:
        if self.tool_choice.type == "tool":
            return named_choice(required(self.tool_choice, "tool_choice", "name"))
        return "required" if self.tool_choice.type == "any" else self.tool_choice.type


def _function(tool: Tool, param: str) -> Fields:
    if tool.type != "custom":
        raise unsupported(f"{param}.type", f"the model calls only the client's tools, not {tool.type[:40]!r}")
    examples = {"examples": tool.input_examples} if tool.input_examples else {}
    schema = required(tool, param, "input_schema") | examples
    return function_tool(required(tool, param, "name"), tool.description, schema, tool.strict)


def _transcribe(turn: Turn, origin: str, transcript: Transcript) -> None:
    texts = []
    for at, block in enumerate(turn.content):
        param = f"{origin}.content[{at}]"
        match block.type, turn.role:
            case "tool_result", "user":
                call = required(block, param, "tool_use_id")
                transcript.add(param, "tool", [_result(block, param)], tool_call_id=call)
            case "tool_use", "assistant":
                call, name = required(block, param, "id"), required(block, param, "name")
                transcript.add_call(origin, call, name, block.input)
            case "thinking" | "redacted_thinking", "assistant":
                transcript.add_reasoning(origin, [block.thinking])
            case "tool_result" | "tool_use" | "thinking" | "redacted_thinking", role:
                raise invalid(f"{param}.type", f"a {block.type} block cannot come from the {role}")
            case _:
                texts.append(text_of(block, param))
    if texts or not turn.content:
        transcript.add(origin, turn.role, texts)


def _result(block: Block, param: str) -> str:
    """Chat templates have no place for is_error, so it goes into the text."""
    texts = [
        part.tool_name or "" if part.type == "tool_reference" else text_of(part, f"{param}.content[{at}]")
        for at, part in enumerate(block.content)
    ]
    return "Error: " * block.is_error + "\n".join(texts)
