"""A step once its heavy operations are found: the nodes of the tensor IR, and the writes that end it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from jax_mpk.compiler.ir.dtypes import DType
from jax_mpk.compiler.ir.expr import Expr, from_index
from jax_mpk.compiler.ir.graph import Change, Input, Map, Node, Reduce, Sorted, nodes_read, topological
from jax_mpk.compiler.ir.index import Index, Var, sizes_of
from jax_mpk.compiler.ir.rewrite import Rewriter


class Note(NamedTuple):
    """A slow path, for `explain`."""

    source: str
    text: str
    is_warning: bool = False  # so slow that the user should hear of it unasked


@dataclass(frozen=True, eq=False)
class ResultBuffer:
    """A result of the custom call."""

    position: int
    shape: tuple[int, ...]
    dtype: DType
    alias: Input | None  # the argument whose memory it is

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"result{self.position}"


@dataclass(frozen=True, eq=False)
class Write:
    """`result[indices] = value` wherever `guard` holds, for all values of `vars`. Floats may be bits."""

    result: ResultBuffer
    vars: tuple[Var, ...]
    indices: tuple[Index, ...]
    value: Expr
    guard: Expr
    source: str
    # Set if each element is made from old ones: that in its own place, or those along these axes from it.
    rereads: tuple[int, ...] | None = None

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.value, self.guard, *(from_index(index) for index in self.indices)

    @property
    def size(self) -> int:
        return math.prod(sizes_of(self.vars))

    def rewritten(self, move: Rewriter) -> "Write":
        indices = tuple(move.index(index) for index in self.indices)
        return replace(self, indices=indices, value=move(self.value), guard=move(self.guard))


@dataclass(frozen=True, eq=False, repr=False)
class Written(Node):
    """A result after a write in place that an operation waits for, and so that does not end the step."""

    write: Write

    @property
    def bodies(self) -> tuple[Expr, ...]:
        return self.write.exprs

    def changed(self, change: Change) -> Self:
        assert isinstance(change, Rewriter)
        return replace(self, write=self.write.rewritten(change))


def roots_of(writes: Iterable[Write]) -> tuple[Node, ...]:
    return nodes_read(*(expr for write in writes for expr in write.exprs))


def is_heavy(node: Node) -> bool:
    """Whether it is one of the operations of ops/."""
    return not isinstance(node, Input | Map | Reduce | Sorted | Written)


@dataclass(frozen=True)
class Dataflow:
    """The writes of one result never overlap, and one in place reads no aliased array unless it `rereads`."""

    results: tuple[ResultBuffer, ...]
    writes: tuple[Write, ...]
    updaters: tuple[Node, ...]  # the nodes that store a result themselves
    notes: tuple[Note, ...]

    @cached_property
    def roots(self) -> Mapping[Node, None]:
        """The nodes that the writes read."""
        return dict.fromkeys(roots_of(self.writes))

    @cached_property
    def order(self) -> tuple[Node, ...]:
        return tuple(topological([*self.roots, *self.updaters]))

    @cached_property
    def position(self) -> Mapping[Node, int]:
        return {node: at for at, node in enumerate(self.order)}

    @cached_property
    def consumers(self) -> Mapping[Node, list[Node]]:
        found: dict[Node, list[Node]] = {node: [] for node in self.order}
        for node in self.order:
            for operand in node.operands:
                found[operand].append(node)
        return found

    @cached_property
    def level(self) -> Mapping[Node, int]:
        """How many stages must run, one after another, before a node is known; its own included."""
        found: dict[Node, int] = {}
        for node in self.order:
            takes_a_turn = is_heavy(node) or (node.pin is not None and node.pin.when == "in turn")
            found[node] = max((found[operand] for operand in node.operands), default=0) + takes_a_turn
        return found

    def is_known_beside(self, node: Node) -> bool:
        """Whether all that it needs from its own level is done before that level's other operations."""
        return node in self._known_beside

    @cached_property
    def _known_beside(self) -> set[Node]:
        found: set[Node] = set()
        for node in self.order:
            recent = [operand for operand in node.operands if self.level[operand] == self.level[node]]
            if (node.pin and node.pin.when == "beside") or (recent and found.issuperset(recent)):
                found.add(node)
        return found
