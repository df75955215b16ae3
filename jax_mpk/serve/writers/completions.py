"""The answers of /v1/chat/completions and /v1/completions: a list of choices, whole or in chunks."""

from __future__ import annotations

import time
from abc import abstractmethod
from typing import Any, ClassVar

from jax_mpk.generation.output.replies import CallDelta, whole_calls

from ..choices import Choice, Delta
from ..errors import ApiError, json_fields, to_json
from ..logprobs import Spell, TextLogprobs, chat_logprobs, prompt_logprobs
from ..protocols import ChatBody, CompletionBody, TextBody
from .base import Usage, Writer, new_id

Fields = dict[str, Any]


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
        events = ""
        for choice in self.choices:
            for entry in () if choice.finish_reason else self._news(choice):
                events += self._chunk(choice, entry)
        return events

    def closing(self) -> str:
        if not self._options.include_usage:
            return "data: [DONE]\n\n"
        return f'data: {self._head},"choices":[],"usage":{_usage(self.usage())}}}\n\ndata: [DONE]\n\n'

    def failure(self, error: ApiError) -> str:
        return f"data: {to_json(error.body)}\n\n"

    def gather(self) -> None:
        for choice in self.choices:
            if choice.request.is_done and not choice.finish_reason:
                self._entries[choice.index] = self._whole(choice)

    def whole(self) -> str:
        listed = ",".join([self._entries.pop(choice.index) for choice in self.choices])
        return f'{self._head},"choices":[{listed}],"usage":{_usage(self.usage())}}}'

    @abstractmethod
    def _news(self, choice: Choice) -> list[str]:
        """One entry for each chunk to send."""

    @abstractmethod
    def _whole(self, choice: Choice) -> str: ...

    def _has_logprobs(self, choice: Choice) -> bool:
        return self._prompt_alternatives is not None or choice.request.logprobs is not None

    def _chunk(self, choice: Choice, entry: str, more: str = "") -> str:
        if self._options.continuous_usage_stats:
            read, written = len(choice.request.prompt), choice.tokens_read
            more += f',"usage":{{{_counts(read, written)}}}'
        elif self._options.include_usage:
            more += ',"usage":null'
        chunk = f'data: {self._head},"choices":[{entry}]{more}'
        return f"{chunk}{self._obfuscation(chunk)}}}\n\n"

    def _prompt_fields(self, choice: Choice) -> str:
        request, fields = choice.request, Fields()
        if self._shows_tokens:
            fields["prompt_token_ids"] = request.prompt
        if (count := self._prompt_alternatives) is not None:
            fields["prompt_logprobs"] = prompt_logprobs(self._spell, request.prompt_logprobs or [], count)
        return json_fields(**fields)

    def _token_fields(self, choice: Choice, delta: Delta) -> str:
        """The stop token is among them, as in vLLM, since a trainer needs all that the model wrote."""
        if not self._shows_tokens:
            return ""
        stop = choice.request.result().stop_token if choice.finish_reason else None
        return json_fields(token_ids=delta.tokens if stop is None else [*delta.tokens, stop])


def _entry(choice: Choice, fields: str, logprobs: Fields | None = None, finish: str | None = None) -> str:
    """An element of "choices". It is written by hand, since the encoder is slow to start on an object."""
    rated, ending = to_json(logprobs) if logprobs else "null", f'"{finish}"' if finish else "null"
    return f'{{"index":{choice.index}{fields},"logprobs":{rated},"finish_reason":{ending}}}'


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

    def _news(self, choice: Choice) -> list[str]:
        delta = choice.read()
        if not (delta.pieces or choice.finish_reason):
            return []
        request, text, fields, logprobs = choice.request, delta.text, self._token_fields(choice, delta), None
        if choice.index in self._unbegun:
            self._unbegun.remove(choice.index)
            prompt = self._prompts[choice.index // self._n]
            text, fields = prompt * self._echoes + text, fields + self._prompt_fields(choice)
            if request.logprobs is not None:
                self._logprobs[choice.index] = TextLogprobs(self._spell, prompt, request.logprobs)
                if self._echoes:
                    self._logprobs[choice.index].echo(request.prompt, request.prompt_logprobs or [])
        if request.logprobs is not None:
            # Harnesses score an echo by dropping its last entry, so the stop token needs one too.
            stop = request.result().stop_logprob if self._echoes and choice.finish_reason else None
            logprobs = self._logprobs[choice.index].format(
                [*delta.logprobs, stop] if stop else delta.logprobs
            )
        if not (text or fields or logprobs or choice.finish_reason):
            return []
        return [_entry(choice, f',"text":{to_json(text)}{fields}', logprobs, choice.finish_reason)]

    def _whole(self, choice: Choice) -> str:
        [entry] = self._news(choice)
        return entry


class ChatWriter(_ChoicesWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: str, choices: list[Choice], spell: Spell) -> None:
        super().__init__(body, model, choices, spell)
        self._shows_reasoning = body.include_reasoning

    def opening(self) -> str:
        """A chat has one prompt, so its fields stand beside the choices."""
        role = ',"delta":{"role":"assistant","content":""}'
        return "".join(
            self._chunk(choice, _entry(choice, role), "" if choice.index else self._prompt_fields(choice))
            for choice in self.choices
        )

    def _news(self, choice: Choice) -> list[str]:
        delta = choice.read()
        # Some clients read only one field of a delta, and none of the delta that finishes.
        parts = []
        if delta.reasoning and self._shows_reasoning:
            parts.append(f'"reasoning_content":{to_json(delta.reasoning)}')
        if delta.text:
            parts.append(f'"content":{to_json(delta.text)}')
        if delta.calls:
            parts.append(f'"tool_calls":{to_json(_call_deltas(delta.calls))}')
        tokens = self._token_fields(choice, delta) if delta.pieces or choice.finish_reason else ""
        logprobs = self._logprobs(choice, delta) if delta.pieces else None
        entries = []
        for part in parts or ([""] if tokens or logprobs else []):
            entries.append(_entry(choice, f',"delta":{{{part}}}{tokens}', logprobs))
            tokens, logprobs = "", None
        if choice.finish_reason:
            entries.append(_entry(choice, ',"delta":{}', None, choice.finish_reason))
        return entries

    def _whole(self, choice: Choice) -> str:
        delta = choice.read()
        calls = [_call(*call) for call in whole_calls(delta.calls)]
        content = None if calls and not delta.text else delta.text
        message: Fields = {"role": "assistant", "content": content, "refusal": None}
        if delta.reasoning and self._shows_reasoning:
            message["reasoning_content"] = delta.reasoning
        if calls:
            message["tool_calls"] = calls
        if not choice.index:
            self._head += self._prompt_fields(choice)
        fields = json_fields(message=message) + self._token_fields(choice, delta)
        return _entry(choice, fields, self._logprobs(choice, delta), choice.finish_reason)

    def _logprobs(self, choice: Choice, delta: Delta) -> Fields | None:
        if choice.request.logprobs is None:
            return None
        return {"content": chat_logprobs(self._spell, delta.logprobs), "refusal": None}


def _call(name: str, arguments: str) -> Fields:
    return {"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": arguments}}


def _call_deltas(calls: list[CallDelta]) -> list[Fields]:
    """One for each call, since clients that merge by index mishandle two in a chunk."""
    deltas: dict[int, Fields] = {}
    for index, name, arguments in calls:
        if index in deltas:
            deltas[index]["function"]["arguments"] += arguments
        else:
            opened = {"function": {"arguments": arguments}} if name is None else _call(name, arguments)
            deltas[index] = {"index": index} | opened
    return list(deltas.values())
