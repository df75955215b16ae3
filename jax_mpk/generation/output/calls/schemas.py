"""What a tool's JSON schema says of a value, for the formats that do not spell arguments as JSON.

A schema is taken apart into branches: plain schemas of one type each, with no $ref, anyOf or enum left.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from itertools import combinations
from typing import Any, NamedTuple
from urllib.parse import unquote

Schema = Mapping[str, Any]
Spend = Callable[[int], None]  # hears of each step of the work, and may end it

LONGEST_NAME = 256  # of a function or a parameter, where no quotes end it
TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")

_MOST_STEPS = 20_000  # in taking one schema apart: unions within intersections multiply
_NUMERIC = ("const", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# The keywords that branches keep, with what their values must be.
_KEPT: dict[str, Any] = {
    **dict.fromkeys(_NUMERIC[1:], (int, float)),
    **dict.fromkeys(
        ["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"], int
    ),
    **dict.fromkeys(["items", "additionalProperties"], (Mapping, bool)),
    **dict.fromkeys(["prefixItems", "required"], list),
    **dict.fromkeys(["pattern", "format"], str),
    **dict.fromkeys(["properties", "patternProperties"], Mapping),
}
_SHAPES: dict[str, Any] = (
    _KEPT | dict.fromkeys(["anyOf", "oneOf", "allOf", "enum"], list) | {"$ref": str, "type": (str, list)}
)
_UNFOLLOWED = (
    *("not", "if", "contains", "uniqueItems", "patternProperties", "propertyNames", "dependencies"),
    *("dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef"),
)
_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas")
_SIZED = ("properties", "required", "prefixItems")
_DATA = ("const", "enum", "default", "examples")
_TYPE_OF = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class Function(NamedTuple):
    name: str
    parameters: Schema
    is_strict: bool


class Unfollowable(ValueError):
    def __init__(self, function: Function, reason: str) -> None:
        super().__init__(f"Calls to the tool {function.name!r} cannot be held to its schema: {reason}.")


def arguments_schema(function: Function) -> Schema:
    kind = function.parameters.get("type", "object")
    if kind != "object" and not (isinstance(kind, list) and "object" in kind):
        raise Unfollowable(function, "its parameters are not an object")
    return {**function.parameters, "type": "object"}


def spellable(name: str, characters: re.Pattern[str], function: Function) -> str:
    if not can_spell(name, characters):
        raise Unfollowable(function, f"the model's format of calls cannot spell the name {name!r}")
    return name


def can_spell(name: str, characters: re.Pattern[str]) -> bool:
    return 0 < len(name) <= LONGEST_NAME and name == name.strip() and bool(characters.fullmatch(name))


def parameter_types(function: Function | None, spend: Spend | None = None) -> Callable[[str], frozenset[str]]:
    """The types that a parameter may have, by its name. They are all where the schema does not tell."""
    if function is None:
        return lambda key: frozenset(TYPES)
    schemas = Schemas(function._replace(is_strict=False), spend)
    known: dict[str | None, frozenset[str]] = {}
    try:
        roots = schemas.branches(arguments_schema(function))
    except (Unfollowable, RecursionError):
        roots = []

    def types_of(key: str) -> frozenset[str]:
        slot = key if any(key in root.get("properties", ()) for root in roots) else None
        if slot not in known:
            try:
                values = (each for root in roots for each in schemas.branches(property_of(root, key)))
                known[slot] = frozenset([each["type"] for each in values] or TYPES)
            except (Unfollowable, RecursionError):
                known[slot] = frozenset(TYPES)
        return known[slot]

    return types_of


def property_of(branch: Schema, key: str) -> Any:
    return branch.get("properties", {}).get(key, unlisted_property(branch))


def unlisted_property(branch: Schema) -> Any:
    """Patterns are not followed, so beside them a key might have any value."""
    return "patternProperties" in branch or branch.get("additionalProperties", True)


class Schemas:
    """The schemas within one function's. Unless it is strict, what cannot be followed is passed over."""

    def __init__(self, function: Function, spend: Spend | None = None) -> None:
        self.function, self._spend, self._steps = function, spend, 0

    def refuse(self, reason: str) -> None:
        if self.function.is_strict:
            raise Unfollowable(self.function, reason)

    def branches(self, schema: Any) -> list[Schema]:
        self._steps = 0
        return self._branches(schema, ())

    def standalone(self, schema: Any) -> Schema:
        """A copy that carries the schemas that it refers to."""
        names: dict[str, str] = {}
        definitions: dict[str, Any] = {}

        def copied(value: Any) -> Any:
            if not isinstance(value, Mapping):
                return list(map(copied, value)) if isinstance(value, list) else value
            copy: dict[str, Any] = {}
            for key, each in value.items():
                if key == "$ref" and isinstance(each, str):
                    if each not in names:
                        name = names[each] = str(len(names))
                        definitions[name] = copied(self._resolved(each))
                    copy[key] = f"#/$defs/{names[each]}"
                elif key in _NAMED_SCHEMAS and isinstance(each, Mapping):
                    copy[key] = {name: copied(one) for name, one in each.items()}
                elif key not in ("$defs", "definitions", "$id", "$schema"):
                    copy[key] = each if key in _DATA else copied(each)
            return copy

        whole = copied(schema) if isinstance(schema, Mapping) else {}
        return whole | {"$defs": definitions} if definitions else whole

    def _branches(self, schema: Any, within: tuple[str, ...]) -> list[Schema]:
        self._count_steps()
        if schema is False:
            return []
        schema = self._checked(schema)
        kinds = schema.get("type", TYPES)
        kept = {key: value for key, value in schema.items() if key in _KEPT}
        found: list[Schema] = [
            kept | {"type": kind} for kind in TYPES if kind in ([kinds] if isinstance(kinds, str) else kinds)
        ]
        if "enum" in schema:
            found = self._both(found, map(_constant, schema["enum"]))
        if "const" in schema:
            found = self._both(found, [_constant(schema["const"])])
        if reference := schema.get("$ref"):
            if reference in within:
                raise Unfollowable(self.function, f"{reference} is defined as itself")
            found = self._both(found, self._branches(self._resolved(reference), (*within, reference)))
        for each in schema.get("allOf", ()):
            found = self._both(found, self._branches(each, within))
        for union in ("anyOf", "oneOf"):
            if union in schema:
                options = [self._both(found, self._branches(each, within)) for each in schema[union]]
                if union == "oneOf" and self.function.is_strict:
                    self._require_disjoint(options)
                found = [branch for option in options for branch in option]
        return found

    def _checked(self, schema: Any) -> Schema:
        if not isinstance(schema, Mapping):
            if schema is not True:
                self.refuse(f"{schema!r} is not a schema")
            return {}
        wrong = [key for key in _SHAPES if key in schema and not isinstance(schema[key], _SHAPES[key])]
        if "required" in schema and not wrong and not all(isinstance(key, str) for key in schema["required"]):
            wrong.append("required")
        for key in wrong:
            self.refuse(f"{key} cannot be {schema[key]!r}")
        for key in _UNFOLLOWED:
            if key in schema and not (key == "uniqueItems" and not schema[key]):
                self.refuse(f"{key} is not supported")
        return {key: value for key, value in schema.items() if key not in wrong}

    def _resolved(self, reference: str) -> Any:
        start, *steps = reference.split("/")
        target: Any = self.function.parameters
        try:
            for step in steps:
                key = unquote(step).replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            start = ""
        if start != "#":
            raise Unfollowable(self.function, f"the $ref {reference!r} does not point into it")
        return target

    def _both(self, firsts: list[Schema], seconds: Iterable[Schema]) -> list[Schema]:
        merged = (self._merged(first, second) for second in seconds for first in firsts)
        found = list(filter(None, merged))
        # An integer is a number too, so it comes up twice.
        integers = {
            repr([each.get(key) for key in _NUMERIC]): each for each in found if each["type"] == "integer"
        }
        return [*(each for each in found if each["type"] != "integer"), *integers.values()]

    def _merged(self, first: Schema, second: Schema) -> Schema | None:
        self._count_steps()
        if _differ(first, second):
            return None
        self._count_steps(sum(len(each.get(key, ())) for each in (first, second) for key in _SIZED))
        merged = {**first, **second}
        if first["type"] != second["type"]:
            merged["type"] = "integer"
        for key in (first.keys() & second.keys()) - {"type", "properties", "additionalProperties", "items"}:
            if key == "required":
                merged[key] = [*first[key], *second[key]]
            elif key.startswith(("min", "max", "exclusive")):
                merged[key] = (max if "min" in key.lower() else min)(first[key], second[key])
            elif first[key] != second[key]:
                self.refuse(f"one value has two different {key}")
        if "properties" in merged:
            keys = {**first.get("properties", {}), **merged["properties"]}
            merged["properties"] = {
                key: _all_of(property_of(first, key), property_of(second, key)) for key in keys
            }
        for key in ("additionalProperties", "items"):
            if key in merged:
                merged[key] = _all_of(first.get(key, True), second.get(key, True))
        if "prefixItems" in merged:
            others = [each.get("items", True) for each in (first, second) if "prefixItems" not in each]
            merged["prefixItems"] = [_all_of(item, *others) for item in merged["prefixItems"]]
        return merged

    def _require_disjoint(self, options: list[list[Schema]]) -> None:
        """A grammar can say "any of". That is "one of" if types, constants or a discriminator differ."""
        for firsts, seconds in combinations(options, 2):
            if not all(self._exclude(first, second) for first in firsts for second in seconds):
                self.refuse("the options of a oneOf may overlap, so use anyOf")

    def _exclude(self, first: Schema, second: Schema) -> bool:
        self._count_steps()
        return _differ(first, second) or (
            first["type"] == "object"
            and any(
                all(
                    _differ(one, other)
                    for one in self._branches(property_of(first, key), ())
                    for other in self._branches(property_of(second, key), ())
                )
                for key in [*first.get("required", ()), *second.get("required", ())]
            )
        )

    def _count_steps(self, count: int = 1) -> None:
        self._steps += count
        if self._spend:
            self._spend(count)
        if self._steps > _MOST_STEPS:
            raise Unfollowable(self.function, "it has too many alternatives")


def _differ(first: Schema, second: Schema) -> bool:
    """Whether two branches plainly have no value in common."""
    if first["type"] != second["type"] and {first["type"], second["type"]} != {"number", "integer"}:
        return True
    if "const" in first and "const" in second:
        return bool(first["const"] != second["const"])
    return any(
        one["type"] == "integer" and other.get("const", 0) % 1
        for one, other in [(first, second), (second, first)]
    )


def _all_of(*schemas: Any) -> Any:
    binding = [each for each in schemas if each is not True]
    if any(each is False for each in binding):
        return False
    return {"allOf": binding} if len(binding) > 1 else binding[0] if binding else True


def _constant(value: Any) -> Schema:
    if isinstance(value, Mapping):
        properties = {key: {"const": each} for key, each in value.items()}
        return {
            "type": "object",
            "properties": properties,
            "required": [*value],
            "additionalProperties": False,
        }
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return {"type": "array", "prefixItems": items, "minItems": len(value), "items": False}
    return {"type": _TYPE_OF.get(type(value), "null"), "const": value}
