"""The answer of Anthropic's /v1/messages."""

from __future__ import annotations

import json
from typing import Any

import pydantic_core

from jax_mpk.generation import Completion
from jax_mpk.models import Tokenizer

from ..choices import Choice
from ..errors import ApiError, json_fields, to_json
from ..protocols import MessagesBody
from .base import Usage, new_id
from .blocks import Block, BlockWriter, event

_DELTAS = {
    "reasoning": '"type":"thinking_delta","thinking"',
    "text": '"type":"text_delta","text"',
    "call": '"type":"input_json_delta","partial_json"',
}


class MessagesWriter(BlockWriter):
    """Clients send back only thinking that has a signature, so a block's id stands in for one."""

    id_prefixes = {"reasoning": "sig_", "text": "", "call": "toolu_"}  # noqa: RUF012

    def __init__(self, body: MessagesBody, model: str, choice: Choice, tokenizer: Tokenizer) -> None:
        super().__init__(body, choice)
        self._tokenizer, self._stops = tokenizer, list(filter(None, body.stop_sequences or body.stop))
        self._head: dict[str, Any] = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model,
        }

    def opening(self) -> str:
        usage = _usage(Usage(len(self.choices[0].request.prompt), 0, 0))
        message: dict[str, Any] = self._head | {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }
        return event("message_start", json_fields(message=message))

    def closing(self) -> str:
        ending = json_fields(delta=self._ending(), usage=_usage(self.usage()))
        return event("message_delta", ending) + event("message_stop", "")

    def failure(self, error: ApiError) -> str:
        return event("error", json_fields(error=error.anthropic_body["error"]))

    def whole(self) -> str:
        content = [_content(block, block.text) for block in self._blocks]
        return to_json(self._head | {"content": content, **self._ending(), "usage": _usage(self.usage())})

    def _opened(self, block: Block) -> str:
        empty = _content(block, "") | ({"signature": ""} if block.kind == "reasoning" else {})
        return event("content_block_start", json_fields(index=block.index, content_block=empty))

    def _grown(self, block: Block, text: str) -> str:
        fields = f',"index":{block.index},"delta":{{{_DELTAS[block.kind]}:{to_json(text)}}}'
        return event("content_block_delta", fields + self._obfuscation(fields))

    def _finished(self, block: Block) -> str:
        stop = event("content_block_stop", json_fields(index=block.index))
        if block.kind != "reasoning":
            return stop
        signature = {"type": "signature_delta", "signature": block.id}
        return event("content_block_delta", json_fields(index=block.index, delta=signature)) + stop

    def _ending(self) -> dict[str, Any]:
        [choice] = self.choices
        completion = choice.request.result()
        if choice.finish_reason == "stop":
            sequence = self._stop_sequence(completion)
            return {"stop_reason": "stop_sequence" if sequence else "end_turn", "stop_sequence": sequence}
        reasons = {"stop": "tool_use", "length": "max_tokens", "context": "model_context_window_exceeded"}
        return {"stop_reason": reasons[completion.finish], "stop_sequence": None}

    def _stop_sequence(self, completion: Completion) -> str | None:
        """The one that ends first after the text, which may have one space more than its tokens alone."""
        if completion.stop_token is not None or not self._stops:
            return None
        written = self._tokenizer.decode(completion.tokens, keep_special=True)
        rest = written[max(0, len(completion.text) - 1) :]
        found = [stop for stop in self._stops if stop in rest]
        return min(found, key=lambda stop: (rest.index(stop) + len(stop), -len(stop)), default=None)


def _content(block: Block, text: str) -> dict[str, Any]:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": _input(text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": block.id}
    return {"type": "text", "text": text}


def _input(arguments: str) -> dict[str, Any]:
    """It must be an object, so a call that was cut short gives the arguments that are whole."""
    for parse in (json.loads, lambda text: pydantic_core.from_json(text, allow_partial=True)):
        try:
            if isinstance(value := parse(arguments), dict) and to_json(value):  # 1e999 has no JSON
                return value
        except (ValueError, RecursionError):
            continue
    return {}


def _usage(usage: Usage) -> dict[str, int]:
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached,
        "output_tokens": usage.written,
    }
