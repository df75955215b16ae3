"""An exchange's task: it computes a stretch of its rank's part, and trades it with all ranks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jax_mpk.compiler.formats.streams import CHUNK_BYTES
from jax_mpk.compiler.integers import ceil_div, round_up
from jax_mpk.compiler.ir.dataflow import Note
from jax_mpk.compiler.ir.dtypes import I32
from jax_mpk.compiler.ir.expr import Expr, load
from jax_mpk.compiler.ir.index import Var, constant
from jax_mpk.compiler.ir.relabel import tile_start
from jax_mpk.compiler.ir.rewrite import substitute
from jax_mpk.compiler.ir.tasks import Call, Local, Stage, Trade, Work
from jax_mpk.compiler.ops.base import Anchor
from jax_mpk.compiler.target import Target
from jax_mpk.compiler.text.quantities import size

if TYPE_CHECKING:
    from jax_mpk.compiler.emit.routine import RoutinePrinter
    from jax_mpk.compiler.ops.exchange.node import Exchange
    from jax_mpk.compiler.passes.materialise.builder import TaskBuilder


@dataclass(frozen=True)
class ExchangeCall(Call):
    elements: int  # of a rank's whole part
    rank: Local
    sent: Local
    received: Local  # a row for each rank

    @property
    def shape(self) -> str:
        return f"{self.trade.ranks}x{self.elements}"

    @property
    def streams(self) -> Mapping[str, Sequence[Expr]]:
        return {}

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return ()

    @property
    def streamed_bytes(self) -> int:
        return 0

    @property
    def tile_bytes(self) -> int:
        return 0

    @property
    def trade(self) -> Trade:
        return Trade(self.received.shape[0], self.sent.nbytes)

    def fields(self) -> Mapping[str, object]:
        return {"as rank": self.rank, "sends": self.sent, "into": self.received}

    def work(self, stage: Stage, target: Target) -> Work:
        latency = ceil_div(stage.tasks, stage.workers) * target.tuning.link_latency
        return Work(0, 0, latency + self._link_bytes(stage) / target.tuning.link_rate)

    def _link_bytes(self, stage: Stage) -> int:
        return stage.tasks * self.trade.slot_bytes * (self.trade.ranks - 1)

    def slow_paths(self, stage: Stage, target: Target) -> Iterator[Note]:
        if (nbytes := self._link_bytes(stage)) > target.tuning.link_bytes:
            yield Note(
                stage.source,
                f"each rank pushes {size(nbytes)} to the others, since it sends its whole part to each. "
                "XLA's collectives send less and may be faster: fallback=True uses them",
                is_warning=target.platform == "cuda",
            )

    def emit(self, routine: RoutinePrinter) -> None:
        routine.primitive("Exchange", types={}, values={"Bytes": self.sent.nbytes})
        with routine.task() as out:
            routine.prologue(out)
            out.add("w.mark(kPrepared);")
            sent, received = map(out.arrays.name, (self.sent, self.received))
            rank = f"{out.arrays.name(self.rank)}.data[0]"
            out.add(f"if (!Primitive::trade(w, {rank}, {sent}.address(0), {received}.address(0))) return;")
            routine.epilogue(out)


def build_task(exchange: Exchange, anchor: Anchor, elements: int, task: TaskBuilder) -> ExchangeCall:
    own, count, dtype = Var("n", elements), exchange.n.size, exchange.dtype
    start, owned = tile_start(task.number.index, own, count)
    width = round_up(elements, CHUNK_BYTES // dtype.itemsize)
    sent, received = task.local("part", (width,), dtype), task.local("parts", (exchange.ranks, width), dtype)
    part = task.inline(substitute(exchange.part, {exchange.n: start + own.index}))
    task.assign((own,), sent, (own.index,), part)

    own_rank = task.local("own_rank", (), I32)
    task.assign((), own_rank, (), task.inline(exchange.rank))

    rank = Var("rank", anchor.column.size // count)
    column = rank.index * count + start + own.index

    def read_parts(access: Expr) -> Expr:
        if access.attr is not exchange:
            return access
        first = constant((access.indices[2] - column).offset // count)
        return load(received, (first + rank.index, own.index))

    task.add_epilogue(anchor, (rank, own), {anchor.column: column}, read_parts, owned)
    return ExchangeCall(count, own_rank, sent, received)
