"""Verify: proves a plan safe before any of it runs. Each check names the stage that fails it.

It trusts the task IR alone, and imports nothing from another pass.
"""

from collections import defaultdict
from collections.abc import Mapping
from itertools import chain, pairwise
from operator import attrgetter

import numpy as np

from jax_mpk.compiler.ir.dataflow import ResultBuffer
from jax_mpk.compiler.ir.expr import Expr
from jax_mpk.compiler.ir.index import flatten
from jax_mpk.compiler.ir.plan import PROGRESS_AT, PROGRESS_BYTES, Memory, Schedule
from jax_mpk.compiler.ir.tasks import Access, DeviceBuffer, Local, Mailbox, Phase, Stage
from jax_mpk.compiler.ir.traversal import post_order
from jax_mpk.compiler.passes.verify.ranks import rank_faults
from jax_mpk.compiler.passes.verify.regions import by_strides, hulls, meeting, region, waits_for_all_writers
from jax_mpk.compiler.passes.verify.workspace import workspace_faults
from jax_mpk.compiler.target import Target
from jax_mpk.errors import PlanError

_VECTOR_BYTES = 16


def verify(schedule: Schedule, memory: Memory, target: Target) -> None:
    position = {stage: at for at, stage in enumerate(schedule.stages)}
    for stage in schedule.stages:
        _check_bounds(stage)
        _check_locals(stage, memory)
        _check_steps(stage)
        _check_keyed_phases(stage, target)
        _check_progress(stage, schedule, position, target)
        _check_ring(stage, memory, target)
    writers = _find_writers(schedule)
    _check_arena(schedule, writers, memory, target)
    for stage, fault in chain(
        workspace_faults(schedule, memory, position, target), rank_faults(schedule, memory, target)
    ):
        raise PlanError(f"The {stage.label} {fault}.")
    _check_reads(schedule, writers)
    _check_reads_of_results(schedule)
    _check_overwrites(schedule, position, target)
    if memory.shared.nbytes > target.shared_bytes:
        raise PlanError(
            f"The plan needs {memory.shared.nbytes} bytes of shared memory, more than the target has."
        )


def _require(condition: object, stage: Stage, fault: str, *things: object) -> None:
    if not condition:
        raise PlanError(f"The {stage.label} {fault.format(*things)}.")


def _check_bounds(stage: Stage) -> None:
    accesses = [(load.attr, load.indices) for load in stage.loads]
    accesses += [(phase.buffer, phase.indices) for phase in stage.phases]
    if stage.call:
        accesses += [(access.buffer, access.indices) for access in (*stage.call.reads, *stage.call.writes)]
    for buffer, indices in accesses:
        is_inside = all(i.lo >= 0 and i.hi < size for i, size in zip(indices, buffer.shape, strict=True))
        _require(is_inside, stage, "may access {}{}, outside its shape {}", buffer, indices, buffer.shape)


def _check_locals(stage: Stage, memory: Memory) -> None:
    end = 0
    for local in sorted(stage.locals, key=memory.offsets.__getitem__):
        _require(memory.offsets[local] >= end, stage, "puts {} over another local", local)
        _require(memory.offsets[local] % _VECTOR_BYTES == 0, stage, "has {} misaligned", local)
        end = memory.offsets[local] + local.nbytes
    _require(end <= memory.shared.local_bytes, stage, "overruns its shared memory")


def _check_steps(stage: Stage) -> None:
    """Only the barrier after a step makes what it left in shared memory visible."""
    filled = {phase.buffer: phase.step for phase in sorted(stage.prologue, key=lambda phase: phase.step)}
    for phase in stage.prologue:
        for local in (part.attr for part in _parts_of(phase) if isinstance(part.attr, Local)):
            _require(filled.get(local, -1) < phase.step, stage, "reads {} before it is filled", local)


def _parts_of(phase: Phase) -> list[Expr]:
    return post_order(phase.exprs, attrgetter("operands"))


def _check_keyed_phases(stage: Stage, target: Target) -> None:
    """Values that meet in one element give the same bits in every run, and a sort has room to merge."""
    for phase in stage.phases:
        table = phase.buffer
        if phase.is_keyed:
            is_exact = table.dtype.kind in "iu"
            is_ordered = isinstance(table, Local) and (is_exact or table.parts == target.tuning.warps)
            _require(is_ordered, stage, "joins values in {} in no fixed order", table)
        elif phase.over and phase.sorts:
            keys = phase.value.attr
            fits = isinstance(keys, Local) and phase.over.size == keys.size == table.size
            _require(fits and keys is not table, stage, "has no room to sort into {}", table)


def _check_progress(stage: Stage, schedule: Schedule, position: Mapping[Stage, int], target: Target) -> None:
    """Every wait is for an earlier task in the one order, so the earliest unfinished task can always run."""
    _require(1 <= stage.workers <= min(target.workers, stage.tasks), stage, "has workers that do not exist")
    for wait in schedule.waits[stage]:
        if wait.producer is stage:
            is_earlier = (wait.ranges[:, 1] <= np.arange(stage.tasks)).all()
            _require(is_earlier, stage, "has a task that waits for itself or a later one")
        else:
            _require(position[wait.producer] < position[stage], stage, "waits for a later stage")


def _check_ring(stage: Stage, memory: Memory, target: Target) -> None:
    """A loader takes its worker's tasks in order, waits only for what they wait for, and reads no local.

    So the tiles ahead in the ring are never stuck behind it.
    """
    if stage.call and stage.call.tile_bytes and target.has_ring:
        ring = memory.shared
        _require(ring.tiles >= ring.in_flight >= 1, stage, "has no room for its ring")
        _require(stage.call.tile_bytes <= ring.tile_bytes, stage, "has tiles too large for the ring")


def _find_writers(schedule: Schedule) -> dict[Mailbox, tuple[Stage, Access]]:
    writers = {}
    for stage in schedule.stages:
        for write in stage.writes:
            if isinstance(write.buffer, Mailbox):
                _require(write.buffer not in writers, stage, "writes {} a second time", write.buffer)
                writers[write.buffer] = stage, write
        for phase in stage.phases:
            if isinstance(phase.buffer, Mailbox):
                count = stage.tasks * phase.terms * (stage.call.epilogue_runs if stage.call else 1)
                _require(count >= phase.buffer.size, stage, "leaves part of {} unwritten", phase.buffer)
    return writers


def _check_arena(
    schedule: Schedule, writers: Mapping[Mailbox, tuple[Stage, Access]], memory: Memory, target: Target
) -> None:
    """A counter, or a mailbox that is its own flag, is cleared, and shares its bytes with nothing."""
    owners = {memory.counters[stage]: stage for stage in schedule.counted}
    for mailbox, (stage, _) in writers.items():
        is_counted = stage in schedule.counted and mailbox in stage.sent
        _require(is_counted == (mailbox in memory.in_workspace), stage, "has {} in the wrong buffer", mailbox)
        owners |= {} if is_counted else {mailbox: stage}
    placed = sorted(owners, key=memory.offsets.__getitem__)
    starts = [*(memory.offsets[mailbox] for mailbox in placed), memory.arena_bytes]
    for mailbox, (start, next_start) in zip(placed, pairwise(starts), strict=True):
        is_alone = PROGRESS_AT + target.workers * PROGRESS_BYTES <= start <= next_start - mailbox.nbytes
        _require(is_alone, owners[mailbox], "puts {} over another buffer, or outside the arena", mailbox)
        _require(start % _VECTOR_BYTES == 0, owners[mailbox], "has {} misaligned", mailbox)


def _check_reads(schedule: Schedule, writers: Mapping[Mailbox, tuple[Stage, Access]]) -> None:
    for stage in schedule.stages:
        ranges = {wait.producer: wait.ranges.tobytes() for wait in schedule.waits[stage]}
        for read in stage.reads:
            if not isinstance(read.buffer, Mailbox):
                continue
            _require(read.buffer in writers, stage, "reads {}, which nothing writes for it", read.buffer)
            producer, write = writers[read.buffer]
            awaited = ranges.get(producer) or bytes(8 * stage.tasks)
            is_safe = waits_for_all_writers(region(stage.task, read), region(producer.task, write), awaited)
            _require(is_safe, stage, "may read {} before the {} writes it", read.buffer, producer.label)


def _check_reads_of_results(schedule: Schedule) -> None:
    """A result cannot be polled, so its reader waits for the counter of every stage that writes there."""
    writes: defaultdict[DeviceBuffer, list[tuple[Stage, Access]]] = defaultdict(list)
    for stage in schedule.stages:
        for write in stage.writes:
            writes[write.buffer].append((stage, write))
    for stage in schedule.stages:
        awaited = {w.producer for w in schedule.waits[stage] if (w.ranges == (0, w.producer.tasks)).all()}
        for read in (read for read in stage.reads if isinstance(read.buffer, ResultBuffer)):
            own = writes[read.buffer]
            for writer in (own[at][0] for at in meeting(read, hulls([write for _, write in own]))):
                is_safe = writer in awaited and writer in schedule.counted
                _require(is_safe, stage, "may read {} while the {} writes it", read.buffer, writer.label)


def _check_overwrites(schedule: Schedule, position: Mapping[Stage, int], target: Target) -> None:
    """Polling orders nothing but the polled word, so only a fence guards an old value from other tasks."""
    reads: defaultdict[DeviceBuffer, list[tuple[Stage, Access]]] = defaultdict(list)
    for stage in schedule.stages:
        for read in stage.reads:
            reads[read.buffer].append((stage, read))
    boxes = {}
    for writer in schedule.stages:
        fenced_at = -1
        for wait in schedule.waits[writer]:
            is_fence = wait.producer.kind == "fence" and wait.producer.workers == target.workers
            if is_fence and (wait.ranges == (0, wait.producer.tasks)).all():
                fenced_at = max(fenced_at, position[wait.producer])
        for write in writer.writes:
            if isinstance(write.buffer, ResultBuffer) and (old := write.buffer.alias) and old in reads:
                if old not in boxes:
                    boxes[old] = hulls([read for _, read in reads[old]])
                met = [reads[old][at] for at in meeting(write, boxes[old])]
                others = [reader for reader, read in met if not _owns(writer, write, reader, read)]
                for reader in others[-1:]:
                    fault = "may overwrite what the {} has yet to read"
                    _require(position[reader] < fenced_at, writer, fault, reader.label)


def _owns(writer: Stage, write: Access, reader: Stage, read: Access) -> bool:
    """Whether each task reads only what that task itself overwrites, and does so first."""
    if reader is not writer:
        return False
    if writer.call:
        is_streamed = any((raw.attr, raw.indices) == (read.buffer, read.indices) for raw in writer.call.exprs)
        is_last = all(phase.buffer is not write.buffer for phase in writer.prologue)
        is_first = is_streamed and is_last and writer.call.epilogue_runs == 1
    else:
        *earlier, last = sorted(writer.prologue, key=lambda phase: phase.step)
        is_alone = last.buffer is write.buffer and all(phase.step < last.step for phase in earlier)
        own = [part.indices for part in _parts_of(last) if part.attr is read.buffer]
        place = flatten(write.indices, write.buffer.shape)
        is_first = is_alone and all(flatten(indices, read.buffer.shape) is place for indices in own)
    itself = (np.arange(writer.tasks)[:, None] + (0, 1)).astype(np.uint32).tobytes()
    views = (read, write), by_strides(read, write)
    regions = ([region(writer.task, access) for access in pair] for pair in views)
    return is_first and any(waits_for_all_writers(*pair, itself) for pair in regions)
