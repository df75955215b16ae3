"""A request's options, but for those of its sampler. Each is declared, described and checked here."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from jax_mpk.models.tokenizer.chat_template import checked_variables

from .checks import OptionError, is_number, naming
from .output.replies import Tools
from .sampling import MAX_LOGPROBS

_MOST_BIAS = 100


@dataclass(frozen=True, kw_only=True, eq=False)
class TextOptions:
    """What a text may hold, and what comes with it.

    max_tokens: the most new tokens. It may be 0 with prompt_logprobs, which then only scores the prompt.
    min_tokens: no stop token or stop string ends the text before it has so many.
    stop_tokens: ids that end the text. By default, the checkpoint's.
    ignore_eos: the checkpoint's stop tokens do not end it.
    stop: a string, or several, before which the text ends. A reply's reasoning is not searched.
    logprobs: gives each token's log-probability, and so many of the likeliest tokens', up to 20.
    prompt_logprobs: the same for the prompt's tokens.
    logit_bias: by token id, a number from -100 to 100 that is added to its logit.
    response_format: binds the answer to JSON: OpenAI's object of that name, or a pydantic model.
    structured_outputs: binds it to one of {"json": ..., "regex": ..., "choice": [...], "grammar": ...}.
    skip_special_tokens: leaves them out of the text.
    chat_template_kwargs: variables for the chat template, such as {"enable_thinking": False}.
    """

    max_tokens: int = 256
    min_tokens: int = 0
    stop_tokens: Iterable[int] | None = None
    ignore_eos: bool = False
    stop: str | Iterable[str] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: Mapping[Any, float] | None = None
    response_format: Any = None
    structured_outputs: Mapping[str, Any] | None = None
    skip_special_tokens: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        prompt_logprobs = _alternatives("prompt_logprobs", self.prompt_logprobs)
        for name, least in (("max_tokens", int(prompt_logprobs is None)), ("min_tokens", 0)):
            if not (is_number(Integral, count := getattr(self, name)) and count >= least):
                raise ValueError(f"{name} must be a whole number, {least} or more, not {count!r}.")
        if self.min_tokens > self.max_tokens:
            raise OptionError("min_tokens", f"it is more than max_tokens, {self.max_tokens:,}")
        checked = {
            "max_tokens": int(self.max_tokens),
            "stop_tokens": None if self.stop_tokens is None else list(self.stop_tokens),
            "stop": self.stop if self.stop is None or isinstance(self.stop, str) else list(self.stop),
            "logprobs": _alternatives("logprobs", self.logprobs),
            "prompt_logprobs": prompt_logprobs,
            "logit_bias": _biases(self.logit_bias),
            "chat_template_kwargs": checked_variables(self.chat_template_kwargs),
        }
        vars(self).update(checked)


@dataclass(frozen=True, kw_only=True, eq=False)
class RequestOptions(TextOptions):
    """How the prompt is read.

    raw: skips the chat template.
    tools: the functions that the model may call, as in OpenAI's chat API.
    tool_choice: "auto", "none", "required", or {"type": "function", "function": {"name": ...}}.
    parallel_tool_calls: whether a reply may hold several calls.
    tool_call_format: how the model spells a call. By default it is found from the checkpoint.
    """

    raw: bool = False
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    tool_call_format: str | None = None

    def offered_tools(self) -> Tools | None:
        if self.tool_choice == "none" or (not self.tools and self.tool_choice == "auto"):
            return None
        if not self.tools:
            raise OptionError("tool_choice", "it needs tools")
        with naming("tools"):
            return Tools(self.tools, self.tool_choice, self.parallel_tool_calls, self.tool_call_format)


def _alternatives(name: str, count: int | None) -> int | None:
    if isinstance(count, bool):
        return 0 if count else None
    if count is not None and not (is_number(Integral, count) and 0 <= count <= MAX_LOGPROBS):
        raise ValueError(f"{name} must be a whole number from 0 to {MAX_LOGPROBS}, not {count!r}.")
    return count


def _biases(given: Mapping[Any, float] | None) -> dict[Any, float]:
    """JSON has its keys as text."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise OptionError("logit_bias", "it must map token ids to numbers")
    for bias in given.values():
        if not (is_number(Real, bias) and abs(bias) <= _MOST_BIAS):
            raise OptionError("logit_bias", f"each must be from -{_MOST_BIAS} to {_MOST_BIAS}, not {bias!r}")
    with naming("logit_bias"):
        return {
            int(token) if isinstance(token, str) else token: bias for token, bias in given.items() if bias
        }
