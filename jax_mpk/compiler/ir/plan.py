"""When and where the tasks run, and where their buffers lie."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_mpk.compiler.ir.dataflow import ResultBuffer
from jax_mpk.compiler.ir.graph import Input
from jax_mpk.compiler.ir.tasks import Local, Mailbox, Stage

POINTER_BYTES = 8
LINE_BYTES = 128
# The arena starts with a line each for the fault word and the fence's counter, then the CPU back end's
# words of progress, then a line for each counted stage's counter.
FAULT_AT, FENCE_AT, PROGRESS_AT = 0, LINE_BYTES, 2 * LINE_BYTES
PROGRESS_BYTES = 64
# As in csrc/peers.h: a worker's slots for each rank, and its exchanges in one step.
SLOTS, MAX_TRADES = 4, (1 << 16) - 1


@dataclass(frozen=True, eq=False)
class Wait:
    """Task t of a stage needs the tasks `ranges[t, 0]` up to `ranges[t, 1]` of `producer`.

    Each distinct range is an event, shared by all the tasks that wait for it.
    """

    producer: Stage
    ranges: NDArray[np.uint32]

    @property
    def events(self) -> set[tuple[Stage, int, int]]:
        return {(self.producer, first, end) for first, end in self.ranges.tolist() if first < end}


@dataclass(frozen=True)
class Schedule:
    """Task t of a stage runs on worker `(first_worker + t % stage.workers) % workers`.

    Every worker's list follows the one order of `stages`, so no wait can be circular.
    """

    stages: tuple[Stage, ...]
    first_worker: Mapping[Stage, int]
    waits: Mapping[Stage, tuple[Wait, ...]]
    # Each worker of such a stage raises its counter when it is done, and every reader waits for them all.
    counted: frozenset[Stage]

    def awaited(self, stage: Stage) -> list[Stage]:
        """The stages whose counters it waits for. A fence stands in for all before it."""
        producers = [wait.producer for wait in self.waits[stage] if wait.producer is not stage]
        fenced = max((self.position[one] for one in producers if one.kind == "fence"), default=-1)
        return [one for one in producers if one in self.counted and self.position[one] > fenced]

    @cached_property
    def position(self) -> Mapping[Stage, int]:
        return {stage: at for at, stage in enumerate(self.stages)}


class Lifetime(NamedTuple):
    """Positions in the schedule."""

    writer: int
    readers: tuple[int, ...]


@dataclass(frozen=True)
class SharedMemory:
    """A block's shared memory: the ring, a task's locals, the ring's barriers, the buffers' addresses."""

    tile_bytes: int
    tiles: int
    in_flight: int  # tiles that may be on their way at once
    local_bytes: int
    barrier_bytes: int
    buffers: int

    @property
    def nbytes(self) -> int:
        ring = self.tiles * self.tile_bytes
        return ring + self.local_bytes + self.barrier_bytes + self.buffers * POINTER_BYTES


class Peers(NamedTuple):
    """The memory that each rank keeps for all to write to: a line for an alarm, then every worker's slots."""

    ranks: int = 1
    slots_at: int = 0
    slot_bytes: int = 0
    mailbox_bytes: int = 0


@dataclass(frozen=True)
class Memory:
    """The kernel's parameters: the inputs, the table, the results, any workspace and profile, and the arena.

    The arena is cleared before each step. The workspace, for what counted stages send, never is.
    """

    parameters: Mapping[Input | ResultBuffer, int]
    table: int
    workspace: int | None
    profile: int | None
    offsets: Mapping[Mailbox | Local, int]  # bytes into the arena, the workspace or a task's locals
    in_workspace: frozenset[Mailbox]
    counters: Mapping[Stage, Mailbox]
    lifetimes: Mapping[Mailbox, Lifetime]
    arena_bytes: int
    workspace_bytes: int
    shared: SharedMemory
    peers: Peers

    @property
    def arena(self) -> int:
        return self.shared.buffers - 1

    def parameter_of(self, mailbox: Mailbox) -> int:
        return self.workspace if self.workspace and mailbox in self.in_workspace else self.arena
