"""Turns a body into the engine's requests. It tokenises, so it runs off the event loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from jax_mpk.generation import Engine, Request
from jax_mpk.generation.served import require_tokenizer
from jax_mpk.generation.streaming import end_of
from jax_mpk.models import CheckpointError
from jax_mpk.models.chat_template import checked_variables

from .admission import Limits
from .bodies import Body, ChatBody, TextBody
from .choices import ChatChoice, Choice, TextChoice
from .conversation import conversation_of, read_by
from .defaults import defaults_for, sampling_of
from .errors import ApiError, invalid, unsupported
from .logprobs import TextLogprobs, speller

_TEXT_MAX_TOKENS = 16  # the API's default for /v1/completions

Notify = Callable[[], None]


@dataclass(frozen=True)
class Order:
    """All that one body asks for: n choices for each prompt, in the prompts' order."""

    body: Body
    choices: list[Choice]

    def usage(self) -> dict[str, Any]:
        """Once every choice is done. A prompt counts once, however many choices it has."""
        firsts = [choice.request for choice in self.choices[:: self.body.n]]
        read = sum(len(request.prompt) for request in firsts)
        cached = sum(request.result().statistics.reused_tokens for request in firsts)
        written = sum(len(choice.request.tokens) for choice in self.choices)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


class Orders:
    def __init__(self, engine: Engine, name: str, limits: Limits, preset: Mapping[str, Any] | None) -> None:
        self._engine, self._name, self._limits = engine, name, limits
        self._tokenizer = require_tokenizer(engine.model)
        self._defaults, self._spell = defaults_for(engine), speller(self._tokenizer)
        self._preset = checked_variables(preset)
        if self._preset:
            if self._tokenizer.template is None:
                raise ValueError("Variables for the chat template were given, but the model has no template.")
            read_by(self._tokenizer.template, self._preset)

    def require_model(self, name: str | None) -> None:
        if name not in (None, self._name):
            message = f"This server has only the model {self._name!r}, not {name!r}."
            raise ApiError(404, message, "model", "model_not_found")

    def chat(self, data: bytes, notify: Notify) -> Order:
        body = ChatBody.parse(data)
        self.require_model(body.model)
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs", "it needs logprobs to be true")
        try:
            messages, variables = conversation_of(body, self._tokenizer, self._preset)
        except CheckpointError as error:
            raise invalid("messages", str(error)) from None
        requests = self._requests(
            body,
            "messages",
            [messages],
            max_tokens=body.max_completion_tokens or body.max_tokens or self._engine.context,
            logprobs=body.top_logprobs if body.logprobs else None,
            chat_template_kwargs=variables,
            on_update=notify,
        )
        prompt_end = end_of(self._tokenizer, requests[0].prompt)
        most_calls = 0 if not variables.get("tools") else math.inf if body.parallel_tool_calls else 1
        return Order(
            body, [ChatChoice(*each, self._spell, prompt_end, most_calls) for each in enumerate(requests)]
        )

    def text(self, data: bytes, notify: Notify) -> Order:
        body = TextBody.parse(data)
        self.require_model(body.model)
        if body.best_of not in (1, body.n):
            raise unsupported("best_of", "choices are not ranked, so it must equal n")
        if body.echo and body.logprobs is not None:
            raise unsupported("echo", "a prompt's tokens have no logprobs, so leave out one of the two")
        requests = self._requests(
            body,
            "prompt",
            body.prompt,
            max_tokens=body.max_tokens or _TEXT_MAX_TOKENS,
            logprobs=body.logprobs,
            raw=True,
            on_update=notify,
        )
        choices: list[Choice] = []
        for index, request in enumerate(requests):
            prompt = body.prompt[index // body.n] if body.echo or body.logprobs is not None else ""
            text = prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt, keep_special=True)
            logprobs = None if body.logprobs is None else TextLogprobs(self._spell, len(text))
            choices.append(TextChoice(index, request, text if body.echo else "", logprobs))
        return Order(body, choices)

    def _requests(self, body: Body, param: str, prompts: list[Any], **options: Any) -> list[Request]:
        count, most = len(prompts) * body.n, self._limits.most_choices(self._engine)
        if count > most:
            raise invalid("n" if body.n > 1 else param, f"the server holds at most {most:,} choices at once")
        options["stop"] = [string for string in body.stop if string]
        samplings = sampling_of(body, self._defaults).for_rows(count)
        return [
            self._request(param, prompts[index // body.n], options | vars(sampling))
            for index, sampling in enumerate(samplings)
        ]

    def _request(self, param: str, prompt: Any, options: dict[str, Any]) -> Request:
        try:
            request = Request(self._engine.model, prompt, **options)
        except (ValueError, CheckpointError, RecursionError) as error:
            raise invalid(param, str(error)) from None
        length, most = len(request.prompt), self._limits.longest_prompt(self._engine)
        if length > most:
            message = f"The prompt has {length:,} tokens, but the limit is {most:,}: shorten it."
            raise ApiError(400, message, param, "context_length_exceeded")
        try:
            self._engine.check(request)
        except ValueError as error:
            raise ApiError(400, str(error), code="unsupported_parameter") from None
        return request
