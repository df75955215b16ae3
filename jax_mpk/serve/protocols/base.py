"""How a body is parsed, and the fields of every route that generates."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Self, TypeVar

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from jax_mpk.generation.sampling import MAX_LOGPROBS
from jax_mpk.models.tokenizer.prompt_limit import NO_LIMIT, PromptLimit

from ..errors import ApiError, invalid, missing, too_long, unsupported

# Stop strings and tokens are sought on the engine's thread, which every request shares.
MOST_STOPS, LONGEST_STOP, MOST_STOP_TOKENS = 16, 256, 256


def text_as(listed: Callable[[str], list[Any]]) -> BeforeValidator:
    return BeforeValidator(lambda value: listed(value) if isinstance(value, str) else value)


_Item = TypeVar("_Item")
Listed = Annotated[list[_Item], Field(fail_fast=True)]
Parts = Annotated[Listed[_Item], text_as(lambda text: [{"type": "text", "text": text}])]
Whole = Annotated[int, BeforeValidator(lambda x: int(x) if type(x) is float and x.is_integer() else x)]
Count = Annotated[Whole, Field(ge=0)]
Alternatives = Annotated[Whole, Field(ge=0, le=MAX_LOGPROBS)]
Stops = Annotated[
    Listed[Annotated[str, Field(max_length=LONGEST_STOP)]],
    Field(max_length=MOST_STOPS),
    text_as(lambda text: [text]),
]
_Share = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]

Idle = dict[str, tuple[list[Any], str]]


class Object(BaseModel):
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


class Body(Object):
    model_config = ConfigDict(extra="forbid")

    # Labels, and hints about speed or storage: none of them changes an answer.
    IGNORED: ClassVar[set[str]] = set()
    # Fields that the server cannot honour: the values that ask for nothing, and why others are refused.
    IDLE: ClassVar[Idle] = {}
    CONVERSATION: ClassVar[str | None] = None  # the field that holds it

    model: str | None = None

    @classmethod
    def parse(cls, data: bytes, limit: PromptLimit = NO_LIMIT) -> Self:
        return cls.of(fields_of(data), limit)

    @classmethod
    def of(cls, fields: dict[str, Any], limit: PromptLimit) -> Self:
        given = {}
        for name, value in fields.items():
            if name in cls.IDLE:
                idle, reason = cls.IDLE[name]
                if value not in (None, *idle):
                    raise unsupported(name, reason)
            elif name not in cls.IGNORED:
                given[name] = value
        if cls.CONVERSATION and (turns := _turns(given.get(cls.CONVERSATION))) > limit.tokens:
            raise too_long(cls.CONVERSATION, f"{turns:,} messages and calls", limit.tokens)
        try:
            return cls.model_validate(given, context=limit)
        except pydantic.ValidationError as error:
            raise _refusal(error.errors(include_url=False, include_input=False)[0]) from None


class StreamOptions(Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class GenerationBody(Body):
    """Every API takes these, whether or not its maker defines them."""

    IGNORED = {
        "user",
        "metadata",
        "safety_identifier",
        "service_tier",
        "store",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "priority",
        "request_id",
        "session_id",
        "stream_interval",
        "length_penalty",  # of beam search alone
        "spaces_between_special_tokens",
        "guided_decoding_backend",
    }
    IDLE = {
        "use_beam_search": ([False], "the server has no beam search"),
        "include_stop_str_in_output": ([False], "the text ends before its stop string"),
        "truncate_prompt_tokens": ([], "a prompt is never shortened"),
        "bad_words": ([[]], "use logit_bias"),
        "allowed_token_ids": ([], "use logit_bias or structured_outputs"),
        "cache_salt": ([], "all requests share one prefix cache"),
        "watermarking": ([False], "the sampler leaves no watermark"),
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    seed: Annotated[Whole, Field(ge=-(2**63), le=2**64 - 1)] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_k: Annotated[Whole, Field(ge=-1)] | None = None
    top_p: _Share | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[str, Any] = Field(default_factory=dict)
    stop: Stops = Field(default_factory=list)
    stop_token_ids: Listed[Count] = Field(default_factory=list, max_length=MOST_STOP_TOKENS)
    ignore_eos: bool = False
    min_tokens: Count = 0
    skip_special_tokens: bool = False
    structured_outputs: dict[str, Any] = Field(default_factory=dict)


def fields_of(data: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON ({error}).", code="invalid_json") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    return fields


def _turns(messages: Any) -> int:
    """Each takes a token at least. They are counted first, since validating them takes much memory."""
    listed = [each for each in messages if isinstance(each, dict)] if isinstance(messages, list) else []
    calls = sum(len(each["tool_calls"]) for each in listed if isinstance(each.get("tool_calls"), list))
    return calls + sum(
        each.get("role") in ("user", "tool") or "call_id" in each or bool(each.get("content"))
        for each in listed
    )


def _refusal(problem: Any) -> ApiError:
    param = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in problem["loc"])[1:200]
    if problem["type"] == "extra_forbidden":
        return unsupported(param, "the server has no such field")
    if problem["type"] == "missing":
        return missing(param)
    message = problem["msg"].removeprefix("Value error, ")
    return invalid(param or "The body", message[0].lower() + message[1:])
