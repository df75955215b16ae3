"""A product in the task IR: what it costs, and its C++."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jax_mpk.compiler.formats.streams import Stream
from jax_mpk.compiler.integers import ceil_div
from jax_mpk.compiler.ir.dataflow import Note
from jax_mpk.compiler.ir.expr import Expr
from jax_mpk.compiler.ir.index import Index, Var
from jax_mpk.compiler.ir.tasks import Local, Stage
from jax_mpk.compiler.ops.base import Call, Work
from jax_mpk.compiler.ops.matmul.cost import ProductTiling, Shape, best_teams, busy_time
from jax_mpk.compiler.target import Target

if TYPE_CHECKING:
    from jax_mpk.compiler.emit.routine import RoutinePrinter

_WARNED_BYTES = 4 << 20


@dataclass(frozen=True)
class ProductCall(Call):
    whole: Shape  # of the stage, with the parts of a split among its groups
    parts: int
    tiling: ProductTiling
    round: Var
    rounds: Index  # how many this task has
    column: Var  # within a branch's part of a tile; this and k count stored elements
    k: Var
    weights: tuple[Stream, ...]  # one for each branch, over round, column and k
    x: Local
    sums: Local
    scales: Local | None  # by round, branch, column and run along k

    @property
    def shape(self) -> str:
        whole, matrices = self.whole, self.whole.groups // self.parts
        matrix = f"{whole.depth * self.parts}x{whole.columns * whole.stride * whole.branches}"
        return matrix if matrices == 1 else f"{matrices}x{matrix}"

    @property
    def streams(self) -> Mapping[str, Sequence[Expr]]:
        return {"weights": self.exprs}

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return tuple(weight.raw for weight in self.weights)

    @property
    def streamed_bytes(self) -> int:
        return self.whole.weight_bytes

    @property
    def tile_bytes(self) -> int:
        tiling, whole = self.tiling, self.whole
        return int(whole.branches * tiling.padded_width * tiling.tile_depth * whole.format.weight_bytes)

    @property
    def epilogue_runs(self) -> int:
        return self.round.size

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.whole.rows, self.tiling.rows)

    def fields(self) -> Mapping[str, object]:
        return {
            "x": self.x,
            "weights": self.exprs,
            "scales": self.scales,
            "rounds": self.rounds,
            "into": self.sums,
        }

    def work(self, stage: Stage, target: Target) -> Work:
        held = sum(array.size * array.dtype.itemsize for array in {raw.attr for raw in self.exprs})
        each = self.round.size * busy_time(self.tiling, self.whole, target)
        busy = ceil_div(stage.tasks, stage.workers) * each
        return Work(self.streamed_bytes * self.row_tiles, min(self.streamed_bytes, held), busy)

    def slow_paths(self, stage: Stage, target: Target) -> Iterator[Note]:
        rows, most = self.whole.rows, target.tuning.product_rows
        if self.row_tiles > 1:
            text = f"{rows} rows read the weights {self.row_tiles} times"
            text += f"; a megakernel pays up to {most} rows, so leave larger batches to XLA" * (rows > most)
            matters = target.has_ring and self.streamed_bytes >= _WARNED_BYTES
            yield Note(stage.source, text, is_warning=rows > most and matters)
        raw, gathers = self.exprs[0], self.whole.groups // self.parts
        stack = next(
            (size for size, index in zip(raw.attr.shape, raw.indices, strict=True) if index.reads), 0
        )
        if gathers >= stack > 0 and gathers > most and self.streamed_bytes >= _WARNED_BYTES:
            yield Note(
                stage.source,
                f"{gathers} rows each read a matrix of their own out of {stack}, padding too, "
                "and rows that chose the same one share nothing",
            )

    def emit(self, routine: RoutinePrinter) -> None:
        tiling, whole, format, ring = self.tiling, self.whole, self.whole.format, routine.memory.shared
        routine.primitive(
            "Product",
            types={"WeightCode": self.weights[0], "X": self.x.dtype},
            values={
                "IsKMajor": format.k_major,
                "PackedK": format.packed_k,
                "Block": format.block,
                "Rows": tiling.rows,
                "Depth": whole.depth,
                "XPitch": self.x.shape[1],
                "Branches": whole.branches,
                "Width": self.column.size * format.packed_n,
                "PaddedWidth": tiling.padded_width,
                "TileDepth": tiling.tile_depth,
                "Teams": best_teams(tiling, whole, ring.tiles - ring.in_flight, routine.target),
                "ScaleSpan": format.scale_span,
                "ScalePitch": self.scales.shape[-1] if self.scales else 0,
                "Scaling": f"Scaling::k{format.scaling.capitalize()}",
            },
        )
        routine.decoder("decode", self.weights[0])
        with routine.function("int rounds") as out:
            out.add(f"return {out.index(self.rounds)};")
        parameters = "int round, int branch, int column, int k"
        routine.addresses("weights", self.weights, parameters, [self.round, self.column, self.k])
        with routine.function("void run") as out:
            x, sums = out.arrays.name(self.x), out.arrays.name(self.sums)
            scales = out.arrays.name(self.scales) if self.scales else "Local<float>()"
            out.add(f"Primitive::pad({x});")
            routine.prologue(out)
            out.add("w.mark(kPrepared);")
            header = "MPK_ROLLED for (int round = 0; round < rounds(w, addresses, task); ++round) {"
            with out.block(header, vars=[self.round]):
                out.add(f"Primitive::multiply<Self>(w, addresses, task, round, {x}, {scales}, {sums});")
                routine.epilogue(out)
