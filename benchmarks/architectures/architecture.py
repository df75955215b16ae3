"""What every architecture offers: its arrays, described before they are drawn, and its step."""

import abc
import dataclasses
import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.decoder.draws import Arrays, Draw

SPARE_SLOTS = 128


@dataclasses.dataclass(frozen=True)
class Random:
    """An array yet to be drawn."""

    shape: tuple[int, ...]
    mean: float = 0
    spread: float = 1
    traffic: float = 1  # the share of its bytes that a step must move
    dtype: Any = jnp.bfloat16


def matrix(*shape: int, inputs: int | None = None, traffic: float = 1) -> Random:
    """Keeps the size of what it multiplies. Its inputs lie along the first axis, unless they are counted."""
    return Random(shape, spread=(inputs or shape[0]) ** -0.5, traffic=traffic)


def gain(*shape: int, mean: float = 1) -> Random:
    return Random(shape, mean, 0.1)


def bias(*shape: int) -> Random:
    return Random(shape, 0, 0.1)


def lookup_table(*shape: int) -> Random:
    return Random(shape, traffic=0)


def stacked_layers(layer: Any, layers: int) -> Any:
    """Gives each array a first axis, for a scan."""
    return jax.tree.map(lambda leaf: dataclasses.replace(leaf, shape=(layers, *leaf.shape)), layer)


def drawn(tree: Any, draw: Draw) -> Any:
    def fill(leaf: Any) -> Any:
        return draw(leaf.shape, leaf.dtype, leaf.mean, leaf.spread) if isinstance(leaf, Random) else leaf

    return jax.device_put(jax.tree.map(fill, tree))


def abstract(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def needed_bytes(tree: Any) -> int:
    """What no way of running a step on these arrays can avoid moving."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Random)]
    return round(sum(math.prod(a.shape) * jnp.dtype(a.dtype).itemsize * a.traffic for a in arrays))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture(abc.ABC):
    layers: int
    width: int
    vocabulary: int
    batch: int = 1
    position: int = 128  # the tokens that each row has already seen
    spare_slots: int = SPARE_SLOTS

    TINY: ClassVar[dict[str, int]]

    @abc.abstractmethod
    def weights(self) -> Arrays: ...

    @abc.abstractmethod
    def state(self) -> Any:
        """Its floats are `Random`, and its counters NumPy's integers."""

    @abc.abstractmethod
    def step(self, weights: Arrays, state: Any, tokens: Array) -> tuple[Array, Any]:
        """Takes `[batch, 1]` tokens, and gives `[batch, 1, vocabulary]` logits and the next state."""

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def tiny(self) -> Self:
        """Sizes for a test. Those that are zero stay so, since they switch a part off."""
        sizes = {"width": 80, "vocabulary": 301, "position": 13, "spare_slots": 35} | self.TINY
        return self.replace(**{name: size for name, size in sizes.items() if getattr(self, name)})

    @property
    def capacity(self) -> int:
        return self.position + self.spare_slots

    def cache(self, *shape: int, slots: int | None = None) -> Random:
        """Of which a step needs the slots that are filled."""
        return Random(shape, traffic=min(1, (self.position + 1) / (slots or self.capacity)))

    def abstract_arguments(self) -> Any:
        return abstract((self.weights(), self.state(), np.zeros((self.batch, 1), np.int32)))

    def needed_bytes(self) -> int:
        return needed_bytes((self.weights(), self.state()))
