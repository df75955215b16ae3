"""The task IR: stages of tasks, which load and store explicit buffers.

A stage is one routine, run as many tasks. Every expression in it may use the variable `task`.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from jax_mpk.compiler.ir.dataflow import Note, ResultBuffer
from jax_mpk.compiler.ir.dtypes import BF16, F16, F32, DType
from jax_mpk.compiler.ir.expr import TRUE, Expr, from_index
from jax_mpk.compiler.ir.graph import Input, Node
from jax_mpk.compiler.ir.index import Index, Var, constant
from jax_mpk.compiler.ir.rewrite import loads
from jax_mpk.compiler.ir.updates import are_apart, box_of
from jax_mpk.compiler.target import WARP, Target


@dataclass(frozen=True, eq=False)
class Mailbox:
    """An array that passes between tasks. One stage writes it once, and its readers poll it or a counter."""

    name: str
    shape: tuple[int, ...]
    dtype: DType  # as the program has it
    stored: DType  # wider, if it keeps excess precision
    source: str
    order: tuple[int, ...] | None = None  # its axes from the outermost in, where that is not their own order

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def cell_bytes(self) -> int:
        """An element's size. Floats have a NaN to spare as "unwritten"; the rest carry a flag."""
        return self.stored.itemsize if self.stored in (BF16, F16, F32) else max(4, 2 * self.stored.itemsize)

    @property
    def nbytes(self) -> int:
        return self.size * self.cell_bytes

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Local:
    """An array in shared memory, private to a task."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    # A reduction may leave several parts for each element, which the reader combines with `op`.
    parts: int = 1
    op: str = "add"
    node: Node | None = None  # the reduction or the sort that it holds some of

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.parts * self.dtype.itemsize

    def __repr__(self) -> str:
        return self.name


DeviceBuffer = Input | ResultBuffer | Mailbox
Buffer = DeviceBuffer | Local


# The steps from this one on need another stage of their own level, so they follow their task's primitive.
LATE_STEP = 1000


class Spread(NamedTuple):
    """How a block's threads share the rows of a reduction."""

    team: int  # threads that share a row
    # If not 0, memory runs across the rows. Neighbouring threads then take neighbouring vectors of so many.
    across: int = 0
    block: int = 1  # rows, spaced evenly, that a thread takes at once because they share their largest load

    def parts(self, threads: int) -> int:
        """How many the warps leave for each row."""
        return min(self.team, threads // WARP) if self.across else max(1, self.team // WARP)


@dataclass(frozen=True)
class Phase:
    """`buffer[indices] = value` for all `vars` where `guard` holds, first reduced over `over` if given.

    Phases of one step are independent; a barrier follows each step.
    """

    vars: tuple[Var, ...]
    buffer: Buffer
    indices: tuple[Index, ...]
    value: Expr
    source: str
    step: int = 0
    guard: Expr = TRUE
    over: Var | None = None
    # Whether the indices are data, and all values that meet in one element of a local are joined by its `op`.
    is_keyed: bool = False
    spread: Spread | None = None  # of a reduction

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.value, self.guard, *(from_index(index) for index in self.indices if index.reads)

    @property
    def sorts(self) -> bool:
        """Whether the buffer gets the smallest values over `over` in order, one for each value of `vars`."""
        return isinstance(self.buffer, Local) and self.buffer.op == "sort"

    @property
    def terms(self) -> int:
        if self.over and self.sorts:
            return self.over.size * self.over.size.bit_length()
        return math.prod(var.size for var in self.vars) * (self.over.size if self.over else 1)


_EVERY_TASK = constant(1)


@dataclass(frozen=True)
class Access:
    buffer: DeviceBuffer
    indices: tuple[Index, ...]
    made_by: Index = _EVERY_TASK  # the tasks for which this is not 0


class Trade(NamedTuple):
    """A task sends `nbytes` to the same task of each of `ranks`, and receives as many from each."""

    ranks: int
    nbytes: int

    @property
    def slot_bytes(self) -> int:
        """Each word travels with a tag."""
        return 2 * self.nbytes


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


@dataclass(frozen=True, eq=False)
class Stage:
    kind: str  # light, write, fence, or a heavy operation's own
    source: str
    level: int
    task: Var
    workers: int  # how many it is spread over
    locals: tuple[Local, ...] = ()
    prologue: tuple[Phase, ...] = ()
    call: Call | None = None
    epilogue: tuple[Phase, ...] = ()

    @property
    def tasks(self) -> int:
        return self.task.size

    @property
    def phases(self) -> tuple[Phase, ...]:
        return *self.prologue, *self.epilogue

    @property
    def label(self) -> str:
        return " ".join(f"{self.kind} at {self.source}".split())

    @cached_property
    def loads(self) -> tuple[Expr, ...]:
        exprs = [expr for phase in self.phases for expr in phase.exprs]
        return tuple(loads(*exprs, *(self.call.exprs if self.call else ())))

    @cached_property
    def reads(self) -> tuple[Access, ...]:
        own = (Access(load.attr, load.indices) for load in self.loads if not isinstance(load.attr, Local))
        return *own, *(self.call.reads if self.call else ())

    @cached_property
    def writes(self) -> tuple[Access, ...]:
        own = (Access(p.buffer, p.indices) for p in self.phases if not isinstance(p.buffer, Local))
        return *own, *(self.call.writes if self.call else ())

    @cached_property
    def primitive_reads(self) -> frozenset[Buffer]:
        """The buffers that its primitive, or its loaders, read by element and not as a stream."""
        if not self.call:
            return frozenset()
        streams = {raw for raws in self.call.streams.values() for raw in raws}
        return frozenset(load.attr for load in loads(*self.call.exprs) if load not in streams)

    @cached_property
    def late_reads(self) -> frozenset[Buffer]:
        """The buffers that it needs only after its primitive has run."""
        early, late = (
            [e for p in self.prologue if (p.step >= LATE_STEP) == side for e in p.exprs] for side in (0, 1)
        )
        return (
            frozenset(a.attr for a in loads(*late)).difference(a.attr for a in loads(*early))
            if late
            else frozenset()
        )

    @cached_property
    def is_routed(self) -> bool:
        """Whether its loaders wait for an address or for data that this step computes."""
        raws = [raw for own in self.call.streams.values() for raw in own] if self.call else []
        return any(not isinstance(access.attr, Input) for access in loads(*raws))

    @cached_property
    def sent(self) -> tuple[Mailbox, ...]:
        """The mailboxes that it fills for other stages."""
        own = (phase.buffer for phase in self.phases if isinstance(phase.buffer, Mailbox))
        return *own, *(self.call.filled if self.call else ())


@dataclass(frozen=True)
class Tasks:
    stages: tuple[Stage, ...]  # each after those that it reads
    mailboxes: tuple[Mailbox, ...]
    results: tuple[ResultBuffer, ...]
    notes: tuple[Note, ...]

    @cached_property
    def readers(self) -> Mapping[DeviceBuffer, list[Stage]]:
        found: dict[DeviceBuffer, list[Stage]] = {}
        for stage in self.stages:
            for buffer in dict.fromkeys(read.buffer for read in stage.reads):
                found.setdefault(buffer, []).append(stage)
        return found

    def writers_of(self, read: Access) -> list[tuple[Stage, Access]]:
        """Those whose writes to a result it may meet."""
        box = box_of(read.indices)
        return [own for own in self._result_writes[read.buffer] if not are_apart(box_of(own[1].indices), box)]

    @cached_property
    def _result_writes(self) -> Mapping[DeviceBuffer, list[tuple[Stage, Access]]]:
        found: dict[DeviceBuffer, list[tuple[Stage, Access]]] = {result: [] for result in self.results}
        for stage in self.stages:
            for write in (write for write in stage.writes if write.buffer in found):
                found[write.buffer].append((stage, write))
        return found

    @cached_property
    def inputs(self) -> tuple[Input, ...]:
        """The call's operands: the arguments that it reads or updates, then its constants."""
        used = {*self.readers, *(result.alias for result in self.results)}
        inputs = (buffer for buffer in used if isinstance(buffer, Input))
        return tuple(sorted(inputs, key=lambda node: (not node.is_argument, node.position)))
