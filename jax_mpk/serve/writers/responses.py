"""The answer of /v1/responses."""

from __future__ import annotations

import itertools
import time
from typing import Any

from ..choices import Choice, Delta
from ..errors import ApiError, json_fields, to_json
from ..logprobs import Spell, chat_logprobs
from ..protocols import ResponsesBody
from .base import new_id
from .blocks import Block, BlockWriter, event

# What the events of each kind of block are named after.
_STEMS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}
_ECHOED = {"instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "text", "top_p"}


class ResponsesWriter(BlockWriter):
    id_prefixes = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}  # noqa: RUF012

    def __init__(self, body: ResponsesBody, model: str, choice: Choice, spell: Spell) -> None:
        super().__init__(body, choice)
        self._spell, self._namespaced, self._numbers = spell, body.namespaced(), itertools.count()
        head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": model}
        echoed = {name: getattr(body, name) for name in _ECHOED} | {"text": vars(body.text), "store": False}
        tools = {"tools": list(map(_echoed, body.tools)), "tool_choice": body.tool_choice}
        try:
            self._head = to_json(head | echoed | tools)[:-1]
        except (ValueError, RecursionError) as error:  # Python reads NaN, which no client could read back
            raise ApiError(400, f"The body is not valid JSON ({error}).", code="invalid_json") from None
        self._is_answering, self._reasoning_tokens = False, 0
        self._unplaced: list[dict[str, Any]] = []  # logprobs that wait for a block of text
        self._logprobs: dict[int, list[dict[str, Any]]] = {}  # by block

    def opening(self) -> str:
        response = f',"response":{self._response("in_progress")}'
        return self._event("response.created", response) + self._event("response.in_progress", response)

    def closing(self) -> str:
        return self._event(f"response.{self._status}", f',"response":{self.whole()}')

    def failure(self, error: ApiError) -> str:
        """The API has the error's fields at the top, but the `openai` client raises only for nested ones."""
        brief = {"code": "server_error", "message": str(error)}
        failed = f',"response":{self._response("failed", error=brief)}'
        told = json_fields(**brief, param=None, **error.body)
        return self._event("error", told) + self._event("response.failed", failed)

    def whole(self) -> str:
        usage = self.usage()
        return self._response(
            self._status,
            output=[self._item(block) for block in self._blocks if not block.is_broken],
            incomplete_details={"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            usage={
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.written,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
                "total_tokens": usage.prompt + usage.written,
            },
        )

    @property
    def _status(self) -> str:
        return "incomplete" if self.choices[0].finish_reason == "length" else "completed"

    def _response(self, status: str, **fields: Any) -> str:
        unset: dict[str, Any] = {"output": [], "error": None, "incomplete_details": None, "usage": None}
        return f"{self._head}{json_fields(status=status, **unset | fields)}}}"

    def _read(self) -> list[Delta]:
        """Token by token until the answer begins, to count those of the reasoning."""
        [choice] = self.choices
        count = choice.tokens_read
        deltas = [choice.read()] if self._is_answering else choice.read_each()
        for delta in () if self._is_answering else deltas:
            count += len(delta.tokens)
            self._reasoning_tokens = count if delta.reasoning else self._reasoning_tokens
            self._is_answering = self._is_answering or bool(delta.text or delta.calls)
        if choice.request.logprobs is not None:
            self._unplaced += [
                entry for each in deltas for entry in chat_logprobs(self._spell, each.logprobs)
            ]
        return deltas

    def _placed(self, block: Block) -> list[dict[str, Any]]:
        """Gives a block of text the logprobs of every token up to here that has no block yet."""
        placed, self._unplaced = self._unplaced, []
        self._logprobs.setdefault(block.index, []).extend(placed)
        return placed

    def _opened(self, block: Block) -> str:
        item = self._item(block, is_empty=True)
        added = self._event("response.output_item.added", json_fields(output_index=block.index, item=item))
        if block.kind == "call":
            return added
        part = json_fields(part=self._part(block, is_empty=True))
        return added + self._event("response.content_part.added", _place(block) + part)

    def _grown(self, block: Block, text: str) -> str:
        fields = f'{_place(block)},"delta":{to_json(text)}'
        if block.kind == "text":
            fields += json_fields(logprobs=self._placed(block)) if self._unplaced else ',"logprobs":[]'
        return self._event(f"{_STEMS[block.kind]}.delta", fields + self._obfuscation(fields))

    def _finished(self, block: Block) -> str:
        item, done, place = self._item(block), f"{_STEMS[block.kind]}.done", _place(block)
        if block.kind == "call":
            events = self._event(done, place + json_fields(name=item["name"], arguments=item["arguments"]))
        else:
            [part] = item["content"]
            told = {name: part[name] for name in ("text", "logprobs") if name in part}
            events = self._event(done, place + json_fields(**told))
            events += self._event("response.content_part.done", place + json_fields(part=part))
        return events + self._event(
            "response.output_item.done", json_fields(output_index=block.index, item=item)
        )

    def _item(self, block: Block, is_empty: bool = False) -> dict[str, Any]:
        status = "in_progress" if is_empty else self._final_status(block)
        item: dict[str, Any] = {"id": block.id, "status": status}
        if block.kind == "call":
            function = self._namespaced.get(block.name, {"name": block.name})
            call = {"call_id": block.id.replace("fc", "call", 1), "arguments": "" if is_empty else block.text}
            return item | {"type": "function_call"} | function | call
        item["content"] = [] if is_empty else [self._part(block)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _final_status(self, block: Block) -> str:
        if block.kind == "call":
            return "incomplete" if block.is_broken else "completed"
        return self._status if block is self._blocks[-1] else "completed"

    def _part(self, block: Block, is_empty: bool = False) -> dict[str, Any]:
        text = "" if is_empty else block.text
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        if not is_empty:
            self._placed(block)
        logprobs = self._logprobs.get(block.index, [])
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _event(self, kind: str, fields: str) -> str:
        return event(kind, f',"sequence_number":{next(self._numbers)}{fields}')


def _place(block: Block) -> str:
    part = "" if block.kind == "call" else ',"content_index":0'
    return f',"item_id":"{block.id}","output_index":{block.index}{part}'


def _echoed(tool: Any) -> dict[str, Any]:
    fields = {name: getattr(tool, name) for name in ("type", "name", "description")}
    if tool.type == "namespace":
        return fields | {"tools": list(map(_echoed, tool.tools))}
    return fields | {"parameters": tool.parameters, "strict": tool.strict}
