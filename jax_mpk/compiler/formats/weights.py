"""How a matrix of weights lies in memory."""

import math
from typing import Literal, NamedTuple

from jax_mpk.compiler.formats.streams import CHUNK_BYTES
from jax_mpk.compiler.ir.dtypes import F32, DType

K_BLOCK = 32  # the least that one warp multiplies along k at a time

# When a product's group scales apply: to the sum over each group, or as the program has it to each weight,
# which may then be rounded to bfloat16. As in csrc/product_shape.h.
Scaling = Literal["after", "first", "rounded"]


class Format(NamedTuple):
    """How a product's weight lies in memory, and what follows for its tiles."""

    itemsize: int
    k_major: bool  # whether memory runs along k, as in [out, in], or along n
    packed_k: int  # how many neighbours along k share an element
    packed_n: int
    x_dtype: DType  # float32 where tensor cores may not multiply
    scale_span: int  # how many neighbours along k share a scale; 0 if they all do
    scaling: Scaling

    @property
    def uses_mma(self) -> bool:
        return self.x_dtype != F32

    @property
    def weight_bytes(self) -> float:
        return self.itemsize / (self.packed_k * self.packed_n)

    @property
    def chunk_depth(self) -> int:
        return self.packed_k * (CHUNK_BYTES // self.itemsize if self.k_major else 1)

    @property
    def chunk_width(self) -> int:
        return 1 if self.k_major else self.packed_n * CHUNK_BYTES // self.itemsize

    @property
    def block(self) -> int:
        """How far along k one warp multiplies at a time. Tensor cores take four chunks, or 32 rows."""
        return max(K_BLOCK * self.packed_k, self.chunk_depth * (4 if self.uses_mma else 1))

    @property
    def grain(self) -> int:
        """k can be cut only at multiples of this."""
        return math.lcm(self.chunk_depth, self.scale_span or 1)

    def splits(self, depth: int, most: int) -> list[int]:
        """The numbers of equal parts, up to `most`, that k can be cut into."""
        candidates = range(2, min(most, depth // self.block) + 1)
        return [1, *(parts for parts in candidates if depth % (parts * self.grain) == 0)]
