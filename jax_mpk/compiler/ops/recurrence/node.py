"""A recurrence in the tensor IR, and how it is cut into tasks."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

from jax_mpk.compiler.formats.streams import CHUNK_BYTES, Stream
from jax_mpk.compiler.integers import ceil_div
from jax_mpk.compiler.ir.dataflow import ResultBuffer
from jax_mpk.compiler.ir.expr import FALSE, Expr
from jax_mpk.compiler.ir.graph import Change
from jax_mpk.compiler.ir.index import Var
from jax_mpk.compiler.ir.tasks import Call
from jax_mpk.compiler.ops.base import Anchor, Operation, Tiling
from jax_mpk.compiler.ops.recurrence.task import build_task
from jax_mpk.compiler.target import Target

if TYPE_CHECKING:
    from jax_mpk.compiler.passes.materialise.builder import TaskBuilder

_MAX_SLICES = 1024  # of one task


class RecurrenceTiling(NamedTuple):
    tasks: int
    slices: int


@dataclass(frozen=True, eq=False, repr=False)
class Recurrence(Operation):
    """Its element (g, 0, n) is the n-th sum over k, for slice g of a state. It stores `new` over `old`.

    The sums and `new` have symbols for the old element and for earlier sums, as task.py makes them.
    """

    kind = "recurrence"

    k: Var
    old: Expr  # a load of the state, over g and k
    sums: tuple[tuple[str, Expr], ...]  # how each combines its terms, and a term
    new: Expr
    result: ResultBuffer
    slice_axes: tuple[int, ...]  # the sizes of those that g counts through
    is_k_major: bool  # whether neighbours in memory lie in one slice

    @property
    def bodies(self) -> tuple[Expr, ...]:
        return self.old, *(term for _, term in self.sums), self.new

    def changed(self, change: Change) -> Self:
        return replace(self, sums=tuple((op, change(term)) for op, term in self.sums), new=change(self.new))

    def fields(self) -> Mapping[str, Expr]:
        sums = {f"sum{n} ({op})": term for n, (op, term) in enumerate(self.sums)}
        return {"old": self.old, **sums, f"new, to {self.result}": self.new}

    @property
    def slice_bytes(self) -> int:
        return self.k.size * self.result.dtype.itemsize

    def streamed_bytes(self, anchor: Anchor) -> int:
        return self.g.size * self.slice_bytes

    def slice_counts(self, target: Target) -> list[int]:
        """How many slices a task may take: a box of the state, in whole chunks, that fits when padded."""
        chunk = CHUNK_BYTES // self.result.dtype.itemsize
        along = self.k if self.is_k_major else self.g
        if not Stream(self.old, FALSE, self.old, self.old).is_chunked_along(along):
            return []
        counts = {1}
        for axis, size in enumerate(self.slice_axes):
            inner = math.prod(self.slice_axes[axis + 1 :])
            counts |= {inner * n for n in range(1, min(size, _MAX_SLICES // inner) + 1) if size % n == 0}

        def fits(count: int) -> bool:
            nbytes = count * self.slice_bytes + CHUNK_BYTES * (count if self.is_k_major else self.k.size)
            return nbytes <= target.local_bytes // 2 and (self.is_k_major or count % chunk == 0)

        return sorted(filter(fits, counts))

    def tile(self, anchor: Anchor, workers: int, target: Target) -> RecurrenceTiling:
        def time(count: int) -> float:
            each = target.tuning.hop + count * self.slice_bytes / target.tuning.state_rate
            return ceil_div(self.g.size // count, workers) * each

        count = min(self.slice_counts(target), key=time)
        return RecurrenceTiling(self.g.size // count, count)

    def build(self, anchor: Anchor, tiling: Tiling, task: TaskBuilder) -> Call:
        return build_task(self, anchor, self.g.size // tiling.tasks, task)
