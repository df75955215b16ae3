"""Turns a body into the engine's requests. It tokenises, so it runs off the event loop."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from jax_mpk.generation import Engine, Request
from jax_mpk.generation.output.detokenizer import end_of
from jax_mpk.generation.request import Encoded, encoded
from jax_mpk.generation.served import require_tokenizer
from jax_mpk.models import CheckpointError
from jax_mpk.models.errors import ConversationError
from jax_mpk.models.tokenizer.chat_template import checked_variables
from jax_mpk.models.tokenizer.prompt_limit import PromptLimit, PromptTooLong

from .admission import Limits
from .choices import ChatChoice, Choice, TextChoice
from .conversation import conversation_of, read_by
from .defaults import defaults_for, sampling_of
from .errors import ApiError, invalid, too_long, unsupported
from .logprobs import TextLogprobs, speller
from .protocol import Body, ChatBody, TextBody

_TEXT_MAX_TOKENS = 16  # the API's default for /v1/completions

Notify = Callable[[], None]


@dataclass(frozen=True)
class ApiRequest:
    """All that one body asks for: n choices for each prompt, in the prompts' order."""

    choices: list[Choice]
    n: int
    stream: bool
    include_usage: bool

    @staticmethod
    def of(body: Body, choices: list[Choice]) -> ApiRequest:
        """The body itself is let go, since parsed it may take many times its size."""
        return ApiRequest(choices, body.n, body.stream, body.stream_options.include_usage)

    def usage(self) -> dict[str, Any]:
        """Once every choice is done. A prompt counts once, however many choices it has."""
        firsts = [choice.request for choice in self.choices[:: self.n]]
        read = sum(len(request.prompt) for request in firsts)
        cached = sum(request.result().statistics.reused_tokens for request in firsts)
        written = sum(len(choice.request.tokens) for choice in self.choices)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


class RequestParser:
    def __init__(self, engine: Engine, name: str, limits: Limits, preset: Mapping[str, Any] | None) -> None:
        self._engine, self._name, self._limits = engine, name, limits
        self._tokenizer = require_tokenizer(engine.model)
        self._defaults, self._spell = defaults_for(engine), speller(self._tokenizer)
        self._longest = limits.longest_prompt(engine)
        self._preset = checked_variables(preset)
        if self._preset:
            if self._tokenizer.template is None:
                raise ValueError("Variables for the chat template were given, but the model has no template.")
            read_by(self._tokenizer.template, self._preset)

    def require_model(self, name: str | None) -> None:
        if name not in (None, self._name):
            message = f"This server has only the model {self._name!r}, not {name!r}."
            raise ApiError(404, message, "model", "model_not_found")

    def chat(self, notify: Notify, data: bytes, cancelled: threading.Event) -> ApiRequest:
        body = ChatBody.parse(data, limit := PromptLimit(self._longest, cancelled))
        self._require_servable(body, "messages", 1)
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs", "it needs logprobs to be true")
        with self._naming("messages"):
            messages, variables = conversation_of(body, self._tokenizer, self._preset)
            tokens = self._tokenizer.encode_chat(messages, variables, limit=limit)
            prompt = Encoded(self._checked("messages", tokens), is_templated=True)
        requests = self._requests(
            body,
            [prompt],
            max_tokens=body.max_completion_tokens or body.max_tokens or self._engine.context,
            logprobs=body.top_logprobs if body.logprobs else None,
            on_update=notify,
        )
        prompt_end = end_of(self._tokenizer, prompt.tokens)
        most_calls = 0 if not variables.get("tools") else math.inf if body.parallel_tool_calls else 1
        return ApiRequest.of(
            body, [ChatChoice(*each, self._spell, prompt_end, most_calls) for each in enumerate(requests)]
        )

    def text(self, notify: Notify, data: bytes, cancelled: threading.Event) -> ApiRequest:
        body = TextBody.parse(data, limit := PromptLimit(self._longest, cancelled))
        self._require_servable(body, "prompt", len(body.prompt))
        if body.best_of not in (1, body.n):
            raise unsupported("best_of", "choices are not ranked, so it must equal n")
        if body.echo and body.logprobs is not None:
            raise unsupported("echo", "a prompt's tokens have no logprobs, so leave out one of the two")
        prompts, texts = [], []
        for given in body.prompt:
            with self._naming("prompt"):
                tokens = self._tokenizer.encode(given, limit=limit) if isinstance(given, str) else given
                prompts.append(Encoded(self._checked("prompt", tokens), is_templated=False))
            shown = given if body.echo or body.logprobs is not None else ""
            texts.append(
                shown if isinstance(shown, str) else self._tokenizer.decode(shown, keep_special=True)
            )
        requests = self._requests(
            body,
            prompts,
            max_tokens=body.max_tokens or _TEXT_MAX_TOKENS,
            logprobs=body.logprobs,
            on_update=notify,
        )
        choices: list[Choice] = []
        for index, request in enumerate(requests):
            text = texts[index // body.n]
            logprobs = None if body.logprobs is None else TextLogprobs(self._spell, len(text))
            choices.append(TextChoice(index, request, text if body.echo else "", logprobs))
        return ApiRequest.of(body, choices)

    def _require_servable(self, body: Body, param: str, prompts: int) -> None:
        self.require_model(body.model)
        if prompts * body.n > (most := self._limits.most_choices(self._engine)):
            raise invalid("n" if body.n > 1 else param, f"the server holds at most {most:,} choices at once")

    @contextmanager
    def _naming(self, param: str) -> Iterator[None]:
        try:
            yield
        except PromptTooLong as error:
            raise too_long(param, f"at least {error.least_tokens:,} tokens", self._longest) from None
        except ConversationError as error:
            raise unsupported(error.part, error.problem) from None
        except (ValueError, CheckpointError, RecursionError) as error:
            raise invalid(param, str(error)) from None

    def _checked(self, param: str, tokens: list[int]) -> list[int]:
        if len(tokens) > self._longest:
            raise too_long(param, f"{len(tokens):,} tokens", self._longest)
        return encoded(self._engine.model, tokens, True, {}).tokens

    def _requests(self, body: Body, prompts: list[Encoded], **options: Any) -> list[Request]:
        options["stop"] = [string for string in body.stop if string]
        samplings = sampling_of(body, self._defaults).for_rows(len(prompts) * body.n)
        return [
            Request(self._engine.model, prompts[index // body.n], **options, **vars(sampling))
            for index, sampling in enumerate(samplings)
        ]
