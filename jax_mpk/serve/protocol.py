"""The fields of a request's body. One that is unknown, or asks for what the server cannot do, is refused."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from jax_mpk.generation.sampling import MAX_LOGPROBS
from jax_mpk.models.tokenizer.prompt_limit import NO_LIMIT, PromptLimit

from .errors import ApiError, invalid, too_long, unsupported

# Stop strings are sought on the engine's thread, which every request shares.
MOST_STOPS, LONGEST_STOP = 16, 256

_Item = TypeVar("_Item")
_Listed = Annotated[list[_Item], Field(fail_fast=True)]
_Whole = Annotated[int, BeforeValidator(lambda x: int(x) if type(x) is float and x.is_integer() else x)]
_Count = Annotated[_Whole, Field(ge=1)]
_Alternatives = Annotated[_Whole, Field(ge=0, le=MAX_LOGPROBS)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]


def _text_as(listed: Callable[[str], list[Any]]) -> BeforeValidator:
    return BeforeValidator(lambda value: listed(value) if isinstance(value, str) else value)


class _Object(BaseModel):
    """A null counts as unset. Other keys are passed over, since clients send back all that they got."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        (info.context or NO_LIMIT).check()  # a body may hold so many objects that they take seconds
        if not isinstance(value, dict):
            raise ValueError("it must be an object")
        given = {key: each for key, each in value.items() if each is not None}
        if cls.model_config.get("extra") == "forbid":  # one is named, and each would get an error of its own
            known = cls.model_fields
            for key in [key for key in given if key not in known][1:]:
                del given[key]
        return given


class Part(_Object):
    type: str
    text: str | None = None
    refusal: str | None = None


class CalledFunction(_Object):
    name: str
    arguments: Any = ""


class Call(_Object):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[_Listed[Part] | None, _text_as(lambda text: [{"type": "text", "text": text}])] = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: _Listed[Call] = Field(default_factory=list)
    tool_call_id: str | None = None
    audio: Any = None
    function_call: Any = None


class StreamOptions(_Object):
    model_config = ConfigDict(extra="forbid")

    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Body(_Object):
    """What both endpoints take."""

    model_config = ConfigDict(extra="forbid")

    # Labels, and hints about speed: none of them changes an answer.
    _IGNORED: ClassVar[set[str]] = {
        "user",
        "metadata",
        "safety_identifier",
        "service_tier",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
    }
    # Fields that the server cannot honour: the values that ask for nothing, and why others are refused.
    _IDLE: ClassVar[dict[str, tuple[list[Any], str]]] = {
        "logit_bias": ([{}], "the sampler has no biases"),
        "response_format": ([{"type": "text"}, {}], "decoding cannot be held to a format"),
        "store": ([False], "the server keeps no completions"),
        "modalities": ([["text"], []], "the model writes only text"),
        "verbosity": (["medium"], "ask for a length in the prompt"),
        "functions": ([[]], "use tools"),
        "function_call": (["none", "auto"], "use tools"),
        "suffix": ([""], "the model only continues a text"),
    }

    model: str | None = None
    max_tokens: _Count | None = None
    n: _Count = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Annotated[
        _Listed[Annotated[str, Field(max_length=LONGEST_STOP)]], _text_as(lambda text: [text])
    ] = Field(default_factory=list, max_length=MOST_STOPS)
    seed: Annotated[_Whole, Field(ge=-(2**63), le=2**64 - 1)] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_k: Annotated[_Whole, Field(ge=-1)] | None = None
    top_p: _Share | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None

    @classmethod
    def parse(cls, data: bytes, limit: PromptLimit = NO_LIMIT) -> Self:
        try:
            fields = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"The body is not valid JSON ({error}).", code="invalid_json") from None
        if not isinstance(fields, dict):
            raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
        for name, (idle, reason) in cls._IDLE.items():
            if fields.pop(name, None) not in (None, *idle):
                raise unsupported(name, reason)
        if "messages" in cls.model_fields and (turns := _turns(fields.get("messages"))) > limit.tokens:
            raise too_long("messages", f"{turns:,} messages and calls", limit.tokens)
        try:
            return cls.model_validate(
                {name: fields[name] for name in fields if name not in cls._IGNORED}, context=limit
            )
        except pydantic.ValidationError as error:
            raise _refusal(error.errors(include_url=False, include_input=False)[0]) from None


class ChatBody(Body):
    messages: _Listed[Message] = Field(min_length=1)
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    tools: _Listed[dict[str, Any]] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)


class TextBody(Body):
    prompt: list[Any]  # each is text or token ids
    logprobs: _Alternatives | None = None
    echo: bool = False
    best_of: _Count = 1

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


def _turns(messages: Any) -> int:
    """Each takes a token at least. They are counted first, since validating them takes much memory."""
    listed = [each for each in messages if isinstance(each, dict)] if isinstance(messages, list) else []
    calls = sum(len(each["tool_calls"]) for each in listed if isinstance(each.get("tool_calls"), list))
    return calls + sum(each.get("role") in ("user", "tool") or bool(each.get("content")) for each in listed)


def _refusal(problem: Any) -> ApiError:
    param = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in problem["loc"])[1:200]
    if problem["type"] == "extra_forbidden":
        return unsupported(param, "the server has no such field")
    if problem["type"] == "missing":
        return ApiError(400, f"{param} is required.", param, "missing_required_parameter")
    message = problem["msg"].removeprefix("Value error, ")
    return invalid(param or "The body", message[0].lower() + message[1:])
