"""What the parts of a generated step have in common."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
from jax import Array

from benchmarks.decoder.draws import Arrays


class Block(Protocol):
    """A mixer of tokens, or an MLP."""

    weights: Arrays

    def state(self, batch: int) -> Arrays: ...

    def __call__(self, weights: Arrays, state: Arrays, x: Array, inputs: Arrays) -> tuple[Array, Arrays]:
        """`x` is `[batch, width]`. `inputs` has what the step is told of each row."""


def reshaped(tree: Any, shape_of: Callable[[tuple[int, ...]], tuple[int, ...]]) -> Any:
    """Arrays that are yet to be drawn, in other shapes."""
    return jax.tree.map(lambda leaf: dataclasses.replace(leaf, shape=shape_of(leaf.shape)), tree)


def at_index(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda array: array[index], tree)
