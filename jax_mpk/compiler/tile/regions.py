"""The box of a buffer that each task touches, and the events that overlapping boxes call for."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from jax_mpk.compiler.ir.index import Atom, Clamp, Div, Division, Index, Var
from jax_mpk.compiler.tile.stage import Access, AttentionCall, Stage

Bounds = tuple[NDArray[np.int64], NDArray[np.int64]]
# The box of each task, as a key: indices that depend on data are replaced by their static bounds.
_Boxes = tuple[Var, tuple[Index | tuple[int, int], ...]]


def _bounds(index: Index, task: Var) -> Bounds:
    lo, hi = np.full(task.size, index.offset), np.full(task.size, index.offset)
    for atom, scale in index.terms:
        low, high = _atom_bounds(atom, task)
        lo, hi = lo + scale * (low if scale > 0 else high), hi + scale * (high if scale > 0 else low)
    return lo, hi


def _atom_bounds(atom: Atom, task: Var) -> Bounds:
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


def _boxes(stage: Stage, access: Access) -> _Boxes:
    moves = [stage.task in index.vars and not index.reads for index in access.indices]
    return stage.task, tuple(i if m else (i.lo, i.hi) for i, m in zip(access.indices, moves, strict=True))


@lru_cache(maxsize=512)
def _overlap(a: _Boxes, b: _Boxes) -> NDArray[np.bool_]:
    result = np.ones((a[0].size, b[0].size), bool)
    for sides in zip(a[1], b[1], strict=True):
        (a_lo, a_hi), (b_lo, b_hi) = (
            _bounds(side, task) if isinstance(side, Index) else (np.array(side[:1]), np.array(side[1:]))
            for side, task in zip(sides, (a[0], b[0]), strict=True)
        )
        result &= (a_lo[:, None] <= b_hi) & (b_lo <= a_hi[:, None])
    return result


def overlap(a: Stage, a_access: Access, b: Stage, b_access: Access) -> NDArray[np.bool_]:
    """For each task of `a` and each of `b`, whether the two accesses may share an element."""
    return _overlap(_boxes(a, a_access), _boxes(b, b_access))


def merged_splits(stage: Stage) -> NDArray[np.bool_]:
    """For each two tasks of attention, whether the first leads a group and merges the second's sums."""
    assert isinstance(stage.call, AttentionCall)
    splits, task = stage.call.tiling.splits, np.arange(stage.tasks)
    same_group = task[:, None] // splits == task // splits
    return same_group & (task[:, None] % splits == splits - 1) & (task < task[:, None])


def hulls_overlap(a: Access, b: Access) -> bool:
    return all(i.lo <= j.hi and j.lo <= i.hi for i, j in zip(a.indices, b.indices, strict=True))


@dataclass(frozen=True)
class Wait:
    """Task t of a stage needs the tasks `ranges[t, 0]` up to `ranges[t, 1]` of `producer`.

    Each distinct range is an event, shared by all the tasks that wait for it.
    """

    producer: Stage
    ranges: NDArray[np.uint32]

    @classmethod
    def covering(cls, producer: Stage, needed: NDArray[np.bool_]) -> "Wait":
        first, end = needed.argmax(1), needed.shape[1] - needed[:, ::-1].argmax(1)
        return cls(producer, (np.stack([first, end], 1) * needed.any(1, keepdims=True)).astype(np.uint32))

    @property
    def events(self) -> set[tuple[Stage, int, int]]:
        return {(self.producer, first, end) for first, end in self.ranges.tolist() if first < end}
