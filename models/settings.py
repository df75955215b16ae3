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


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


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

    def changed(self, **values: Any) -> Settings:
        return Settings({**self.values, **values}, self.source)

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
        if not _is_positive(value):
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

    def text_model(self) -> Settings:
        """The text model's settings, where these describe one that also takes images or sound."""
        if "text_config" not in self:
            return self
        text = self.section("text_config")
        if "tie_word_embeddings" in self:  # the head belongs to the whole model
            return text.changed(tie_word_embeddings=self.flag("tie_word_embeddings"))
        return text

    def numbers(self, key: str, count: int) -> tuple[float, ...]:
        value = self._get(key, None)
        if not isinstance(value, list) or len(value) != count or not all(map(_is_positive, value)):
            self.refuse(key, f"a list of {count} positive numbers")
        return tuple(map(float, value))

    def integers(self, key: str, expected: str = "a list of whole numbers") -> tuple[int, ...]:
        value = self._get(key, [])
        listed = value if isinstance(value, list) else [value]
        if not all(_is_whole(each) for each in listed):
            self.refuse(key, expected)
        return tuple(int(each) for each in listed)

    def token_ids(self, key: str) -> tuple[int, ...]:
        return self.integers(key, "a token id or a list of them")
