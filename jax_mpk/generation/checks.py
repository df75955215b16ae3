"""Checks of a caller's numbers, token ids and options."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any


class OptionError(ValueError):
    def __init__(self, option: str, problem: str) -> None:
        super().__init__(option, problem)
        self.option, self.problem = option, problem.removesuffix(".")

    def __str__(self) -> str:
        return f"{self.option} cannot be used: {self.problem}."


@contextmanager
def naming(option: str) -> Iterator[None]:
    try:
        yield
    except OptionError:
        raise
    except (ValueError, TypeError) as error:
        raise OptionError(option, str(error)) from None
    except RecursionError:
        raise OptionError(option, "it is nested too deeply") from None


def is_number(kind: type, value: object) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def positive(name: str, value: int) -> int:
    if not is_number(Integral, value) or value < 1:
        raise ValueError(f"{name} must be a whole number, 1 or more, not {value!r}.")
    return int(value)


def checked_tokens(tokens: Iterable[Any], vocabulary: int) -> list[int]:
    listed = list(tokens)
    if not set(map(type, listed)) <= {int}:  # a long prompt of plain ints is spared the slow test
        for token in listed:
            if not is_number(Integral, token):
                raise TypeError(f"Token ids must be integers, not {token!r}.")
        listed = list(map(int, listed))
    for token in (min(listed), max(listed)) if listed else ():
        if not 0 <= token < vocabulary:
            raise ValueError(f"Token id {token} is outside the vocabulary, 0 to {vocabulary - 1:,}.")
    return listed
