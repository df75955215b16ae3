"""Attention whose heads are too wide for one warp, or whose keys come in two parts.

All warps share each tile, a slice of its features each. Its sums are too large for one task to gather, so a
long cache is cut into parts that light work merges.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

from jax_mpk.compiler.integers import ceil_div, round_up
from jax_mpk.compiler.ir.dataflow import Dataflow
from jax_mpk.compiler.ir.dtypes import F32, NARROW_FLOATS
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import Expr, apply, from_index, load, select, within
from jax_mpk.compiler.ir.graph import Pin, axes
from jax_mpk.compiler.ir.index import ZERO, Index, Var, indices_of
from jax_mpk.compiler.ir.rewrite import Rewriter
from jax_mpk.compiler.ops.attention import softmax
from jax_mpk.compiler.ops.attention.cost import MMA_ROWS, SLICE, WARP_SLOTS, AttentionTiling, Slicing
from jax_mpk.compiler.ops.attention.node import Attention
from jax_mpk.compiler.ops.base import Anchor
from jax_mpk.compiler.target import Target

_MAX_TILE_SLOTS = 64  # so that each fragment of its scores has a warp
_TABLE_BYTES = 8192  # left for the cache's new rows, and the like


@dataclass(frozen=True, eq=False, repr=False)
class SlicedAttention(Attention):
    """Each group visits every `parts`-th tile of its span."""

    piece_slots: int
    parts: int = 1

    @property
    def takes_epilogue(self) -> bool:
        return self.parts == 1

    @cached_property
    def slicing(self) -> Slicing:
        first, *_ = self.keys
        prefix = first.stream.at({first.k: self.v.index}) if self.v.size <= first.k.size else None
        key_slices = sum(ceil_div(part.k.size, SLICE) for part in self.keys)
        value_slices = 0 if prefix == self.value else ceil_div(self.v.size, SLICE)
        return Slicing(key_slices, value_slices, self.parts, self.piece_slots)

    @property
    def slot_bytes(self) -> int:
        values = self.v.size * self.value.dtype.itemsize * bool(self.slicing.value_slices)
        return sum(part.slot_bytes for part in self.keys) + values

    def streamed_bytes(self, anchor: Anchor) -> int:
        return super().streamed_bytes(anchor) // self.parts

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

    def split(self, anchor: Anchor, workers: int, target: Target, flow: Dataflow, editor: Editor) -> None:
        tuning, row_tiles = target.tuning, self._fewest_row_tiles(target)
        # Each part's sums are cleared, written and read back.
        part_ns = 3 * self.size * F32.itemsize / target.bandwidth * 1e9
        balanced = round(math.sqrt(self.tiles * tuning.sliced_tile_time / part_ns))
        parts = min(workers // (self.g.size * row_tiles), self.tiles, balanced, tuning.sliced_parts)
        if parts < 2 or self.tiles <= tuning.sliced_solo_tiles:
            return
        editor.redefine(self, self._merged(self._in_parts(parts, editor), editor))
        editor.pin(anchor.output, anchor.output.pin or Pin())
        if anchor.output.dtype in NARROW_FLOATS:
            editor.update(anchor.output, is_rounded=True)

    def _in_parts(self, parts: int, editor: Editor) -> SlicedAttention:
        g = Var("g", parts * self.g.size)
        moved = self.changed(Rewriter({self.g: g.index % self.g.size}))
        span = apply("add", moved.span[0], from_index(g.index // self.g.size)), moved.span[1]
        shape = g.size, *self.shape[1:]
        return replace(moved, number=editor.next_number(), shape=shape, g=g, span=span, parts=parts)

    def _merged(self, partial: SlicedAttention, editor: Editor) -> Expr:
        """Its own element, from those of its parts."""
        part, (g, m, column), size = Var("part", partial.parts), axes(self.shape), self.v.size
        at_g, at_m = indices_of((g, m))

        def of_part(column: Index) -> Expr:
            return load(partial, (part.index * g.size + at_g, at_m, column))

        own_top = of_part(ZERO + size)
        top = editor.reduce("max", [g, m], [part], own_top, F32, self.source)
        is_empty = apply("eq", own_top, softmax.MINUS_INFINITY)
        factor = select(is_empty, softmax.ZERO, apply("exp", apply("sub", own_top, top)))
        factor = editor.node([part, g, m], factor, F32, self.source)

        term = apply("mul", of_part(column.index), factor)
        total = editor.reduce("add", [g, m, column], [part], term, F32, self.source)
        return select(within(column.index - size, 1), top, total)


def slots_per_tile_and_piece(slots: int, widest_bytes: int, target: Target) -> tuple[int, int]:
    """A tile's keys may have to wait in the ring, which must still have room to load ahead."""
    piece = WARP_SLOTS * (2 if 2 * WARP_SLOTS * widest_bytes <= target.tuning.tile_bytes else 1)
    tile, room = piece, (target.shared_bytes - target.local_bytes) * 3 // 5
    while tile < min(slots, _MAX_TILE_SLOTS) and 2 * tile * widest_bytes <= room:
        tile *= 2
    return tile, piece
