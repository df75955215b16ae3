"""Typed access to the values of a checkpoint's JSON files."""

from __future__ import annotations

import copy
import json
import sys
from collections.abc import Collection, Mapping
from typing import Any, NoReturn, Self

from .errors import CheckpointError

MOST = 2**31 - 1


def _is_whole(value: object) -> bool:
    # JavaScript tools and people write 4096.0 for 4096.
    return type(value) is int or (type(value) is float and value.is_integer())


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value <= sys.float_info.max


def is_unlimited(value: Any) -> bool:
    """Plain JSON has no infinity, so writers put 1e308, their largest integer, or a string."""
    return value in ("inf", "Infinity") or (type(value) in (int, float) and value >= MOST)


class Settings:
    """A JSON object whose getters name the file and the key when a value is missing or wrong.

    A null counts as missing.
    """

    def __init__(self, values: Mapping[str, Any], source: str = "config.json") -> None:
        self.values = values
        self.source = source
        self._assumed: frozenset[str] = frozenset()

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def gives(self, key: str) -> bool:
        """Whether the file has a value for it, as against a default."""
        return key in self and key not in self._assumed

    def over(self, **defaults: Any) -> Self:
        """These settings, with defaults for the keys that they leave out. An explicit null stays."""
        missing = {key: value for key, value in defaults.items() if key not in self.values}
        settings = self.changed(**missing)
        settings._assumed = self._assumed.union(missing)
        return settings

    def changed(self, **values: Any) -> Self:
        settings = copy.copy(self)
        settings.values = {**self.values, **values}
        return settings

    def renamed(self, **aliases: str) -> Self:
        """For keys that have an alias, which wins if both are given."""
        return self.changed(**{key: self.values[alias] for key, alias in aliases.items() if alias in self})

    def refuse(self, key: str, expected: str) -> NoReturn:
        if key not in self:
            null = " (it is null)" if key in self.values else ""
            raise CheckpointError(f"{self.source} lacks {key}{null}, which must be {expected}.")
        found = json.dumps(self.values[key], ensure_ascii=False)[:80]
        raise CheckpointError(f"{self.source} gives {key} as {found}, but it must be {expected}.")

    def _get(self, key: str, default: object) -> Any:
        return self.values[key] if key in self else default

    def integer(self, key: str, default: int | None = None, *, least: int = 1, most: int = MOST) -> int:
        value = self._get(key, default)
        if not _is_whole(value) or not least <= value <= most:
            self.refuse(key, f"a whole number from {least} to {most:,}")
        return int(value)

    def length(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        """A limit on a count, such as that of tokens. MOST stands for none."""
        return MOST if is_unlimited(self.values.get(key)) else self.integer(key, default, least=least)

    def cap(self, key: str) -> float | None:
        """A limit on values, if there is one."""
        return None if is_unlimited(self.values.get(key)) else self.optional_number(key)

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

    def section(self, key: str) -> Self:
        value = self._get(key, {})
        if not isinstance(value, dict):
            self.refuse(key, "a JSON object")
        return type(self)(value, f"{key} in {self.source}")

    def text_model(self) -> Self:
        """The text model's settings, where these describe one that also takes images or sound."""
        text, model_type = self.section("text_config"), str(self.values.get("model_type"))
        is_text = model_type.endswith("_text") or model_type == text.values.get("model_type")
        if "text_config" not in self or (is_text and "hidden_size" in self):
            return self
        if "tie_word_embeddings" in self.values:  # the head belongs to the whole model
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
