"""Proves that mailboxes which are never cleared are read behind a counter, and share memory only in turn."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import pairwise

from jax_mpk.compiler.ir.plan import Memory, Schedule
from jax_mpk.compiler.ir.tasks import Mailbox, Stage
from jax_mpk.compiler.target import Target


def workspace_faults(
    schedule: Schedule, memory: Memory, position: Mapping[Stage, int], target: Target
) -> Iterator[tuple[Stage, str]]:
    def counters_of(stage: Stage) -> list[Stage]:
        whole = (wait for wait in schedule.waits[stage] if (wait.ranges == (0, wait.producer.tasks)).all())
        return [w.producer for w in whole if w.producer in schedule.counted and w.producer is not stage]

    def workers_of(stage: Stage) -> set[int]:
        return {(schedule.first_worker[stage] + at) % target.workers for at in range(stage.workers)}

    def is_over_before(user: Stage, writer: Stage) -> bool:
        """A worker that raises a counter has finished all of its earlier stages."""
        unproven, pending, seen = workers_of(user), [-position[writer]], {writer}
        while unproven and pending:
            for stage in counters[schedule.stages[-heapq.heappop(pending)]]:
                if stage not in seen and position[stage] >= position[user]:
                    seen.add(stage)
                    unproven -= workers_of(stage)
                    heapq.heappush(pending, -position[stage])
        return not unproven

    counters = {stage: counters_of(stage) for stage in schedule.stages}
    users = {
        mailbox: [stage] for stage in schedule.stages for mailbox in stage.sent if stage in schedule.counted
    }
    for stage in schedule.stages:
        for mailbox in stage.call.copied if stage.call else ():
            if mailbox not in users:
                yield stage, f"copies {mailbox}, which no counter announces"
        for read in dict.fromkeys(read.buffer for read in stage.reads):
            if isinstance(read, Mailbox) and read in users:
                if users[read][0] not in counters[stage] or read in stage.primitive_reads:
                    yield stage, f"polls {read}, which is never cleared"
                users[read].append(stage)

    tenants: defaultdict[int, list[Mailbox]] = defaultdict(list)
    for mailbox in users:
        tenants[memory.offsets[mailbox]].append(mailbox)
    for start, end in pairwise([*sorted(tenants), memory.workspace_bytes]):
        for mailbox in tenants[start]:
            if not 0 <= start <= end - mailbox.nbytes or start % 16:
                yield users[mailbox][0], f"puts {mailbox} over another buffer, or outside the workspace"
        for old, new in pairwise(tenants[start]):
            for user in users[old]:
                if not is_over_before(user, users[new][0]):
                    yield users[new][0], f"may overwrite {old}, which the {user.label} still uses"
