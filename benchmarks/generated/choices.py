"""The draws behind a step, each of which has a name."""

import random
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")


class Choices:
    """Each draw depends on the seed and its name alone, so that changing one leaves the others."""

    def __init__(self, seed: int, forced: Mapping[str, str], is_tiny: bool) -> None:
        self._seed, self._forced, self._is_tiny = seed, forced, is_tiny
        self.made: dict[str, Any] = {}

    def __call__(self, name: str, *options: T) -> T:
        """One of the options. Repeating one makes it likelier."""
        if name in self._forced:
            by_text = {str(option): option for option in options}
            if self._forced[name] not in by_text:
                raise ValueError(f"{name} must be one of {', '.join(by_text)}, not {self._forced[name]!r}")
            self.made[name] = by_text[self._forced[name]]
        return self.made.setdefault(name, self._drawn(name, options))

    def flag(self, name: str, one_in: int = 2) -> bool:
        return self(name, "yes", *["no"] * (one_in - 1)) == "yes"

    def size(self, name: str, *options: int, tiny: tuple[int, ...] = ()) -> int:
        """Any size may be forced."""
        if name in self._forced:
            if not self._forced[name].isdecimal() or not int(self._forced[name]):
                raise ValueError(f"{name} must be a whole number of 1 or more, not {self._forced[name]!r}")
            self.made[name] = int(self._forced[name])
        return self.made.setdefault(name, self._drawn(name, tiny if self._is_tiny and tiny else options))

    def _drawn(self, name: str, options: tuple[T, ...]) -> T:
        return options[int(random.Random(f"{self._seed} {name}").random() * len(options))]

    def __str__(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self.made.items() if value not in ("no", "none"))
