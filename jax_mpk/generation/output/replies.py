"""How a model lays out one reply: its reasoning, its answer and its tool calls."""

from __future__ import annotations

from jax_mpk.models import Tokenizer

from .channels import ChannelSplitter, opens_channels
from .parts import CallDelta, Parts, Splitter, ToolCall, whole_calls
from .reasoning import ReasoningSplitter
from .tool_calls import ToolCallSplitter
from .tools import CALL_FORMATS, Tools

__all__ = [
    "CALL_FORMATS",
    "CallDelta",
    "Parts",
    "ReplyFormat",
    "Splitter",
    "ToolCall",
    "Tools",
    "call_format_of",
    "whole_calls",
]


def call_format_of(tokenizer: Tokenizer) -> str:
    return "harmony" if len(tokenizer.encode("<|channel|>")) == 1 else "hermes"


class ReplyFormat:
    def __init__(self, tokenizer: Tokenizer, prompt_end: str, tools: Tools | None = None) -> None:
        self._prompt_end, self._tools = prompt_end, tools
        self.stop_tokens: frozenset[int] = frozenset()

    def splitter(self) -> Splitter:
        return _Splitter(self._prompt_end, self._tools)

    def grammar(self, has_answer: bool) -> str | None:
        """llguidance's Lark for the reply without its stop token, or None if nothing binds it."""
        if self._tools and self._tools.binds_calls:
            raise ValueError("Tool calls cannot be constrained.")
        return "start: @answer" if has_answer else None


class _Splitter:
    def __init__(self, prompt_end: str, tools: Tools | None) -> None:
        self._channels = ChannelSplitter(bool(tools)) if opens_channels(prompt_end) else None
        self._reasoning, self._calls = ReasoningSplitter(prompt_end), ToolCallSplitter()
        self._tools, self._count = tools, 0

    def push(self, piece: str, is_last: bool = False) -> Parts:
        if self._channels:
            reasoning, answer, calls = self._channels.push(piece, is_last)
        else:
            reasoning, answer = self._reasoning.push(piece, is_last)
            answer, calls = self._calls.push(answer, is_last) if self._tools else (answer, [])
        deltas = [CallDelta(index, *call) for index, call in enumerate(calls, self._count)]
        self._count += len(calls)
        is_parallel = self._tools and self._tools.parallel
        return Parts(reasoning, answer, [each for each in deltas if is_parallel or not each.index])

    def spans(self, piece: str, is_last: bool = False) -> list[tuple[str, bool]]:
        return (self._channels or self._reasoning).spans(piece, is_last)
