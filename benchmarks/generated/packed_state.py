"""A recurrent block's arrays of state: apart, or packed in one that is updated in parts."""

import itertools
import math

import jax.numpy as jnp
from jax import Array

from benchmarks.architectures.architecture import Random
from benchmarks.decoder.draws import Arrays

from .choices import Choices


class PackedState:
    def __init__(self, pick: Choices, shapes: dict[str, tuple[int, ...]]) -> None:
        """`shapes` are one row's."""
        self._shapes, self._dtype = shapes, jnp.dtype(pick("state.dtype", "float32", "float32", "bfloat16"))
        self._packing = pick("state.packing", "none", "none", "rows_set", "flat_set", "concatenated")
        sizes = [math.prod(shape) for shape in shapes.values()]
        self._row = (math.gcd(*sizes),) if self._packing == "rows_set" else ()
        ends = [0, *itertools.accumulate(size // math.prod(self._row) for size in sizes)]
        self._length = ends[-1]
        self._places = {
            name: slice(*span) for name, span in zip(shapes, itertools.pairwise(ends), strict=True)
        }

    def arrays(self, batch: int) -> Arrays:
        shapes = self._shapes if self._packing == "none" else {"all": (self._length, *self._row)}
        return {name: Random((batch, *shape), 0, 0.3, 2, self._dtype) for name, shape in shapes.items()}

    def read(self, state: Arrays) -> dict[str, Array]:
        if self._packing == "none":
            return state
        return {
            name: state["all"][:, at].reshape(-1, *self._shapes[name]) for name, at in self._places.items()
        }

    def written(self, state: Arrays, parts: dict[str, Array]) -> Arrays:
        parts = {name: parts[name].astype(self._dtype) for name in self._shapes}
        if self._packing == "none":
            return parts
        packed = state["all"]
        parts = {name: part.reshape(len(packed), -1, *self._row) for name, part in parts.items()}
        if self._packing == "concatenated":
            return {"all": jnp.concatenate(list(parts.values()), 1)}
        for name, part in parts.items():
            packed = packed.at[:, self._places[name]].set(part)
        return {"all": packed}
