"""How a model lays out one reply: its reasoning, its answer and its tool calls."""

from __future__ import annotations

from functools import partial

from jax_mpk.models import Tokenizer
from jax_mpk.models.tokenizer.call_formats import call_format_in

from .added_tokens import added_tokens_of
from .calls import FORMATS
from .channels import CALL_END, harmony_grammar, opens_channels, parse_harmony
from .lark import Lark
from .parts import CallDelta, Parts, Splitter, ToolCall, whole_calls
from .tagged import TaggedParser
from .tagged_grammar import tagged_grammar
from .tools import CALL_FORMATS, HARMONY, Tools
from .transcript import ParsingSplitter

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
    """The template decides before the tokens, since a fine-tune keeps the tokens of its base."""
    template = _template_of(tokenizer, has_tools=True)
    return call_format_in(template) or call_format_in(frozenset(added_tokens_of(tokenizer).ids)) or "hermes"


class ReplyFormat:
    """prompt_end is the decoded end of the prompt, in which the template has opened the reply."""

    def __init__(self, tokenizer: Tokenizer, prompt_end: str, tools: Tools | None = None) -> None:
        self._tokenizer, self._prompt_end, self._tools = tokenizer, prompt_end, tools
        name = tools.format if tools else None
        if name is None and opens_channels(prompt_end):
            name = HARMONY
        elif name is None and tools:
            name = call_format_of(tokenizer)
        self._is_in_channels = name == HARMONY
        self._calls = FORMATS.get(name or "")
        stop = CALL_END if self._is_in_channels else self._calls.stop if self._calls else ""
        token = added_tokens_of(tokenizer).ids.get(stop) if stop else None
        self.stop_tokens: frozenset[int] = frozenset(() if token is None else [token])

    def splitter(self) -> Splitter:
        tools = self._tools
        functions, is_bound = (tools.functions, tools.binds_calls) if tools else ({}, False)
        parse = (
            partial(parse_harmony, functions)
            if self._is_in_channels
            else TaggedParser(self._prompt_end, self._calls, functions, is_bound).parse
        )
        return ParsingSplitter(parse, takes_many_calls=bool(tools and tools.parallel))

    def grammar(self, has_answer: bool) -> str | None:
        """llguidance's Lark for the reply without its stop token, or None if nothing binds it.

        With has_answer it refers to the subgrammar @answer, unless a call is required.
        """
        tools = self._tools
        if not has_answer and not (tools and tools.binds_calls):
            return None
        lark = Lark(added_tokens_of(self._tokenizer), self.stop_tokens)
        try:
            if self._is_in_channels:
                return harmony_grammar(lark, self._prompt_end, tools, has_answer)
            template = _template_of(self._tokenizer, tools is not None)
            return tagged_grammar(lark, self._prompt_end, template, tools, self._calls, has_answer)
        except RecursionError:
            raise ValueError("A tool's schema is nested too deeply for a grammar.") from None


def _template_of(tokenizer: Tokenizer, has_tools: bool) -> str:
    return tokenizer.template.chosen_for({"tools": has_tools}).source if tokenizer.template else ""
