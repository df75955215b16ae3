"""The layouts of a wide product whose warps each multiply on their own, by mma.sync."""

from collections.abc import Iterator
from itertools import product

from jax_mpk.compiler.integers import ceil_div, round_up
from jax_mpk.compiler.ir.dtypes import F32
from jax_mpk.compiler.ops.matmul.cost import MMA_COLUMNS, Shape
from jax_mpk.compiler.ops.matmul.wide_layout import (
    MMA_DEPTH,
    MMA_ROWS,
    X_BYTES,
    X_CHUNK,
    Layout,
    Slabs,
    Warps,
)
from jax_mpk.compiler.target import WARP, Target

_MAX_WARP_ROWS = 32
_X_REGISTERS = 32  # for a warp's rows of one block


def layouts(shape: Shape, rows: int, target: Target) -> Iterator[Layout]:
    return filter(None, (_layout(warps, shape, target) for warps in _grids(shape, rows, target)))


def _grids(shape: Shape, rows: int, target: Target) -> Iterator[Warps]:
    format, tuning = shape.format, target.tuning
    unit = max(MMA_COLUMNS, format.chunk_width)
    # Sums for each run of scales, or words that wait to be decoded, take a third of the registers.
    sums = tuning.warp_sums * 2 // 3 if format.has_runs or format.weight_bytes < 2 else tuning.warp_sums
    if (format.scale_span and format.weight_bytes == 1) or format.weight_terms > 1:
        sums = tuning.warp_sums // 2  # twice the rows' runs, or terms, take more again
    if format.zeros != "none":
        sums = tuning.shifted_sums
    for along_rows, along_columns in product((1, 2, 4), (1, 2, 4, 8)):
        own_rows = round_up(ceil_div(rows, along_rows), MMA_ROWS)
        fits = own_rows <= _MAX_WARP_ROWS and own_rows * format.block // 2 // WARP <= _X_REGISTERS
        if not fits or along_rows * along_columns > tuning.warps:
            continue
        widest = sums * WARP // max(own_rows, 2 * MMA_ROWS) // shape.branches
        needed = round_up(ceil_div(shape.columns * shape.stride, along_columns), unit)
        for columns in range(unit, min(widest, needed) + 1, unit):
            yield Warps(
                along_rows, along_columns, tuning.warps // along_rows // along_columns, own_rows, columns
            )


def _layout(warps: Warps, shape: Shape, target: Target) -> Layout | None:
    format, tuning, held_rows = shape.format, target.tuning, warps.along_rows * warps.rows
    width, step = warps.along_columns * warps.columns, format.block * warps.along_k
    slab_depth = min(round_up(shape.depth, step), max(step, tuning.tile_bytes // (held_rows * X_BYTES)))
    depth = min(format.depth_within(tuning.tile_bytes, shape.branches, width), slab_depth) // step * step
    if depth == 0:
        return None
    slab_depth = slab_depth // depth * depth
    # The padding puts neighbouring rows in different banks.
    pitch, sum_pitch = slab_depth + X_CHUNK * format.along_k, round_up(width * shape.branches, 16) + 8
    room = target.local_bytes - tuning.spare_bytes // 4 - shape.scale_bytes(width)
    slab_bytes, row_bytes = held_rows * pitch * X_BYTES, sum_pitch * F32.itemsize
    fitting = min(room, (tuning.slabs + 1) * tuning.tile_bytes) // slab_bytes
    # A slab of few rows lasts until the next has come, and the ring makes better use of a third one's room.
    wanted = tuning.slabs if held_rows > MMA_ROWS else 2
    slabs = Slabs(max(2, min(wanted, fitting)), slab_depth, pitch)
    sum_rows = max(warps.along_k * held_rows, ceil_div(slabs.number * slab_bytes, row_bytes))
    spare, busy = room - sum_rows * row_bytes, _busy_time(warps, shape, depth, slabs, target)
    return Layout(warps, slabs, depth, (sum_rows, sum_pitch), spare, busy) if spare >= 0 else None


def _busy_time(warps: Warps, shape: Shape, tile_depth: int, slabs: Slabs, target: Target) -> float:
    """Of one round. Its warps move in step, so loads and arithmetic overlap only in part."""
    a_tile, a_slab, an_mma, a_load, a_pair = target.tuning.wide_cycles
    columns, count = warps.columns * shape.branches, warps.along_rows * warps.along_columns
    loads = count * (columns * shape.format.weight_bytes + warps.rows * X_BYTES) / 512 * a_load
    products = count * ceil_div(columns, 16) * warps.rows / MMA_ROWS / MMA_DEPTH * an_mma
    decoding = count * columns / 2 / WARP * a_pair * (shape.format.weight_bytes < 2)
    products *= shape.format.weight_terms
    each_k = max(loads, products + decoding) + min(loads, products + decoding) / 2
    tiles = ceil_div(shape.depth, tile_depth)
    cycles = tiles * (a_tile + tile_depth * each_k) + ceil_div(shape.depth, slabs.depth) * a_slab
    return cycles / target.tuning.cycles_per_ns
