"""The terminal for a string that is written as it is, with no escapes, from its schema."""

from __future__ import annotations

import re

from llguidance import regex_to_lark

from ..lark import ANY_TEXT, either, literal, without
from .schemas import Schema, Schemas

_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"  # of any year
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = f"([1-9][0-9]{{3}}-({_DAY})|([1-9][0-9]{_FOURTH}|([2468][048]|[13579][26])00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_SPAN = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_OCTET, _GROUP = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])", "[0-9a-fA-F]{1,4}"
_GROUPS = f"({_GROUP}(:{_GROUP}){{0,%d}})?"
_PATH = "([a-zA-Z0-9._~:/?@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*"
# Each matches only valid strings, though not every valid one.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P([0-9]+W|{_SPAN}|([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_SPAN})?)",
    "email": rf"[a-zA-Z0-9_%+'-]+(\.[a-zA-Z0-9_%+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"{_GROUP}(:{_GROUP}){{7}}|{_GROUPS % 2}::{_GROUPS % 3}|{_GROUPS % 4}::{_GROUPS % 1}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_PATH}(#{_PATH})?",
}
_ATOM = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\\\]])*\]|.", re.DOTALL)  # an escape, a class or a character


def is_free_string(branch: Schema) -> bool:
    return not branch.keys() & {"const", "pattern", "format", "minLength", "maxLength"}


def raw_string(schemas: Schemas, branch: Schema, ends: tuple[str, ...]) -> str:
    """ends are the markers that would end the string, and that it therefore cannot hold."""
    if "const" in branch:
        if any(end in branch["const"] for end in ends):
            schemas.refuse(f"the model's format of calls cannot spell the string {branch['const']!r}")
        conditions = [literal(branch["const"])]
    else:
        conditions = [without(ends)]
    if "minLength" in branch or "maxLength" in branch:
        conditions.append(f"/(?s:.{{{branch.get('minLength', 0):d},{branch.get('maxLength', '')}}})/")
    if branch.get("format") in _FORMATS:
        conditions.append(f"/{regex_to_lark(_FORMATS[branch['format']], '')}/")
    elif "format" in branch:
        schemas.refuse(f"the format {branch['format']!r} is not supported")
    if searched := _searched(branch.get("pattern", "")):
        conditions += [searched] if "pattern" in branch else []
    else:
        schemas.refuse(
            f"the pattern {branch['pattern']!r} is malformed, looks around, or has an inner anchor"
        )
    return f"({' & '.join(conditions)})"


def _searched(pattern: str) -> str | None:
    """A schema's pattern may match anywhere in a string, where a terminal's must match all of it."""
    options: list[list[str]] = [[]]
    depth = 0
    for atom in _ATOM.findall(pattern):
        depth += (atom == "(") - (atom == ")")
        if depth < 0 or atom in ("\\", "[", r"\b", r"\B", r"\A", r"\z", r"\Z"):
            return None
        if atom == "|" and not depth:
            options.append([])
        else:
            options[-1].append(atom)
    terminals = []
    for atoms in options:
        starts, ends = atoms[:1] == ["^"], atoms[-1:] == ["$"]
        inner = atoms[starts : len(atoms) - ends]
        if depth or "^" in inner or "$" in inner or re.search(r"(?<!\\)\(\?<?[=!]", "".join(inner)):
            return None
        middle = f"/(?:{regex_to_lark(''.join(inner), 'dw')})/"
        terminals.append(" ".join([*[ANY_TEXT] * (not starts), middle, *[ANY_TEXT] * (not ends)]))
    return either(terminals)
