"""Reads a value as JSON, Python or Gemma spells it, and writes it as JSON while it arrives."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from ..cursor import Cursor, Malformed, Reading, Write
from ..transcript import Transcript
from .schemas import LONGEST_NAME, Function, Schema, parameter_types

WORDS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}

_DEEPEST = 128
_WORD, _HEX = re.compile(r"[\w.+-]*"), re.compile(r"[0-9a-fA-F]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_CODE_LENGTHS = {"x": 2, "u": 4, "U": 8}
_TYPES = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}


class Syntax(NamedTuple):
    quotes: tuple[str, ...] = ('"', "'")
    raw_quote: str = ""  # within which a backslash is a character like any other
    bare_key: re.Pattern[str] | None = None
    has_stray_quotes: bool = False  # a quote then ends a string only where the string can end


JSON = Syntax()


def escaped(text: str) -> str:
    """As it stands within a string of JSON."""
    return _SURROGATE.sub(
        lambda found: json.dumps(found[0])[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]
    )


def has_type(value: str, types: Collection[str]) -> bool:
    """Of a value's JSON."""
    if value[0] in _TYPES:
        return _TYPES[value[0]] in types
    return "number" in types or (
        "integer" in types and (value.lstrip("-").isdigit() or float(value).is_integer())
    )


def words_for(branch: Schema) -> list[str]:
    """How JSON and Python spell the values of a boolean or null branch."""
    wanted = json.dumps(branch["const"]) if "const" in branch else None
    return [
        word for word, value in WORDS.items() if has_type(value, [branch["type"]]) and wanted in (None, value)
    ]


def parsed(text: str) -> str | None:
    """The JSON of the one value that a whole text spells."""
    cursor, fragments = Cursor(), list[str]()
    cursor.feed(text.strip(), is_last=True)
    try:
        next(ValueReader(cursor).value(fragments.append), None)
    except Malformed:
        return None
    return "".join(fragments) if cursor.position == len(text.strip()) else None


def read_arguments(
    reply: Transcript, name: str, functions: Mapping[str, Function], syntax: Syntax = JSON, marks: str = "{:}"
) -> Reading[None]:
    """Streams one call. marks are what opens its arguments, what follows a key, and what closes them."""
    yield from reply.cursor.expect(marks[0])
    reply.begin_call(name)
    reader = ValueReader(reply.cursor, syntax)
    yield from reader.members(reply.write_arguments, marks, 0, parameter_types(functions.get(name)))
    reply.finish_call()


def text_until(cursor: Cursor, markers: tuple[str, ...], passed: Write) -> Reading[str]:
    """As Cursor.until. But in a text that begins as JSON does, a marker within a string is only text."""
    passed((yield from cursor.skip_spaces()))
    if not (yield from cursor.peek("{", "[", '"')):
        return (yield from cursor.until(markers, passed))
    while (marker := (yield from cursor.until((*markers, '"'), passed))) == '"':
        passed((yield from cursor.take('"')))
        while (end := (yield from cursor.until(('\\"', "\\\\", '"', "\n"), passed))).startswith("\\"):
            passed((yield from cursor.take(end)))
        passed((yield from cursor.take(end)))
    return marker


class ValueReader:
    """Forgives Python's words and quotes, trailing commas, unknown escapes and raw control characters."""

    def __init__(self, cursor: Cursor, syntax: Syntax = JSON) -> None:
        self._cursor, self._syntax = cursor, syntax

    def value(self, write: Write, depth: int = 0) -> Reading[None]:
        if depth > _DEEPEST:
            raise Malformed
        opener = yield from self._cursor.take_spaced("{", "[", "(", *self._syntax.quotes)
        if opener == "{":
            yield from self.members(write, "{:}", depth)
        elif opener in ("[", "("):
            yield from self._items(write, "]" if opener == "[" else ")", depth)
        elif opener:
            write('"')
            yield from self._string(lambda text: write(escaped(text)), opener)
            write('"')
        elif (word := (yield from self._cursor.run(_WORD))) in WORDS or _NUMBER.fullmatch(word):
            write(WORDS.get(word, word))
        else:
            raise Malformed

    def whole_value(self) -> Reading[str]:
        fragments: list[str] = []
        yield from self.value(fragments.append)
        return "".join(fragments)

    def whole_string(self) -> Reading[str]:
        fragments: list[str] = []
        yield from self._string(fragments.append, (yield from self._cursor.expect(*self._syntax.quotes)))
        return "".join(fragments)

    def members(
        self, write: Write, marks: str, depth: int, types_of: Callable[[str], Collection[str]] | None = None
    ) -> Reading[None]:
        """Of an object whose opener has been passed."""
        cursor, separator = self._cursor, ""
        write("{")
        while not (yield from cursor.take_spaced(marks[2])):
            key = yield from self._key()
            yield from cursor.expect(marks[1])
            write(f'{separator}"{escaped(key)}": ')
            yield from self._typed(write, types_of(key)) if types_of else self.value(write, depth + 1)
            separator = ", "
            if (yield from cursor.expect(",", marks[2])) != ",":
                break
        write("}")

    def _items(self, write: Write, closer: str, depth: int) -> Reading[None]:
        separator = ""
        write("[")
        while not (yield from self._cursor.take_spaced(closer)):
            write(separator)
            yield from self.value(write, depth + 1)
            separator = ", "
            if (yield from self._cursor.expect(",", closer)) != ",":
                break
        write("]")

    def _typed(self, write: Write, types: Collection[str]) -> Reading[None]:
        """Models put quotes around numbers, and leave them off a string of digits."""
        yield from self._cursor.skip_spaces()
        if "string" not in types and (yield from self._cursor.peek(*self._syntax.quotes)):
            value = parsed(text := (yield from self.whole_string()))
            write(value if value and has_type(value, types) else f'"{escaped(text)}"')
        elif "string" in types and (yield from self._cursor.peek(*"-0123456789")):
            value = yield from self.whole_value()
            write(value if "number" in types or "integer" in types else f'"{value}"')
        else:
            yield from self.value(write, 1)

    def _key(self) -> Reading[str]:
        if not self._syntax.bare_key or (yield from self._cursor.peek(*self._syntax.quotes)):
            return (yield from self.whole_string())
        if not (key := (yield from self._cursor.run(self._syntax.bare_key, LONGEST_NAME)).strip()):
            raise Malformed
        return key

    def _string(self, write: Write, quote: str) -> Reading[None]:
        cursor = self._cursor
        ends = (quote,) if quote == self._syntax.raw_quote else (quote, "\\")
        while end := (yield from cursor.until(ends, write)):
            yield from cursor.take(end)
            if end != quote:
                write((yield from self._escape()))
                continue
            if not self._syntax.has_stray_quotes:
                return
            spaces = yield from cursor.skip_spaces()
            if (yield from cursor.next_character()) in ",:)]}":
                return
            write(quote + spaces)
        raise Malformed

    def _escape(self) -> Reading[str]:
        """What follows a backslash."""
        character = yield from self._one_escape()
        if "\ud800" <= character < "\udc00" and (yield from self._cursor.take("\\")):
            pair = character + (yield from self._one_escape())
            return pair.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        return character

    def _one_escape(self) -> Reading[str]:
        letter = yield from self._cursor.take(*_ESCAPES, *_CODE_LENGTHS)
        if letter not in _CODE_LENGTHS:
            return _ESCAPES.get(letter, "\\")
        digits = yield from self._cursor.run(_HEX, _CODE_LENGTHS[letter])
        is_code = len(digits) == _CODE_LENGTHS[letter] and int(digits, 16) <= 0x10FFFF
        return chr(int(digits, 16)) if is_code else f"\\{letter}{digits}"
