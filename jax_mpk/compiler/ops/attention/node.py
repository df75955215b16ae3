"""Attention in the tensor IR."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self, cast

from jax_mpk.compiler.formats.streams import Stream
from jax_mpk.compiler.integers import ceil_div
from jax_mpk.compiler.ir.dtypes import F32, DType
from jax_mpk.compiler.ir.expr import Expr
from jax_mpk.compiler.ir.graph import Change
from jax_mpk.compiler.ir.index import Var
from jax_mpk.compiler.ops.attention.cost import AttentionTiling, Slicing, best_tiling
from jax_mpk.compiler.ops.attention.keys import KeyPart
from jax_mpk.compiler.ops.attention.task import build_task
from jax_mpk.compiler.ops.base import Anchor, Call, Operation, Tiling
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
    span: tuple[Expr, Expr]  # over g: the first tile to visit, and one past the last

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
        return self.g.size * self.s.size * self.slot_bytes

    def tile(self, anchor: Anchor, workers: int, target: Target) -> AttentionTiling:
        return best_tiling(self, workers, target)

    def build(self, anchor: Anchor, tiling: Tiling, task: TaskBuilder) -> Call:
        return build_task(self, anchor, cast(AttentionTiling, tiling), task)
