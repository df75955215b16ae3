"""Turns a body into the engine's requests, and the writer of their answer. It runs off the event loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jax_mpk.generation import Engine, Request
from jax_mpk.generation.checks import OptionError
from jax_mpk.generation.output.tools import checked_call_format
from jax_mpk.generation.prompts import Encoded
from jax_mpk.generation.served import stop_tokens_of
from jax_mpk.models.tokenizer.prompt_limit import PromptLimit

from .admission import Limits
from .choices import Choice
from .constraints import constraints_of, field_at_fault, needs_grammar
from .defaults import defaults_for, sampling_of
from .errors import invalid, unsupported
from .logprobs import Spell, numbered, speller
from .prompts import Prompts
from .protocols import ChatBody, CompletionBody, MessagesBody, ResponsesBody, TextBody
from .workers import Work
from .writers import ChatWriter, MessagesWriter, ResponsesWriter, TextWriter, Writer

_TEXT_MAX_TOKENS = 16  # the API's default for /v1/completions
# Each choice keeps its own logprobs and biases, so a small body could otherwise ask for gigabytes of them.
_MOST_SCORES, _MOST_BIASES = 1 << 22, 1 << 18

Notify = Callable[[], None]


class RequestParser:
    def __init__(
        self, engine: Engine, prompts: Prompts, limits: Limits, tool_call_format: str | None
    ) -> None:
        self._engine, self._prompts, self._limits = engine, prompts, limits
        self._call_format = checked_call_format(tool_call_format)
        self._name, self._tokenizer = prompts.name, prompts.tokenizer
        self._defaults, self._spell = defaults_for(engine), speller(self._tokenizer)
        self._longest = limits.longest_prompt(engine)

    def chat(self, notify: Notify, work: Work) -> Writer:
        body = ChatBody.parse(work.data, self._limit(work))
        return ChatWriter(body, self._name, self._chat_choices(body, notify, work), self._speller(body))

    def responses(self, notify: Notify, work: Work) -> Writer:
        body = ResponsesBody.parse(work.data, limit := self._limit(work))
        with body.as_chat(limit) as chat:
            [choice] = self._chat_choices(chat, notify, work)
        return ResponsesWriter(body, self._name, choice, self._spell)

    def messages(self, notify: Notify, work: Work) -> Writer:
        body = MessagesBody.parse(work.data, limit := self._limit(work))
        with body.as_chat(limit, **self._prompts.without_idle_effort(body)) as chat:
            [choice] = self._chat_choices(chat, notify, work)
        return MessagesWriter(body, self._name, choice)

    def text(self, notify: Notify, work: Work) -> Writer:
        body = TextBody.parse(work.data, limit := self._limit(work))
        self._require_servable(body, work, "prompt", len(body.prompt))
        if body.best_of not in (1, body.n):
            raise unsupported("best_of", "choices are not ranked, so it must equal n")
        prompts = [self._prompts.text(given, body.add_special_tokens, limit) for given in body.prompt]
        shown = body.prompt if body.echo or body.logprobs is not None else [""] * len(prompts)
        texts = [
            each if isinstance(each, str) else self._tokenizer.decode(each, keep_special=True)
            for each in shown
        ]
        alternatives = (body.prompt_logprobs, body.logprobs if body.echo else None)
        requests = self._requests(
            body,
            prompts,
            max_tokens=_TEXT_MAX_TOKENS if body.max_tokens is None else body.max_tokens,
            logprobs=body.logprobs,
            prompt_logprobs=max((count for count in alternatives if count is not None), default=None),
            skip_special_tokens=body.skip_special_tokens,
            on_update=notify,
        )
        choices = [Choice(*each) for each in enumerate(requests)]
        return TextWriter(body, self._name, choices, self._speller(body), texts)

    def _chat_choices(self, body: ChatBody, notify: Notify, work: Work) -> list[Choice]:
        self._require_servable(body, work, "messages", 1)
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs", "it needs logprobs to be true")
        lengths = (body.max_completion_tokens, body.max_tokens, self._engine.context)
        requests = self._requests(
            body,
            [self._prompts.chat(body, self._limit(work))],
            max_tokens=next(length for length in lengths if length is not None),
            logprobs=body.top_logprobs if body.logprobs else None,
            prompt_logprobs=body.prompt_logprobs,
            tool_call_format=self._call_format,
            on_update=notify,
        )
        hidden = self._tokenizer.special_spellings if body.skip_special_tokens else None
        return [Choice(*each, hidden) for each in enumerate(requests)]

    def _require_servable(self, body: CompletionBody, work: Work, param: str, prompts: int) -> None:
        self._prompts.require_model(body.model)
        if prompts * body.n > (most := self._limits.most_choices(self._engine)):
            raise invalid("n" if body.n > 1 else param, f"the server holds at most {most:,} choices at once")
        if body.stream and body.prompt_logprobs is not None:
            raise unsupported("prompt_logprobs", "a stream has no place for them")
        if needs_grammar(body):
            work.require_compiler()

    def _requests(self, body: CompletionBody, prompts: list[Encoded], **options: Any) -> list[Request]:
        model = self._engine.model
        options |= constraints_of(body)
        options |= {"stop": [string for string in body.stop if string], "ignore_eos": body.ignore_eos}
        if body.stop_token_ids:
            own = self._prompts.checked("stop_token_ids", body.stop_token_ids, PromptLimit())
            options["stop_tokens"] = {*stop_tokens_of(model), *own}
        if not options["max_tokens"] and options["prompt_logprobs"] is None:
            options["prompt_logprobs"] = 0  # the engine takes no request that asks for nothing at all
        _require_bounded(body, prompts, options["prompt_logprobs"])
        samplings = sampling_of(body, self._defaults).for_rows(len(prompts) * body.n)
        try:
            return [
                Request(model, prompts[index // body.n], **options, **vars(sampling))
                for index, sampling in enumerate(samplings)
            ]
        except OptionError as error:
            raise invalid(field_at_fault(error, body), error.problem) from None

    def _limit(self, work: Work) -> PromptLimit:
        return PromptLimit(self._longest, work.cancelled)

    def _speller(self, body: CompletionBody) -> Spell:
        return numbered(self._spell) if body.return_tokens_as_token_ids else self._spell


def _require_bounded(body: CompletionBody, prompts: list[Encoded], alternatives: int | None) -> None:
    if len(body.logit_bias) * len(prompts) * body.n > _MOST_BIASES:
        raise invalid("logit_bias", f"all the choices together may have {_MOST_BIASES:,} biases")
    tokens = body.n * sum(len(prompt.tokens) for prompt in prompts)
    if alternatives is not None and tokens * (1 + alternatives) > _MOST_SCORES:
        param = "echo" if body.prompt_logprobs is None else "prompt_logprobs"
        raise invalid(param, f"all the choices' prompts together may have {_MOST_SCORES:,} logprobs")
