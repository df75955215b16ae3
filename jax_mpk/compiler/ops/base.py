"""All that the passes know of a heavy operation: its match, its tiling, its tasks, its cost and its C++."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

from jax_mpk.compiler.ir.dataflow import Dataflow, Note, Write
from jax_mpk.compiler.ir.expr import Expr
from jax_mpk.compiler.ir.graph import Node
from jax_mpk.compiler.ir.index import Index, Var
from jax_mpk.compiler.ir.tasks import Access, Mailbox, Stage, Trade
from jax_mpk.compiler.target import Target

if TYPE_CHECKING:
    from jax_mpk.compiler.algebra.matching import Matching
    from jax_mpk.compiler.emit.routine import RoutinePrinter
    from jax_mpk.compiler.ir.editor import Editor
    from jax_mpk.compiler.passes.materialise.builder import TaskBuilder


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

    @abstractmethod
    def build(self, anchor: Anchor, tiling: Tiling, task: TaskBuilder) -> Call:
        """Gives the task its locals, its prologue and its epilogue."""


class Work(NamedTuple):
    """What a primitive does over all the tasks of its stage."""

    bytes_read: int
    bytes_needed: int  # if no byte were read twice
    busy_ns: float  # of the slowest worker, were memory no limit


class Call(ABC):
    """An operation in the task IR: the arguments of its primitive."""

    @property
    @abstractmethod
    def shape(self) -> str:
        """As the user's program has it."""

    @property
    @abstractmethod
    def streams(self) -> Mapping[str, Sequence[Expr]]:
        """The loads that go through the ring, by the name of their role."""

    @property
    @abstractmethod
    def exprs(self) -> tuple[Expr, ...]:
        """All that the primitive and its loaders evaluate, the streams included."""

    @property
    @abstractmethod
    def streamed_bytes(self) -> int: ...

    @property
    @abstractmethod
    def tile_bytes(self) -> int: ...

    @property
    def is_partial(self) -> bool:
        """Whether it leaves parts for its readers to add up."""
        return False

    @property
    def epilogue_runs(self) -> int:
        """How often a task runs its epilogue, at most."""
        return 1

    @property
    def uses_wgmma(self) -> bool:
        return False

    @property
    def mailboxes(self) -> tuple[Mailbox, ...]:
        """Those through which its tasks talk to each other."""
        return ()

    @property
    def trade(self) -> Trade | None:
        """What each of its tasks sends to other devices."""
        return None

    @property
    def copied(self) -> tuple[Mailbox, ...]:
        """Other stages' mailboxes that the primitive copies to shared memory, without polling them."""
        streamed = (raw.attr for raws in self.streams.values() for raw in raws)
        return tuple(dict.fromkeys(buffer for buffer in streamed if isinstance(buffer, Mailbox)))

    @property
    def filled(self) -> tuple[Mailbox, ...]:
        """Those that the primitive itself fills for other stages, where no epilogue does."""
        return ()

    def filled_bytes(self, mailbox: Mailbox) -> int:
        """Of one that its stage writes, in a usual step."""
        return mailbox.nbytes

    @property
    def reads(self) -> tuple[Access, ...]:
        """The primitive's accesses to all three kinds."""
        return ()

    @property
    def writes(self) -> tuple[Access, ...]:
        return ()

    @abstractmethod
    def fields(self) -> Mapping[str, object]:
        """Its arguments by name, for printing."""

    @abstractmethod
    def work(self, stage: Stage, target: Target) -> Work: ...

    def slow_paths(self, stage: Stage, target: Target) -> Iterator[Note]:
        """Why it reads more than it needs, if it does."""
        return iter(())

    @abstractmethod
    def emit(self, routine: RoutinePrinter) -> None: ...
