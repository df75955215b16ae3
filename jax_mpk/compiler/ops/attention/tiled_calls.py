"""Tiled attention and its merge in the task IR: what they cost, and their C++."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jax_mpk.compiler.formats.streams import Stream
from jax_mpk.compiler.integers import ceil_div
from jax_mpk.compiler.ir.dtypes import F32
from jax_mpk.compiler.ir.expr import Expr, clamp
from jax_mpk.compiler.ir.graph import axes
from jax_mpk.compiler.ir.index import Var, indices_of
from jax_mpk.compiler.ir.tasks import Access, Call, Local, Mailbox, Stage, Work
from jax_mpk.compiler.ops.attention.call import declare_attention
from jax_mpk.compiler.ops.attention.cost import busy_time
from jax_mpk.compiler.ops.attention.crews import Crews
from jax_mpk.compiler.ops.attention.node import Attention
from jax_mpk.compiler.target import Target

if TYPE_CHECKING:
    from jax_mpk.compiler.emit.routine import RoutinePrinter


def _all_of(mailbox: Mailbox) -> Access:
    return Access(mailbox, indices_of(axes(mailbox.shape)))


def _declare_arrays(routine: RoutinePrinter, crews: Crews, parts: Mailbox) -> None:
    with routine.function("Tables tables") as out:
        out.add(f"return {{{', '.join(out.arrays.name(table.attr) for table in crews.tables)}}};")
    with routine.function("auto parts") as out:
        out.add(f"return {out.arrays.name(parts)};")


def _run(routine: RoutinePrinter, name: str, local: Local) -> None:
    """Its two trips to the tables need not wait for the stage before."""
    with routine.task(awaits_itself=True) as out:
        out.add("const auto found = Primitive::look_up<Self>(w, addresses, task);")
        out.add("await_inputs(w, addresses, task);")
        routine.prologue(out)
        out.add("w.mark(kPrepared);")
        out.add(f"Primitive::{name}<Self>(w, addresses, task, found, {out.arrays.name(local)});")
        routine.epilogue(out)


@dataclass(frozen=True)
class TiledCall(Call):
    whole: Attention  # for its sizes
    crews: Crews
    tile: Var
    slot: Var  # of a tile
    query: Expr  # a load of a mailbox, over the crews' member and row
    key: Stream  # over their member, and the tile and slot
    value: Stream
    functions: tuple[Expr, Expr, Expr]  # the score, the weight and the share
    queries: Local
    parts: Mailbox

    @property
    def shape(self) -> str:
        return f"{self.whole.s.size}x{self.whole.keys[0].k.size}"

    @property
    def streams(self) -> Mapping[str, Sequence[Expr]]:
        return {"values": [self.value.raw], "keys": [self.key.raw]}

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.key.raw, self.value.raw, *self.functions, *self.crews.tables

    @property
    def streamed_bytes(self) -> int:
        """Rows that take their pages from one pool can be no fuller, together, than the pool."""
        held = sum(array.size * array.dtype.itemsize for array in {self.key.raw.attr, self.value.raw.attr})
        return min(self.whole.g.size * self.whole.s.size * self.whole.slot_bytes, held)

    @property
    def tile_bytes(self) -> int:
        return self.whole.tile_slots * self.whole.slot_bytes

    @property
    def is_partial(self) -> bool:
        return True

    @property
    def copied(self) -> tuple[Mailbox, ...]:
        return self.query.attr, *super().copied

    @property
    def filled(self) -> tuple[Mailbox, ...]:
        return (self.parts,)

    @property
    def reads(self) -> tuple[Access, ...]:
        return (Access(self.query.attr, self.query.indices),)

    @property
    def writes(self) -> tuple[Access, ...]:
        return (_all_of(self.parts),)

    def filled_bytes(self, mailbox: Mailbox) -> int:
        sizes = self.crews.sizes
        cuts = sizes.workers * min(sizes.warps * sizes.warp_rows, sizes.warps * sizes.unit_rows)
        return (self.whole.g.size * self.whole.m.size + cuts) * mailbox.shape[-1] * F32.itemsize

    def fields(self) -> Mapping[str, object]:
        functions = dict(zip(("score", "weight", "share"), self.functions, strict=True))
        streams = {"key": self.key.raw, "value": self.value.raw}
        return {
            "query": self.query,
            **streams,
            **functions,
            "dealt by": self.crews.tables,
            "into": self.parts,
        }

    def work(self, stage: Stage, target: Target) -> Work:
        whole, sizes = self.whole, self.crews.sizes
        read = self.streamed_bytes * ceil_div(whole.m.size, sizes.unit_rows)
        each, is_float = read // stage.workers, F32 in (whole.query_dtype, whole.weight_dtype)
        # Each scheduler serves two warps.
        sharers = ceil_div(sizes.unit_rows, 2 * sizes.warp_rows)
        busy = sharers * busy_time(each, each // self.key.dtype.itemsize, is_float, target.tuning)
        return Work(read, self.streamed_bytes, busy + 3 * target.tuning.poll_latency)

    def emit(self, routine: RoutinePrinter) -> None:
        whole, (key,), member, row = self.whole, self.whole.keys, self.crews.member, self.crews.row
        values = {"Members": 1, "Rows": self.crews.sizes.warp_rows, "Slots": whole.s.size}
        values |= {"TileSlots": whole.tile_slots, "TailTiles": 0, "Splits": 1, "Parts": 1, "SoloTiles": 0}
        own = key, whole.value, whole.v, self.queries, whole.weight_dtype
        declare_attention(routine, "TiledAttention", *own, values | self.crews.sizes.parameters())
        _declare_arrays(routine, self.crews, self.parts)
        for name, stream, along in (("keys", self.key, key.k), ("values", self.value, whole.v)):
            of_tile = "int member, int tile", [member, self.tile]
            routine.addresses(name, [stream.raw], f"int slot, int {along.name}", [self.slot, along], of_tile)
        with routine.function("void await_streams") as out:
            routine.await_streams(out, [self.key.raw, self.value.raw])
        routine.addresses("queries", [self.query], "int member, int row, int k", [member, row, key.k])
        with routine.function("auto functions") as out:
            opening = "return [=](Worker& w, int member, int row) {"
            with out.block(opening, "};", [member, row], sealed=True):
                for name, function in zip(("score", "weight", "share"), self.functions, strict=True):
                    parameters = "Worker& w, int s" + ", float logit" * (name == "score")
                    out.closure(name, parameters, [whole.s], function, captures="=")
                out.add("return row_functions(score, weight, share);")
        _run(routine, "attend", self.queries)


@dataclass(frozen=True)
class MergeCall(Call):
    crews: Crews  # whose seats are over `row`
    row: Var
    parts: Mailbox
    sums: Local

    @property
    def shape(self) -> str:
        return f"{self.row.size}x{self.crews.sizes.value_size}"

    @property
    def streams(self) -> Mapping[str, Sequence[Expr]]:
        return {}

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.crews.exprs

    @property
    def streamed_bytes(self) -> int:
        return 0

    @property
    def tile_bytes(self) -> int:
        return 0

    @property
    def copied(self) -> tuple[Mailbox, ...]:
        return (self.parts,)

    @property
    def reads(self) -> tuple[Access, ...]:
        return (_all_of(self.parts),)

    def fields(self) -> Mapping[str, object]:
        return {
            "parts": self.parts,
            "seats": self.crews.seat,
            "dealt by": self.crews.tables,
            "into": self.sums,
        }

    def work(self, stage: Stage, target: Target) -> Work:
        each = 3 * target.tuning.poll_latency + 2 * self.sums.nbytes / target.tuning.poll_rate
        return Work(0, 0, ceil_div(stage.tasks, stage.workers) * each)

    def emit(self, routine: RoutinePrinter) -> None:
        sizes = self.crews.sizes
        routine.primitive("Merge", {}, {"Rows": self.row.size, **sizes.parameters()})
        _declare_arrays(routine, self.crews, self.parts)
        with routine.function("auto seats") as out:
            limits = sizes.units, sizes.heads, self.crews.row.size
            seat = [clamp(own, 0, limit - 1) for own, limit in zip(self.crews.seat, limits, strict=True)]
            with out.block(f"return [=](Worker& w, int {self.row.name}) {{", "};", [self.row], sealed=True):
                out.add(f"return Seat{{{', '.join(map(out.index, seat))}}};")
        _run(routine, "merge", self.sums)
