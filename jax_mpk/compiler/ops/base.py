"""What the passes know of a heavy operation until its tasks are built: its match and its tiling.

Each later layer states what it needs: `materialise.builder.Buildable`, `ir.tasks.Call` and
`emit.routine.Printable`. So this file imports no pass and no emitter.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

from jax_mpk.compiler.algebra.matching import Matching
from jax_mpk.compiler.ir.dataflow import Dataflow, Write
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import Expr
from jax_mpk.compiler.ir.graph import Node
from jax_mpk.compiler.ir.index import Index, Var
from jax_mpk.compiler.target import Target


class Matcher(NamedTuple):
    """Its functions redefine nodes, through `Matching.editor`."""

    reductions: int  # how many one match takes; the larger patterns go first
    match: Callable[[Matching], None]
    normalise: Callable[[Matching], None] = lambda _: None  # before any operation is matched
    # Once the step's writes are planned. It gives those that it leaves to the step's end.
    revise: Callable[[Matching, Sequence[Write]], Sequence[Write]] = lambda _, writes: writes


class Tiling(Protocol):
    """How an operation is cut into tasks. Its other fields are the operation's own."""

    @property
    def tasks(self) -> int: ...


@dataclass(frozen=True)
class Anchor:
    """An operation with its epilogue: `output[indices] = value`, over the operation's g and m, and `column`.

    A column of the output reads `stride` neighbouring columns of each branch. A branch is the operation or a
    sibling, from a first column on: gate and up are two, whether they are two matrices or halves of one.
    """

    operation: Operation
    output: Node
    column: Var
    indices: tuple[Index, ...]
    value: Expr
    inside: frozenset[Node]  # the nodes that it computes
    branches: tuple[tuple[Operation, int], ...] = ()
    stride: int = 1


@dataclass(frozen=True, eq=False, repr=False)
class Operation(Node, ABC):
    """A node that streams a large operand through a tuned primitive. It is [groups, rows, columns]."""

    kind: ClassVar[str]  # also the name of its headers in csrc/cuda/ and csrc/cpu/

    g: Var
    m: Var

    @abstractmethod
    def fields(self) -> Mapping[str, Expr]:
        """Its expressions by name, for printing."""

    @property
    def takes_epilogue(self) -> bool:
        return True

    @property
    def reads_operands_once(self) -> bool:
        """Whether its tasks divide its operands among them, and so repeat no work by recomputing those."""
        return False

    def is_sibling(self, other: Node) -> bool:
        """Whether one task can compute the same tile of both."""
        return False

    def anchored(self, anchor: Anchor, accesses: Sequence[Expr]) -> Anchor | None:
        """The anchor with its branches; None if a task cannot serve these loads of it and its siblings."""
        return anchor

    @abstractmethod
    def streamed_bytes(self, anchor: Anchor) -> int:
        """With each tile read once, and every cache full."""

    def burden(self, anchor: Anchor, target: Target) -> int:
        """The bytes that would take as long to stream. Workers are shared out by this."""
        return self.streamed_bytes(anchor)

    def split(self, anchor: Anchor, workers: int, target: Target, flow: Dataflow, editor: Editor) -> None:
        """May redefine it as light work on another operation, which tiles better."""
        return None

    @abstractmethod
    def tile(self, anchor: Anchor, workers: int, target: Target) -> Tiling | None:
        """The fastest tiling; None if none fits. Without an epilogue, one must."""
