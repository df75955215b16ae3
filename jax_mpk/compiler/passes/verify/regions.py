"""The verifier's own account of which elements a task touches. It shares no code with the planner's.

The planner compares tasks in pairs to find each wait. This searches a tree of bounding boxes for a writer
that a given wait leaves out.
"""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_mpk.compiler.ir.index import Atom, Clamp, Div, Index, Mod, Var
from jax_mpk.compiler.ir.tasks import Access

Integers = NDArray[np.int64]
_FAR = 1 << 62


class Region(NamedTuple):
    """An access without its buffer, so that layers which are alike are checked once."""

    task: Var
    indices: tuple[Index | range, ...]
    made_by: Index


def region(task: Var, access: Access) -> Region:
    known = (range(index.lo, index.hi + 1) if index.reads else index for index in access.indices)
    return Region(task, tuple(known), access.made_by)


def by_strides(read: Access, write: Access) -> tuple[Access, Access]:
    """Both, with each axis cut at the write's own strides. A task's box may lie in a reshape of its array."""

    def refined(access: Access) -> Access:
        indices = []
        for index, read_index, written in zip(access.indices, read.indices, write.indices, strict=True):
            rest = index - min(read_index.lo, written.lo)
            for stride in sorted({1, *(abs(scale) for _, scale in written.terms)}, reverse=True):
                indices.append(rest // stride)
                rest %= stride
        return replace(access, indices=tuple(indices))

    return refined(read), refined(write)


def _span(term: Index | Atom | range, task: Var) -> Integers:
    """[2, tasks or 1]: the least and the greatest value that a task can see."""
    if isinstance(term, range):
        return np.array([[term.start], [term.stop - 1]])
    if term is task:
        return np.arange(task.size)[None].repeat(2, 0)
    if isinstance(term, Index):
        return sum((np.sort(_span(a, task) * k, 0) for a, k in term.terms), np.full((2, 1), term.offset))
    if isinstance(term, Div):
        return _span(term.base, task) // term.by
    if isinstance(term, Mod):
        laps, rests = np.divmod(_span(term.base, task), term.by)
        return np.where(laps[0] == laps[1], rests, [[0], [term.by - 1]])
    if isinstance(term, Clamp) and term.value.op == "index":
        return np.clip(_span(term.value.indices[0], task), term.lo, term.hi)
    return np.array([[term.lo], [term.hi]])


def _boxes(region: Region) -> Integers:
    """[2, tasks, axes]. A task that makes no access has a box that meets no other."""
    boxes = np.zeros((2, region.task.size, len(region.indices) + 1), np.int64)
    for axis, index in enumerate(region.indices):
        boxes[..., axis] = _span(index, region.task)
    is_made = np.broadcast_to(_span(region.made_by, region.task).any(0), region.task.size)
    boxes[0, ~is_made], boxes[1, ~is_made] = _FAR, -_FAR
    return boxes


def _meet(a: Integers, b: Integers) -> NDArray[np.bool_]:
    return np.asarray((np.maximum(a[0], b[0]) <= np.minimum(a[1], b[1])).all(-1))


@lru_cache(maxsize=64)
def _tree(write: Region) -> list[Integers]:
    """Level d has the hull of each run of 2**d tasks."""
    levels = [_boxes(write)]
    while (boxes := levels[-1]).shape[1] > 1:
        starts = np.arange(0, boxes.shape[1], 2)
        levels.append(
            np.stack([np.minimum.reduceat(boxes[0], starts), np.maximum.reduceat(boxes[1], starts)])
        )
    return levels


@lru_cache(maxsize=1024)
def waits_for_all_writers(read: Region, write: Region, ranges: bytes) -> bool:
    """Whether every writing task that a reading task meets lies in that task's range."""
    (first, end), reads = np.frombuffer(ranges, np.uint32).reshape(-1, 2).T, _boxes(read)
    readers, runs = np.arange(read.task.size), np.zeros(read.task.size, np.int64)
    for depth, hulls in reversed(list(enumerate(_tree(write)))):
        exists = runs < hulls.shape[1]
        readers, runs = readers[exists], runs[exists]
        run_end = np.minimum((runs + 1) << depth, write.task.size)
        is_awaited = (first[readers] <= runs << depth) & (run_end <= end[readers])
        is_suspect = ~is_awaited & _meet(reads[:, readers], hulls[:, runs])
        if not is_suspect.any():
            return True
        readers, runs = readers[is_suspect].repeat(2), (2 * runs[is_suspect, None] + (0, 1)).ravel()
    return False


def hulls(accesses: list[Access]) -> Integers:
    """[2, accesses, axes]: the box of each over all of its tasks."""
    return np.array(
        [[[getattr(i, end) for i in access.indices] for access in accesses] for end in ("lo", "hi")]
    )


def meeting(access: Access, others: Integers) -> Integers:
    """The positions of those hulls that the access meets."""
    return _meet(hulls([access]), others).nonzero()[0]
