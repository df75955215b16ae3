"""Lays out the workspace, where a mailbox takes the place of one whose every reader is known to be done."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from jax_mpk.compiler.integers import round_up
from jax_mpk.compiler.ir.plan import LINE_BYTES, Lifetime, Schedule
from jax_mpk.compiler.ir.tasks import Mailbox, Stage

Clock = NDArray[np.int32]  # for each worker, how many of the schedule's stages lie behind it


def lay_out_workspace(
    schedule: Schedule, lifetimes: Mapping[Mailbox, Lifetime], workers: int
) -> tuple[dict[Mailbox, int], int]:
    """The offsets of the counted stages' mailboxes, and the bytes that they take together."""

    def end_of(position: int) -> Clock:
        stage, clock = schedule.stages[position], np.zeros(workers, np.int32)
        clock[(schedule.first_worker[stage] + np.arange(stage.workers)) % workers] = position + 1
        return clock

    offsets: dict[Mailbox, int] = {}
    announced: dict[Stage, Clock] = {}  # what a full counter proves
    free_at: defaultdict[int, dict[int, Clock]] = defaultdict(dict)  # by size, then by offset
    nbytes = 0
    for position, stage in enumerate(schedule.stages):
        if stage not in schedule.counted:
            continue
        known = np.max([np.zeros(workers, np.int32), *(announced[s] for s in schedule.awaited(stage))], 0)
        announced[stage] = np.maximum(known, end_of(position))
        for mailbox in stage.sent:
            size = round_up(mailbox.nbytes, LINE_BYTES)
            places = free_at[size]
            # The place that was taken last is the likeliest to be in L2 still.
            offset = next((at for at in reversed(places) if (places[at] <= known).all()), nbytes)
            nbytes = max(nbytes, offset + size)
            places.pop(offset, None)
            places[offset] = np.max([end_of(at) for at in (position, *lifetimes[mailbox].readers)], 0)
            offsets[mailbox] = offset
    return offsets, nbytes
