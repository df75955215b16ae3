"""The formats that change no weight."""

from __future__ import annotations

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_mpk.packing import Packed, pack, unpack

from .format import Format, Planes, Sampler


class Plain(Format):
    name, bits, made_from = "plain", 16, "shares"

    def shapes(self, shape: tuple[int, ...], dtype: DTypeLike) -> Planes:
        return self.encode(jax.ShapeDtypeStruct(shape, dtype), dtype)

    def encode(self, matrix: Any, dtype: DTypeLike) -> Planes:
        return Planes(matrix)

    def decode(self, planes: Planes, dtype: DTypeLike) -> jax.Array:
        return planes.weight

    def keep_outputs(self, planes: Planes, kept: jax.Array) -> Planes:
        return self.encode(self.pick(planes.weight, None) * kept[:, None], planes.weight.dtype)

    def draw(self, plane: str, sample: Sampler, deviation: float) -> Any:
        return sample(0.0, deviation)


class Lossless(Plain):
    """Its weight is `Packed`, unless it would not gain."""

    name, bits = "lossless", 12

    def fitted(self, inputs: int, dtype: DTypeLike) -> Self:
        if jnp.dtype(dtype) != jnp.bfloat16:
            raise ValueError(
                f"lossless packs only bfloat16 weights, not {jnp.dtype(dtype).name}: set the dtype."
            )
        return self

    def encode(self, matrix: Any, dtype: DTypeLike) -> Planes:
        return Planes(pack(matrix))

    def pick(self, plane: Any, chosen: jax.Array | None) -> jax.Array:
        pick = super().pick
        # Of a stack, XLA should unpack only the chosen matrices.
        if isinstance(plane, Packed) and plane.shape != plane.matrix_shape:
            return unpack(jax.tree.map(lambda array: pick(array, chosen), plane))
        return pick(unpack(plane), chosen)

    def draw(self, plane: str, sample: Sampler, deviation: float) -> Any:
        # Bell-shaped, as trained weights are. Fewer of a uniform draw would escape their window.
        return pack(sample(0.0, deviation, is_normal=True))
