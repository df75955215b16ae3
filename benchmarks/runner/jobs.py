"""What the runner is given."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

Line = dict[str, Any]  # what was found of one step, for JSON. It has a "failure" if it is incomplete


@dataclasses.dataclass(frozen=True)
class Case:
    step: Callable[..., Any]
    args: Sequence[Any]  # whose arrays are NumPy's, or `Random` to be drawn on the device
    donate_argnums: int | Sequence[int] = ()
    steps: int = 16  # in each loop
    least_allowed: float = 0  # an error that passes, where a rounding may change a token's experts
    facts: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # for its line
    tuning: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # changes to the card's
    # For arrays that `Random` cannot describe, such as quantised weights. `args` may then be abstract.
    draw: Callable[[], Sequence[Any]] | None = None
    bytes_needed: int | None = None


class Job(NamedTuple):
    name: str
    make: Callable[
        [], Case
    ]  # pickled and called in another process, as a module's function or a partial can be


@dataclasses.dataclass(frozen=True)
class Settings:
    processes: int = 1
    seconds: float = math.inf  # for the whole run
    step_seconds: float = 120  # for each of planning, compiling, timing and checking one step
    cache: Path | None = None  # for kernels and XLA's programs and tuning, between runs
    plan_for: str | None = None  # a card's name: plan for it, and run nothing
