"""The tensor IR: inputs, maps, reductions, short sorts and other ranks' values, defined element by element.

Everything else is spelled with these. A view is a load at other indices, a gather is a load whose
index reads data, an update is a select between the new and the old value, and a contraction is a
sum of products.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, Literal, Self

import jax
import numpy as np

from jax_mpk.compiler.ir.dtypes import BOOL, DType, compute_type, is_float
from jax_mpk.compiler.ir.expr import Expr, const, load
from jax_mpk.compiler.ir.index import Var, indices_of, sizes_of, variables
from jax_mpk.compiler.ir.rewrite import LoadRule, Rewriter, loads, substitute
from jax_mpk.compiler.ir.traversal import Memo, post_order

Change = Callable[[Expr], Expr]


def axes(shape: Sequence[int]) -> tuple[Var, ...]:
    """The variables that stand for an element's position in every tensor of this shape."""
    return variables("i", shape)


@dataclass(frozen=True)
class Pin:
    """A rewrite's demand that one stage compute a node, and that every reader load it."""

    # "aside" is for work that is expected to be done before its readers could start, so it adds no level.
    # "in an epilogue" adds none either: the operation before it is expected to end with this node.
    # "beside" is for an operation that is done before the others of its level, whose epilogues may read it.
    when: Literal["in turn", "aside", "in an epilogue", "beside"] = "in turn"
    order: tuple[int, ...] | None = None  # its axes in memory, from the outermost in
    is_operand: bool = False  # whether a primitive copies it, as it lies there


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A tensor."""

    number: int
    shape: tuple[int, ...]
    dtype: DType
    source: str  # the user's file and line
    pin: Pin | None = field(default=None, kw_only=True)
    # Whether it loses its excess precision wherever it is computed, so that all of its readers agree.
    is_rounded: bool = field(default=False, kw_only=True)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bodies(self) -> tuple[Expr, ...]:
        return ()

    def changed(self, change: Change) -> Self:
        """The same with `change` applied to each of its bodies."""
        return self

    @cached_property
    def operands(self) -> tuple[Node, ...]:
        return nodes_read(*self.bodies)

    def __repr__(self) -> str:
        return f"%{self.number}"


@dataclass(frozen=True, eq=False, repr=False)
class Input(Node):
    """An array in memory before the step: an argument, or else one of the graph's constants."""

    position: int
    is_argument: bool

    def __repr__(self) -> str:
        return f"{'argument' if self.is_argument else 'constant'}{self.position}"


@dataclass(frozen=True, eq=False, repr=False)
class Map(Node):
    """Its element at `axes(shape)` is `body`."""

    body: Expr

    @property
    def bodies(self) -> tuple[Expr, ...]:
        return (self.body,)

    def changed(self, change: Change) -> Self:
        return replace(self, body=change(self.body))


@dataclass(frozen=True, eq=False, repr=False)
class Streamed(Map):
    """A map that a stage stores for loaders to stream. To the matchers it is as good as an input."""


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Node):
    """Its element at `axes(shape)` combines `body` over the variables `over`."""

    op: str  # add, mul, max, min, and, or, xor
    over: tuple[Var, ...]
    body: Expr

    @property
    def bodies(self) -> tuple[Expr, ...]:
        return (self.body,)

    @property
    def length(self) -> int:
        return math.prod(sizes_of(self.over))

    def changed(self, change: Change) -> Self:
        return replace(self, body=change(self.body))


@dataclass(frozen=True, eq=False, repr=False)
class Sorted(Node):
    """Its last axis has the values of `body` over the variables `over` in ascending order, from rank `first`.

    They are distinct, but for padding: all ones, or zeros below `first`. One task sorts each row.
    """

    over: tuple[Var, ...]
    body: Expr
    first: int

    @property
    def bodies(self) -> tuple[Expr, ...]:
        return (self.body,)

    def changed(self, change: Change) -> Self:
        return replace(self, body=change(self.body))


@dataclass(frozen=True, eq=False, repr=False)
class Gathered(Node):
    """The values of `body` over `over` as each rank computes them, one rank after another."""

    over: tuple[Var]
    body: Expr
    rank: Expr  # this device's own, from the step's last argument

    @property
    def bodies(self) -> tuple[Expr, ...]:
        return self.body, self.rank

    def changed(self, change: Change) -> Self:
        return replace(self, body=change(self.body))


def nodes_read(*exprs: Expr) -> tuple[Node, ...]:
    return tuple(dict.fromkeys(access.attr for access in loads(*exprs)))


def body_at(access: Expr, body: Expr, on_load: LoadRule | None = None) -> Expr:
    """What a load stands for, if its node is a map with this body."""
    return Rewriter(dict(zip(axes(access.attr.shape), access.indices, strict=True)), on_load)(body)


def identity(op: str, dtype: DType) -> Expr:
    """The value that a reduction starts from."""
    dtype = compute_type(dtype)
    if op in ("add", "or", "xor", "mul"):
        return const(op == "mul", dtype)
    if dtype == BOOL:
        return const(op != "max", dtype)
    if op == "and":
        return const(~np.zeros((), dtype), dtype)
    lowest, highest = (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return const(np.asarray(lowest if op == "max" else highest, dtype), dtype)


@dataclass(frozen=True)
class Result:
    """An array that the step returns. Its element at `axes(shape)` is `value`."""

    shape: tuple[int, ...]
    dtype: DType
    value: Expr
    declared: jax.ShapeDtypeStruct  # as XLA sees it: complex numbers have no axis for their parts
    source: str


@dataclass(frozen=True)
class Graph:
    """A step, as it is imported. Nodes that no result reads are simply never visited."""

    constants: tuple[Any, ...]
    # For each result of the jaxpr: an array to compute, or the position of an unchanged argument.
    results: tuple[Result | int, ...]
    # Those of a mesh that it spans. Its last argument is then its rank, a row-major position among them.
    mesh_axes: tuple[str, ...] = ()

    @property
    def computed(self) -> list[Result]:
        return [result for result in self.results if isinstance(result, Result)]

    @cached_property
    def order(self) -> tuple[Node, ...]:
        return tuple(topological(nodes_read(*(result.value for result in self.computed))))


class GraphBuilder:
    """Builds nodes, merging duplicates: of each other, and of those that exist already."""

    def __init__(self, existing: Sequence[Node] = ()) -> None:
        self.constants: list[Any] = []
        self.moved_bits: Memo[tuple[Expr, DType], Expr | None] | None = None  # for ir/bits.py
        self._count = max((node.number for node in existing), default=0)
        self._nodes: dict[tuple[Any, ...], Node] = {}
        for node in existing:
            if isinstance(node, Map):
                self._nodes[Map, node.dtype, node.body] = node
            elif isinstance(node, Reduce):
                self._nodes[Reduce, node.dtype, node.op, node.over, node.body] = node

    def next_number(self) -> int:
        self._count += 1
        return self._count

    def argument(self, position: int, shape: Sequence[int], dtype: DType) -> Input:
        return Input(self.next_number(), tuple(shape), dtype, f"argument {position}", position, True)

    def constant(self, array: Any, shape: Sequence[int], dtype: DType) -> Input:
        self.constants.append(array)
        return Input(self.next_number(), tuple(shape), dtype, "a constant", len(self.constants) - 1, False)

    def map(self, vars: Sequence[Var], body: Expr, dtype: DType, source: str) -> Expr:
        """An expression over `vars` that equals `body`, and that loads a node if there is work in it."""
        is_view = body.op == "load" and not any(index.reads for index in body.indices)
        if (is_view or body.op in ("const", "index", "within")) and not body.is_tangled:
            return body
        return self.node(vars, body, dtype, source)

    def node(self, vars: Sequence[Var], body: Expr, dtype: DType, source: str) -> Expr:
        """A load, over `vars`, of a map whose elements are `body`."""
        used, body = _own_axes(vars, body)
        key = (Map, dtype, body)
        if key not in self._nodes:
            self._nodes[key] = Map(self.next_number(), sizes_of(used), dtype, source, body)
        return load(self._nodes[key], indices_of(used))

    def table(self, vars: Sequence[Var], body: Expr, dtype: DType, source: str, pin: Pin) -> Expr:
        """As `node`, but pinned, and with an axis for each of `vars`, even if `body` ignores it."""
        shape = sizes_of(vars)
        body = substitute(body, dict(zip(vars, indices_of(axes(shape)), strict=True)))
        if (key := (Pin, shape, dtype, body)) not in self._nodes:
            self._nodes[key] = Map(self.next_number(), shape, dtype, source, body, pin=pin)
        return load(self._nodes[key], indices_of(vars))

    def reduce(
        self, op: str, vars: Sequence[Var], over: Sequence[Var], body: Expr, dtype: DType, source: str
    ) -> Expr:
        """An expression over `vars` that equals `body` combined over the variables `over`."""
        if any(var.size == 0 for var in over):
            return identity(op, dtype)
        over = [var for var in over if var.size > 1]
        if not over:
            return self.map(vars, body, dtype, source)
        inner = variables("r", sizes_of(over))
        used, body = _own_axes(vars, body, zip(over, inner, strict=True))
        key = (Reduce, dtype, op, inner, body)
        if key not in self._nodes:
            self._nodes[key] = Reduce(self.next_number(), sizes_of(used), dtype, source, op, inner, body)
        return load(self._nodes[key], indices_of(used))

    def sorted(
        self, vars: Sequence[Var], rank: Var, over: Sequence[Var], body: Expr, first: int, source: str
    ) -> Expr:
        """An expression over `vars` and `rank`: the value of `body` over `over` with rank `first + rank`."""
        inner = variables("r", sizes_of(over))
        used, body = _own_axes(vars, body, zip(over, inner, strict=True))
        key, shape = (Sorted, inner, body, first, rank.size), sizes_of([*used, rank])
        if key not in self._nodes:
            fields = self.next_number(), shape, body.dtype, source, inner, body, first
            self._nodes[key] = Sorted(*fields, pin=Pin())
        return load(self._nodes[key], indices_of([*used, rank]))

    def gathered(self, ranks: int, rank: Expr, over: Var, body: Expr, source: str) -> Node:
        key = (Gathered, over, body)
        if key not in self._nodes:
            head = self.next_number(), (ranks * over.size,), body.dtype, source
            self._nodes[key] = Gathered(*head, (over,), body, rank)
        return self._nodes[key]


def _own_axes(
    vars: Sequence[Var], body: Expr, renamed: Iterable[tuple[Var, Var]] = ()
) -> tuple[list[Var], Expr]:
    """Drops the axes that `body` ignores, so that nothing is computed on a broadcast."""
    used = [var for var in vars if var in body.vars]
    pairs = [*zip(used, axes(sizes_of(used)), strict=True), *renamed]
    return used, substitute(body, {old: new.index for old, new in pairs})


def topological(roots: Iterable[Node]) -> list[Node]:
    """The roots and all that they read, each after its operands."""
    return post_order(roots, attrgetter("operands"))
