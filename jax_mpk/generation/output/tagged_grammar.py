"""The grammar of a reply that tagged.py parts. The two agree on where reasoning ends and calls begin."""

from __future__ import annotations

from collections.abc import Collection

from .calls import CallFormat
from .lark import ANY_TEXT, NOTHING, Lark, either, literal
from .tagged import REASONING_CLOSERS, open_reasoning
from .tools import Tools

_WHITESPACE = r"/[\s\x1c-\x1f]*/"  # as Python's \s
_GAP = r"/\n{1,2}/?"  # after reasoning


def tagged_grammar(
    lark: Lark,
    prompt_end: str,
    template: str,
    tools: Tools | None,
    calls: CallFormat | None,
    has_answer: bool,
) -> str:
    is_free = not has_answer and not (tools and tools.is_required)
    answers = ["@answer"] if has_answer and not (tools and tools.is_required) else []
    opener = after_opener = ""
    if tools and calls:
        functions, opener = tools.bound, calls.opener
        after_opener = lark.rule(calls.grammar(lark, functions, tools.is_single))
        if is_free:
            lead_in = lark.lead_in(ANY_TEXT, opener, *REASONING_CLOSERS)
            call = f"{lark.through(ANY_TEXT, opener)} {after_opener}"
            answers.append(lead_in + either([lark.terminal(ANY_TEXT), call]))
        else:
            answers.append(f"{lark.marker(opener)} {after_opener}")
        if calls.bare:
            answers.append(calls.bare.grammar(lark, functions, tools.is_single, is_free))
    answer = lark.rule(either(answers))

    def reasoning(closer: str) -> str:
        return _reasoning(lark, closer, answer if is_free else f"{_GAP} {answer}", opener, after_opener)

    if closer := open_reasoning(prompt_end):
        return lark.source(reasoning(closer))
    starts = [answer]
    # Free text could spell any opener of reasoning, and the parser would believe it.
    for each in REASONING_CLOSERS if is_free else _possible_openers(prompt_end, template, lark.tokens.ids):
        marker, then = _marker_of(each)
        # Beside a bound answer there is only the token, or a first "<" would have to go on as "<think>".
        opening = (
            lark.through(_WHITESPACE, marker, then) if is_free else f"{lark.marker(marker)} {literal(then)}"
        )
        starts.append(f"{opening} {reasoning(REASONING_CLOSERS[each])}")
    return lark.source(either(starts))


def _reasoning(lark: Lark, closer: str, answer: str, opener: str, after_opener: str) -> str:
    """Free text, up to its closer and the answer, or up to a call that opens a line."""
    ends = [f"{lark.through(ANY_TEXT, closer)} {answer}"]
    runs = [f"{lark.terminal(ANY_TEXT)} {tags}" for tags in lark.tags(*filter(None, [closer, opener]))]
    at_once = []
    if opener:
        ends.append(lark.through(r"/(?s:.*)\n/", opener) + f" {after_opener}")
        at_once.append(lark.through(NOTHING, opener) + f" {after_opener}")
        if token := lark.token(opener):
            runs.append(lark.terminal(r"/(?s:.*)[^\n]/") + f" {token}")
    return either([*at_once, (f"{either(runs)}* " if runs else "") + either(ends)])


def _possible_openers(prompt_end: str, template: str, tokens: Collection[str]) -> list[str]:
    if prompt_end.rstrip().endswith(tuple(REASONING_CLOSERS.values())):  # the template has turned it off
        return []
    return [
        opener
        for opener, closer in REASONING_CLOSERS.items()
        if closer in tokens or closer in template or opener in template
    ]


def _marker_of(opener: str) -> tuple[str, str]:
    """Gemma's opener is a marker and a word."""
    marker, bracket, word = opener.partition(">")
    return marker + bracket, word
