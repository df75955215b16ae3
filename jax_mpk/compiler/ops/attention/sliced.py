"""Attention whose heads are too wide for one warp, or whose keys come in two parts.

All warps share each tile, a slice of its features each. Its sums are too large for one task to gather, so a
long cache is always cut into parts that light work merges.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from jax_mpk.compiler.integers import ceil_div, round_up
from jax_mpk.compiler.ir.dtypes import F32
from jax_mpk.compiler.ops.attention.cost import MMA_ROWS, SLICE, WARP_SLOTS, AttentionTiling, Slicing
from jax_mpk.compiler.ops.attention.node import Attention
from jax_mpk.compiler.ops.base import Anchor
from jax_mpk.compiler.target import Target

_MAX_TILE_SLOTS = 64  # so that each fragment of its scores has a warp
_TABLE_BYTES = 8192  # left for the cache's new rows, and the like


@dataclass(frozen=True, eq=False, repr=False)
class SlicedAttention(Attention):
    piece_slots: int

    @cached_property
    def slicing(self) -> Slicing:
        first, *_ = self.keys
        prefix = first.stream.at({first.k: self.v.index}) if self.v.size <= first.k.size else None
        key_slices = sum(ceil_div(part.k.size, SLICE) for part in self.keys)
        value_slices = 0 if prefix == self.value else ceil_div(self.v.size, SLICE)
        return Slicing(key_slices, value_slices, self.piece_slots)

    @property
    def slot_bytes(self) -> int:
        values = self.v.size * self.value.dtype.itemsize * bool(self.slicing.value_slices)
        return sum(part.slot_bytes for part in self.keys) + values

    def tile(self, anchor: Anchor, workers: int, target: Target) -> AttentionTiling:
        """Rows are spread over idle workers, down to a tensor core's worth, and further for a short cache."""
        is_short = ceil_div(self.tiles, self.parts) <= target.tuning.sliced_solo_tiles
        spread = min(workers // self.g.size, ceil_div(self.m.size, 1 if is_short else MMA_ROWS))
        rows = ceil_div(self.m.size, max(self._fewest_row_tiles(target), spread))
        return AttentionTiling(self.g.size * ceil_div(self.m.size, rows), 1, rows, 1, 0)

    def _fewest_row_tiles(self, target: Target) -> int:
        query = round_up(self.slicing.key_slices * SLICE + 1, MMA_ROWS) * self.query_dtype.itemsize
        room = target.local_bytes - _TABLE_BYTES
        most = min(target.tuning.sliced_rows, room // (query + (self.v.size + 2) * F32.itemsize))
        while most * query + self.slicing.exchanged_bytes(most, self.tile_slots, target) > room:
            most -= 1
        return ceil_div(self.m.size, most)

    def _best_parts(self, workers: int, target: Target) -> int:
        if self.tiles <= target.tuning.sliced_solo_tiles:
            return 1
        tasks = workers // (self.g.size * self._fewest_row_tiles(target))
        return self._balanced_parts(tasks, target.tuning.sliced_tile_time, target)


def slots_per_tile_and_piece(slots: int, widest_bytes: int, target: Target) -> tuple[int, int]:
    """A tile's keys may have to wait in the ring, which must still have room to load ahead."""
    piece = WARP_SLOTS * (2 if 2 * WARP_SLOTS * widest_bytes <= target.tuning.tile_bytes else 1)
    tile, room = piece, (target.shared_bytes - target.local_bytes) * 3 // 5
    while tile < min(slots, _MAX_TILE_SLOTS) and 2 * tile * widest_bytes <= room:
        tile *= 2
    return tile, piece
