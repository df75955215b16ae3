"""Typed access to the values of a checkpoint's JSON files."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from .errors import CheckpointError


def _is_whole(value: object) -> bool:
    # JavaScript tools and people write 4096.0 for 4096.
    return type(value) is int or (type(value) is float and value.is_integer())


class Settings:
    """A JSON object whose getters name the file and the key when a value is missing or wrong.

    A null counts as missing.
    """

    def __init__(self, values: Mapping[str, Any], source: str = "config.json") -> None:
        self.values = values
        self.source = source

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def over(self, **defaults: Any) -> Settings:
        """These settings, with defaults for the keys that they leave out. An explicit null stays."""
        return Settings({**defaults, **self.values}, self.source)

    def refuse(self, key: str, expected: str) -> NoReturn:
        if key not in self:
            raise CheckpointError(f"{self.source} lacks {key}, which must be {expected}.")
        found = json.dumps(self.values[key], ensure_ascii=False)[:80]
        raise CheckpointError(f"{self.source} gives {key} as {found}, but it must be {expected}.")

    def _get(self, key: str, default: object) -> Any:
        return self.values[key] if key in self else default

    def integer(self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self._get(key, default)
        if not _is_whole(value) or not least <= value <= most:
            self.refuse(key, f"a whole number from {least} to {most:,}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.refuse(key, "a positive number")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if key in self else None

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            self.refuse(key, "true or false")
        return value

    def choice(self, key: str, options: Collection[str], default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str) or value not in options:
            self.refuse(key, "one of " + ", ".join(options))
        return value

    def section(self, key: str) -> Settings:
        value = self._get(key, {})
        if not isinstance(value, dict):
            self.refuse(key, "a JSON object")
        return Settings(value, f"{key} in {self.source}")

    def integers(self, key: str, expected: str = "a list of whole numbers") -> tuple[int, ...]:
        value = self._get(key, [])
        listed = value if isinstance(value, list) else [value]
        if not all(_is_whole(each) for each in listed):
            self.refuse(key, expected)
        return tuple(int(each) for each in listed)

    def token_ids(self, key: str) -> tuple[int, ...]:
        return self.integers(key, "a token id or a list of them")
