"""The answer of Anthropic's /v1/messages."""

from __future__ import annotations

import re
from typing import Any

from ..choices import Choice
from ..errors import ApiError, json_fields, to_json
from ..protocols import MessagesBody
from .base import Usage, new_id
from .blocks import Block, BlockWriter, event

_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]+")
_DELTAS = {
    "reasoning": '"type":"thinking_delta","thinking"',
    "text": '"type":"text_delta","text"',
    "call": '"type":"input_json_delta","partial_json"',
}


class MessagesWriter(BlockWriter):
    """Clients send back only thinking that has a signature, so a block's id stands in for one."""

    id_prefixes = {"reasoning": "sig_", "text": "", "call": "toolu_"}  # noqa: RUF012

    def __init__(self, body: MessagesBody, model: str, choice: Choice) -> None:
        super().__init__(body, choice)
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
        content = ",".join([_content(block) for block in self._blocks if not block.is_broken])
        rest = json_fields(**self._ending(), usage=_usage(self.usage()))
        return f'{to_json(self._head)[:-1]},"content":[{content}]{rest}}}'

    def _opened(self, block: Block) -> str:
        return event(
            "content_block_start", f',"index":{block.index},"content_block":{_content(block, is_empty=True)}'
        )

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
            sequence = completion.stop_string
            return {"stop_reason": "stop_sequence" if sequence else "end_turn", "stop_sequence": sequence}
        reasons = {"stop": "tool_use", "length": "max_tokens", "context": "model_context_window_exceeded"}
        return {"stop_reason": reasons[completion.finish], "stop_sequence": None}


def _content(block: Block, is_empty: bool = False) -> str:
    text = "" if is_empty else block.text
    if block.kind == "call":  # the arguments are JSON already, and parsing them could change a number
        arguments = _BEYOND_ASCII.sub(lambda found: to_json(found[0])[1:-1], text or "{}")
        return f'{{"type":"tool_use"{json_fields(id=block.id, name=block.name)},"input":{arguments}}}'
    if block.kind == "reasoning":
        return to_json({"type": "thinking", "thinking": text, "signature": "" if is_empty else block.id})
    return to_json({"type": "text", "text": text})


def _usage(usage: Usage) -> dict[str, int]:
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached,
        "output_tokens": usage.written,
    }
