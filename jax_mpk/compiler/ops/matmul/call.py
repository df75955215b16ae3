"""A product in the task IR: what it costs, and its C++."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jax_mpk.compiler.formats.codes import Decoding
from jax_mpk.compiler.formats.lossless import LosslessStream
from jax_mpk.compiler.formats.streams import Stream
from jax_mpk.compiler.integers import ceil_div
from jax_mpk.compiler.ir.dataflow import Note
from jax_mpk.compiler.ir.dtypes import F32, DType
from jax_mpk.compiler.ir.expr import Expr
from jax_mpk.compiler.ir.index import Index, Var
from jax_mpk.compiler.ir.tasks import Access, Call, Local, Mailbox, Stage, Work
from jax_mpk.compiler.ops.matmul.cost import ProductTiling, Shape, best_teams, busy_time, held_registers
from jax_mpk.compiler.ops.matmul.wide_cost import WideTiling, most_rows
from jax_mpk.compiler.target import Target

if TYPE_CHECKING:
    from jax_mpk.compiler.emit.printer import Printer
    from jax_mpk.compiler.emit.routine import RoutinePrinter

_WARNED_BYTES = 4 << 20
_SLOT = Var("slot", 1 << 24)


class Grouping(NamedTuple):
    """Of a task whose rows are a crew. Its costs are those of the crews that are expected."""

    gathers: int
    has_work: Expr  # known after the prologue's first step
    loaders_have_work: Expr


@dataclass(frozen=True)
class ProductCall(Call):
    """What every form of product shares."""

    whole: Shape  # of the stage, with the parts of a split among its groups
    parts: int
    tiling: ProductTiling
    round: Var
    rounds: Index  # how many this task has
    column: Var  # within a branch's part of a tile; this and k count stored units
    k: Var
    weights: tuple[Stream, ...]  # one for each branch, over round, column and k
    sums: Local
    scales: Local | None  # by round, branch, column and run along k
    grouping: Grouping | None

    @property
    def matrices(self) -> int:
        return self.grouping.gathers if self.grouping else self.whole.groups // self.parts

    @property
    def shape(self) -> str:
        whole, matrices = self.whole, self.matrices
        matrix = f"{whole.depth * self.parts}x{whole.columns * whole.stride * whole.branches}"
        return matrix if matrices == 1 else f"{matrices}x{matrix}"

    @property
    def streams(self) -> Mapping[str, Sequence[Expr]]:
        return {"weights": self.exprs}

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return tuple(access for weight in self.weights for access in weight.loads)

    @property
    def streamed_bytes(self) -> int:
        return self.whole.weight_bytes

    @property
    def tile_bytes(self) -> int:
        tiling, whole = self.tiling, self.whole
        return whole.format.tile_bytes(whole.branches, tiling.padded_width, tiling.tile_depth)

    @property
    def is_partial(self) -> bool:
        return self.parts > 1

    @property
    def epilogue_runs(self) -> int:
        return self.round.size

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.whole.rows, self.tiling.rows)

    def reads_of_weights(self, stage: Stage) -> int:
        """From memory."""
        return self.row_tiles

    def fields(self) -> Mapping[str, object]:
        has_work = self.grouping and self.grouping.has_work
        return {
            "if": has_work,
            "weights": self.exprs,
            "scales": self.scales,
            "rounds": self.rounds,
            "into": self.sums,
        }

    @abstractmethod
    def round_time(self, target: Target) -> float:
        """Were memory no limit."""

    def work(self, stage: Stage, target: Target) -> Work:
        held = sum(array.size * array.dtype.itemsize for array in {raw.attr for raw in self.exprs})
        each = self.round.size * self.round_time(target)
        busy = ceil_div(self.whole.groups * self.row_tiles * self.tiling.strips, stage.workers) * each
        return Work(self.streamed_bytes * self.reads_of_weights(stage), min(self.streamed_bytes, held), busy)

    def slow_paths(self, stage: Stage, target: Target) -> Iterator[Note]:
        rows, tuning = self.whole.rows // self.whole.format.x_terms, target.tuning
        if self.grouping:
            return
        most = most_rows(self.whole.format, target)
        reads = self.row_tiles if rows > most else self.reads_of_weights(stage)
        if reads > 1 and (rows > most or self.streamed_bytes >= _WARNED_BYTES):
            text = f"{rows} rows read the weights {reads} times"
            text += f"; a megakernel pays up to {most} rows, so leave larger batches to XLA" * (rows > most)
            matters = target.has_ring and self.streamed_bytes >= _WARNED_BYTES
            yield Note(stage.source, text, is_warning=rows > most and matters)
        raw, gathers = self.exprs[0], self.matrices
        stack = next(
            (size for size, index in zip(raw.attr.shape, raw.indices, strict=True) if index.reads), 0
        )
        if gathers >= stack > 0 and gathers > tuning.product_rows and self.streamed_bytes >= _WARNED_BYTES:
            yield Note(
                stage.source,
                f"{gathers} rows each read a matrix of their own out of {stack}, "
                "and rows that chose the same one share nothing",
            )

    def _declare(self, routine: RoutinePrinter, name: str, own: Mapping[str, object]) -> None:
        """The primitive, and what it asks of its routine."""
        tiling, whole, format = self.tiling, self.whole, self.whole.format
        routine.primitive(
            name,
            types={"WeightCode": self.weights[0], "X": format.x_dtype},
            values={
                "IsKMajor": format.k_major,
                "IsLossless": format.is_lossless,
                "SharesWeights": self.row_tiles > 1,
                "PackedK": format.packed_k,
                "Block": format.block,
                "Rows": tiling.rows,
                "Depth": whole.depth,
                "Branches": whole.branches,
                "Width": self.column.size * format.stored_unit[0],
                "PaddedWidth": tiling.padded_width,
                "TileDepth": tiling.tile_depth,
                "ScaleSpan": format.scale_span,
                "ScalePitch": self.scales.shape[-1] if self.scales else 0,
                "ScalesWeights": format.must_scale,
                "Scaling": f"Scaling::k{format.scaling.capitalize()}",
                "Zeros": "Zeros::k" + format.zeros.title().replace("_", ""),
                **_word_and_table(self.weights[0].decoding, format.x_dtype),
                **own,
            },
            wrapper="Grouped" if self.grouping else "",
        )
        if self.grouping:
            with routine.function("bool has_work") as out:
                out.add(f"return {out.value(self.grouping.loaders_have_work)};")
        routine.decoder("decode", self.weights[0])
        with routine.function("int rounds") as out:
            out.add(f"return {out.index(self.rounds)};")
        parameters, vars = "int round, int branch, int column, int k", [self.round, self.column, self.k]
        routine.addresses("weights", [weight.raw for weight in self.weights], parameters, vars)
        if packed := [weight for weight in self.weights if isinstance(weight, LosslessStream)]:
            for side in ("escapes", "row_scales", "column_scales"):
                routine.addresses(side, [getattr(weight.sides, side) for weight in packed], parameters, vars)
            spilled = [weight.spilled_at(_SLOT) for weight in packed]
            routine.addresses("spilled", spilled, "int round, int branch, int slot", [self.round, _SLOT])

    def _prologue(self, routine: RoutinePrinter, out: Printer, first: str = "") -> None:
        """The statement `first` runs as soon as the task's rows are known."""
        if self.grouping:
            routine.prologue(out, lambda step: step == 0)
            out.add(f"if (!{out.value(self.grouping.has_work)}) return w.mark(kPrepared), w.mark(kStreamed);")
        out.add(*filter(None, [first]))
        routine.prologue(out, lambda step: step > 0 or not self.grouping)

    def _run(self, routine: RoutinePrinter, out: Printer, *operand: str) -> None:
        sums = out.arrays.name(self.sums)
        scales = out.arrays.name(self.scales) if self.scales else "Local<float>()"
        out.add("w.mark(kPrepared);")
        header = "MPK_ROLLED for (int round = 0; round < rounds(w, addresses, task); ++round) {"
        with out.block(header, vars=[self.round]):
            arrays = ", ".join([*operand, scales, sums])
            out.add(f"Primitive::multiply<Self>(w, addresses, task, round, {arrays});")
            routine.epilogue(out, "round == 0")


def _word_and_table(decoding: Decoding, dtype: DType) -> dict[str, str]:
    """`kOrder` and `kTable` of csrc/product_shape.h."""
    order = "".join(map(str, reversed(decoding.order or range(8))))
    entries = [] if dtype == F32 else np.array(decoding.table).astype(dtype).view(np.uint16).tolist()
    return {"Order": f"0x{order}u", "Table": "NibbleTable{" + ", ".join(map(hex, entries)) + "}"}


@dataclass(frozen=True)
class NarrowCall(ProductCall):
    x: Local

    def fields(self) -> Mapping[str, object]:
        return {"x": self.x, **super().fields()}

    def round_time(self, target: Target) -> float:
        return busy_time(self.tiling, self.whole, target)

    def emit(self, routine: RoutinePrinter) -> None:
        ring, is_held = routine.memory.shared, self._is_held(routine)
        teams = best_teams(self.tiling, self.whole, ring.tiles - ring.in_flight, routine.target)
        primitive = "HeldProduct" if is_held else "Product"
        self._declare(routine, primitive, {"XPitch": self.x.shape[1], "Teams": teams})
        with routine.task() as out:
            x = out.arrays.name(self.x)
            out.add(f"Primitive::pad({x});")
            if is_held:
                out.add("Primitive::Weights held_weights;")
                routine.prologue(out, meanwhile="Primitive::hold(w, held_weights);")
            else:
                self._prologue(routine, out)
            self._run(routine, out, *["held_weights"] * is_held, x)

    def _is_held(self, routine: RoutinePrinter) -> bool:
        """Whether the task's weights all come before x, and fit in registers beside the prologue's loads."""
        is_picked = any(index.reads for raw in self.exprs for index in raw.indices)
        tiles = ceil_div(self.whole.depth, self.tiling.tile_depth)
        if is_picked or self.round.size > 1 or tiles > routine.memory.shared.tiles:
            return False
        needed = held_registers(self.tiling, self.whole, routine.target)
        return (
            needed is not None
            and needed + routine.prologue_registers() <= routine.target.tuning.held_registers
        )


@dataclass(frozen=True)
class WideCall(ProductCall):
    tiling: WideTiling
    x: Expr  # a load of a mailbox, over `m` and `along`
    m: Var
    along: Var

    @property
    def uses_wgmma(self) -> bool:
        return self.tiling.batches is not None

    @property
    def copied(self) -> tuple[Mailbox, ...]:
        return self.x.attr, *super().copied

    @property
    def reads(self) -> tuple[Access, ...]:
        return (Access(self.x.attr, self.x.indices),)

    def reads_of_weights(self, stage: Stage) -> int:
        return 1 if self.tiling.batches and stage.tasks <= stage.workers else self.row_tiles

    def fields(self) -> Mapping[str, object]:
        return {"x": self.x, **super().fields()}

    def round_time(self, target: Target) -> float:
        return self.tiling.busy_time

    def emit(self, routine: RoutinePrinter) -> None:
        warps, slabs = self.tiling.warps, self.tiling.slabs
        own = {"XPitch": slabs.pitch, "SlabDepth": slabs.depth, "Slabs": slabs.number}
        own |= {"RowWarps": warps.along_rows, "ColumnWarps": warps.along_columns, "WarpRows": warps.rows}
        own["SumPitch"] = self.sums.shape[1]
        if batches := self.tiling.batches:
            own |= {"BatchPairs": batches.pairs, "BatchDepth": batches.depth}
            own["ScalesWeights"] = batches.scales_weights
        self._declare(routine, "WarpgroupProduct" if batches else "WideProduct", own)
        routine.addresses("operand", [self.x], "int m, int k", [self.m, self.along])
        # Scales come from memory, which takes longer than the first slab does from L2.
        prepares_first = bool(self.scales) and not self.grouping and routine.prologue_reads_only_arguments
        with routine.task(awaits_itself=prepares_first) as out:
            begin = f"Primitive::begin<Self>(w, addresses, task, {out.arrays.name(self.sums)});"
            if prepares_first:
                routine.prologue(out)
                out.add("await_inputs(w, addresses, task);", begin)
            else:
                self._prologue(routine, out, begin)
            self._run(routine, out)
