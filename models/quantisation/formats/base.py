"""What every format of a matrix [..., out, in] provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ...cuts import ShardSpec

UNIFORM = 3**-0.5  # the standard deviation of a uniform draw from -1 to 1


class WeightArrays(NamedTuple):
    """The arrays of one matrix, or of a stack. Those that a format does without are None."""

    weight: Any  # [..., out, in], with two nibbles to a byte, the first one low
    scales: Any = None  # [..., blocks of outputs, groups of inputs], or [..., out]
    zeros: Any = None  # beside each scale
    order: Any = None  # [..., in]: the input that each column of the weight multiplies
    tensor_scale: Any = None  # [..., 1]: a second scale, for a whole matrix


class Block(NamedTuple):
    """The outputs and inputs that one entry of an array stands for: 0 for all, None without such an axis."""

    outputs: int | None
    inputs: int | None


class Sampler(Protocol):
    """Draws an array of an array's shape, and by default of its type."""

    def __call__(
        self, mean: float, deviation: float, *, dtype: DTypeLike = ..., is_normal: bool = ...
    ) -> jax.Array: ...


@dataclass(frozen=True)
class WeightFormat(ABC):
    name: ClassVar[str]
    bits: ClassVar[int]  # a weight, without its scales, in a model of 16 bits
    names: ClassVar[WeightArrays] = WeightArrays(*WeightArrays._fields)  # of a layer's parameters

    def fitted(self, inputs: int, dtype: DTypeLike) -> Self:
        """The format for a matrix with so many inputs. Raises ValueError if it cannot hold one."""
        return self

    def of_shard(self, spec: ShardSpec | None) -> Self:
        """The format of one device's shard."""
        return self

    @property
    def blocks(self) -> WeightArrays:
        """Each array's `Block`, which says how to shard it."""
        return WeightArrays(Block(1, 1))

    @abstractmethod
    def shapes(self, shape: tuple[int, ...], dtype: DTypeLike) -> WeightArrays:
        """Each array's shape and type, in a model of this dtype."""

    @abstractmethod
    def encode(self, matrix: Any, dtype: DTypeLike) -> WeightArrays:
        """The arrays that hold a matrix."""

    @abstractmethod
    def decode(self, arrays: WeightArrays, dtype: DTypeLike) -> jax.Array:
        """The matrix."""

    def pick(self, array: Any, chosen: jax.Array | None) -> jax.Array:
        """The chosen entries of an array's first axis, or all, as `decode` and `multiply` take them."""
        return array if chosen is None else jnp.take(array, chosen, axis=0, mode="clip")

    def multiply(self, equation: str, x: jax.Array, arrays: WeightArrays) -> jax.Array:
        """An einsum of x and the matrix. With an order, x is already in it."""
        return jnp.einsum(equation, x, self.decode(arrays, x.dtype))

    @abstractmethod
    def keep_outputs(self, arrays: WeightArrays, kept: jax.Array) -> WeightArrays:
        """With the other outputs' weights zero."""

    @abstractmethod
    def draw(self, array: str, sample: Sampler, deviation: float) -> Any:
        """The named array of a random matrix, whose weights have this standard deviation."""
