"""Schedule: finds the waits, puts the stages in one order, and gives each its workers."""

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jax_mpk.compiler.ir.index import Var
from jax_mpk.compiler.ir.plan import Schedule, Wait
from jax_mpk.compiler.ir.tasks import Stage, Tasks
from jax_mpk.compiler.ir.traversal import post_order
from jax_mpk.compiler.passes.counters import counted_stages
from jax_mpk.compiler.passes.events import find_waits, hazards
from jax_mpk.compiler.target import Target

Waits = Mapping[Stage, Sequence[Wait]]


def schedule(tasks: Tasks, target: Target) -> Schedule:
    counted = counted_stages(tasks, target.tuning)
    found = {
        stage: [
            _whole(stage, w.producer) if w.producer in counted and w.producer is not stage else w for w in own
        ]
        for stage, own in find_waits(tasks).items()
    }
    stages, waits = _fenced(_ordered(tasks.stages, found), found, target)
    first_worker = _place(stages, waits, target)
    return Schedule(tuple(stages), first_worker, {s: tuple(waits[s]) for s in stages}, counted)


def _whole(stage: Stage, producer: Stage) -> Wait:
    return Wait(producer, np.tile(np.array([0, producer.tasks], np.uint32), (stage.tasks, 1)))


def _turn(stage: Stage) -> tuple[bool, int, bool]:
    """Heavy stages lead their level; light ones follow, in the wait for the next; writes in place end."""
    return stage.kind == "write", stage.level, stage.call is None


def _ordered(stages: Sequence[Stage], waits: Waits) -> list[Stage]:
    order: dict[Stage, None] = {}

    def missing(stage: Stage) -> list[Stage]:
        return [w.producer for w in waits[stage] if w.producer is not stage and w.producer not in order]

    for _, members in groupby(sorted(stages, key=_turn), _turn):
        together = list(members)
        order |= dict.fromkeys(post_order([p for stage in together for p in missing(stage)], missing))
        order |= dict.fromkeys(together)
    return list(order)


def _fenced(stages: list[Stage], waits: Waits, target: Target) -> tuple[list[Stage], Waits]:
    """One counter orders every write in place after every read of the old value."""
    readers, writers = hazards(stages)
    if not writers:
        return stages, waits
    last = max(at for at, stage in enumerate(stages) if stage in readers)
    fence = Stage(
        "fence", stages[last].source, stages[last].level, Var("task", target.workers), target.workers
    )
    fenced = {one: [*waits[one], _whole(one, fence)] for one in writers}
    return [*stages[: last + 1], fence, *stages[last + 1 :]], {**waits, **fenced, fence: []}


def _place(stages: list[Stage], waits: Waits, target: Target) -> dict[Stage, int]:
    """Gives the stages that run together the workers that will be free soonest, by a rough simulation."""
    workers, hop = target.workers, target.tuning.hop
    free_at = np.zeros(workers)
    done_at: dict[Stage, float] = {}
    first_worker = {}
    for _, members in groupby(stages, lambda stage: _turn(stage) if stage.call else id(stage)):
        together = list(members)
        width = min(workers, sum(stage.workers for stage in together))
        runs = sliding_window_view(np.concatenate([free_at, free_at[: width - 1]]), width)
        first = int(np.lexsort((runs.sum(1), runs.max(1)))[0])
        for stage in together:
            mine = (first + np.arange(stage.workers)) % workers
            inputs_at = max((done_at.get(wait.producer, 0) for wait in waits[stage]), default=0)
            streamed = stage.call.streamed_bytes if stage.call else 0
            streaming = min(streamed / stage.workers / target.worker_bandwidth, 100 * hop)
            if stage.kind != "fence":
                free_at[mine] = np.maximum(free_at[mine], inputs_at) + hop / 2 + streaming
            done_at[stage], first_worker[stage] = float(free_at[mine].max()), first
            first = (first + stage.workers) % workers
    return first_worker
