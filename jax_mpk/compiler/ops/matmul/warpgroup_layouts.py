"""The layouts of a wide product on wgmma, where four warps multiply 64 columns by all of their rows."""

import math
from collections.abc import Iterator

from jax_mpk.compiler.formats.weights import K_BLOCK, Format
from jax_mpk.compiler.integers import ceil_div, round_up
from jax_mpk.compiler.ir.dtypes import F32
from jax_mpk.compiler.ops.matmul.cost import MMA_COLUMNS, Shape
from jax_mpk.compiler.ops.matmul.wide_layout import (
    MMA_DEPTH,
    MMA_ROWS,
    X_BYTES,
    Batches,
    Layout,
    Slabs,
    Warps,
)
from jax_mpk.compiler.target import Target

_WARPS = 4  # of a warpgroup
_WARP_COLUMNS = 16  # of one product
_PLANE_DEPTH, _ALIGNMENT = 64, 1024  # of x's swizzle
_SLABS = 4  # two on their way, one in use, and one whose last products may still be running
_SLAB_BYTES = 12288, 16384  # that last until the next has come, and at most unless it is one plane
_STRETCHES = 128, 64, 32
_RUN_REGISTERS = 16  # for a run's scales, and the moves that its sums cause
_ROOMY_SUMS = 64  # registers, that leave enough for batches of 64 along k
# A warp's instructions for one product's weights: to load and decode them, and to shift or to scale them.
_PLAIN, _LOSSLESS, _BYTES, _NIBBLES, _EACH_STEP = 4, 24, 32, 20, 4


def takes(format: Format, target: Target) -> bool:
    is_decoded_in_pairs = format.scaling == "after" and format.weight_bytes <= 2
    return target.has_warpgroups and format.uses_mma and is_decoded_in_pairs and format.may_shift


def layouts(shape: Shape, rows: int, target: Target) -> Iterator[Layout]:
    return filter(None, (_layout(warps, shape, target) for warps in _grids(shape, rows, target)))


def _scales_weights(shape: Shape, target: Target) -> bool:
    """Scales follow each run's sums, which rounds nothing, unless that gains nothing or halves the tile."""
    format = shape.format
    return format.may_scale and (
        format.must_scale or format.is_fp4 or shape.rows > target.tuning.unrounded_rows
    )


def _scales_runs(shape: Shape, target: Target) -> bool:
    """Each run's sums then have registers of their own."""
    return shape.format.scale_span > 0 and not _scales_weights(shape, target)


def _sums(warps: Warps, shape: Shape, target: Target) -> int:
    """In each thread's registers."""
    return (warps.columns * shape.branches // _WARP_COLUMNS + _scales_runs(shape, target)) * warps.rows // 2


def _grids(shape: Shape, rows: int, target: Target) -> Iterator[Warps]:
    """The two warpgroups share out the columns, the rows, or k."""
    unit = math.lcm(MMA_COLUMNS, shape.format.chunk_width, _WARP_COLUMNS // math.gcd(shape.branches, 2))
    for along_rows, along_columns, along_k in ((1, 2 * _WARPS, 1), (2, _WARPS, 1), (1, _WARPS, 2)):
        own_rows = round_up(ceil_div(rows, along_rows), MMA_ROWS)
        while own_rows.bit_count() > 2:  # each power of two is an instruction
            own_rows += MMA_ROWS
        needed = round_up(ceil_div(shape.columns * shape.stride, along_columns), unit)
        for columns in range(unit, min(needed, 4 * _WARP_COLUMNS // shape.branches) + 1, unit):
            warps = Warps(along_rows, along_columns, along_k, own_rows, columns)
            if (
                _sums(warps, shape, target) + _RUN_REGISTERS * _scales_runs(shape, target)
                <= target.tuning.warpgroup_sums
            ):
                yield warps


def _layout(warps: Warps, shape: Shape, target: Target) -> Layout | None:
    format, tuning, width = shape.format, target.tuning, warps.along_columns * warps.columns
    held_rows, (least, most) = warps.along_rows * warps.rows, _SLAB_BYTES
    x_bytes, whole = held_rows * X_BYTES, round_up(shape.depth, _PLANE_DEPTH)
    deepest = min(format.depth_within(tuning.tile_bytes, shape.branches, width), whole)
    thickest = max(most // x_bytes, _PLANE_DEPTH)
    stretches = [each for each in _STRETCHES if each * warps.along_k <= min(deepest, thickest)]
    if _scales_runs(shape, target):
        stretches = [each for each in stretches if format.scale_span % each == 0]
    if not stretches:
        return None
    step = stretches[0] * warps.along_k
    # A slab is whole planes, and either it or a tile is several of the other.
    depth = deepest // step * step if step % _PLANE_DEPTH == 0 else step
    unit = math.lcm(step, _PLANE_DEPTH)
    depths = [each for each in range(unit, thickest + 1, unit) if each % depth == 0 or depth % each == 0]
    slab_depth = next((each for each in depths if each >= min(least // x_bytes, whole)), depths[-1])
    slabs = Slabs(_SLABS, slab_depth, _PLANE_DEPTH)
    batch_depth = min(stretches[0], K_BLOCK * (1 + (_sums(warps, shape, target) <= _ROOMY_SUMS)))
    each = depth // warps.along_k * warps.columns * shape.branches // _WARP_COLUMNS
    batch_depth = batch_depth if 2 * batch_depth <= each else K_BLOCK
    if 2 * batch_depth > each:  # one is decoded while another multiplies
        return None
    batches = Batches(stretches[0], batch_depth, _scales_weights(shape, target))

    sum_pitch = width * shape.branches + 4  # a lane's two rows then fall in different banks
    row_bytes = sum_pitch * F32.itemsize
    slab_rows = ceil_div(slabs.number * slabs.depth * x_bytes + _ALIGNMENT, row_bytes)
    sum_rows = max(warps.along_k * held_rows, slab_rows)
    used = sum_rows * row_bytes + shape.scale_bytes(width) + tuning.spare_bytes // 4
    if used > target.wide_local_bytes:
        return None
    busy = _busy_time(warps, shape, depth, slabs, batches, target)
    # What it takes from the ring is lost to every hand-off.
    busy += max(used - target.local_bytes, 0) / target.worker_bandwidth / 2
    return Layout(
        warps, slabs, depth, (sum_rows, sum_pitch), max(target.local_bytes - used, 0), busy, batches
    )


def _busy_time(
    warps: Warps, shape: Shape, tile_depth: int, slabs: Slabs, batches: Batches, target: Target
) -> float:
    """Of one round. Decoding overlaps the products, and each scheduler serves a warp of each warpgroup."""
    format, (a_tile, a_slab, a_row, a_product, a_wait) = shape.format, target.tuning.warpgroup_cycles
    decoding = {2: _PLAIN, 1: _BYTES, 0.5: _NIBBLES}.get(format.weight_bytes, _LOSSLESS)
    decoding += _EACH_STEP * (batches.scales_weights + (format.zeros != "none"))
    tiles = ceil_div(shape.depth, tile_depth)
    blocks = 2 * warps.columns * shape.branches // _WARP_COLUMNS / warps.along_k
    each = max(warps.rows * a_row, a_product * warps.rows.bit_count(), decoding)
    if _scales_runs(shape, target):  # the other warpgroup hides half of that
        each += (a_wait + warps.rows // 2) / 2 * MMA_DEPTH / batches.stretch
    cycles = (
        tiles * (a_tile + blocks * tile_depth / MMA_DEPTH * each)
        + ceil_div(shape.depth, slabs.depth) * a_slab
    )
    return cycles / target.tuning.cycles_per_ns
