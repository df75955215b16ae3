"""The formats that change no weight."""

from __future__ import annotations

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_mpk.packing import Packed, pack, unpack

from .base import Sampler, WeightArrays, WeightFormat


class Plain(WeightFormat):
    name, bits = "plain", 16

    def shapes(self, shape: tuple[int, ...], dtype: DTypeLike) -> WeightArrays:
        return self.encode(jax.ShapeDtypeStruct(shape, dtype), dtype)

    def encode(self, matrix: Any, dtype: DTypeLike) -> WeightArrays:
        return WeightArrays(matrix)

    def decode(self, arrays: WeightArrays, dtype: DTypeLike) -> jax.Array:
        return arrays.weight

    def keep_outputs(self, arrays: WeightArrays, kept: jax.Array) -> WeightArrays:
        return self.encode(self.pick(arrays.weight, None) * kept[:, None], arrays.weight.dtype)

    def draw(self, array: str, sample: Sampler, deviation: float) -> Any:
        return sample(0.0, deviation)


class InOut(Plain):
    """Held as `nnx.Linear` holds it: a `kernel` [in, out]. It is neither stacked nor sharded."""

    names = Plain.names._replace(weight="kernel")

    def shapes(self, shape: tuple[int, ...], dtype: DTypeLike) -> WeightArrays:
        return WeightArrays(jax.ShapeDtypeStruct(shape[::-1], dtype))

    def encode(self, matrix: Any, dtype: DTypeLike) -> WeightArrays:
        return WeightArrays(matrix.T)

    def decode(self, arrays: WeightArrays, dtype: DTypeLike) -> jax.Array:
        return arrays.weight.T

    def keep_outputs(self, arrays: WeightArrays, kept: jax.Array) -> WeightArrays:
        return WeightArrays(arrays.weight * kept)


class Lossless(Plain):
    """Its weight is `Packed`, unless it would not gain."""

    name, bits = "lossless", 12

    def fitted(self, inputs: int, dtype: DTypeLike) -> Self:
        if jnp.dtype(dtype) != jnp.bfloat16:
            raise ValueError(
                f"lossless packs only bfloat16 weights, not {jnp.dtype(dtype).name}: set the dtype."
            )
        return self

    def encode(self, matrix: Any, dtype: DTypeLike) -> WeightArrays:
        return WeightArrays(pack(matrix))

    def pick(self, array: Any, chosen: jax.Array | None) -> jax.Array:
        pick = super().pick
        # Of a stack, XLA should unpack only the chosen matrices.
        if isinstance(array, Packed) and array.shape != array.matrix_shape:
            return unpack(jax.tree.map(lambda array: pick(array, chosen), array))
        return pick(unpack(array), chosen)

    def draw(self, array: str, sample: Sampler, deviation: float) -> Any:
        # Bell-shaped, as trained weights are. Fewer of a uniform draw would escape their window.
        return pack(sample(0.0, deviation, is_normal=True))
