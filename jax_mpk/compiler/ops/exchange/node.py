"""An exchange in the tensor IR, and how it is cut into tasks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self, cast

from jax_mpk.compiler.formats.streams import CHUNK_BYTES
from jax_mpk.compiler.integers import ceil_div, round_up
from jax_mpk.compiler.ir.expr import Expr
from jax_mpk.compiler.ir.graph import Change
from jax_mpk.compiler.ir.index import Var
from jax_mpk.compiler.ir.tasks import Call
from jax_mpk.compiler.ops.base import Anchor, Operation, Tiling
from jax_mpk.compiler.ops.exchange.task import build_task
from jax_mpk.compiler.target import Target

if TYPE_CHECKING:
    from jax_mpk.compiler.passes.materialise.builder import TaskBuilder


class ExchangeTiling(NamedTuple):
    tasks: int
    elements: int


@dataclass(frozen=True, eq=False, repr=False)
class Exchange(Operation):
    """Its element (0, 0, rank * n.size + n) is what that rank computes for `part`."""

    kind = "exchange"

    n: Var
    part: Expr
    rank: Expr  # this device's own

    @property
    def bodies(self) -> tuple[Expr, ...]:
        return self.part, self.rank

    def changed(self, change: Change) -> Self:
        return replace(self, part=change(self.part), rank=change(self.rank))

    def fields(self) -> Mapping[str, Expr]:
        return {"part": self.part, "rank": self.rank}

    @property
    def ranks(self) -> int:
        return self.size // self.n.size

    @property
    def reads_operands_once(self) -> bool:
        return True

    def anchored(self, anchor: Anchor, accesses: Sequence[Expr]) -> Anchor | None:
        """A column either combines the ranks' elements in one place, or is one rank's element."""
        column = anchor.column
        offsets = [access.indices[2] - column.index for access in accesses]
        is_aligned = all(not offset.terms and offset.offset % column.size == 0 for offset in offsets)
        return anchor if is_aligned and column.size in (self.n.size, self.size) else None

    def streamed_bytes(self, anchor: Anchor) -> int:
        return self.size * self.dtype.itemsize

    def tile(self, anchor: Anchor, workers: int, target: Target) -> ExchangeTiling:
        tuning, unit = target.tuning, CHUNK_BYTES // self.dtype.itemsize
        most = max(tuning.exchanged_bytes // self.ranks // CHUNK_BYTES, 1) * unit
        rounds = ceil_div(self.n.size, most * workers)
        even = round_up(max(ceil_div(self.n.size, rounds * workers), tuning.exchanged_elements), unit)
        elements = min(even, most, self.n.size)
        return ExchangeTiling(ceil_div(self.n.size, elements), elements)

    def build(self, anchor: Anchor, tiling: Tiling, task: TaskBuilder) -> Call:
        return build_task(self, anchor, cast(ExchangeTiling, tiling).elements, task)
