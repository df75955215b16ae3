"""A product of many rows, which streams both of its operands."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

from jax_mpk.compiler.ir.dataflow import Dataflow
from jax_mpk.compiler.ir.dtypes import DType
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import Expr, load
from jax_mpk.compiler.ir.graph import Map, Node, Pin, axes
from jax_mpk.compiler.ir.index import Var, indices_of, sizes_of
from jax_mpk.compiler.ir.relabel import digits, merge, position
from jax_mpk.compiler.ir.rewrite import substitute, walk
from jax_mpk.compiler.ops.base import Anchor
from jax_mpk.compiler.ops.matmul import wide_cost
from jax_mpk.compiler.ops.matmul.cost import ProductTiling, Shape
from jax_mpk.compiler.ops.matmul.node import Product
from jax_mpk.compiler.target import Target


@dataclass(frozen=True, eq=False, repr=False)
class WideProduct(Product):
    """Its x is a load of a node that `Operands` made."""

    def _best_split(self, anchor: Anchor, workers: int, target: Target, flow: Dataflow) -> int:
        """Parts that make a result, such as a cache's new rows, would hold their memory to the end."""
        is_kept = not flow.roots.keys().isdisjoint(_light_readers(flow, anchor.output))
        if is_kept and self.tile(anchor, workers, target):
            return 1
        return wide_cost.best_split(self.cost_shape(anchor), workers, target)

    def _needs_summing_stage(self, anchor: Anchor, parts: int, target: Target, flow: Dataflow) -> bool:
        """Its other readers each add up only their own share of the parts."""
        readers = (reader for node in _light_readers(flow, anchor.output) for reader in flow.consumers[node])
        is_read_whole = any(type(reader) is Product for reader in readers)
        return is_read_whole and super()._needs_summing_stage(anchor, parts, target, flow)

    def _round_time(self, tiling: ProductTiling, shape: Shape, target: Target) -> float:
        return cast(wide_cost.WideTiling, tiling).busy_time

    def tile(self, anchor: Anchor, workers: int, target: Target) -> wide_cost.WideTiling | None:
        return wide_cost.best_tiling(self.cost_shape(anchor), workers, target)


def _light_readers(flow: Dataflow, node: Node) -> set[Node]:
    """The node, and all that is made from it with no stage between."""
    found, pending = {node}, [node]
    while pending:
        for reader in flow.consumers[pending.pop()]:
            if reader not in found and not reader.pin and flow.level[reader] == flow.level[node]:
                found.add(reader)
                pending.append(reader)
    return found


class Operands:
    """Makes the nodes that wide products copy from memory. Products of the same x share one."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._nodes: dict[tuple[Expr, tuple[Var, ...], DType], Node] = {}

    def existing(self, x: Expr, g: Var, m: Var, k: Var, dtype: DType) -> Expr | None:
        vars = (g, m, k) if g in x.vars else (m, k)
        return (
            load(self._nodes[x, vars, dtype], indices_of(vars)) if (x, vars, dtype) in self._nodes else None
        )

    def stored(self, x: Expr, g: Var, m: Var, k: Var, dtype: DType, source: str) -> Expr:
        vars = (g, m, k) if g in x.vars else (m, k)
        if (key := (x, vars, dtype)) not in self._nodes:
            shape = sizes_of(vars)
            body = substitute(x, dict(zip(vars, indices_of(axes(shape)), strict=True)))
            pin = Pin("in an epilogue", tuple(range(len(shape))), is_operand=True)
            number = self._editor.next_number()
            self._nodes[key] = Map(number, shape, dtype, source, body, pin=pin, is_rounded=True)
        return load(self._nodes[key], indices_of(vars))

    def stored_once(self, x: Expr, g: Var, k: Var, dtype: DType, source: str) -> Expr:
        """For a row in each group. Groups that have the same, as a token's experts do, share it."""
        cut = digits([index for part in walk(x) for index in part.indices], [g])
        used = [var for var in cut.vars if var in substitute(x, cut.join).vars]
        m, parts = merge(used, "m")
        stored = self.stored(substitute(substitute(x, cut.join), parts), g, m, k, dtype, source)
        return substitute(stored, {m: position(used, cut)})
