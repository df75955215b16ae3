"""Attention over tiles of query rows, in the tensor IR: one operation sums by pieces, and another merges."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self, cast

from jax_mpk.compiler.formats.streams import CHUNK_BYTES, Stream
from jax_mpk.compiler.integers import ceil_div, round_up
from jax_mpk.compiler.ir.dtypes import F32
from jax_mpk.compiler.ir.expr import Expr, clamp, from_index, load
from jax_mpk.compiler.ir.graph import Change, axes
from jax_mpk.compiler.ir.index import Var, indices_of
from jax_mpk.compiler.ir.relabel import tile_start
from jax_mpk.compiler.ir.rewrite import Rewriter, substitute
from jax_mpk.compiler.ir.tasks import Call
from jax_mpk.compiler.ops.attention.crews import Crews
from jax_mpk.compiler.ops.attention.node import Attention
from jax_mpk.compiler.ops.attention.tiled_calls import MergeCall, TiledCall
from jax_mpk.compiler.ops.base import Anchor, Operation, Tiling
from jax_mpk.compiler.target import Target

if TYPE_CHECKING:
    from jax_mpk.compiler.passes.materialise.builder import TaskBuilder

_MERGED_VALUES = 32  # in each thread's registers


class RowTiling(NamedTuple):
    tasks: int
    rows: int


@dataclass(frozen=True, eq=False, repr=False)
class TiledAttention(Operation):
    """The partial sums of every warp of every piece. Only those of the pieces that a step has are written."""

    kind = "tiled_attention"

    whole: Attention  # whose query and caches are in memory by now
    crews: Crews

    @property
    def bodies(self) -> tuple[Expr, ...]:
        return *self.whole.bodies, *self.crews.exprs

    def changed(self, change: Change) -> Self:
        return replace(self, whole=self.whole.changed(change), crews=self.crews.changed(change))

    def fields(self) -> Mapping[str, Expr]:
        return {**self.whole.fields(), "deal": self.crews.tables[0], "crews": self.crews.tables[1]}

    @property
    def takes_epilogue(self) -> bool:
        return False

    def streamed_bytes(self, anchor: Anchor) -> int:
        return self.whole.streamed_bytes(anchor)

    def tile(self, anchor: Anchor, workers: int, target: Target) -> RowTiling:
        return RowTiling(self.crews.sizes.workers, self.crews.row.size)

    def build(self, anchor: Anchor, tiling: Tiling, task: TaskBuilder) -> Call:
        whole, crews, (key,) = self.whole, self.crews, self.whole.keys
        tile, slot = Var("tile", whole.tiles), Var("slot", whole.tile_slots)
        s = clamp(from_index(tile.index * slot.size + slot.index), 0, whole.s.size - 1)
        by_row = Rewriter(crews.rows)

        def prepared(expr: Expr) -> Expr:
            return task.for_loaders(by_row(expr))

        def streamed(stream: Stream) -> Stream:
            """Any row of a crew would give the same addresses."""
            of_leader = stream.at(crews.rows).at({crews.row: crews.row.index * 0, whole.s: s})
            return of_leader.mapped(task.for_loaders)

        pitch = key.k.size + CHUNK_BYTES // whole.query_dtype.itemsize
        return TiledCall(
            whole=whole,
            crews=crews.changed(task.for_loaders),
            tile=tile,
            slot=slot,
            query=prepared(key.query),
            key=streamed(key.stream),
            value=streamed(whole.value),
            functions=(prepared(whole.score), prepared(whole.weight), prepared(whole.share)),
            queries=task.local(
                "queries", (crews.sizes.warps * crews.sizes.warp_rows, pitch), whole.query_dtype
            ),
            parts=task.own_mailbox(),
        )


@dataclass(frozen=True, eq=False, repr=False)
class Merge(Operation):
    """Has the elements that `Attention` would."""

    kind = "merge"

    parts: Expr  # a load of them all
    crews: Crews

    @property
    def bodies(self) -> tuple[Expr, ...]:
        return self.parts, *self.crews.exprs

    def changed(self, change: Change) -> Self:
        return replace(self, parts=change(self.parts), crews=self.crews.changed(change))

    def fields(self) -> Mapping[str, Expr]:
        return {"parts": self.parts, **dict(zip(("crew", "head", "row"), self.crews.seat, strict=True))}

    def streamed_bytes(self, anchor: Anchor) -> int:
        return self.size * F32.itemsize

    def tile(self, anchor: Anchor, workers: int, target: Target) -> RowTiling:
        total, values = self.g.size * self.m.size, self.crews.sizes.value_size
        most = min(
            target.threads // ceil_div(values, _MERGED_VALUES),
            target.local_bytes // 2 // (values * F32.itemsize),
        )
        rows = ceil_div(total, workers * ceil_div(total, workers * most))
        # Whole groups, or an even part of one, keep the epilogue's indices plain.
        even = next(
            (n for n in range(rows, self.m.size) if self.m.size % n == 0), round_up(rows, self.m.size)
        )
        rows = even if even <= min(most, 2 * rows) else rows
        return RowTiling(ceil_div(total, rows), rows)

    def build(self, anchor: Anchor, tiling: Tiling, task: TaskBuilder) -> Call:
        row = Var("own", cast(RowTiling, tiling).rows)
        first, owned = tile_start(task.number.index, row, self.g.size * self.m.size)
        bindings = {self.g: (first + row.index) // self.m.size, self.m: (first + row.index) % self.m.size}
        sums = task.local("sums", (row.size, self.crews.sizes.parts_shape[-1]), F32)

        def read_sums(access: Expr) -> Expr:
            return load(sums, (row.index, access.indices[2])) if access.attr is self else access

        task.add_epilogue(anchor, (row, anchor.column), bindings, read_sums, owned)
        crews = self.crews.changed(lambda expr: task.for_loaders(substitute(expr, bindings)))
        return MergeCall(crews, row, task.inline(self.parts).attr, sums)


def in_tiles(whole: Attention, crews: Crews, numbers: tuple[int, int]) -> Merge:
    shape = crews.sizes.parts_shape
    own = Var("g", shape[0]), Var("m", shape[1])
    parts = TiledAttention(numbers[0], shape, F32, whole.source, *own, whole, crews)
    all_parts = load(parts, indices_of(axes(shape)))
    return Merge(numbers[1], whole.shape, F32, whole.source, whole.g, whole.m, all_parts, crews)
