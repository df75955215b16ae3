"""A recurrence's task: it holds its slices in shared memory, sums over them, and stores their new values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jax_mpk.compiler.formats.streams import CHUNK_BYTES
from jax_mpk.compiler.integers import ceil_div
from jax_mpk.compiler.ir.dtypes import F32, DType
from jax_mpk.compiler.ir.expr import Expr, load, select, symbol, within
from jax_mpk.compiler.ir.index import Var, sizes_of, unflatten
from jax_mpk.compiler.ir.rewrite import Transform, substitute
from jax_mpk.compiler.ir.tasks import Call, Local, Stage, Work
from jax_mpk.compiler.ops.base import Anchor
from jax_mpk.compiler.target import Target

if TYPE_CHECKING:
    from jax_mpk.compiler.emit.routine import RoutinePrinter
    from jax_mpk.compiler.ops.recurrence.node import Recurrence
    from jax_mpk.compiler.passes.materialise.builder import TaskBuilder

_VECTOR = 8  # terms that one thread takes at a time


def old_element(dtype: DType, g: Var, k: Var) -> Expr:
    return symbol("old", dtype, [g.index, k.index])


def earlier_sum(number: int, g: Var) -> Expr:
    return symbol(f"sum{number}", F32, [g.index])


@dataclass(frozen=True)
class RecurrenceCall(Call):
    slices: int
    depth: int
    chunk: Var
    old: Expr  # the first element of each chunk of a task's box
    held: Local  # that box, with a chunk of padding after each row
    tile_chunks: int

    @property
    def shape(self) -> str:
        return f"{self.slices}x{self.depth}"

    @property
    def streams(self) -> Mapping[str, Sequence[Expr]]:
        return {"state": self.exprs}

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.old,)

    @property
    def streamed_bytes(self) -> int:
        return self.slices * self.depth * self.held.dtype.itemsize

    @property
    def tile_bytes(self) -> int:
        return self.tile_chunks * CHUNK_BYTES

    def fields(self) -> Mapping[str, object]:
        return {"state": self.old, "into": self.held}

    def work(self, stage: Stage, target: Target) -> Work:
        each = self.held.nbytes / target.tuning.ring_rate
        return Work(self.streamed_bytes, self.streamed_bytes, ceil_div(stage.tasks, stage.workers) * each)

    def emit(self, routine: RoutinePrinter) -> None:
        row_chunks = self.chunk.size // self.held.shape[0]
        values = {"Chunks": self.chunk.size, "RowChunks": row_chunks, "TileChunks": self.tile_chunks}
        routine.primitive("Recurrence", types={"State": self.held.dtype}, values=values)
        routine.addresses("state", [self.old], "int chunk", [self.chunk])
        with routine.task() as out:
            out.add(f"Primitive::hold<Self>(w, addresses, task, {out.arrays.name(self.held)});")
            routine.prologue(out)
            out.add("w.mark(kPrepared);")
            routine.epilogue(out)


def build_task(recurrence: Recurrence, anchor: Anchor, slices: int, task: TaskBuilder) -> RecurrenceCall:
    own, k, dtype = Var("slice", slices), recurrence.k, recurrence.result.dtype
    bindings = {recurrence.g: task.number.index * slices + own.index}
    rows, columns = order = (own, k) if recurrence.is_k_major else (k, own)
    width = CHUNK_BYTES // dtype.itemsize
    held = task.local("slices", (rows.size, columns.size + width), dtype)
    known = {"old": load(held, (rows.index, columns.index))}

    def prepared(expr: Expr) -> Expr:
        local = Transform(lambda part: known[part.attr] if part.op == "symbol" else None)(expr)
        return task.prefetch(task.inline(substitute(local, bindings)), fewer_than=slices * k.size)

    r = Var("r", k.size)
    # Down a column, threads take neighbouring rows, which lie in different banks.
    is_in_order = recurrence.is_k_major or k.size % _VECTOR
    along = r.index if is_in_order else r.index % _VECTOR * (k.size // _VECTOR) + r.index // _VECTOR
    sums = []
    for number, (op, term) in enumerate(recurrence.sums):
        total = task.reduction(op, F32, (own,), r, substitute(prepared(term), {k: along}))
        known[f"sum{number}"] = load(total, (own.index,))
        sums.append(known[f"sum{number}"])

    def read_sums(access: Expr) -> Expr:
        if access.attr is not recurrence:
            return access
        value = sums[0]
        for number, total in enumerate(sums[1:], 1):
            value = select(within(access.indices[2] - number, 1), total, value)
        return value

    old, new = substitute(recurrence.old, bindings), prepared(recurrence.new)
    task.add_epilogue(anchor, (own, anchor.column), bindings, read_sums)
    task.assign_last(order, recurrence.result, old.indices, new)
    chunk = Var("chunk", slices * k.size // width)
    first = substitute(old, dict(zip(order, unflatten(chunk.index * width, sizes_of(order)), strict=True)))
    tile_chunks = min(chunk.size, task.target.tuning.tile_bytes // CHUNK_BYTES)
    return RecurrenceCall(recurrence.g.size, k.size, chunk, first, held, tile_chunks)
