"""Attention in the task IR: what it costs, and its C++."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jax_mpk.compiler.formats.streams import Stream
from jax_mpk.compiler.integers import ceil_div
from jax_mpk.compiler.ir.dataflow import Note
from jax_mpk.compiler.ir.dtypes import F32, DType
from jax_mpk.compiler.ir.expr import FALSE, Expr
from jax_mpk.compiler.ir.graph import axes
from jax_mpk.compiler.ir.index import Var, indices_of
from jax_mpk.compiler.ir.tasks import Access, Call, Local, Mailbox, Stage, Work
from jax_mpk.compiler.ops.attention.cost import SLICE, AttentionTiling, Slicing, busy_time
from jax_mpk.compiler.ops.attention.keys import KeyPart
from jax_mpk.compiler.target import Target

if TYPE_CHECKING:
    from jax_mpk.compiler.emit.printer import Printer
    from jax_mpk.compiler.emit.routine import RoutinePrinter

_NOTED_BYTES = 4 << 20


@dataclass(frozen=True)
class AttentionCall(Call):
    tiling: AttentionTiling
    slicing: Slicing | None
    parts: int
    groups: int  # with their parts
    slot_bytes: int
    tile_slots: int
    tail_tiles: int
    task: Var
    member: Var
    m: Var
    s: Var
    v: Var
    query: Local
    keys: tuple[KeyPart, ...]
    score: Expr
    weight: Expr
    weight_dtype: DType
    share: Expr
    value: Stream
    span: tuple[Expr, ...]  # for the loaders
    local_span: tuple[Expr, ...]  # the same, read so that every warp agrees even after a fault
    sums: Local
    tops: Local | None
    exchange: Mailbox | None  # where a group's other splits leave their sums for its last

    @property
    def shape(self) -> str:
        return f"{self.s.size}x{sum(part.k.size for part in self.keys)}"

    @property
    def key(self) -> Stream:
        return self.keys[0].stream

    @property
    def is_partial(self) -> bool:
        return self.parts > 1

    @property
    def streams(self) -> Mapping[str, Sequence[Expr]]:
        return {"values": [self.value.raw], "keys": [part.stream.raw for part in self.keys]}

    @property
    def exprs(self) -> tuple[Expr, ...]:
        keys = (expr for part in self.keys for expr in part.stream.exprs)
        return *keys, self.score, self.weight, self.share, *self.value.exprs, *self.span

    @property
    def streamed_bytes(self) -> int:
        return self.groups // self.parts * self.s.size * self.slot_bytes

    @property
    def tile_bytes(self) -> int:
        if not self.slicing:
            return self.tile_slots * self.slot_bytes
        keys, values, slots = self.slicing
        return slots * SLICE * max(keys * self.key.dtype.itemsize, values * self.value.dtype.itemsize)

    @property
    def mailboxes(self) -> tuple[Mailbox, ...]:
        return (self.exchange,) if self.exchange else ()

    @property
    def reads(self) -> tuple[Access, ...]:
        task, splits, part = self.task.index, self.tiling.splits, indices_of(axes(self.sums.shape))
        other = task // splits * splits + Var("other", splits - 1).index
        is_last = (task % splits + 1) // splits
        return tuple(Access(mailbox, (other, *part), is_last) for mailbox in self.mailboxes)

    @property
    def writes(self) -> tuple[Access, ...]:
        indices = self.task.index, *indices_of(axes(self.sums.shape))
        return tuple(Access(mailbox, indices) for mailbox in self.mailboxes)

    def fields(self) -> Mapping[str, object]:
        streams = {
            "key": tuple(part.stream.patched for part in self.keys),
            "value": self.value.patched,
            "tiles": self.span,
        }
        pointwise = {"score": self.score, "weight": self.weight, "share": self.share}
        return {
            "query": self.query,
            **streams,
            **pointwise,
            "merged through": self.exchange,
            "into": self.sums,
        }

    def work(self, stage: Stage, target: Target) -> Work:
        row_tiles = stage.tasks * self.member.size // (self.groups * self.tiling.splits)
        arrays = {raw.attr for raws in self.streams.values() for raw in raws}
        held = sum(array.size * array.dtype.itemsize for array in arrays)
        is_float = F32 in (self.query.dtype, self.weight_dtype)
        slots = ceil_div(self.s.size, self.tiling.splits * self.parts)
        nbytes = slots * self.slot_bytes
        each = busy_time(nbytes, nbytes // self.key.dtype.itemsize, is_float, target.tuning)
        busy = ceil_div(stage.tasks, stage.workers) * self.member.size * each
        needed = min(self.streamed_bytes, held)
        # Rows that take their pages from one pool can be no fuller, together, than the pool.
        streamed = needed if self.key.address.reads else self.streamed_bytes
        # L2 serves the other rows of a short cache, and those that share a few tasks in step.
        is_cached = self.s.size <= self.tiling.solo_tiles * self.tile_slots or stage.tasks <= stage.workers
        return Work(streamed * (1 if is_cached else row_tiles), needed, busy * streamed / self.streamed_bytes)

    def slow_paths(self, stage: Stage, target: Target) -> Iterator[Note]:
        is_masked = self.score.reads and self.key.changed is not FALSE
        if is_masked and not self.span[1].reads and self.streamed_bytes >= _NOTED_BYTES:
            yield Note(stage.source, "attention cannot tell which slots its mask hides, so it reads them all")

    def emit(self, routine: RoutinePrinter) -> None:
        first, rest = self.keys[0], self.keys[-1]
        sliced = {}
        if self.slicing:
            sliced = {"RestSize": rest.k.size * (rest is not first)}
            sliced |= {"PieceSlots": self.slicing.piece_slots, "KeysAreValues": not self.slicing.value_slices}
        values = {"Members": self.member.size, "Rows": self.m.size, "Slots": self.s.size}
        values |= {"TileSlots": self.tile_slots, "TailTiles": self.tail_tiles, "Splits": self.tiling.splits}
        values |= {"Parts": self.parts, "SoloTiles": self.tiling.solo_tiles, **sliced}
        name = "SlicedAttention" if sliced else "Attention"
        declare_attention(routine, name, first, self.value, self.v, self.query, self.weight_dtype, values)
        opening = "return [=](Worker& w, int member) {"
        with routine.function("auto own_tiles") as out, out.block(opening, "};", [self.member], sealed=True):
            out.add(f"return {_tiles(out, self.span)};")
        streams = {"keys": (first.stream, first.k), "values": (self.value, self.v)}
        for name, (stream, along) in (streams | ({"rests": (rest.stream, rest.k)} if sliced else {})).items():
            routine.addresses(
                name, [stream.raw], f"int member, int s, int {along.name}", [self.member, self.s, along]
            )
        with routine.task() as out:
            routine.prologue(out, lambda step: step == 0)
            if self.exchange:
                out.add(f"const TileRange mine = {_tiles(out, self.local_span)};")
                out.add("if (mine.is_idle) return;")
            routine.prologue(out, lambda step: step > 0)
            out.add("w.mark(kPrepared);")
            header = f"MPK_ROLLED for (int member = 0; member < {self.member.size}; ++member) {{"
            with out.block(header, vars=[self.member]):
                self._attend(out)
            with routine.naming_arrays_anew(out):
                if self.exchange and self.tops:
                    sums, tops = map(out.arrays.name, (self.sums, self.tops))
                    exchange = out.arrays.name(self.exchange)
                    out.add(f"if (!Primitive::merge(w, task, mine, {sums}, {tops}, {exchange})) return;")
                routine.epilogue(out)

    def _attend(self, out: Printer) -> None:
        tiles = "mine" if self.exchange else _tiles(out, self.local_span)
        out.closure("score", "int m, int s, float logit", [self.m, self.s], self.score)
        out.closure("weight", "int m, int s", [self.m, self.s], self.weight)
        out.closure("share", "int m, int s", [self.m, self.s], self.share)
        key, *rest = (
            self._patch(out, name, p.stream, p.k) for name, p in zip(("key", "rest"), self.keys, strict=False)
        )
        value = self._patch(out, "value", self.value, self.v)
        query, sums = map(out.arrays.name, (self.query, self.sums))
        last = out.arrays.name(self.tops) if self.tops else rest[0] if rest else "NoPatch()"
        out.add(
            f"Primitive::attend<Self>(w, addresses, task, member, {tiles}, {query}, score, weight, share,"
        )
        out.add(f"                        {key}, {value}, {sums}, {last});")

    def _patch(self, out: Printer, name: str, stream: Stream, along: Var) -> str:
        if stream.changed is FALSE:
            return "NoPatch()"
        out.closure(f"is_new_{name}", "int s", [self.s], stream.changed)
        out.closure(f"new_{name}", f"int s, int {along.name}", [self.s, along], stream.fresh)
        return f"patch(is_new_{name}, new_{name})"


def declare_attention(
    routine: RoutinePrinter,
    name: str,
    key: KeyPart,
    value: Stream,
    v: Var,
    query: Local,
    weight_dtype: DType,
    own: Mapping[str, int],
) -> None:
    routine.primitive(
        name,
        types={"KeyCode": key.stream, "ValueCode": value, "Query": query.dtype, "Weight": weight_dtype},
        values={
            "KeySize": key.k.size,
            "ValueSize": v.size,
            "QueryPitch": query.shape[1],
            "KeysAreSlotsLast": not key.stream.is_chunked_along(key.k),
            "ValuesAreSlotsLast": not value.is_chunked_along(v),
            **own,
        },
    )
    routine.decoder("decode_key", key.stream)
    routine.decoder("decode_value", value)


def _tiles(out: Printer, span: Sequence[Expr]) -> str:
    return f"Primitive::tiles_of(task, {', '.join(map(out.value, span))})"
