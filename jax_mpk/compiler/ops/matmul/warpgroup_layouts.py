"""The layouts of a wide product on wgmma, where four warps multiply 64 columns by all of their rows."""

import math
import re
from collections.abc import Iterator
from itertools import product

from jax_mpk.compiler.formats.weights import Format
from jax_mpk.compiler.integers import ceil_div, floor_power, round_up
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
_BATCH_DEPTHS = 128, 64, 32
_FRAGMENT_REGISTERS, _MOST_FRAGMENTS = 4, 12  # of a batch
_DECODING_REGISTERS = 20  # for the addresses and scales of smaller formats
_ESCAPE_REGISTERS = 12
_SLAB_BYTES, _MOST_SLABS = 8192, 4  # at least, which makes its barrier rare
_MOST_PADDING = 1.07  # of k, to whole tiles
# Cycles to load and decode 64 columns by 16, and to shift or to scale them.
_PLAIN, _LOSSLESS, _BYTES, _NIBBLES, _EACH_TERM, _EACH_STEP = 6, 50, 32, 32, 32, 6


def takes(format: Format, target: Target) -> bool:
    is_decoded_in_pairs = format.scaling == "after" and (format.weight_bytes <= 2 or not format.scale_span)
    return target.has_warpgroups and format.uses_mma and is_decoded_in_pairs and format.may_shift


def layouts(shape: Shape, rows: int, target: Target) -> Iterator[Layout]:
    usual, large = target.tuning.tile_bytes, target.tuning.large_tile_bytes
    for warps, tile_bytes in product(_grids(shape, rows, target), (usual, large)):
        options = _batches(warps, shape, target)
        found = (_layout(warps, batches, tile_bytes, shape, target) for batches in options)
        if best := min(filter(None, found), key=lambda layout: layout.busy_time, default=None):
            yield best


def _pairs(warps: Warps, shape: Shape) -> int:
    return warps.columns * shape.branches // _WARP_COLUMNS


def _instructions(rows: int) -> int:
    """For one fragment of weights. Each takes a power of two of rows, or three times one."""
    return len(re.findall("11?", f"{rows:b}"))


def _grids(shape: Shape, rows: int, target: Target) -> Iterator[Warps]:
    """The two warpgroups share out the columns, the rows, or k."""
    unit = math.lcm(MMA_COLUMNS, shape.format.chunk_width, _WARP_COLUMNS // math.gcd(shape.branches, 2))
    for along_rows, along_columns, along_k in ((1, 2 * _WARPS, 1), (2, _WARPS, 1), (1, _WARPS, 2)):
        own_rows = round_up(ceil_div(rows, along_rows), MMA_ROWS)
        while _instructions(own_rows) > 2:
            own_rows += MMA_ROWS
        needed = round_up(ceil_div(shape.columns * shape.stride, along_columns), unit)
        for columns in range(unit, min(needed, 4 * _WARP_COLUMNS // shape.branches) + 1, unit):
            yield Warps(along_rows, along_columns, along_k, own_rows, columns)


def _batches(warps: Warps, shape: Shape, target: Target) -> Iterator[Batches]:
    """Those that fit in registers. Scales that follow the sums round nothing, but need sums of their own."""
    format, all_pairs = shape.format, _pairs(warps, shape)
    scalings = {format.may_scale, format.must_scale or (format.may_scale and format.is_fp4)}
    for scales_weights, pairs, depth in product(sorted(scalings), sorted({1, all_pairs}), _BATCH_DEPTHS):
        runs = pairs * (format.has_runs and not scales_weights)
        fragments = pairs * depth // MMA_DEPTH * format.weight_terms
        registers = (all_pairs + runs) * warps.rows // 2 + fragments * _FRAGMENT_REGISTERS
        registers += _DECODING_REGISTERS * (format.weight_bytes != 2) + _ESCAPE_REGISTERS * format.is_lossless
        fits = registers <= target.tuning.warpgroup_registers and fragments <= _MOST_FRAGMENTS
        if fits and not (runs and format.scale_span % depth):
            yield Batches(pairs, depth, scales_weights)


def _layout(warps: Warps, batches: Batches, tile_bytes: int, shape: Shape, target: Target) -> Layout | None:
    """Every depth is a power of two, so that addresses are constants, and a slab is whole planes."""
    format, tuning, width = shape.format, target.tuning, warps.along_columns * warps.columns
    held_rows, step = warps.along_rows * warps.rows, warps.along_k * batches.depth
    x_bytes, whole = held_rows * X_BYTES, round_up(shape.depth, _PLANE_DEPTH)
    depth = floor_power(max(min(format.depth_within(tile_bytes, shape.branches, width), whole), 1))
    while depth > step and round_up(shape.depth, depth) > _MOST_PADDING * shape.depth:
        depth //= 2
    if depth < batches.depth or (depth < step and shape.depth % step):
        return None
    slab_depth = max(step, _PLANE_DEPTH, floor_power(min(2 * _SLAB_BYTES // x_bytes - 1, whole)))
    busy = _busy_time(warps, shape, depth, slab_depth, batches, target)
    sum_pitch = width * shape.branches + 4  # a lane's two rows then fall in different banks
    row_bytes = sum_pitch * F32.itemsize
    # Those on their way should last until the next has come.
    ahead = math.ceil(tuning.slab_latency * ceil_div(shape.depth, slab_depth) / busy)
    fitting = max(tuning.slab_bytes, warps.along_k * held_rows * row_bytes) // (slab_depth * x_bytes)
    slabs = Slabs(max(min(1 + ahead, fitting, _MOST_SLABS), 2), slab_depth, _PLANE_DEPTH)
    busy *= (ahead / (slabs.number - 1)) ** 0.5
    slab_rows = ceil_div(slabs.number * slabs.depth * x_bytes + _ALIGNMENT, row_bytes)
    sum_rows = max(warps.along_k * held_rows, slab_rows)
    used = sum_rows * row_bytes + shape.scale_bytes(width) + tuning.spare_bytes // 4
    if used > target.wide_local_bytes:
        return None
    # What it takes from the ring is lost to every hand-off.
    busy += max(used - target.local_bytes, 0) / target.worker_bandwidth / 2
    return Layout(
        warps, slabs, depth, (sum_rows, sum_pitch), max(target.local_bytes - used, 0), busy, batches
    )


def _busy_time(
    warps: Warps, shape: Shape, tile_depth: int, slab_depth: int, batches: Batches, target: Target
) -> float:
    """Of one round. One warpgroup's decoding overlaps the other's products in part."""
    format, (a_tile, a_slab, a_batch, a_row, a_product) = shape.format, target.tuning.warpgroup_cycles
    by_size = {4: _EACH_TERM * format.weight_terms, 2: _PLAIN, 1: _BYTES, 0.5: _NIBBLES}
    decoding: float = by_size.get(format.weight_bytes, _LOSSLESS)
    decoding += _EACH_STEP * (batches.scales_weights + (format.zeros != "none"))
    if format.has_runs and not batches.scales_weights:
        decoding += warps.rows / 2 * MMA_DEPTH / batches.depth
    products = max(warps.rows * a_row, a_product * _instructions(warps.rows)) * format.weight_terms
    each = max(decoding, products) + min(decoding, products) / 2
    each += a_batch * MMA_DEPTH / (2 * batches.pairs * batches.depth)
    tiles = ceil_div(shape.depth, tile_depth)
    fragments = 2 * _pairs(warps, shape) / warps.along_k * tiles * tile_depth / MMA_DEPTH
    cycles = tiles * a_tile + ceil_div(shape.depth, slab_depth) * a_slab + fragments * each
    return cycles / target.tuning.cycles_per_ns
