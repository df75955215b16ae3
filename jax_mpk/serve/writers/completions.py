"""The answers of /v1/chat/completions and /v1/completions: a list of choices, whole or in chunks."""

from __future__ import annotations

import time
from abc import abstractmethod
from typing import Any, ClassVar

from jax_mpk.generation import Logprob
from jax_mpk.generation.output.replies import CallDelta, whole_calls

from ..choices import Choice, Delta
from ..errors import ApiError, json_fields, to_json
from ..logprobs import Spell, TextLogprobs, chat_logprobs, prompt_logprobs
from ..protocols import ChatBody, CompletionBody, TextBody
from .base import Usage, Writer, new_id

Entry = dict[str, Any]  # an element of "choices"


class _ChoicesWriter(Writer):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: CompletionBody, model: str, choices: list[Choice], spell: Spell) -> None:
        super().__init__(body, choices, body.n)
        self._spell, self._shows_tokens = spell, body.return_token_ids
        self._prompt_alternatives = body.prompt_logprobs
        head = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._head = to_json(head)[:-1]
        self._entries: dict[int, str] = {}

    @property
    def has_much_to_write(self) -> bool:
        return not self.is_stream and any(
            choice.request.is_done and not choice.finish_reason and self._has_logprobs(choice)
            for choice in self.choices
        )

    def news(self) -> str:
        unfinished = [choice for choice in self.choices if not choice.finish_reason]
        return "".join([self._chunk(each, entry) for each in unfinished for entry in self._news(each)])

    def closing(self) -> str:
        if not self._options.include_usage:
            return "data: [DONE]\n\n"
        return f'data: {self._head},"choices":[],"usage":{_usage(self.usage())}}}\n\ndata: [DONE]\n\n'

    def failure(self, error: ApiError) -> str:
        return f"data: {to_json(error.body)}\n\n"

    def gather(self) -> None:
        for choice in self.choices:
            if choice.request.is_done and not choice.finish_reason:
                self._entries[choice.index] = to_json(self._whole(choice))

    def whole(self) -> str:
        listed = ",".join([self._entries.pop(choice.index) for choice in self.choices])
        return f'{self._head},"choices":[{listed}],"usage":{_usage(self.usage())}}}'

    @abstractmethod
    def _news(self, choice: Choice) -> list[Entry]:
        """One entry for each chunk to send."""

    @abstractmethod
    def _whole(self, choice: Choice) -> Entry: ...

    def _has_logprobs(self, choice: Choice) -> bool:
        return self._prompt_alternatives is not None or choice.request.logprobs is not None

    def _chunk(self, choice: Choice, entry: Entry, more: str = "") -> str:
        if self._options.continuous_usage_stats:
            read, written = len(choice.request.prompt), choice.tokens_read
            more += f',"usage":{{{_counts(read, written)}}}'
        elif self._options.include_usage:
            more += ',"usage":null'
        chunk = f'data: {self._head},"choices":[{to_json(entry)}]{more}'
        return f"{chunk}{self._obfuscation(chunk)}}}\n\n"

    def _prompt_fields(self, choice: Choice) -> Entry:
        request, fields = choice.request, dict[str, Any]()
        if self._shows_tokens:
            fields["prompt_token_ids"] = request.prompt
        if (count := self._prompt_alternatives) is not None:
            fields["prompt_logprobs"] = prompt_logprobs(self._spell, request.prompt_logprobs or [], count)
        return fields

    def _token_fields(self, choice: Choice, delta: Delta) -> Entry:
        """The stop token is among them, as in vLLM, since a trainer needs all that the model wrote."""
        if not self._shows_tokens:
            return {}
        stop = choice.request.result().stop_token if choice.finish_reason else None
        return {"token_ids": delta.tokens if stop is None else [*delta.tokens, stop]}


def _entry(choice: Choice, logprobs: Any = None, finish_reason: str | None = None, **fields: Any) -> Entry:
    return {"index": choice.index, **fields, "logprobs": logprobs, "finish_reason": finish_reason}


def _counts(read: int, written: int) -> str:
    return f'"prompt_tokens":{read},"completion_tokens":{written},"total_tokens":{read + written}'


def _usage(usage: Usage) -> str:
    details = f'"prompt_tokens_details":{{"cached_tokens":{usage.cached}}}'
    return f"{{{_counts(usage.prompt, usage.written)},{details}}}"


class TextWriter(_ChoicesWriter):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(
        self, body: TextBody, model: str, choices: list[Choice], spell: Spell, prompts: list[str]
    ) -> None:
        """`prompts` has the text of each, where it is echoed or offsets count from it."""
        super().__init__(body, model, choices, spell)
        self._prompts, self._echoes = prompts, body.echo
        self._logprobs: dict[int, TextLogprobs] = {}
        self._unbegun = {choice.index for choice in choices}

    @property
    def has_much_to_write(self) -> bool:
        if self.is_stream:
            return self._echoes and any(self._has_logprobs(self.choices[at]) for at in self._unbegun)
        return super().has_much_to_write

    def opening(self) -> str:
        return ""

    def _news(self, choice: Choice) -> list[Entry]:
        delta = choice.read()
        if not (delta.pieces or choice.finish_reason):
            return []
        request, is_first = choice.request, choice.index in self._unbegun
        entry = _entry(
            choice, None, choice.finish_reason, text=delta.text, **self._token_fields(choice, delta)
        )
        if is_first:
            self._unbegun.remove(choice.index)
            prompt = self._prompts[choice.index // self._n]
            entry |= self._prompt_fields(choice) | {"text": prompt * self._echoes + delta.text}
            if request.logprobs is not None:
                self._logprobs[choice.index] = TextLogprobs(self._spell, prompt, request.logprobs)
                if self._echoes:
                    self._logprobs[choice.index].echo(request.prompt, request.prompt_logprobs or [])
        if request.logprobs is not None:
            # Harnesses score an echo by dropping its last entry, so the stop token needs one too.
            stop = request.result().stop_logprob if self._echoes and choice.finish_reason else None
            rated = [*delta.logprobs, stop] if stop else delta.logprobs
            entry["logprobs"] = self._logprobs[choice.index].format(rated)
        elif not (entry["text"] or choice.finish_reason or self._shows_tokens):
            return []
        return [entry]

    def _whole(self, choice: Choice) -> Entry:
        [entry] = self._news(choice)
        return entry


class ChatWriter(_ChoicesWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: str, choices: list[Choice], spell: Spell) -> None:
        super().__init__(body, model, choices, spell)
        self._shows_reasoning = body.include_reasoning

    def opening(self) -> str:
        return "".join(
            self._chunk(
                choice,
                _entry(choice, delta={"role": "assistant", "content": ""}),
                "" if choice.index else self._about_prompt(),
            )
            for choice in self.choices
        )

    def _news(self, choice: Choice) -> list[Entry]:
        delta = choice.read()
        # Some clients read only one field of a delta, and none of the delta that finishes.
        fields = self._texts(delta)
        entries = [_entry(choice, delta={name: text}) for name, text in fields.items()]
        if delta.calls:
            entries.append(_entry(choice, delta={"tool_calls": _call_deltas(delta.calls)}))
        more = {name: value for name, value in self._token_fields(choice, delta).items() if value}
        if choice.request.logprobs is not None and (rated := delta.logprobs):
            more["logprobs"] = self._logprobs(rated)
        if more:
            entries[:1] = [(entries[0] if entries else _entry(choice, delta={})) | more]
        if choice.finish_reason:
            entries.append(_entry(choice, None, choice.finish_reason, delta={}))
        return entries

    def _whole(self, choice: Choice) -> Entry:
        delta = choice.read()
        message: Entry = {"role": "assistant", "content": None if delta.calls else "", "refusal": None}
        message |= self._texts(delta)
        if delta.calls:
            message["tool_calls"] = [_call(*call) for call in whole_calls(delta.calls)]
        if not choice.index:
            self._head += self._about_prompt()
        logprobs = None if choice.request.logprobs is None else self._logprobs(delta.logprobs)
        tokens = self._token_fields(choice, delta)
        return _entry(choice, logprobs, choice.finish_reason, message=message, **tokens)

    def _texts(self, delta: Delta) -> dict[str, str]:
        texts = {"reasoning_content": delta.reasoning} if delta.reasoning and self._shows_reasoning else {}
        return texts | {"content": delta.text} if delta.text else texts

    def _logprobs(self, rated: list[Logprob]) -> Entry:
        return {"content": chat_logprobs(self._spell, rated), "refusal": None}

    def _about_prompt(self) -> str:
        """A chat has one prompt, so these fields stand beside its choices."""
        return json_fields(**self._prompt_fields(self.choices[0]))


def _call(name: str, arguments: str) -> Entry:
    return {"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": arguments}}


def _call_deltas(calls: list[CallDelta]) -> list[Entry]:
    """One for each call, since clients that merge by index mishandle two in a chunk."""
    deltas: dict[int, Entry] = {}
    for index, name, arguments in calls:
        if index in deltas:
            deltas[index]["function"]["arguments"] += arguments
        else:
            opened = {"function": {"arguments": arguments}} if name is None else _call(name, arguments)
            deltas[index] = {"index": index} | opened
    return list(deltas.values())
