"""The box of a buffer that each task touches, and the waits that overlapping boxes call for."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_mpk.compiler.ir.dataflow import ResultBuffer
from jax_mpk.compiler.ir.graph import Input
from jax_mpk.compiler.ir.index import Atom, Clamp, Div, Division, Index, Var
from jax_mpk.compiler.ir.plan import Wait
from jax_mpk.compiler.ir.tasks import Access, DeviceBuffer, Mailbox, Stage, Tasks

Integers = NDArray[np.int64]
_TASKS_AT_ONCE = 256


class _Boxes(NamedTuple):
    """An access, as a key that layers share. An index that reads data is replaced by its static bounds."""

    task: Var
    sides: tuple[Index | tuple[int, int], ...]
    made_by: Index

    @classmethod
    def of(cls, stage: Stage, access: Access) -> "_Boxes":
        sides = (i if stage.task in i.vars and not i.reads else (i.lo, i.hi) for i in access.indices)
        return cls(stage.task, tuple(sides), access.made_by)

    def corners(self) -> tuple[Integers, Integers, Integers]:
        """The tasks that make the access, and the lowest and highest corner of each one's box."""
        corners = np.empty((2, len(self.sides), self.task.size), np.int64)
        for axis, side in enumerate(self.sides):
            ends = _bounds(side, self.task) if isinstance(side, Index) else side
            corners[0, axis], corners[1, axis] = ends
        (tasks,) = _bounds(self.made_by, self.task)[1].nonzero()
        return tasks, corners[0][:, tasks], corners[1][:, tasks]


def find_waits(tasks: Tasks) -> dict[Stage, list[Wait]]:
    """Each task waits for the run of a producer's tasks that holds all whose writes overlap its reads."""
    writers = {write.buffer: (stage, write) for stage in tasks.stages for write in stage.writes}
    waits = {}
    for stage in tasks.stages:
        needed: defaultdict[Stage, dict[tuple[_Boxes, _Boxes], None]] = defaultdict(dict)
        for read in stage.reads:
            if isinstance(read.buffer, Input):
                continue
            for producer, write in (
                [writers[read.buffer]] if isinstance(read.buffer, Mailbox) else tasks.writers_of(read)
            ):
                needed[producer][_Boxes.of(stage, read), _Boxes.of(producer, write)] = None
        waits[stage] = [Wait(producer, _ranges(tuple(pairs))) for producer, pairs in needed.items()]
    return waits


def hazards(stages: Sequence[Stage]) -> tuple[set[Stage], set[Stage]]:
    """The stages that read an argument where another overwrites it, and those others."""
    reads: defaultdict[DeviceBuffer, list[tuple[Stage, Access]]] = defaultdict(list)
    writes: defaultdict[DeviceBuffer, list[tuple[Stage, Access]]] = defaultdict(list)
    for stage in stages:
        for read in () if stage.kind == "write" else stage.reads:  # its tasks read only what they replace
            reads[read.buffer].append((stage, read))
        for write in () if stage.call else stage.writes:  # an operation alone reads what it overwrites
            if isinstance(write.buffer, ResultBuffer) and write.buffer.alias:
                writes[write.buffer.alias].append((stage, write))
    readers, writers = set(), set()
    for argument in writes.keys() & reads.keys():
        hulls = np.array([[(index.lo, index.hi) for index in read.indices] for _, read in reads[argument]])
        is_overwritten = np.zeros(len(hulls), bool)
        for writer, write in writes[argument]:
            lo, hi = zip(*((index.lo, index.hi) for index in write.indices), strict=True)
            if (overlaps := ((hulls[..., 0] <= hi) & (hulls[..., 1] >= lo)).all(1)).any():
                is_overwritten |= overlaps
                writers.add(writer)
        readers |= {reads[argument][at][0] for at in is_overwritten.nonzero()[0]}
    return readers, writers


@lru_cache(maxsize=256)
def _ranges(pairs: tuple[tuple[_Boxes, _Boxes], ...]) -> NDArray[np.uint32]:
    first, end = np.full(pairs[0][0].task.size, pairs[0][1].task.size), np.zeros(pairs[0][0].task.size, int)
    written = {write: write.corners() for write in {write for _, write in pairs}}
    for read, write in pairs:
        (readers, read_lo, read_hi), (writers, write_lo, write_hi) = read.corners(), written[write]
        # A few readers at a time, and only the writers near them, so that nothing is tasks by tasks in size.
        for start in range(0, len(readers), _TASKS_AT_ONCE):
            own, lo, hi = (x[..., start : start + _TASKS_AT_ONCE, None] for x in (readers, read_lo, read_hi))
            (near,) = ((lo.min(1) <= write_hi) & (write_lo <= hi.max(1))).all(0).nonzero()
            overlaps: Any = ((lo <= write_hi[:, None, near]) & (write_lo[:, None, near] <= hi)).all(0)
            if len(own := own[:, 0][has_any := overlaps.any(1)]):
                lowest, highest = (near[::way][overlaps[has_any, ::way].argmax(1)] for way in (1, -1))
                first[own] = np.minimum(first[own], writers[lowest])
                end[own] = np.maximum(end[own], writers[highest] + 1)
    ranges = np.stack([first * (end > 0), end], 1).astype(np.uint32)
    ranges.setflags(write=False)
    return ranges


def _bounds(index: Index, task: Var) -> tuple[Integers, Integers]:
    lo, hi = np.full(task.size, index.offset), np.full(task.size, index.offset)
    for atom, scale in index.terms:
        low, high = _atom_bounds(atom, task)
        lo, hi = lo + scale * (low if scale > 0 else high), hi + scale * (high if scale > 0 else low)
    return lo, hi


def _atom_bounds(atom: Atom, task: Var) -> tuple[Integers, Integers]:
    if atom is task:
        return np.arange(task.size), np.arange(task.size)
    if isinstance(atom, Division):
        lo, hi = _bounds(atom.base, task)
        if isinstance(atom, Div):
            return lo // atom.by, hi // atom.by
        wraps = lo // atom.by != hi // atom.by
        return np.where(wraps, 0, lo % atom.by), np.where(wraps, atom.by - 1, hi % atom.by)
    if isinstance(atom, Clamp) and atom.value.op == "index":
        lo, hi = _bounds(atom.value.indices[0], task)
        return lo.clip(atom.lo, atom.hi), hi.clip(atom.lo, atom.hi)
    return np.full(task.size, atom.lo), np.full(task.size, atom.hi)
