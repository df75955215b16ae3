"""The cost model of a wide product: whether to use one, its split along k, its tiles and its warps.

Every task reads its rows of x through L2 once a round, so narrow tiles can cost more in x than in weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from jax_mpk.compiler.formats.streams import CHUNK_BYTES
from jax_mpk.compiler.integers import ceil_div, round_up
from jax_mpk.compiler.ir.dtypes import F32
from jax_mpk.compiler.ops.matmul import cost
from jax_mpk.compiler.ops.matmul.cost import MMA_COLUMNS, ProductTiling, Shape, waste
from jax_mpk.compiler.target import WARP, Target

_X_BYTES = 2
_X_CHUNK = CHUNK_BYTES // _X_BYTES
_MMA_ROWS, _MMA_DEPTH = 8, 16
_MAX_WARP_ROWS = 32
_X_REGISTERS = 32  # for a warp's rows of one block
_MAX_SPLITS = 8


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


@dataclass(frozen=True)
class WideTiling(ProductTiling):
    warps: Warps
    slabs: Slabs
    sums_shape: tuple[int, int] = field(repr=False)  # with room for every warp's part, and for the slabs
    busy_time: float = field(repr=False)  # of one round, were memory no limit


@lru_cache(maxsize=256)
def should_be_wide(shape: Shape, target: Target) -> bool:
    tuning, is_possible = target.tuning, target.has_ring and shape.format.uses_mma
    if not is_possible or shape.rows < tuning.wide_from_rows or not _splits(shape, target):
        return False
    if cost.feasible_depths(shape, target) != (shape.depth,):
        return True
    time = _time(shape, best_split(shape, target.workers, target), target.workers, target)
    # Behind a long stream of weights, a narrow product's polls take about three times as long.
    streams_long = shape.weight_bytes > 3 * target.shared_bytes * target.workers
    delay = 2 * shape.rows * shape.depth * _X_BYTES / tuning.poll_rate * streams_long
    return time + tuning.wide_margin < cost.best_time(shape, target) + delay


@lru_cache(maxsize=256)
def best_split(shape: Shape, workers: int, target: Target) -> int:
    if not _splits(shape, target):  # not with all its branches, which will then get a stage each
        shape = shape._replace(columns=shape.columns * shape.stride, branches=1, stride=1)
    return min(_splits(shape, target), key=lambda parts: _time(shape, parts, workers, target), default=1)


@lru_cache(maxsize=1024)
def best_tiling(shape: Shape, workers: int, target: Target) -> WideTiling | None:
    return min(_tilings(shape, workers, target), key=lambda tiling: tiling.time, default=None)


def _splits(shape: Shape, target: Target) -> list[int]:
    options = (p for p in shape.format.splits(shape.depth, _MAX_SPLITS) if shape.depth % (p * _X_CHUNK) == 0)
    return [parts for parts in options if any(_tilings(shape.split(parts), target.workers, target))]


def _time(shape: Shape, parts: int, workers: int, target: Target) -> float:
    tuning, tiling = target.tuning, best_tiling(shape.split(parts), workers, target)
    assert tiling is not None
    if parts == 1:
        return tiling.time
    # A norm's task adds up a whole row. An epilogue over branches or pairs loses its place, and needs a hop.
    readers = min(workers, shape.groups * shape.rows) if shape.groups * shape.columns < 1 << 14 else workers
    summing = parts * shape.output_bytes * (1 / readers + 2 / workers) / tuning.poll_rate
    return tiling.time + summing + tuning.hop * (2 if shape.branches * shape.stride > 1 else 0.5)


def _tilings(shape: Shape, workers: int, target: Target) -> Iterator[WideTiling]:
    tuning = target.tuning
    for most_rows in (tuning.wide_rows, tuning.wide_rows // 2):  # the second only if shared memory is short
        row_tiles = ceil_div(shape.rows, most_rows)
        tilings = [
            tiling
            for warps in _grids(shape, ceil_div(shape.rows, row_tiles), target)
            for tiling in _tilings_on(warps, shape, row_tiles, workers, target)
        ]
        if tilings:
            yield from tilings
            return


def _grids(shape: Shape, rows: int, target: Target) -> Iterator[Warps]:
    format, tuning = shape.format, target.tuning
    unit = max(MMA_COLUMNS, format.chunk_width)
    # Sums for each run of scales, or words that wait to be decoded, take a third of the registers.
    sums = tuning.warp_sums * 2 // 3 if format.scale_span or format.weight_bytes < 2 else tuning.warp_sums
    if format.zeros != "none" or (format.scale_span and format.weight_bytes == 1):
        sums = tuning.warp_sums // 2  # the sums of x, or twice the rows' runs, take more again
    for along_rows, along_columns in product((1, 2, 4), (1, 2, 4, 8)):
        own_rows = round_up(ceil_div(rows, along_rows), _MMA_ROWS)
        fits = own_rows <= _MAX_WARP_ROWS and own_rows * format.block // 2 // WARP <= _X_REGISTERS
        if not fits or along_rows * along_columns > tuning.warps:
            continue
        widest = sums * WARP // max(own_rows, 2 * _MMA_ROWS) // shape.branches
        needed = round_up(ceil_div(shape.columns * shape.stride, along_columns), unit)
        for columns in range(unit, min(widest, needed) + 1, unit):
            yield Warps(
                along_rows, along_columns, tuning.warps // along_rows // along_columns, own_rows, columns
            )


def _tilings_on(
    warps: Warps, shape: Shape, row_tiles: int, workers: int, target: Target
) -> Iterator[WideTiling]:
    format, tuning = shape.format, target.tuning
    rows, held_rows = ceil_div(shape.rows, row_tiles), warps.along_rows * warps.rows
    width, whole = warps.along_columns * warps.columns, round_up(shape.depth, format.block * warps.along_k)
    column_bytes, step = width * shape.branches * format.weight_bytes, format.block * warps.along_k
    slab_depth = min(whole, max(step, tuning.tile_bytes // (held_rows * _X_BYTES)))
    depth = min(format.depth_within(tuning.tile_bytes, shape.branches, width), slab_depth) // step * step
    if depth == 0:
        return
    slab_depth = slab_depth // depth * depth
    columns = min(width // shape.stride, shape.columns)
    groups, tiles = shape.groups * row_tiles, ceil_div(shape.columns, columns)
    rounds = ceil_div(tiles, max(1, workers // groups))

    # The padding puts neighbouring rows in different banks.
    pitch, sum_pitch = slab_depth + _X_CHUNK * format.along_k, round_up(width * shape.branches, 16) + 8
    runs = format.scale_slots(shape.depth)
    round_scales = runs * width * shape.branches * F32.itemsize
    room = target.local_bytes - tuning.spare_bytes // 4 - round_scales
    slab_bytes, row_bytes = held_rows * pitch * _X_BYTES, sum_pitch * F32.itemsize
    fitting = min(room, (tuning.slabs + 1) * tuning.tile_bytes) // slab_bytes
    # A slab of few rows lasts until the next has come, and the ring makes better use of a third one's room.
    wanted = tuning.slabs if held_rows > _MMA_ROWS else 2
    slabs = Slabs(max(2, min(wanted, fitting)), slab_depth, pitch)
    sum_rows = max(warps.along_k * held_rows, ceil_div(slabs.number * slab_bytes, row_bytes))
    if sum_rows * row_bytes > room:
        return
    if runs:
        spare = min(room - sum_rows * row_bytes + round_scales, tuning.held_scales * F32.itemsize)
        rounds = ceil_div(rounds, ceil_div(rounds, max(1, spare // round_scales)))

    strips = ceil_div(tiles, rounds)
    turns = ceil_div(groups * strips, workers) * rounds
    task_bytes, x_bytes = turns * column_bytes * shape.depth, turns * rows * shape.depth * _X_BYTES
    total = (
        groups * tiles * column_bytes * shape.depth * waste(format, width, min(depth, shape.depth), target)
    )
    memory = max(total / workers, task_bytes / tuning.catch_up) / target.worker_bandwidth
    # The tiles in flight are counted, not their bytes, so small ones leave memory idle.
    memory *= max(1, 0.7 * tuning.tile_bytes / (column_bytes * depth)) ** 0.5
    if format.k_major and not format.is_lossless and depth * format.weight_bytes < 128:
        memory *= tuning.short_run_penalty
    busy = _busy_time(warps, shape, depth, slabs, target)
    limits = memory, (task_bytes + x_bytes) / tuning.l2_rate, turns * busy
    time = 0.8 * max(limits) + 0.2 * sum(limits) + turns * tuning.wide_round_time
    sums_shape = sum_rows, sum_pitch
    head = groups * strips, rows, columns, strips, width, depth, time
    yield WideTiling(*head, warps, slabs, sums_shape, busy + tuning.wide_round_time)


def _busy_time(warps: Warps, shape: Shape, tile_depth: int, slabs: Slabs, target: Target) -> float:
    """Of one round. Its warps move in step, so loads and arithmetic overlap only in part."""
    a_tile, a_slab, an_mma, a_load, a_pair = target.tuning.wide_cycles
    columns, count = warps.columns * shape.branches, warps.along_rows * warps.along_columns
    loads = count * (columns * shape.format.weight_bytes + warps.rows * _X_BYTES) / 512 * a_load
    products = count * ceil_div(columns, 16) * warps.rows / _MMA_ROWS / _MMA_DEPTH * an_mma
    decoding = count * columns / 2 / WARP * a_pair * (shape.format.weight_bytes < 2)
    each_k = max(loads, products + decoding) + min(loads, products + decoding) / 2
    tiles = ceil_div(shape.depth, tile_depth)
    cycles = tiles * (a_tile + tile_depth * each_k) + ceil_div(shape.depth, slabs.depth) * a_slab
    return cycles / target.tuning.cycles_per_ns
