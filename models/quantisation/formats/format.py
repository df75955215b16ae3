"""What every format of a matrix [..., out, in] provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ...cuts import Cut

UNIFORM = 3**-0.5  # the standard deviation of a uniform draw from -1 to 1
# What a format's planes are made of: any part of the weights, whole rows of them, or a checkpoint's planes.
Source = Literal["shares", "rows", "planes"]


class Planes(NamedTuple):
    """The arrays of one matrix, or of a stack. Those that a format does without are None."""

    weight: Any  # [..., out, in], with two nibbles to a byte, the first one low
    scales: Any = None  # [..., blocks of outputs, groups of inputs], or [..., out]
    zeros: Any = None  # beside each scale
    order: Any = None  # [..., in]: the input that each column of the weight multiplies
    tensor_scale: Any = None  # [..., 1]: a second scale, for a whole matrix


class Block(NamedTuple):
    """The outputs and inputs that one entry of a plane stands for: 0 for all, None without such an axis."""

    outputs: int | None
    inputs: int | None


class Sampler(Protocol):
    """Draws an array of a plane's shape, and by default of its type."""

    def __call__(
        self, mean: float, deviation: float, *, dtype: DTypeLike = ..., is_normal: bool = ...
    ) -> jax.Array: ...


@dataclass(frozen=True)
class Format(ABC):
    name: ClassVar[str]
    bits: ClassVar[int]  # a weight, without its scales, in a model of 16 bits
    made_from: ClassVar[Source]

    def fitted(self, inputs: int, dtype: DTypeLike) -> Self:
        """The format for a matrix with so many inputs. Raises ValueError if it cannot hold one."""
        return self

    def after(self, cut: Cut | None) -> Self:
        """The format of one device's share."""
        return self

    @property
    def blocks(self) -> Planes:
        """Each plane's `Block`, which says how to split it among devices."""
        return Planes(Block(1, 1))

    @abstractmethod
    def shapes(self, shape: tuple[int, ...], dtype: DTypeLike) -> Planes:
        """Each plane's shape and type, in a model of this dtype."""

    def encode(self, matrix: Any, dtype: DTypeLike) -> Planes:
        raise TypeError("A checkpoint's quantised matrix cannot be replaced: it took calibration to make.")

    @abstractmethod
    def decode(self, planes: Planes, dtype: DTypeLike) -> jax.Array:
        """The matrix."""

    def pick(self, plane: Any, chosen: jax.Array | None) -> jax.Array:
        """The chosen entries of a plane's first axis, or all, as `decode` and `multiply` take them."""
        return plane if chosen is None else jnp.take(plane, chosen, axis=0, mode="clip")

    def multiply(self, equation: str, x: jax.Array, planes: Planes) -> jax.Array:
        """An einsum of x and the matrix. With an order, x is already in it."""
        return jnp.einsum(equation, x, self.decode(planes, x.dtype))

    @abstractmethod
    def keep_outputs(self, planes: Planes, kept: jax.Array) -> Planes:
        """With the other outputs' weights zero."""

    @abstractmethod
    def draw(self, plane: str, sample: Sampler, deviation: float) -> Any:
        """The named plane of a random matrix, whose weights have this standard deviation."""


def multiply_then_scale(equation: str, x: jax.Array, levels: jax.Array, scales: jax.Array) -> jax.Array:
    """For scales [..., out], or [..., 1]."""
    # Until they are scaled, the sums would overflow float16.
    sums = jnp.einsum(equation, x, levels, preferred_element_type=jnp.float32)
    inputs, output = equation.split("->")
    weight = inputs.split(",")[1][:-1]
    spread = [at for at, axis in enumerate(output.lstrip(".")) if axis not in weight]
    return (sums * jnp.expand_dims(scales, spread)).astype(x.dtype)
