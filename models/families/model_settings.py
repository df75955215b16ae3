"""The model's own part of config.json, in which a null means what it does to transformers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

from ..settings import Settings

# A null here asks for a value that follows from others. Any other number or name may not be null.
_DERIVED = (
    "head_dim",
    "n_inner",
    "num_global_key_value_heads",
    "num_key_value_heads",
    "partial_rotary_factor",
)
_SPECIAL_FLOATS = ("Infinity", "-Infinity", "NaN")


class ModelSettings(Settings):
    """Its getters refuse a null, wherever taking it for a missing key could give another model."""

    def __init__(self, values: Mapping[str, Any], source: str = "config.json") -> None:
        super().__init__({key: _decoded(value) for key, value in values.items()}, source)

    def over(self, **defaults: Any) -> Self:
        for key, default in defaults.items():
            if default is True:  # a null would pass for false
                self.flag(key, default)
        return super().over(**defaults)

    def flag(self, key: str, default: bool = False) -> bool:
        """To transformers a null is false, or an error."""
        return (key in self or default) and super().flag(key, default)

    def _get(self, key: str, default: object) -> Any:
        if key in _DERIVED or isinstance(default, list | dict):
            return super()._get(key, default)
        return self.values.get(key, default)


def _decoded(value: Any) -> Any:
    """transformers 5 saves infinity as {"__float__": "Infinity"}."""
    if isinstance(value, list):
        return [_decoded(each) if isinstance(each, dict) else each for each in value]
    if isinstance(value, dict) and len(value) == 1 and value.get("__float__") in _SPECIAL_FLOATS:
        return float(value["__float__"])
    return value
