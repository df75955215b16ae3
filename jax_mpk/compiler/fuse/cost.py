"""The cost model: how a wave's workers are shared out, and how each anchor is cut into tasks.

Times are nanoseconds. Only shapes and the target's properties enter.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from jax_mpk.compiler.fuse.epilogue import Anchor
from jax_mpk.compiler.fuse.heavy import CHUNK_BYTES, MMA_COLUMNS, Attention, Format, Product
from jax_mpk.compiler.ir.dtypes import F32
from jax_mpk.compiler.machine import Machine, ceil_div, round_up
from jax_mpk.compiler.target import KB

HOP = 1500  # from one SM's store to the first result of another that polls it
ROUND = 120  # the barriers and the epilogue between two tiles of columns
SHARED_RATE = 110  # bytes a nanosecond from the ring into products
POLL_RATE = 40  # bytes a nanosecond from L2, with every SM reading
CATCH_UP = 1.4  # how far beyond its fair share of bandwidth one SM can pull
MAX_ROWS = 16  # of one tensor-core product
_MAX_SUMMED_BYTES = 40 * KB
_MAX_POLLED_PARTS = 16  # a reader of more would spill registers
SCALE_PADDING = 4  # after each column's scales, so that columns fall in different banks
_MAX_SCALES = 8192  # that one task holds
_SPARE_BYTES = 8 * KB  # of a task's shared memory, for its generated phases


class _Shape(NamedTuple):
    """All that the cost of a product depends on."""

    groups: int
    rows: int
    columns: int
    depth: int
    branches: int
    stride: int
    format: Format

    @classmethod
    def of(cls, anchor: Anchor) -> "_Shape":
        p = anchor.heavy
        assert isinstance(p, Product)
        sizes = p.g.size, p.m.size, anchor.column.size, p.k.size, len(anchor.branches), anchor.stride
        return cls(*sizes, p.format)

    @property
    def output_bytes(self) -> int:
        return self.groups * self.rows * self.columns * self.branches * self.stride * F32.itemsize


@dataclass(frozen=True)
class ProductTiling:
    """A task has one group, `rows` rows, and every `lanes`-th tile of `columns` columns."""

    rows: int
    columns: int
    lanes: int
    padded_width: int  # of a branch's part of a tile, in the weight's columns
    tile_depth: int
    time: float


@dataclass(frozen=True)
class AttentionTiling:
    rows: int
    splits: int
    solo_tiles: int  # a span up to this long is not split


def streamed_bytes(anchor: Anchor) -> int:
    heavy = anchor.heavy
    if isinstance(heavy, Attention):
        return heavy.g.size * heavy.s.size * heavy.slot_bytes
    per_column = heavy.g.size * heavy.k.size * heavy.format.weight_bytes
    return int(per_column * anchor.column.size * anchor.stride * len(anchor.branches))


def share_workers(wave: Sequence[Anchor], machine: Machine) -> list[int]:
    """Workers in proportion to bytes. With too few to divide well, the stages take turns on all of them.

    Attention takes turns with products too, since how much of its cache it reads is not known yet.
    """
    totals: Counter[type] = Counter()
    for anchor in wave:
        totals[type(anchor.heavy)] += streamed_bytes(anchor)
    if machine.workers < 4 * len(wave):
        return [machine.workers] * len(wave)
    return [max(1, machine.workers * streamed_bytes(one) // totals[type(one.heavy)]) for one in wave]


def is_cheap_to_sum(anchor: Anchor, parts: int) -> bool:
    """Whether each reader should add up the partial products itself."""
    return parts * _Shape.of(anchor).output_bytes <= _MAX_SUMMED_BYTES


def choose_splits(wave: Sequence[Anchor], machine: Machine) -> list[int]:
    return [
        _best_split(_Shape.of(anchor), share, machine) if isinstance(anchor.heavy, Product) else 1
        for anchor, share in zip(wave, share_workers(wave, machine), strict=True)
    ]


@lru_cache(maxsize=256)
def _best_split(shape: _Shape, workers: int, machine: Machine) -> int:
    def time(parts: int) -> float:
        part = shape._replace(groups=shape.groups * parts, depth=shape.depth // parts)
        tiling = _best_tiling(part, workers, machine)
        if tiling is None:
            return float("inf")
        if parts == 1:
            return tiling.time
        summed = parts * shape.output_bytes
        if summed <= _MAX_SUMMED_BYTES:
            return tiling.time + ROUND + summed / POLL_RATE
        # The parts are cleared, written and read back, at the cost of the weights' stream.
        return tiling.time + ROUND + HOP + 500 + 3 * summed / workers / machine.worker_bandwidth

    options = [parts for parts in shape.format.splits(shape.depth) if time(parts) < float("inf")]
    return min(options, key=lambda parts: (parts > _MAX_POLLED_PARTS, time(parts)))


def tile_product(anchor: Anchor, workers: int, machine: Machine) -> ProductTiling:
    tiling = _best_tiling(_Shape.of(anchor), workers, machine)
    assert tiling is not None, "the split leaves a depth that fits"
    return tiling


@lru_cache(maxsize=1024)
def _best_tiling(shape: _Shape, workers: int, machine: Machine) -> ProductTiling | None:
    return min(_tilings(shape, workers, machine), key=lambda tiling: tiling.time, default=None)


def _tilings(shape: _Shape, workers: int, machine: Machine) -> Iterator[ProductTiling]:
    format = shape.format
    unit, whole = max(MMA_COLUMNS, format.chunk_width), round_up(shape.depth, format.block)
    row_bytes = whole * format.x_dtype.itemsize + CHUNK_BYTES
    most_rows = min(MAX_ROWS if format.uses_mma else MAX_ROWS // 2, machine.operand_bytes // row_bytes)
    if most_rows == 0:
        return
    row_tiles = ceil_div(shape.rows, most_rows)
    rows, groups = ceil_div(shape.rows, row_tiles), shape.groups * row_tiles
    # Sums for all of a tile's columns stay in registers, and then in what the operand leaves.
    room = machine.local_bytes - rows * row_bytes - _SPARE_BYTES
    runs = shape.depth // format.scale_span + SCALE_PADDING if format.scale_span else 0
    most_scales = min(_MAX_SCALES, room // 2 // F32.itemsize) if runs else 0
    widest = (room - most_scales * F32.itemsize) // (machine.warps * rows * F32.itemsize)
    if machine.has_ring:
        in_registers = _widest_in_registers(format, rows)
        widest = min(widest, in_registers, int(machine.tile_bytes / (format.block * format.weight_bytes)))
    for width in range(unit, max(widest // shape.branches, unit) + 1, unit):
        columns = min(width // shape.stride, shape.columns)
        tiles = ceil_div(shape.columns, columns)
        rounds = ceil_div(tiles, max(1, workers // groups))
        if runs:
            held = most_scales // (runs * width * shape.branches)
            if held == 0:
                return
            rounds = ceil_div(rounds, ceil_div(rounds, held))
        lanes = ceil_div(tiles, rounds)
        passes = ceil_div(groups * lanes, workers)
        column_bytes = width * shape.branches * format.weight_bytes
        depth = int(machine.tile_bytes / column_bytes)
        step = format.block * machine.warps if depth >= format.block * machine.warps else format.block
        depth = whole if whole <= depth or not machine.has_ring else max(depth // step, 1) * step

        task_bytes = passes * rounds * column_bytes * shape.depth
        run = (min(depth, shape.depth) if format.k_major else width) * format.itemsize
        run //= format.packed_k if format.k_major else format.packed_n
        total = groups * tiles * column_bytes * shape.depth * _waste(run, machine)
        memory = (
            max(total / workers, task_bytes / (CATCH_UP if machine.has_ring else 1))
            / machine.worker_bandwidth
        )
        prologue = rows * row_bytes / POLL_RATE + HOP / 2 * (passes > 1)
        overhead = passes * (prologue + rounds * (ROUND + 20 * ceil_div(shape.depth, depth)))
        yield ProductTiling(rows, columns, lanes, width, depth, memory + task_bytes / SHARED_RATE + overhead)
        if columns == shape.columns:
            return


def _widest_in_registers(format: Format, rows: int) -> int:
    """The most columns, of all branches, that a warp can sum without spilling."""
    if not format.uses_mma:
        return MMA_COLUMNS * min(24 // rows, 16)
    return 64 if format.k_major else 96 if rows > MMA_COLUMNS else 128


def _waste(run: int, machine: Machine) -> float:
    """How much longer memory takes when it is read in runs of so many bytes."""
    if not machine.has_ring:
        return 1 + 128 / run
    return 1.4 if run % 32 else 1.12 if run % 64 else 1.02 if run < 128 else 1


def tile_attention(attention: Attention, workers: int, machine: Machine) -> AttentionTiling:
    most_rows = MAX_ROWS if attention.k.size + attention.v.size <= 128 else MAX_ROWS // 2
    row_bytes = (attention.v.size + 2) * F32.itemsize * machine.warps
    most_rows = min(most_rows, machine.local_bytes // 2 // row_bytes)
    row_tiles = ceil_div(attention.m.size, most_rows)
    # What the ring holds before the query arrives costs one SM less to finish than a hop to share it.
    solo_tiles = max(128 * KB // (attention.tile_slots * attention.slot_bytes), 256 // attention.tile_slots)
    splits = min(workers // (attention.g.size * row_tiles), attention.tiles // 2, 16)
    if attention.tiles <= solo_tiles:
        splits = 1
    return AttentionTiling(ceil_div(attention.m.size, row_tiles), max(splits, 1), solo_tiles)
