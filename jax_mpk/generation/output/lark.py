"""Builds a grammar in llguidance's Lark. Each method returns an expression for use in further rules.

Two traits of llguidance shape these grammars. Its lexer is greedy and never goes back, so free text can
only end at a lazy rule or at a token. And text never matches a special token: only its id does.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any

from .added_tokens import AddedTokens

ANY_TEXT = "/(?s:.*)/"
NOTHING = '""'
_MOST_STEPS, _CHARACTERS_A_STEP = 300_000, 8
# One optional space after each separator is all the whitespace, so that a model cannot pad for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def literal(text: str) -> str:
    return json.dumps(text)


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


def without(markers: Iterable[str]) -> str:
    """For a terminal: any text in which none of the markers occurs."""
    return f"({ANY_TEXT} & ~({ANY_TEXT} {either(map(literal, markers))} {ANY_TEXT}))"


def _ranges(ids: list[int]) -> str:
    """Gemma has thousands of such tokens, in a few runs."""
    among = set(ids)
    firsts, lasts = (sorted(each for each in ids if each + step not in among) for step in (-1, 1))
    return ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))


class Lark:
    def __init__(self, tokens: AddedTokens, stop_tokens: Collection[int]) -> None:
        self.tokens, self._stop_tokens = tokens, stop_tokens
        self._names: dict[Hashable, str] = {}
        self._lines: list[str] = []
        self._steps = 0
        self._tags: dict[tuple[str, ...], list[str]] = {}

    def spend(self, steps: int) -> None:
        """Schemas that refer to others can make work, and text, out of all proportion to their size."""
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise ValueError("The tools' schemas are too large for a grammar.")

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str) -> str:
        return self._define("rule", "", body)

    def terminal(self, body: str) -> str:
        return self._define("TEXT", "", body)

    def lazy(self, terminal: str) -> str:
        """Ends at its first match, and then wins over any text that could go on."""
        return self._define("lazy", "[lazy]", terminal)

    def recursive(self, key: Hashable, body: Callable[[], str]) -> str:
        """The rule for a key, whose body may ask for the same key."""
        if key not in self._names:
            name = self._names[key] = f"rule_{len(self._names)}"
            self._lines.append(f"{name}: {body()}")
        return self._names[key]

    def json(self, schema: Mapping[str, Any], is_strict: bool) -> str:
        options = _SPACING | {"lenient": not is_strict, "coerce_one_of": not is_strict}
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options}, allow_nan=False)}")

    def token(self, marker: str) -> str | None:
        return f"<[{self.tokens.ids[marker]}]>" if marker in self.tokens.ids else None

    def marker(self, marker: str) -> str:
        return self.token(marker) or literal(marker)

    def tags(self, *but_for: str) -> list[str]:
        """The tokens that free text may hold beside what a terminal matches: one expression, or none."""
        if but_for not in self._tags:
            ids = [
                token
                for text, token in self.tokens.tags.items()
                if token not in self._stop_tokens
                and not any(text in each or each in text for each in but_for)
            ]
            self._tags[but_for] = [self.rule(f"<[{_ranges(ids)}]>")] if ids else []
        return self._tags[but_for]

    def lead_in(self, text: str, *but_for: str) -> str:
        """What lets the terminal that follows hold tags: runs of text, each of which ends in one."""
        return "".join(f"({self.terminal(text)} {tags})* " for tags in self.tags(*but_for))

    def through(self, text: str, marker: str, then: str = "") -> str:
        """A terminal's text up to and with the first marker, be that its token or spelled out."""
        spelled = self.lazy(f"{text} {literal(marker + then)}")
        if token := self.token(marker):
            return either([spelled, f"{self.terminal(text)} {token} {literal(then)}"])
        return spelled

    def closed(self, text: str, closer: str) -> str:
        """A terminal's text, which cannot hold the closer, and the closer."""
        if token := self.token(closer):
            return f"{self.terminal(text)} {token}"
        return self.terminal(f"{text} {literal(closer)}")

    def _define(self, kind: str, options: str, body: str) -> str:
        self.spend(len(body) // _CHARACTERS_A_STEP)
        if (kind, body) not in self._names:
            name = self._names[kind, body] = f"{kind}_{len(self._names)}"
            self._lines.append(f"{name}{options}: {body}")
        return self._names[kind, body]
