"""The tools of a request, and what it asks of their calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ..checks import naming
from .calls import FORMATS
from .calls.schemas import Function

HARMONY = "harmony"  # lays out the whole reply, where the other formats only spell calls
CALL_FORMATS: tuple[str, ...] = (*FORMATS, HARMONY)


def checked_call_format(name: str | None) -> str | None:
    if name not in (None, *CALL_FORMATS):
        raise ValueError(f"The tool call format {name!r} is not one of {', '.join(CALL_FORMATS)}.")
    return name


@dataclass(frozen=True)
class Tools:
    """definitions and choice are spelled as `tools` and `tool_choice` of OpenAI's chat API.

    Unless parallel, only the first call is returned. format is found from the checkpoint by default.
    """

    definitions: Sequence[Mapping[str, Any]]
    choice: str | Mapping[str, Any] = "auto"
    parallel: bool = True
    format: str | None = None

    def __post_init__(self) -> None:
        checked_call_format(self.format)
        if not self.functions:
            raise ValueError("tools is empty, so nothing could be called.")
        with naming("tool_choice"):
            if not self.allowed:
                raise ValueError("it allows no tool.")

    @cached_property
    def functions(self) -> dict[str, Function]:
        if isinstance(self.definitions, str) or not isinstance(self.definitions, Sequence):
            raise ValueError(f"tools must be a list, not {type(self.definitions).__name__}.")
        functions: dict[str, Function] = {}
        for at, definition in enumerate(self.definitions):
            function = _function(definition, f"tools[{at}]")
            if functions.setdefault(function.name, function) != function:
                raise ValueError(f"tools[{at}] has the name of an earlier tool, {function.name!r}.")
        return functions

    @cached_property
    def allowed(self) -> list[Function]:
        """Those that the choice lets the model call."""
        names = self._choice.names
        if unknown := [name for name in names or () if name not in self.functions]:
            raise ValueError(f"it names {unknown[0]!r}, which is not among the tools.")
        return [each for each in self.functions.values() if names is None or each.name in names]

    @property
    def is_required(self) -> bool:
        return self._choice.is_required

    @property
    def is_single(self) -> bool:
        """Whether a grammar allows one call at most. A choice by name asks for exactly one."""
        return not self.parallel or self._choice.is_single

    @property
    def binds_calls(self) -> bool:
        """Whether a call needs a grammar, once it is opened."""
        is_narrowed = len(self.allowed) < len(self.functions)
        return self.is_required or is_narrowed or any(each.is_strict for each in self.allowed)

    @property
    def bound(self) -> list[Function]:
        """The allowed ones as a grammar takes them. Unless a call is required, only strict schemas bind."""
        return [
            each if each.is_strict or self.is_required else each._replace(parameters={})
            for each in self.allowed
        ]

    @cached_property
    def _choice(self) -> _Choice:
        match self.choice:
            case "auto" | "required":
                return _Choice(self.choice == "required")
            case {"type": "function"}:
                return _Choice(True, [_function(self.choice, "tool_choice").name], is_single=True)
            case {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]},
            }:
                names = [_function(each, "A tool that tool_choice allows").name for each in tools]
                return _Choice(mode == "required", names)
        raise ValueError(
            'it must be "auto", "required", {"type": "function", "function": {"name": ...}} or '
            '{"type": "allowed_tools", "allowed_tools": {"mode": ..., "tools": [...]}}.'
        )


class _Choice(NamedTuple):
    is_required: bool
    names: list[str] | None = None
    is_single: bool = False


def _function(definition: Any, where: str) -> Function:
    # transformers also takes a function without its wrapper.
    function = definition.get("function", definition) if isinstance(definition, Mapping) else None
    if not isinstance(function, Mapping) or definition.get("type", "function") != "function":
        raise ValueError(f'{where} must be {{"type": "function", "function": {{"name": ...}}}}.')
    name, parameters, strict = (function.get(key) for key in ("name", "parameters", "strict"))
    if not isinstance(name, str) or not name:
        raise ValueError(f"{where} needs a function with a name.")
    if not isinstance(parameters, Mapping | None):
        raise ValueError(f"The parameters of {where} must be a JSON schema of an object.")
    if not isinstance(strict, bool | None):
        raise ValueError(f"strict of {where} must be true or false.")
    return Function(name, parameters or {"additionalProperties": False}, bool(strict))
