"""The cost model of a product: its split along k, its tiles, and its teams of warps.

Times are nanoseconds. Only shapes and the target's properties enter.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from jax_mpk.compiler.formats.streams import CHUNK_BYTES
from jax_mpk.compiler.formats.weights import Format
from jax_mpk.compiler.integers import ceil_div, round_up
from jax_mpk.compiler.ir.dtypes import F32
from jax_mpk.compiler.target import Target

MMA_COLUMNS = 8
_MAX_SPLITS = 32
_DECODING = 3  # instructions for each weight, beside one for each row
_MAX_FORCED_SPLITS = 256  # for a depth that fits in no fewer parts


class Shape(NamedTuple):
    """All that the cost of a product depends on."""

    groups: int
    rows: int
    columns: int
    depth: int
    branches: int
    stride: int
    format: Format

    @property
    def output_bytes(self) -> int:
        return self.groups * self.rows * self.columns * self.branches * self.stride * F32.itemsize

    @property
    def weight_bytes(self) -> int:
        columns = self.columns * self.stride * self.branches
        return int(self.groups * self.depth * self.format.weight_bytes * columns)

    def scale_bytes(self, width: int) -> int:
        """Of shared memory, at most, for a tile with so many columns of each branch."""
        return self.format.scale_slots(self.depth) * width * self.branches * F32.itemsize

    def split(self, parts: int) -> "Shape":
        return self._replace(groups=self.groups * parts, depth=self.depth // parts)


@dataclass(frozen=True)
class ProductTiling:
    """A task has one group, `rows` rows, and a strip: every `strips`-th tile of `columns` columns.

    It takes one tile a round. With 3 strips and 8 tiles:

        tile   0 1 2 3 4 5 6 7
        strip  0 1 2 0 1 2 0 1
        round  0 0 0 1 1 1 2 2
    """

    tasks: int
    rows: int
    columns: int
    strips: int
    padded_width: int  # of a branch's part of a tile, in the weight's columns
    tile_depth: int
    time: float = field(repr=False)


@lru_cache(maxsize=256)
def feasible_splits(shape: Shape, target: Target) -> tuple[int, ...]:
    """The numbers of parts along k at which some tiling fits."""
    options = shape.format.splits(shape.depth, _MAX_FORCED_SPLITS)
    fitting = [parts for parts in options if any(_tilings(shape.split(parts), target.workers, target))]
    return tuple([parts for parts in fitting if parts <= _MAX_SPLITS] or fitting[:1])


def feasible_depths(shape: Shape, target: Target) -> tuple[int, ...]:
    """The depth, or if that splits evenly into no parts that fit, a head which does and a short tail.

    107 groups of 128 become 96 and 11. There are none for a depth of millions.
    """
    if any(parts <= _MAX_SPLITS for parts in feasible_splits(shape, target)):
        return (shape.depth,)
    for parts in (_MAX_SPLITS, _MAX_FORCED_SPLITS):
        tail = shape.depth % (parts * shape.format.grain)
        depths = tuple(filter(None, (shape.depth - tail, tail)))
        if all(feasible_splits(shape._replace(depth=depth), target) for depth in depths):
            return depths
    return ()


def is_cheap_to_sum(shape: Shape, parts: int, target: Target) -> bool:
    """Whether each reader should add up the partial products itself."""
    return parts * shape.output_bytes <= target.tuning.summed_bytes


def best_split(shape: Shape, workers: int, target: Target) -> int:
    return _best_split(shape, workers, target)[0]


def best_time(shape: Shape, target: Target) -> float:
    """With all the workers, and the split that suits it."""
    return _best_split(shape, target.workers, target)[1]


@lru_cache(maxsize=256)
def _best_split(shape: Shape, workers: int, target: Target) -> tuple[int, float]:
    tuning = target.tuning
    if not feasible_splits(shape, target):  # not with all its branches, which will then get a stage each
        shape = shape._replace(columns=shape.columns * shape.stride, branches=1, stride=1)

    def time(parts: int) -> float:
        tiling, summed = best_tiling(shape.split(parts), workers, target), parts * shape.output_bytes
        assert tiling is not None
        if parts == 1:
            return tiling.time
        if is_cheap_to_sum(shape, parts, target):
            return tiling.time + tuning.round_time + summed / tuning.poll_rate
        # The parts are cleared, written and read back, at the cost of the weights' stream.
        traffic = 3 * summed / workers / target.worker_bandwidth
        return tiling.time + tuning.round_time + tuning.hop + tuning.summing_stage + traffic

    def rank(parts: int) -> tuple[bool, float]:
        """A long task multiplies while memory delivers, so a few more tasks are worth less than a hop."""
        tiling = best_tiling(shape.split(parts), workers, target)
        assert tiling is not None
        overlapped = max(shape.weight_bytes / min(tiling.tasks, workers) - tuning.overlapped_bytes, 0)
        return parts > tuning.polled_parts, time(parts) - overlapped / tuning.ring_rate * target.has_ring

    best = min(feasible_splits(shape, target), key=rank)
    return best, time(best)


@lru_cache(maxsize=1024)
def best_tiling(shape: Shape, workers: int, target: Target) -> ProductTiling | None:
    return min(_tilings(shape, workers, target), key=lambda tiling: tiling.time, default=None)


def _tilings(shape: Shape, workers: int, target: Target) -> Iterator[ProductTiling]:
    format, tuning = shape.format, target.tuning
    unit, whole = max(MMA_COLUMNS, format.chunk_width), round_up(shape.depth, format.block)
    row_bytes = whole * format.x_dtype.itemsize + CHUNK_BYTES
    most_rows = min(tuning.product_rows // (1 if format.uses_mma else 2), target.operand_bytes // row_bytes)
    if most_rows == 0:
        return
    row_tiles = ceil_div(shape.rows, most_rows)
    rows, groups = ceil_div(shape.rows, row_tiles), shape.groups * row_tiles
    # Sums for all of a tile's columns stay in registers, and then in what the operand leaves.
    room = target.local_bytes - rows * row_bytes - tuning.spare_bytes
    runs = format.scale_slots(shape.depth)
    # The shortest groups would otherwise take several tasks a worker, each with its own wait for x.
    allowed = tuning.held_scales * (2 if format.has_short_spans else 1)
    most_scales = min(allowed, room // 2 // F32.itemsize) if runs else 0
    widest = (room - most_scales * F32.itemsize) // (tuning.warps * rows * F32.itemsize)
    if target.has_ring:
        in_registers = min(_widest_in_registers(format, rows), tuning.product_columns)
        widest = min(widest, in_registers, int(tuning.tile_bytes / (format.block * format.weight_bytes)))
    for width in range(unit, max(widest // shape.branches, unit) + 1, unit):
        columns = min(width // shape.stride, shape.columns)
        tiles = ceil_div(shape.columns, columns)
        rounds = ceil_div(tiles, max(1, workers // groups))
        if runs:
            held = most_scales // (runs * width * shape.branches)
            if held == 0:
                return
            rounds = ceil_div(rounds, ceil_div(rounds, held))
        strips = ceil_div(tiles, rounds)
        passes = ceil_div(groups * strips, workers)
        column_bytes = width * shape.branches * format.weight_bytes
        depth = format.depth_within(tuning.tile_bytes, shape.branches, width)
        step = format.block * tuning.warps if depth >= format.block * tuning.warps else format.block
        if format.is_lossless and target.has_ring:  # its tiles fill the ring worst, and a team has two warps
            step = format.block * min(2, max(depth // format.block, 1))
        depth = whole if whole <= depth or not target.has_ring else max(depth // step, 1) * step

        task_bytes = passes * rounds * column_bytes * shape.depth
        total = (
            groups
            * tiles
            * column_bytes
            * shape.depth
            * waste(format, width, min(depth, shape.depth), target)
        )
        memory = (
            max(total / workers, task_bytes / (tuning.catch_up if target.has_ring else 1))
            / target.worker_bandwidth
        )
        prologue = rows * row_bytes / tuning.poll_rate + tuning.hop / 2 * (passes > 1)
        overhead = passes * (
            prologue + rounds * (tuning.round_time + tuning.tile_time * ceil_div(shape.depth, depth))
        )
        time = memory + task_bytes / tuning.ring_rate + overhead
        yield ProductTiling(groups * strips, rows, columns, strips, width, depth, time)
        if columns == shape.columns:
            return


def _widest_in_registers(format: Format, rows: int) -> int:
    """The most columns, of all branches, that a warp can sum without spilling."""
    if not format.uses_mma:
        return MMA_COLUMNS * min(24 // rows, 16)
    is_narrow = format.k_major or format.is_lossless or format.packed_k > 2 or format.zeros != "none"
    is_narrow |= format.scaling != "after"
    return 64 if is_narrow else 96 if rows > MMA_COLUMNS else 128


def waste(format: Format, width: int, depth: int, target: Target) -> float:
    """How much longer memory takes for the short runs of bytes in such a tile."""
    if format.is_lossless:
        return 1
    run = (
        depth * format.itemsize // format.packed_k
        if format.k_major
        else width * format.itemsize // format.packed_n
    )
    if not target.has_ring:
        return 1 + 128 / run
    ragged, narrow, short = target.tuning.run_penalties
    is_paged = format.k_major and format.weight_bytes == 2 and run < 512
    paged = target.tuning.page_penalties[run >= 256] if is_paged else 1
    return ragged if run % 32 else narrow if run % 64 else short if run < 128 else paged


def cycles(tiling: ProductTiling, shape: Shape, teams: int, target: Target) -> int:
    """Of one round, if so many teams of warps take turns at the ring's tiles.

    More teams wait for fewer tiles each, but take longer over the last one.
    """
    format, (a_tile, a_block, a_wide_fragment, a_fragment) = shape.format, target.tuning.team_cycles
    along_k = format.along_k if format.uses_mma else 1
    fragments = shape.branches * (tiling.padded_width // MMA_COLUMNS) * along_k
    block = a_block + fragments * (a_wide_fragment if format.weight_bytes == 2 else a_fragment)
    blocks = tiling.tile_depth // format.block
    each = a_tile + ceil_div(blocks * teams, target.tuning.warps) * block
    return ceil_div(ceil_div(ceil_div(shape.depth, format.block), blocks), teams) * each + each // 2


def busy_time(tiling: ProductTiling, shape: Shape, target: Target) -> float:
    """Of one round, were memory no limit."""
    tuning, weights = target.tuning, shape.branches * tiling.padded_width * shape.depth
    in_float = weights * (tiling.rows + _DECODING) / tuning.float_rate * (not shape.format.uses_mma)
    return tuning.round_time + max(cycles(tiling, shape, 2, target) / tuning.cycles_per_ns, in_float)


def best_teams(tiling: ProductTiling, shape: Shape, idle_tiles: int, target: Target) -> int:
    """A team can skip the others' tiles only if the ring has as many that are not in flight."""
    options = [1, *(teams for teams in (2, 4) if teams <= idle_tiles)]
    return min(options, key=lambda teams: cycles(tiling, shape, teams, target))


def held_registers(tiling: ProductTiling, shape: Shape, target: Target) -> int | None:
    """Of each thread, for a whole round's weights as tensor cores take them. None if they need decoding."""
    format = shape.format
    if not format.uses_mma or format.weight_bytes != 2 or format.scale_span or tiling.rows > MMA_COLUMNS:
        return None
    turns = ceil_div(shape.depth, format.block * target.tuning.warps)
    return turns * 8 * ceil_div(shape.branches * tiling.padded_width, 2 * MMA_COLUMNS)
