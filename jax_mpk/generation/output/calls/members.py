"""The rules for an object's members, in a format that spells them in its own way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..lark import NOTHING, Lark, either
from .schemas import Schema, Schemas, Unfollowable, arguments_schema, property_of, unlisted_property

# The rule for one member, from its key and its schema. The key is None where the model may choose it.
Member = Callable[[str | None, Any], str]


def arguments_rule(
    lark: Lark, schemas: Schemas, member: Member, separator: str, is_sorted: bool = False
) -> str:
    branches = schemas.branches(arguments_schema(schemas.function))
    return any_of(
        schemas, [members_rule(lark, schemas, each, member, separator, is_sorted) for each in branches]
    )


def any_of(schemas: Schemas, options: list[str]) -> str:
    if not options:
        raise Unfollowable(schemas.function, "no value fits a part of it")
    return either(options)


def members_rule(
    lark: Lark, schemas: Schemas, branch: Schema, member: Member, separator: str, is_sorted: bool
) -> str:
    """The listed properties in their order. Only an object that lists none may have others."""
    required = set(branch.get("required", ()))
    listed = dict.fromkeys([*branch.get("properties", ()), *branch.get("required", ())])
    keys = [key for key in listed if property_of(branch, key) is not False]
    if required - {*keys}:
        raise Unfollowable(schemas.function, f"{min(required - {*keys})!r} is both required and forbidden")
    others = False if listed else unlisted_property(branch)
    most = len(keys) if others is False else float("inf")
    if branch.get("minProperties", 0) > len(required) or branch.get("maxProperties", most) < most:
        schemas.refuse("minProperties and maxProperties are not supported")
    if others is not False:
        one = member(None, others)
        return f"({one} ({separator} {one})*)?"
    # From the last key back: `first` is what may come if nothing has yet, and `rest` if something has.
    first = rest = NOTHING
    for key in reversed(sorted(keys, key=str.lower) if is_sorted else keys):
        one = lark.rule(member(key, property_of(branch, key)))
        first = lark.rule(f"{one} {rest}" + ("" if key in required else f" | {first}"))
        rest = lark.rule(f"({separator} {one}){'' if key in required else '?'} {rest}")
    return first
