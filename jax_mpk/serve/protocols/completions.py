"""The bodies of /v1/chat/completions and /v1/completions, with vLLM's additions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from ..errors import invalid, unsupported
from .base import Alternatives, Count, GenerationBody, Listed, Object, Parts, Whole

_Positive = Annotated[Whole, Field(ge=1)]


class Part(Object):
    type: str
    text: str | None = None
    refusal: str | None = None


def text_of(part: Part, param: str, kinds: Sequence[str] = ("text",)) -> str:
    if part.type not in kinds:
        raise unsupported(f"{param}.type", f"the model reads only text, not {part.type[:40]!r}")
    name, text = ("refusal", part.refusal) if part.type == "refusal" else ("text", part.text)
    if text is None:
        raise invalid(param, f"it has no {name}")
    return text


class CalledFunction(Object):
    name: str
    arguments: Any = ""


class Call(Object):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Parts[Part] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Listed[Call] = Field(default_factory=list)
    tool_call_id: str | None = None
    audio: Any = None
    function_call: Any = None


class CompletionBody(GenerationBody):
    """What both routes take."""

    IDLE = GenerationBody.IDLE | {
        "modalities": ([["text"], []], "the model writes only text"),
        "verbosity": (["medium"], "ask for a length in the prompt"),
        "functions": ([[]], "use tools"),
        "function_call": (["none", "auto"], "use tools"),
        "suffix": ([""], "the model only continues a text"),
        "return_prompt_text": ([False], "use return_token_ids"),
    }

    max_tokens: Count | None = None
    n: _Positive = 1
    prompt_logprobs: Alternatives | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    response_format: dict[str, Any] = Field(default_factory=dict)
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None


class ChatBody(CompletionBody):
    IDLE = CompletionBody.IDLE | {
        "echo": ([False], "only /v1/completions repeats its prompt"),
        "add_special_tokens": ([False], "the chat template writes them"),
        "chat_template": ([], "the template is the checkpoint's"),
        "documents": ([[]], "put them in chat_template_kwargs"),
    }
    CONVERSATION = "messages"

    messages: Listed[Message] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Listed[dict[str, Any]] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_generation_prompt: bool | None = None  # by default, unless the final message is continued
    continue_final_message: bool = False

    @cached_property
    def offered_tools(self) -> list[dict[str, Any]]:
        """They go on as they came, since templates print them with their keys in order."""
        if self.tool_choice == "none":
            return []
        if not self.tools and self.tool_choice != "auto":
            raise invalid("tool_choice", "the request has no tools")
        for at, tool in enumerate(self.tools):
            function = tool.get("function")
            if tool.get("type") != "function":
                raise unsupported(f"tools[{at}].type", 'it must be "function"')
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise invalid(f"tools[{at}].function", "it must be an object with a name")
        return self.tools


class TextBody(CompletionBody):
    prompt: list[Any]  # each is text or token ids
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: _Positive = 1
    add_special_tokens: bool = True

    @field_validator("logprobs", mode="before")
    @classmethod
    def _from_flag(cls, value: Any) -> Any:
        return (0 if value else None) if isinstance(value, bool) else value

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_several(cls, value: Any) -> list[Any]:
        def is_one(prompt: Any) -> bool:
            return isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int})

        if is_one(value):
            return [value]
        if isinstance(value, list) and all(map(is_one, value)):
            return value
        raise ValueError("it must be text, a list of token ids, or a list of either")
