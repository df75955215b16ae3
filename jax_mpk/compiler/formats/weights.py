"""How a matrix of weights lies in memory."""

import math
from typing import Literal, NamedTuple

from jax_mpk.compiler.formats.streams import CHUNK_BYTES
from jax_mpk.compiler.integers import ceil_div, round_up
from jax_mpk.compiler.ir.dtypes import F32, DType
from jax_mpk.packing import BLOCK

K_BLOCK = 32  # the least that one warp multiplies along k at a time
SHORTEST_SPAN = 16  # along k, of weights that share a scale
SCALE_PADDING = 4  # after each column's scales, so that columns fall in different banks
_LOSSLESS_BLOCK_BYTES = BLOCK**2 * 3 // 2 + 4

# When a product's group scales apply: to the sum over each group, or as the program has it to each weight,
# which may then be rounded to bfloat16. As in csrc/product_shape.h.
Scaling = Literal["after", "first", "rounded"]

# When each group's zero point is taken from its weights, if it has one. As in csrc/product_shape.h.
Zeros = Literal["none", "before_scale", "after_scale"]


class Format(NamedTuple):
    """How a product's weight lies in memory, and what follows for its tiles."""

    itemsize: int
    k_major: bool  # whether memory runs along k, as in [out, in], or along n
    packed_k: int  # how many neighbours along k share an element
    packed_n: int
    x_dtype: DType  # float32 where tensor cores may not multiply
    scale_span: int  # how many neighbours along k share a scale; 0 if they all do
    scaling: Scaling
    is_lossless: bool = False  # packed in blocks, each with its escapes, which decode to bfloat16
    zeros: Zeros = "none"
    # In which a task holds its scales and zero points, where they are too many to allow each a float.
    scale_dtype: DType | None = None
    x_terms: int = 1  # how many of its rows make one of the program's
    weight_terms: int = 1  # into which each weight is cut, if it is a float32
    # What may be done to weights in x's type, before tensor cores take them.
    may_shift: bool = True  # taking their zero point, if any, which is exact
    may_scale: bool = False  # that, and then their scale, since the program holds the result in that type
    is_fp4: bool = False  # with two significant bits, which leave room for those of a float8 scale

    @property
    def uses_mma(self) -> bool:
        return self.x_dtype != F32

    @property
    def has_short_spans(self) -> bool:
        return 0 < self.scale_span <= K_BLOCK

    @property
    def has_runs(self) -> bool:
        """Whether tensor cores may sum it only a short way at a time, unless they get scaled weights."""
        return self.scale_span > 0 or self.weight_terms > 1

    @property
    def must_scale(self) -> bool:
        """Whether tensor cores need scaled weights, since a warp's block along k would mix two spans."""
        return self.uses_mma and self.scaling == "after" and self.scale_span % K_BLOCK != 0

    @property
    def weight_bytes(self) -> float:
        if self.is_lossless:
            return _LOSSLESS_BLOCK_BYTES / BLOCK**2
        return self.itemsize / (self.packed_k * self.packed_n)

    @property
    def along_k(self) -> int:
        """How many neighbours along k a lane gives a tensor core from half a word."""
        if self.scaling == "rounded":
            return 1
        if self.itemsize == 4:
            return max(self.packed_k // 2, 1)
        return self.packed_k * (2 // self.itemsize if self.k_major else 1)

    @property
    def planes(self) -> int:
        """Of a task's scales: a second has the zero points."""
        return 1 + (self.zeros != "none")

    def scale_pitch(self, depth: int) -> int:
        """Of a column's part of one plane. With no padding, a task stores its scales in whole vectors."""
        runs = depth // self.scale_span
        is_staggered = self.has_short_spans and runs % SCALE_PADDING
        return runs if is_staggered else runs + SCALE_PADDING

    def scale_slots(self, depth: int) -> int:
        """The room that a column's scales and zero points may take in shared memory, in floats."""
        if not self.scale_span:
            return 0
        itemsize = (F32 if self.scale_dtype is None else self.scale_dtype).itemsize
        return ceil_div(self.scale_pitch(depth) * self.planes * itemsize, F32.itemsize)

    @property
    def stored_unit(self) -> tuple[int, int]:
        """How many weights along n and along k have one address."""
        return (BLOCK, BLOCK) if self.is_lossless else (self.packed_n, self.packed_k)

    @property
    def chunk_depth(self) -> int:
        if self.is_lossless:
            return BLOCK
        return self.packed_k * (CHUNK_BYTES // self.itemsize if self.k_major else 1)

    @property
    def chunk_width(self) -> int:
        if self.is_lossless:
            return BLOCK
        return 1 if self.k_major else self.packed_n * CHUNK_BYTES // self.itemsize

    @property
    def block(self) -> int:
        """How far along k one warp multiplies at a time. Tensor cores take four chunks, or their like."""
        if self.is_lossless:
            return K_BLOCK
        return max(
            K_BLOCK * self.packed_k // (2 if self.packed_k > 2 else 1),
            self.chunk_depth * (4 if self.uses_mma and self.scaling == "after" else 1),
        )

    @property
    def grain(self) -> int:
        """k can be cut only at multiples of this."""
        return math.lcm(self.chunk_depth, self.scale_span or 1)

    def tile_bytes(self, branches: int, width: int, depth: int) -> int:
        """In the ring, where a lossless tile has its rows' and columns' scales too."""
        scales = (width + depth) * self.itemsize * self.is_lossless
        return branches * round_up(int(width * depth * self.weight_bytes) + scales, CHUNK_BYTES)

    def depth_within(self, nbytes: int, branches: int, width: int) -> int:
        """Of the deepest such tile in so many bytes."""
        scale = self.itemsize * self.is_lossless
        each = nbytes // branches - (width * scale + CHUNK_BYTES) * self.is_lossless
        return int(each / (width * self.weight_bytes + scale))

    def splits(self, depth: int, most: int) -> list[int]:
        """The numbers of equal parts, up to `most`, that k can be cut into."""
        candidates = range(2, min(most, depth // self.block) + 1)
        return [1, *(parts for parts in candidates if depth % (parts * self.grain) == 0)]
