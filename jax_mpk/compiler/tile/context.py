"""What the three kinds of stage need from the plan as a whole."""

import math
from dataclasses import dataclass, field

from jax_mpk.compiler.fuse import Fusion
from jax_mpk.compiler.fuse.writes import Output
from jax_mpk.compiler.ir.dtypes import DType, compute_type
from jax_mpk.compiler.ir.expr import Expr, clamp, from_index, round_to, within
from jax_mpk.compiler.ir.graph import Input, Node
from jax_mpk.compiler.ir.index import Index, Var, flatten, unflatten
from jax_mpk.compiler.machine import Machine
from jax_mpk.compiler.tile.builder import Builder
from jax_mpk.compiler.tile.stage import Buffer, Stage


@dataclass
class Context:
    fusion: Fusion
    machine: Machine
    anchored: frozenset[Node]
    copies: dict[Node, list[Output]] = field(default_factory=dict)  # results that equal a stored node
    wanted: set[Node] = field(default_factory=set)  # nodes that some stage loads from the arena

    def builder(self, stage: Stage) -> Builder:
        fusion = self.fusion

        def in_memory(node: Node) -> bool:
            if isinstance(node, Input) or node in self.anchored or node in fusion.flow.stored:
                return True
            # Waiting for a node that is published at this very level would add a hop.
            return node in fusion.published and fusion.layout.ready[node] + 1 < stage.level

        return Builder(fusion.flow, self.machine, stage, in_memory)

    def stored_type(self, node: Node) -> DType:
        """The narrowest type that holds the value which other stages get by recomputing `node`."""
        body = self.fusion.flow.body(node)
        exact = body is not None and (
            (body.op == "round" and body.attr == node.dtype)
            or (body.op == "load" and isinstance(body.attr, Input) and body.attr.dtype == node.dtype)
        )
        narrow = exact or node in self.anchored or node in self.fusion.flow.rounded
        return node.dtype if narrow else compute_type(node.dtype)

    def destinations(
        self, node: Node, indices: tuple[Index, ...], value: Expr
    ) -> list[tuple[Buffer, tuple[Index, ...], Expr]]:
        """Where an element of a stored node goes: the arena, results, or both."""
        dtype = self.stored_type(node)
        found: list[tuple[Buffer, tuple[Index, ...], Expr]] = [(node, indices, value)] * (node in self.wanted)
        for output in self.copies.get(node, ()):
            at = unflatten(flatten(indices, node.shape), output.shape)
            found.append((output, at, value if output.dtype == dtype else round_to(value, dtype)))
        return found


def cut(tile: Index, inside: Var, size: int) -> tuple[Index, Expr]:
    """Where a tile of `inside.size` elements starts, and which of them are its own to store.

    A last tile that would overhang moves back over its neighbour, so that no load needs a guard.
    """
    extent = inside.size
    unit = math.gcd(extent, size)
    start = clamp(from_index(tile * (extent // unit)), 0, (size - extent) // unit) * unit
    overlap = within(start + inside.index - tile * extent, extent)
    return start, overlap if size % extent else within(inside.index, extent)
