"""Attention in the tensor IR."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self, cast

from jax_mpk.compiler.formats.streams import Stream
from jax_mpk.compiler.integers import ceil_div
from jax_mpk.compiler.ir.dataflow import Dataflow
from jax_mpk.compiler.ir.dtypes import F32, NARROW_FLOATS, DType
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import Expr, apply, from_index, load, select, within
from jax_mpk.compiler.ir.graph import Change, Pin, axes
from jax_mpk.compiler.ir.index import ZERO, Index, Var, indices_of
from jax_mpk.compiler.ir.rewrite import Rewriter
from jax_mpk.compiler.ir.tasks import Call
from jax_mpk.compiler.ops.attention import softmax
from jax_mpk.compiler.ops.attention.cost import AttentionTiling, Slicing, best_tiling, fewest_row_tiles
from jax_mpk.compiler.ops.attention.keys import KeyPart
from jax_mpk.compiler.ops.attention.task import build_task
from jax_mpk.compiler.ops.base import Anchor, Operation, Tiling
from jax_mpk.compiler.target import Target

if TYPE_CHECKING:
    from jax_mpk.compiler.passes.materialise.builder import TaskBuilder


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Operation):
    """The parts of a softmax-weighted sum over cache slots s, for each group g and row m.

    With `top` the row's highest score and `p = exp(score - top)`, the element (g, m, v) is the sum
    of `p * weight * value(g, s, v)`. Two more columns follow: `top`, and the sum of `p * share`.
    """

    kind = "attention"

    s: Var
    v: Var
    keys: tuple[KeyPart, ...]  # one, or two whose products add up
    score: Expr  # over g, m, s and the symbol `logit`, the product of query and key
    weight: Expr  # over g, m, s
    weight_dtype: DType  # likewise
    share: Expr  # over g, m, s
    value: Stream  # over g, s, v
    tile_slots: int
    tail_tiles: int  # the span's last, which stand for the cache's last
    span: tuple[Expr, Expr]  # over g: the first tile to visit, and one past the last
    parts: int = field(
        default=1, kw_only=True
    )  # which count among its groups, and each visit every n-th tile

    @property
    def bodies(self) -> tuple[Expr, ...]:
        pointwise = self.score, self.weight, self.share
        keys = (expr for part in self.keys for expr in (part.query, *part.stream.exprs))
        return *keys, *pointwise, *self.value.exprs, *self.span

    def changed(self, change: Change) -> Self:
        return replace(
            self,
            keys=tuple(part.changed(change) for part in self.keys),
            score=change(self.score),
            weight=change(self.weight),
            share=change(self.share),
            value=self.value.mapped(change),
            span=(change(self.span[0]), change(self.span[1])),
        )

    def fields(self) -> Mapping[str, Expr]:
        keys: dict[str, Expr] = {}
        for prefix, part in zip(("", "rest of "), self.keys, strict=False):
            keys |= {f"{prefix}query": part.query, f"{prefix}key": part.stream.patched}
        pointwise = {"score": self.score, "weight": self.weight, "share": self.share}
        ends = {"first_tile": self.span[0], "end_tile": self.span[1]}
        return keys | pointwise | {"value": self.value.patched} | ends

    @property
    def query_dtype(self) -> DType:
        declared = {part.query_dtype for part in self.keys}
        return declared.pop() if len(declared) == 1 else F32

    @property
    def slicing(self) -> Slicing | None:
        return None

    @property
    def tiles(self) -> int:
        return ceil_div(self.s.size, self.tile_slots)

    @property
    def slot_bytes(self) -> int:
        return self.keys[0].slot_bytes + self.v.size * self.value.dtype.itemsize

    def streamed_bytes(self, anchor: Anchor) -> int:
        return self.g.size // self.parts * self.s.size * self.slot_bytes

    @property
    def takes_epilogue(self) -> bool:
        return self.parts == 1

    def split(self, anchor: Anchor, workers: int, target: Target, flow: Dataflow, editor: Editor) -> None:
        """Cuts a long cache into more parts than one task could merge."""
        if (parts := self._best_parts(workers, target)) < 2:
            return
        editor.redefine(self, self._merged(self._in_parts(parts, editor), editor))
        editor.pin(anchor.output, anchor.output.pin or Pin())
        if anchor.output.dtype in NARROW_FLOATS:
            editor.update(anchor.output, is_rounded=True)

    def _best_parts(self, workers: int, target: Target) -> int:
        tuning, splits = target.tuning, best_tiling(self, workers, target).splits
        tile_time = self.tile_slots * self.slot_bytes / tuning.attention_rate
        tasks = workers // (self.g.size * fewest_row_tiles(self, target))
        parts = self._balanced_parts(tasks, tile_time, target)
        return parts if self.tiles * tile_time * (1 / splits - 1 / max(parts, 1)) > tuning.merging_time else 1

    def _balanced_parts(self, most: int, tile_time: float, target: Target) -> int:
        # Each part's sums are cleared, written and read back.
        part_ns = 3 * self.size * F32.itemsize / target.bandwidth * 1e9
        balanced = round(math.sqrt(self.tiles * tile_time / part_ns))
        return min(most, self.tiles, balanced, target.tuning.attention_parts)

    def _in_parts(self, parts: int, editor: Editor) -> Self:
        g = Var("g", parts * self.g.size)
        moved = self.changed(Rewriter({self.g: g.index % self.g.size}))
        span = apply("add", moved.span[0], from_index(g.index // self.g.size)), moved.span[1]
        shape = g.size, *self.shape[1:]
        return replace(moved, number=editor.next_number(), shape=shape, g=g, span=span, parts=parts)

    def _merged(self, partial: Self, editor: Editor) -> Expr:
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

    def tile(self, anchor: Anchor, workers: int, target: Target) -> AttentionTiling:
        return best_tiling(self, workers, target)

    def build(self, anchor: Anchor, tiling: Tiling, task: TaskBuilder) -> Call:
        return build_task(self, anchor, cast(AttentionTiling, tiling), task)
