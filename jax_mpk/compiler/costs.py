"""What a plan costs, summed over its real tasks, and how long it should take on a GPU."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jax_mpk.compiler.integers import ceil_div
from jax_mpk.compiler.ir.dtypes import is_integer
from jax_mpk.compiler.ir.graph import Gathered, Graph, Input, Reduce, Sorted
from jax_mpk.compiler.ir.index import sizes_of
from jax_mpk.compiler.ir.keyed import keyed
from jax_mpk.compiler.ir.plan import Memory, Schedule
from jax_mpk.compiler.ir.rewrite import distinct, loads
from jax_mpk.compiler.ir.tasks import LATE_STEP, Access, Local, Mailbox, Stage, Work
from jax_mpk.compiler.step_costs import operations, steps_time
from jax_mpk.compiler.target import Target

_HISTOGRAM_TERMS = 1024  # at least


class StageCosts(NamedTuple):
    bytes_read: int  # of arguments, with every cache full
    bytes_needed: int  # of those, if none were read twice
    bytes_written: int  # to results
    scratch_bytes: int  # of the mailboxes that it is the first to fill
    operations: int  # scalar ones in generated code, over all of its tasks
    busy_ns: float  # for its slowest worker, were memory no limit


@dataclass(frozen=True)
class Costs:
    stages: Mapping[Stage, StageCosts]
    hops: Mapping[Stage, int]  # hand-offs on the longest chain that ends in each
    added_ns: Mapping[Stage, float]  # how much later the step ends for each
    bytes_needed: int
    floor_ns: float  # for memory to deliver those
    estimate_ns: float


def find_costs(schedule: Schedule, memory: Memory, target: Target) -> Costs:
    places = {(memory.parameter_of(box), memory.offsets[box]): box for box in _last_to_first(memory)}
    first_tenants = set(places.values())
    stages = {stage: _stage_costs(stage, first_tenants, target) for stage in schedule.stages}
    (added, hops), rate = _simulate(schedule, memory, stages, target), target.bandwidth / 1e9
    needed = sum(costs.bytes_needed for costs in stages.values())
    around = target.tuning.launch + memory.arena_bytes / rate if stages else 0
    return Costs(stages, hops, added, needed, needed / rate, around + sum(added.values()))


def _last_to_first(memory: Memory) -> list[Mailbox]:
    return sorted(memory.lifetimes, key=memory.lifetimes.__getitem__, reverse=True)


def _stage_costs(stage: Stage, first_tenants: set[Mailbox], target: Target) -> StageCosts:
    call, tuning = stage.call, target.tuning
    work = call.work(stage, target) if call else Work(0, 0, 0)
    streamed = {raw.attr for raws in call.streams.values() for raw in raws} if call else set()
    touched, requested = Counter[Input](), Counter[Input]()
    for read in stage.reads:
        if isinstance(read.buffer, Input) and read.buffer not in streamed:
            touched[read.buffer] += _elements(read, stage, by_one_task=False)
            requested[read.buffer] += _elements(read, stage, by_one_task=True)
    bytes_read, bytes_needed = work.bytes_read, work.bytes_needed
    for array, count in touched.items():
        once = min(count, array.size) * array.dtype.itemsize
        each = min(requested[array], array.size) * array.dtype.itemsize
        bytes_needed += once
        bytes_read += max(once, each * stage.tasks) if once > tuning.cached_bytes else once

    runs, turns = call.epilogue_runs if call else 1, ceil_div(stage.tasks, stage.workers)
    count = sum(map(operations, stage.prologue)) + sum(map(operations, stage.epilogue)) * runs
    late = steps_time([phase for phase in stage.prologue if phase.step >= LATE_STEP], stage.task, target)
    before = steps_time([phase for phase in stage.prologue if phase.step < LATE_STEP], stage.task, target)
    after = late + runs * steps_time(stage.epilogue, stage.task, target)
    results = [write for write in stage.writes if not isinstance(write.buffer, Mailbox)]
    return StageCosts(
        bytes_read=bytes_read,
        bytes_needed=bytes_needed,
        bytes_written=sum(_elements(write, stage, False) * write.buffer.dtype.itemsize for write in results),
        scratch_bytes=sum(
            call.filled_bytes(box) if call else box.nbytes
            for box in first_tenants.intersection(w.buffer for w in stage.writes)
        ),
        operations=count * stage.tasks,
        busy_ns=work.busy_ns + turns * (before + after) + (turns - 1) * tuning.batch_latency,
    )


def _elements(access: Access, stage: Stage, by_one_task: bool) -> int:
    """At most how many distinct elements an access touches."""
    counters = frozenset().union(*(index.vars for index in access.indices))
    if any(isinstance(inner.attr, Local) for index in access.indices for inner in loads(*index.values)):
        counters |= {stage.task}  # each has a table of its own
    counters -= {stage.task if by_one_task else None}
    return min(math.prod(index.hi - index.lo + 1 for index in access.indices), math.prod(sizes_of(counters)))


def _simulate(
    schedule: Schedule, memory: Memory, costs: Mapping[Stage, StageCosts], target: Target
) -> tuple[dict[Stage, float], dict[Stage, int]]:
    """The time that each stage adds, and its hops.

    Memory serves the stages in order, and runs ahead of them by as much as the rings hold. What a stage needs
    only for its epilogue is a hop if it comes too late, and otherwise hides behind the stage's own stream.
    """
    tuning, rate = target.tuning, target.bandwidth / 1e9 * target.tuning.bandwidth_use
    done: dict[Stage, float] = {}
    hops: dict[Stage, int] = {}
    added, memory_free, end, free_at = {}, 0.0, 0.0, np.zeros(target.workers)
    for stage, own in costs.items():
        producers = [wait.producer for wait in schedule.waits[stage] if wait.producer is not stage]
        merges = len(producers) < len(schedule.waits[stage])
        late = [each for each in producers if each.sent and stage.late_reads.issuperset(each.sent)]
        early = [each for each in producers if each not in late]
        mine = (schedule.first_worker[stage] + np.arange(stage.workers)) % target.workers
        start = max((done[each] + tuning.hand_off for each in early), default=0)
        start = max(start, float(free_at[mine].max()))
        done[stage] = start + own.busy_ns + tuning.hand_off * merges
        rereads = (own.bytes_read - own.bytes_needed) * tuning.reread_misses
        traffic = own.bytes_needed + rereads + own.bytes_written + 2 * own.scratch_bytes
        if stage.call:
            ahead = memory.shared.tiles * memory.shared.tile_bytes * stage.workers / rate
            earliest = start + tuning.memory_latency if stage.is_routed else max(start - ahead, 0)
            memory_free = max(memory_free, earliest) + traffic / rate
            done[stage] = max(done[stage], memory_free + tuning.drain)
        elif traffic > tuning.cached_bytes:
            memory_free = max(memory_free, start) + traffic / rate
            done[stage] = max(done[stage], memory_free)
        awaited = [each for each in late if done[each] + 2 * tuning.hand_off > done[stage]]
        done[stage] = max([done[stage], *(done[each] + 2 * tuning.hand_off for each in awaited)])
        hops[stage] = max((hops[each] + 1 for each in (*early, *awaited)), default=0) + merges
        if stage.kind != "fence":
            free_at[mine] = done[stage] + tuning.batch_latency * (stage.call is None) / 2
        added[stage], end = max(done[stage] - end, 0), max(end, done[stage])
    return added, hops


def xla_time(imported: Graph, costs: Costs, target: Target) -> float:
    """Of the same step under XLA, at its best: a kernel for each reduction, and every weight read once.

    A quantised array counts three times, since its decoded numbers are stored. Collectives have no estimate.
    """
    if any(isinstance(node, Gathered) for node in imported.order):
        return math.inf
    tuning, written = target.tuning, sum(own.bytes_written for own in costs.stages.values())
    kernels = sum(isinstance(node, Reduce | Sorted) for node in imported.order)
    states = {(result.shape, result.dtype) for result in imported.computed}
    named = Counter[Input]()
    for access in loads(*(body for node in imported.order for body in node.bodies)):
        if isinstance(access.attr, Input):
            named[access.attr] += distinct(access)
    read = {array: min(count, array.size) * array.dtype.itemsize for array, count in named.items()}
    weights = sum(n for array, n in read.items() if (array.shape, array.dtype) not in states)
    quantised = sum(n for array, n in read.items() if array.dtype.itemsize == 1 or is_integer(array.dtype))
    nbytes = max(costs.bytes_needed, weights) + 2 * quantised + written
    moving = nbytes / (target.bandwidth / 1e9 * tuning.bandwidth_use)
    products = (node for node in imported.order if isinstance(node, Reduce) and node.body.op == "mul")
    multiplying = sum(node.size * node.length for node in products) / (target.workers * tuning.xla_rate)
    busy = max(moving, multiplying) + tuning.xla_unhidden * min(moving, multiplying)
    counted = sum(_histogram_terms(node) for node in imported.order if isinstance(node, Reduce))
    busy += counted / tuning.xla_histogram_rate
    return busy + (kernels + len(imported.computed) + 1) * tuning.xla_kernel


def _histogram_terms(node: Reduce) -> int:
    """XLA adds each to its bin in memory, where those of one bin wait for each other."""
    terms = keyed(node) if node.length >= _HISTOGRAM_TERMS else None
    bins = terms.bins if terms else node.length
    return node.size // bins * node.length if bins < node.length else 0
