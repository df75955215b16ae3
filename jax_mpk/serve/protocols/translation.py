"""What the APIs that are translated to a chat's body have in common."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from pydantic import Field

from jax_mpk.models.tokenizer.prompt_limit import PromptLimit

from ..errors import ApiError, missing
from .base import GenerationBody
from .completions import ChatBody

Fields = dict[str, Any]


class Transcript:
    """A chat's messages, each with the field that it came from. The assistant's parts join into turns."""

    def __init__(self) -> None:
        self.messages: list[Fields] = []
        self.origins: dict[str, str] = {}

    def add(self, origin: str, role: str, texts: Sequence[str], **more: Any) -> None:
        if role == "assistant":
            self._turn(origin)["content"] += _parts(texts)
        else:
            self._append(origin, {"role": role, "content": _parts(texts), **more})

    def add_reasoning(self, origin: str, texts: Sequence[str]) -> None:
        if any(texts):
            turn = self._turn(origin)
            turn["reasoning"] = "\n".join(filter(None, [turn.get("reasoning"), *texts]))

    def add_call(self, origin: str, id: str, name: str, arguments: Any) -> None:
        self._turn(origin)["tool_calls"].append(
            {"id": id, "function": {"name": name, "arguments": arguments}}
        )

    def _turn(self, origin: str) -> Fields:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self._append(origin, {"role": "assistant", "content": [], "tool_calls": []})
        return self.messages[-1]

    def _append(self, origin: str, message: Fields) -> None:
        self.origins[f"messages[{len(self.messages)}]"] = origin
        self.messages.append(message)


def _parts(texts: Sequence[str]) -> list[Fields]:
    return [{"type": "text", "text": text} for text in texts]


class TranslatedBody(GenerationBody):
    NAMES: ClassVar[dict[str, str]]  # this API's for the chat's fields, where they differ

    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def translate(self, transcript: Transcript) -> Fields:
        """Writes the conversation, and gives the chat's other fields."""
        raise NotImplementedError

    @contextmanager
    def as_chat(self, limit: PromptLimit, **more: Any) -> Iterator[ChatBody]:
        """Within the block, a refusal names the field that the client sent."""
        transcript = Transcript()
        fields = {name: getattr(self, name) for name in self.model_fields_set & _SHARED}
        fields |= {"stream_options": None} | self.translate(transcript) | more
        try:
            yield ChatBody.of(fields | {"messages": transcript.messages}, limit)
        except ApiError as error:
            raise error.renamed(self.NAMES | transcript.origins) from None


_SHARED = set(TranslatedBody.model_fields)


def required(owner: Any, param: str, name: str) -> Any:
    """A field that only some types of an object need."""
    if (value := getattr(owner, name)) is None:
        raise missing(f"{param}.{name}")
    return value


def function_tool(name: str, description: str | None, parameters: Fields | None, strict: bool) -> Fields:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: each for key, each in function.items() if each is not None}}


def named_choice(name: Any) -> Fields:
    return {"type": "function", "function": {"name": name}}


def schema_format(schema: Any) -> Fields:
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
