"""How tensor parallelism cuts a parameter among devices, and the collectives that undo each cut.

A split parameter holds the devices' shares side by side, so that `shard_map` hands each its own.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

AXIS = "model"  # of the mesh
_ALIGNED_ROWS = 16  # a tensor core's block, and that of lossless packing


class Part(NamedTuple):
    """A run of alike things along a matrix's side, of which each device takes as many."""

    name: str  # in the plural, for errors
    number: int
    size: int = 1  # of each, in rows or columns
    may_repeat: bool = False  # where there are fewer than devices, several devices hold the same one

    @property
    def length(self) -> int:
        return self.number * self.size


@dataclass(frozen=True)
class Cut:
    """Of one side of a matrix.

    With "outputs", each device keeps its own results. With "inputs", their results are summed. With
    "gathered", each device gets all the outputs, so their number need not divide: the last share is padded.
    """

    side: Literal["outputs", "inputs", "gathered"]
    parts: tuple[Part, ...]
    devices: int

    def __post_init__(self) -> None:
        for name, number, _, may_repeat in () if self.side == "gathered" else self.parts:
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
        """Of one device's share."""
        return sum(self._lengths)

    @property
    def _lengths(self) -> list[int]:
        if self.side == "gathered":
            return [-(-self.whole // (self.devices * _ALIGNED_ROWS)) * _ALIGNED_ROWS]
        return [max(part.number // self.devices, 1) * part.size for part in self.parts]

    def places(self, rank: int) -> np.ndarray:
        """Where in the whole a device's rows or columns lie. Padding repeats the last."""
        if self.side == "gathered":
            return np.minimum(rank * self.length + np.arange(self.length), self.whole - 1)
        runs, start = [], 0
        for part, length in zip(self.parts, self._lengths, strict=True):
            runs.append(start + rank * part.number // self.devices * part.size + np.arange(length))
            start += part.length
        return np.concatenate(runs)

    def uncut(self, block: int) -> int:
        """The largest equal pieces of a block, such as a scale's group, that no share's edge goes through."""
        return math.gcd(block, *self._lengths)


@dataclass(frozen=True)
class Split:
    """How one array follows a cut."""

    cut: Cut
    axis: int  # counted from the end
    block: int = 1  # the rows or columns that one entry stands for

    def entries(self, rank: int) -> np.ndarray:
        return self.cut.places(rank)[:: self.cut.uncut(self.block)] // self.block

    def share(self, whole: np.ndarray, rank: int) -> np.ndarray:
        entries = self.entries(rank)
        if (np.diff(entries) != 1).any():
            return whole.take(entries, self.axis)
        return whole.swapaxes(0, self.axis)[entries[0] : entries[-1] + 1].swapaxes(0, self.axis)

    def share_shape(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        return with_length(whole, self.axis, self.cut.length // self.cut.uncut(self.block))

    def side_by_side(self, share: Any) -> jax.ShapeDtypeStruct:
        length = share.shape[self.axis] * self.cut.devices
        return jax.ShapeDtypeStruct(with_length(share.shape, self.axis, length), share.dtype)


def with_length(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    return tuple(length if at == axis % len(shape) else own for at, own in enumerate(shape))


def split_of(parameter: Any) -> Split | None:
    split = parameter.get_metadata().get("split") if isinstance(parameter, nnx.Variable) else None
    return split if isinstance(split, Split) else None


def split_parameter(whole: nnx.Param, cut: Cut | None, axis: int = -1, block: int = 1) -> nnx.Param:
    """An empty parameter of the same kind, for the shares of this one. Without a cut, the very same."""
    if cut is None:
        return whole
    split, value = Split(cut, axis, block), whole.get_value()
    held = split.side_by_side(jax.ShapeDtypeStruct(split.share_shape(value.shape), value.dtype))
    empty: Any = held if isinstance(value, jax.ShapeDtypeStruct) else jnp.zeros_like(held)
    return type(whole)(empty, **{**whole.get_metadata(), "split": split})


def cuts_inputs(cut: Cut | None) -> bool:
    return cut is not None and cut.side == "inputs"


def summed(partial: jax.Array, cut: Cut | None) -> jax.Array:
    return jax.lax.psum(partial, AXIS) if cuts_inputs(cut) else partial


def added_once(bias: jax.Array, cut: Cut | None) -> jax.Array:
    """For a bias on results that have yet to be summed."""
    return jnp.where(jax.lax.axis_index(AXIS) == 0, bias, 0) if cuts_inputs(cut) else bias


def all_gathered(own: jax.Array) -> jax.Array:
    return jax.lax.all_gather(own, AXIS, axis=own.ndim - 1, tiled=True)


def gathered(own: jax.Array, cut: Cut | None) -> jax.Array:
    return all_gathered(own)[..., : cut.whole] if cut is not None and cut.side == "gathered" else own
