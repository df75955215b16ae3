"""The cost model of a wide product: whether to use one, its split along k, its tiles and its warps.

Every task reads its rows of x through L2 once a round, so narrow tiles can cost more in x than in weights.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from jax_mpk.compiler.formats.weights import Format
from jax_mpk.compiler.integers import ceil_div
from jax_mpk.compiler.ir.dtypes import F32
from jax_mpk.compiler.ops.matmul import cost, warp_layouts, warpgroup_layouts
from jax_mpk.compiler.ops.matmul.cost import ProductTiling, Shape, waste
from jax_mpk.compiler.ops.matmul.wide_layout import (
    X_BYTES,
    X_CHUNK,
    Batches,
    Layout,
    Slabs,
    Warps,
)
from jax_mpk.compiler.target import Target

_MAX_SPLITS = 8


@dataclass(frozen=True)
class WideTiling(ProductTiling):
    warps: Warps
    slabs: Slabs
    batches: Batches | None
    sums_shape: tuple[int, int] = field(repr=False)
    busy_time: float = field(repr=False)  # of one round, were memory no limit


def most_rows(format: Format, target: Target) -> int:
    """That share one read of the weights."""
    if warpgroup_layouts.takes(format, target):
        return target.tuning.warpgroup_rows
    return target.tuning.wide_rows if format.uses_mma and target.has_ring else target.tuning.product_rows


@lru_cache(maxsize=256)
def should_be_wide(shape: Shape, target: Target) -> bool:
    tuning, is_possible = target.tuning, target.has_ring and shape.format.uses_mma
    if not is_possible or shape.rows < tuning.wide_from_rows or not feasible_splits(shape, target):
        return False
    if cost.feasible_depths(shape, target) != (shape.depth,):
        return True
    time = _time(shape, best_split(shape, target.workers, target), target.workers, target)
    # Behind a long stream of weights, a narrow product's polls take about three times as long.
    # So do those of an x that takes many batches of loads.
    streams_long = shape.weight_bytes > 3 * target.shared_bytes * target.workers
    x_bytes = shape.rows * shape.depth * X_BYTES
    delay = 2 * x_bytes / tuning.poll_rate * (streams_long or x_bytes > tuning.gathered_bytes)
    return time + tuning.wide_margin < cost.best_time(shape, target) + delay


@lru_cache(maxsize=256)
def best_split(shape: Shape, workers: int, target: Target) -> int:
    if not feasible_splits(shape, target):  # not with all its branches, which will then get a stage each
        shape = shape._replace(columns=shape.columns * shape.stride, branches=1, stride=1)
    return min(
        feasible_splits(shape, target), key=lambda parts: _time(shape, parts, workers, target), default=1
    )


@lru_cache(maxsize=1024)
def best_tiling(shape: Shape, workers: int, target: Target) -> WideTiling | None:
    def time(tiling: WideTiling) -> float:
        return tiling.time + target.tuning.warpgroup_margin * (tiling.batches is not None)

    return min(_tilings(shape, workers, target), key=time, default=None)


def feasible_splits(shape: Shape, target: Target) -> list[int]:
    options = (p for p in shape.format.splits(shape.depth, _MAX_SPLITS) if shape.depth % (p * X_CHUNK) == 0)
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
    def in_row_tiles(
        layouts: Callable[[Shape, int, Target], Iterator[Layout]], most: int
    ) -> list[WideTiling]:
        row_tiles = ceil_div(shape.rows, most)
        found = layouts(shape, ceil_div(shape.rows, row_tiles), target)
        return [_tiling(layout, shape, row_tiles, workers, target) for layout in found]

    tuning = target.tuning
    # The second only if shared memory is short.
    yield from in_row_tiles(warp_layouts.layouts, tuning.wide_rows) or in_row_tiles(
        warp_layouts.layouts, tuning.wide_rows // 2
    )
    # Eight rows gain about 1% by it, and a kernel with wgmma cannot be compiled in parts.
    if warpgroup_layouts.takes(shape.format, target) and shape.rows >= tuning.warpgroup_from_rows:
        yield from in_row_tiles(warpgroup_layouts.layouts, tuning.warpgroup_rows)
        # With half the rows, a tile may have twice the columns, and a narrow matrix busies more workers.
        if 2 * shape.rows > tuning.warpgroup_rows:
            yield from in_row_tiles(warpgroup_layouts.layouts, tuning.warpgroup_rows // 2)


def _tiling(layout: Layout, shape: Shape, row_tiles: int, workers: int, target: Target) -> WideTiling:
    format, tuning, depth = shape.format, target.tuning, layout.tile_depth
    rows, width = ceil_div(shape.rows, row_tiles), layout.warps.along_columns * layout.warps.columns
    columns, column_bytes = (
        min(width // shape.stride, shape.columns),
        width * shape.branches * format.weight_bytes,
    )
    groups, tiles = shape.groups * row_tiles, ceil_div(shape.columns, columns)
    rounds = ceil_div(tiles, max(1, workers // groups))
    if scales := shape.scale_bytes(width):
        spare = min(layout.spare_bytes + scales, tuning.held_scales * F32.itemsize)
        rounds = ceil_div(rounds, ceil_div(rounds, max(1, spare // scales)))

    strips = ceil_div(tiles, rounds)
    turns = ceil_div(groups * strips, workers) * rounds
    task_bytes, x_bytes = turns * column_bytes * shape.depth, turns * rows * shape.depth * X_BYTES
    total = (
        groups * tiles * column_bytes * shape.depth * waste(format, width, min(depth, shape.depth), target)
    )
    # Tasks with the same columns that run in step share each read from memory, through L2.
    sharers = row_tiles if layout.batches and groups * strips <= workers else 1
    # Each still waits for its own copy, with no more tiles in flight than any other.
    memory = max(total / workers / sharers, task_bytes / tuning.catch_up) / target.worker_bandwidth
    # The tiles in flight are counted, not their bytes, so small ones leave memory idle.
    memory *= max(1, 0.7 * tuning.tile_bytes / (column_bytes * depth)) ** 0.5
    if format.k_major and not format.is_lossless and depth * format.weight_bytes < 128:
        memory *= tuning.short_run_penalty
    l2_rate = tuning.warpgroup_l2_rate if layout.batches else tuning.l2_rate
    limits = memory, (task_bytes + x_bytes) / l2_rate, turns * layout.busy_time
    time = 0.8 * max(limits) + 0.2 * sum(limits) + turns * tuning.wide_round_time
    time *= tuning.large_tile_penalty if column_bytes * depth > tuning.tile_bytes else 1
    head = groups * strips, rows, columns, strips, width, depth, time
    busy = layout.busy_time + tuning.wide_round_time
    return WideTiling(*head, layout.warps, layout.slabs, layout.batches, layout.sums_shape, busy)
