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
_CODED_GROUP = 32  # the fewest quantised inputs that the kernel decodes at full speed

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
class Cut:
    """Of one side of a matrix.

    With "outputs", each device keeps its own results. With "inputs", their results are summed. With
    "gathered", each device gets all the outputs, so their number need not divide: the last share is padded.
    """

    side: Side
    parts: tuple[Part, ...]
    devices: int
    is_coded: bool = False  # some of the model's matrices are quantised, so shares are padded to whole groups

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
        """Of one device's share."""
        return sum(self._lengths)

    @property
    def _lengths(self) -> list[int]:
        return [self._taken(part) * part.size for part in self.parts]

    def _taken(self, part: Part) -> int:
        """How many of a part each device holds."""
        if self.side == "gathered":
            multiple = _ALIGNED_ROWS
        else:
            multiple = (
                _CODED_GROUP if self.is_coded and part.may_pad and part.number % _CODED_GROUP == 0 else 1
            )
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

    def uncut(self, block: int) -> int:
        """The largest equal pieces of a block, such as a scale's group, that no share's edge goes through."""
        return math.gcd(block, *self._lengths, *(part.length for part in self.parts[:-1]))


@dataclass(frozen=True)
class Split:
    """How one array follows a cut."""

    cut: Cut
    axis: int  # counted from the end
    block: int = 1  # the rows or columns that one entry stands for

    def share(self, whole: np.ndarray, rank: int) -> np.ndarray:
        entries = self.cut.places(rank)[:: self.cut.uncut(self.block)] // self.block
        along = whole.swapaxes(0, self.axis)
        if entries[0] >= 0 and (np.diff(entries) == 1).all():  # which needs no copy
            return along[entries[0] : entries[-1] + 1].swapaxes(0, self.axis)
        share = whole.take(entries, self.axis)
        share.swapaxes(0, self.axis)[entries < 0] = 0
        return share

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
