"""Schedule: puts the stages in one order, gives each its workers, and sizes the ring.

Task t of a stage runs on worker `(first_worker + t % stage.workers) % workers`. Every worker's list
follows the one order, so no wait can be circular.
"""

from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jax_mpk.compiler.fuse.cost import HOP
from jax_mpk.compiler.fuse.writes import Output
from jax_mpk.compiler.ir.index import Var
from jax_mpk.compiler.machine import MAX_RING_TILES, Machine, ceil_div, round_up
from jax_mpk.compiler.tile import Tasks
from jax_mpk.compiler.tile.arena import LINE_BYTES, Arena
from jax_mpk.compiler.tile.regions import Wait, hulls_overlap
from jax_mpk.compiler.tile.stage import Stage

POINTER_BYTES = 8
BARRIER_BYTES = 2 * MAX_RING_TILES * 8
_MEMORY_LATENCY = 1000  # nanoseconds, under load


@dataclass(frozen=True)
class SharedMemory:
    """A block's shared memory: the ring, a task's locals, the ring's barriers, the buffers' addresses."""

    tile_bytes: int
    tiles: int
    in_flight: int  # tiles that may be on their way at once
    local_bytes: int
    buffers: int

    @property
    def nbytes(self) -> int:
        return self.tiles * self.tile_bytes + self.local_bytes + BARRIER_BYTES + self.buffers * POINTER_BYTES


@dataclass(frozen=True)
class Schedule:
    machine: Machine
    stages: list[Stage]
    first_worker: dict[Stage, int]
    waits: dict[Stage, list[Wait]]
    arena: Arena
    shared: SharedMemory


def schedule(tasks: Tasks, machine: Machine, buffers: int) -> Schedule:
    waits = {stage: list(found) for stage, found in tasks.waits.items()}
    stages = _fenced(_ordered(tasks), waits, machine)
    shared = _share_memory(stages, machine, buffers)
    return Schedule(machine, stages, _place(stages, waits, machine), waits, tasks.arena, shared)


def _wave(stage: Stage) -> tuple[bool, int, bool]:
    """Heavy stages lead their level; light ones follow, in the wait for the next; writes in place end."""
    return stage.kind == "write", stage.level, stage.call is None


def _ordered(tasks: Tasks) -> list[Stage]:
    order: dict[Stage, None] = {}

    def add_producers(stage: Stage) -> None:
        for wait in tasks.waits[stage]:
            if wait.producer is not stage and wait.producer not in order:
                add_producers(wait.producer)
                order[wait.producer] = None

    for _, members in groupby(sorted(tasks.stages, key=_wave), _wave):
        wave = list(members)
        for stage in wave:
            add_producers(stage)
        order |= dict.fromkeys(wave)
    return list(order)


def overwrites(writer: Stage, reader: Stage) -> bool:
    """Whether `writer` may store, in place, where `reader` loads."""
    return any(
        isinstance(write.buffer, Output) and write.buffer.alias is read.buffer and hulls_overlap(write, read)
        for write in writer.writes
        for read in reader.reads
    )


def hazards(stages: list[Stage]) -> list[tuple[Stage, Stage]]:
    """Each pair of a reader of an argument and a stage that overwrites what it reads."""
    readers: dict[object, dict[Stage, None]] = {}
    for stage in stages:
        for read in stage.reads:
            readers.setdefault(read.buffer, {})[stage] = None
    return [
        (reader, writer)
        for writer in stages
        for write in writer.writes
        if isinstance(write.buffer, Output)
        for reader in readers.get(write.buffer.alias, ())
        if overwrites(writer, reader)
    ]


def _fenced(stages: list[Stage], waits: dict[Stage, list[Wait]], machine: Machine) -> list[Stage]:
    """One counter orders every write in place after every read of the old value."""
    pairs = hazards(stages)
    if not pairs:
        return stages
    readers = {reader for reader, _ in pairs}
    last = max(at for at, stage in enumerate(stages) if stage in readers)
    fence = Stage("fence", stages[last].source, stages[last].level, Var("task", machine.workers))
    fence.workers, waits[fence] = machine.workers, []
    for writer in dict.fromkeys(writer for _, writer in pairs):
        waits[writer].append(Wait.covering(fence, np.ones((writer.tasks, fence.tasks), bool)))
    return [*stages[: last + 1], fence, *stages[last + 1 :]]


def _place(stages: list[Stage], waits: dict[Stage, list[Wait]], machine: Machine) -> dict[Stage, int]:
    """Gives each wave the run of workers that will be free soonest, by a rough simulation."""
    workers = machine.workers
    free_at = np.zeros(workers)
    done_at: dict[Stage, float] = {}
    first_worker = {}
    for _, members in groupby(stages, lambda stage: _wave(stage) if stage.call else id(stage)):
        wave = list(members)
        width = min(workers, sum(stage.workers for stage in wave))
        runs = sliding_window_view(np.concatenate([free_at, free_at[: width - 1]]), width)
        first = int(np.lexsort((runs.sum(1), runs.max(1)))[0])
        for stage in wave:
            mine = (first + np.arange(stage.workers)) % workers
            inputs_at = max((done_at.get(wait.producer, 0) for wait in waits[stage]), default=0)
            streaming = min(stage.streamed_bytes / stage.workers / machine.worker_bandwidth, 100 * HOP)
            if stage.kind != "fence":
                free_at[mine] = np.maximum(free_at[mine], inputs_at) + HOP / 2 + streaming
            done_at[stage], first_worker[stage] = float(free_at[mine].max()), first
            first = (first + stage.workers) % workers
    return first_worker


def _share_memory(stages: list[Stage], machine: Machine, buffers: int) -> SharedMemory:
    local_bytes = round_up(max((stage.local_bytes for stage in stages), default=0), LINE_BYTES)
    largest = max((stage.call.tile_bytes for stage in stages if stage.call), default=0)
    if not largest or not machine.has_ring:
        return SharedMemory(0, 0, 0, local_bytes, buffers)
    tile_bytes = round_up(largest, LINE_BYTES)
    room = machine.target.shared_bytes - SharedMemory(0, 0, 0, local_bytes, buffers).nbytes
    tiles = min(MAX_RING_TILES, room // tile_bytes)
    return SharedMemory(
        tile_bytes, tiles, min(tiles, _tiles_in_flight(stages, machine, tile_bytes)), local_bytes, buffers
    )


def _tiles_in_flight(stages: list[Stage], machine: Machine, tile_bytes: int) -> int:
    """A hand-off queues behind every load under way, so keep only as many as bandwidth needs."""
    heavy = [stage for stage in stages if stage.call]
    streaming = sum(stage.streamed_bytes for stage in heavy) / machine.workers / machine.worker_bandwidth
    hopping = HOP * len({stage.level for stage in heavy})
    margin = 2 if streaming > 3 * hopping else 1
    return max(2, ceil_div(int(margin * _MEMORY_LATENCY * machine.worker_bandwidth), tile_bytes))
