"""A card whose tuning is changed, to try another figure or to force a path."""

import dataclasses
import functools
from typing import Any

from jax_mpk.compiler.target import Target, Tuning


@dataclasses.dataclass(frozen=True)
class _Retuned(Target):
    changes: tuple[tuple[str, Any], ...] = ()

    @functools.cached_property
    def tuning(self) -> Tuning:
        return dataclasses.replace(super().tuning, **dict(self.changes))


def retuned(target: Target, **changes: Any) -> Target:
    fields = dataclasses.asdict(target)
    return _Retuned(**fields | {"changes": (*fields.get("changes", ()), *changes.items())})
