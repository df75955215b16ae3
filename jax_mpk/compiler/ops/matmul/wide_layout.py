"""How a wide product's task lays its tile over its warps, and its x in shared memory."""

from typing import NamedTuple

from jax_mpk.compiler.formats.streams import CHUNK_BYTES

X_BYTES = 2
X_CHUNK = CHUNK_BYTES // X_BYTES
MMA_ROWS, MMA_DEPTH = 8, 16


class Warps(NamedTuple):
    """A grid of warps over a tile. The warps that are left form more such grids, which take turns along k."""

    along_rows: int
    along_columns: int
    along_k: int
    rows: int  # of each
    columns: int  # of each, in each branch


class Slabs(NamedTuple):
    """The buffers in shared memory through which x passes."""

    number: int
    depth: int
    pitch: int


class Batches(NamedTuple):
    """What a warpgroup decodes at once."""

    pairs: int  # of each warp's groups of eight columns
    depth: int
    scales_weights: bool  # as it decodes them, and not their sums


class Layout(NamedTuple):
    warps: Warps
    slabs: Slabs
    tile_depth: int
    sums_shape: tuple[int, int]  # with room for every warp's part, and for the slabs
    spare_bytes: int  # beyond those and one round's scales
    busy_time: float  # of one round's stream, were memory no limit
    batches: Batches | None = None  # on wgmma
