"""A decode step to measure: a model's dimensions, a batch, a position and a way of sampling."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from jax_mpk.generation.sampling import Sampling
from jax_mpk.generation.step import Step, abstract_arguments, require_batch, step_function
from jax_mpk.models import Decoder, random_cache, with_random_weights
from jax_mpk.models.memory import shortage, size_in_bytes

SPARE_SLOTS = 128


@dataclass(frozen=True)
class Workload:
    name: str
    model: Decoder  # its weights are not used, so it may be abstract
    batch: int = 1
    position: int = 128
    capacity: int | None = None  # by default, SPARE_SLOTS beyond the position
    sampling: Sampling = field(default_factory=Sampling)
    steps: int = 1

    def __post_init__(self) -> None:
        require_batch(self.batch)
        end, context = self.position + self.steps, self.model.config.context
        if self.position < 0:
            raise ValueError(f"The position must be 0 or more, not {self.position}.")
        reach = f"Position {self.position:,}" + (f" plus {self.steps} steps" if self.steps > 1 else "")
        if end > context:
            raise ValueError(f"{reach} is beyond the context of {self.name}, {context:,} tokens.")
        if not end <= self.slots < 2**31:
            raise ValueError(f"{reach} needs a capacity from {end:,} to 2**31 - 1, not {self.slots:,}.")

    @property
    def slots(self) -> int:
        return self.position + SPARE_SLOTS if self.capacity is None else self.capacity

    def step(self) -> Step:
        """The step that generate would run."""
        return step_function(jax.tree.structure(self.model))

    def abstract_arguments(self) -> tuple[Any, ...]:
        return abstract_arguments(self.model, self.batch, self.slots, self.sampling.controls())

    def require_room(self) -> None:
        if problem := shortage(size_in_bytes(self.abstract_arguments())):
            raise MemoryError(
                f"{self.name} with its cache {problem}: choose a smaller shape, batch or capacity."
            )

    def random_arguments(self) -> tuple[Any, ...]:
        """The step's arguments, drawn on the device. The same on every call, given a sampling seed."""
        self.require_room()
        return (
            jax.tree.leaves(with_random_weights(self.model)),
            random_cache(self.model, self.batch, self.slots),
            jnp.arange(self.batch, dtype=jnp.int32) % self.model.config.vocabulary,
            jnp.full(self.batch, self.position, jnp.int32),
            jax.device_put(self.sampling.controls()),
        )
