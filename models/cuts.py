"""What a family declares of tensor parallelism: how each parameter is divided into shards.

A sharded parameter holds the devices' shards side by side, so that `shard_map` hands each its own.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

_ALIGNED_ROWS = 16  # a tensor core's block, and that of lossless packing
_QUANTISED_GROUP = 32  # the fewest quantised inputs that the kernel decodes at full speed

Side = Literal["outputs", "inputs", "gathered"]


class Part(NamedTuple):
    """A run of alike things along a matrix's side, of which each device takes as many."""

    name: str  # in the plural, for errors
    number: int
    size: int = 1  # of each, in rows or columns
    may_repeat: bool = False  # where there are fewer than devices, several devices hold the same one
    may_pad: bool = False  # more of them, with weights of zero, would change no result

    @property
    def length(self) -> int:
        return self.number * self.size


@dataclass(frozen=True)
class ShardSpec:
    """How one side of a matrix is sharded. `make.cut` gives one.

    With "outputs", each device keeps its own results. With "inputs", their results are summed. With
    "gathered", each device gets all the outputs, so their number need not divide: the last shard is padded.
    """

    side: Side
    parts: tuple[Part, ...]
    devices: int
    is_quantised: bool = False  # as some of the model's matrices are, so shards are padded to whole groups

    def __post_init__(self) -> None:
        for name, number, _, may_repeat, _ in () if self.side == "gathered" else self.parts:
            if number % self.devices and not (may_repeat and self.devices % number == 0):
                cure = f"a divisor{' or a multiple' if may_repeat else ''} of {number:,}"
                raise ValueError(
                    f"The model's {number:,} {name} cannot be split among {self.devices} devices: "
                    f"the number of devices must be {cure}."
                )

    @property
    def whole(self) -> int:
        return sum(part.length for part in self.parts)

    @property
    def length(self) -> int:
        """Of one device's shard."""
        return sum(self._lengths)

    @property
    def _lengths(self) -> list[int]:
        return [self._taken(part) * part.size for part in self.parts]

    def _taken(self, part: Part) -> int:
        """How many of a part each device holds."""
        if self.side == "gathered":
            multiple = _ALIGNED_ROWS
        else:
            is_padded = self.is_quantised and part.may_pad and part.number % _QUANTISED_GROUP == 0
            multiple = _QUANTISED_GROUP if is_padded else 1
        return -(-part.number // (self.devices * multiple)) * multiple

    def places(self, rank: int) -> np.ndarray:
        """Where in the whole a device's rows or columns lie. Padding has negative places."""
        runs, start = [], 0
        for part, length in zip(self.parts, self._lengths, strict=True):
            first = rank * part.number // self.devices * part.size if part.may_repeat else rank * length
            own = first + np.arange(length)
            runs.append(np.where(own < part.length, start + own, -1))
            start += part.length
        return np.concatenate(runs)

    def undivided(self, block: int) -> int:
        """The largest equal pieces of a block, such as a scale's group, that no shard's edge goes through."""
        return math.gcd(block, *self._lengths, *(part.length for part in self.parts[:-1]))


@dataclass(frozen=True)
class ArraySharding:
    """How one array follows a `ShardSpec`."""

    spec: ShardSpec
    axis: int  # counted from the end
    block: int = 1  # the rows or columns that one entry stands for

    def shard(self, whole: np.ndarray, rank: int) -> np.ndarray:
        entries = self.spec.places(rank)[:: self.spec.undivided(self.block)] // self.block
        along = whole.swapaxes(0, self.axis)
        if entries[0] >= 0 and (np.diff(entries) == 1).all():  # which needs no copy
            return along[entries[0] : entries[-1] + 1].swapaxes(0, self.axis)
        shard = whole.take(entries, self.axis)
        shard.swapaxes(0, self.axis)[entries < 0] = 0
        return shard

    def shard_shape(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        return with_length(whole, self.axis, self.spec.length // self.spec.undivided(self.block))

    def side_by_side(self, shard: Any) -> jax.ShapeDtypeStruct:
        length = shard.shape[self.axis] * self.spec.devices
        return jax.ShapeDtypeStruct(with_length(shard.shape, self.axis, length), shard.dtype)


def with_length(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    return tuple(length if at == axis % len(shape) else own for at, own in enumerate(shape))


def sharding_of(parameter: Any) -> ArraySharding | None:
    sharding = parameter.get_metadata().get("shards") if isinstance(parameter, nnx.Variable) else None
    return sharding if isinstance(sharding, ArraySharding) else None


def split_parameter(whole: nnx.Param, spec: ShardSpec | None, axis: int = -1, block: int = 1) -> nnx.Param:
    """An empty parameter of the same kind, for the shards of this one. Without a spec, the very same."""
    if spec is None:
        return whole
    sharding, value = ArraySharding(spec, axis, block), whole.get_value()
    held = sharding.side_by_side(jax.ShapeDtypeStruct(sharding.shard_shape(value.shape), value.dtype))
    empty: Any = held if isinstance(value, jax.ShapeDtypeStruct) else jnp.zeros_like(held)
    return type(whole)(empty, **{**whole.get_metadata(), "shards": sharding})


def shards_inputs(spec: ShardSpec | None) -> bool:
    return spec is not None and spec.side == "inputs"
