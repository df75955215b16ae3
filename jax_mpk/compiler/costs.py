"""What a plan costs, summed over its real tasks, and how long it should take on a GPU."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from jax_mpk.compiler.integers import ceil_div
from jax_mpk.compiler.ir.expr import Expr
from jax_mpk.compiler.ir.graph import Input
from jax_mpk.compiler.ir.index import sizes_of
from jax_mpk.compiler.ir.plan import Memory, Schedule
from jax_mpk.compiler.ir.rewrite import walk
from jax_mpk.compiler.ir.tasks import Access, Local, Mailbox, Phase, Stage
from jax_mpk.compiler.ops.base import Work
from jax_mpk.compiler.target import Target

_FREE_OPS = frozenset({"const", "undefined", "symbol"})
_MAX_DRAWN_KEYS = 16  # csrc/cuda/sort.h finds so few without merging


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
    hops: dict[Stage, int] = {}
    for stage in schedule.stages:
        producers = [wait.producer for wait in schedule.waits[stage]]
        hops[stage] = max((hops[p] + 1 for p in producers if p is not stage), default=0) + (
            stage in producers
        )
    added, rate = _simulate(schedule, memory, stages, target), target.bandwidth / 1e9
    needed = sum(costs.bytes_needed for costs in stages.values())
    around = target.tuning.launch + memory.arena_bytes / rate if stages else 0
    return Costs(stages, hops, added, needed, needed / rate, around + sum(added.values()))


def _last_to_first(memory: Memory) -> list[Mailbox]:
    return sorted(memory.lifetimes, key=memory.lifetimes.__getitem__, reverse=True)


def _stage_costs(stage: Stage, first_tenants: set[Mailbox], target: Target) -> StageCosts:
    call, tuning = stage.call, target.tuning
    work = call.work(stage, target) if call else Work(0, 0, 0)
    streamed = {raw.attr for raws in call.streams.values() for raw in raws} if call else set()
    distinct, requested, polled = Counter[Input](), Counter[Input](), Counter[Mailbox]()
    for read in stage.reads:
        if isinstance(read.buffer, Mailbox) and not (call and read.buffer in call.copied):
            polled[read.buffer] += _elements(read, stage, by_one_task=True)
        elif isinstance(read.buffer, Input) and read.buffer not in streamed:
            distinct[read.buffer] += _elements(read, stage, by_one_task=False)
            requested[read.buffer] += _elements(read, stage, by_one_task=True)
    bytes_read, bytes_needed = work.bytes_read, work.bytes_needed
    for array, count in distinct.items():
        once = min(count, array.size) * array.dtype.itemsize
        each = min(requested[array], array.size) * array.dtype.itemsize
        bytes_needed += once
        bytes_read += max(once, each * stage.tasks) if once > tuning.cached_bytes else once

    operations = sum(map(_operations, stage.prologue))
    operations += sum(map(_operations, stage.epilogue)) * (call.epilogue_runs if call else 1)
    polled_bytes = sum(min(count, box.size) * box.cell_bytes for box, count in polled.items())
    barriers = len({phase.step for phase in stage.prologue}) * tuning.barrier
    each_ns = barriers + polled_bytes / tuning.poll_rate + operations / tuning.operation_rate
    each_ns += sum(_latency(phase, target) for phase in stage.prologue)
    results = [write for write in stage.writes if not isinstance(write.buffer, Mailbox)]
    return StageCosts(
        bytes_read=bytes_read,
        bytes_needed=bytes_needed,
        bytes_written=sum(_elements(write, stage, False) * write.buffer.dtype.itemsize for write in results),
        scratch_bytes=sum(box.nbytes for box in first_tenants.intersection(w.buffer for w in stage.writes)),
        operations=operations * stage.tasks,
        busy_ns=work.busy_ns + ceil_div(stage.tasks, stage.workers) * each_ns,
    )


def _elements(access: Access, stage: Stage, by_one_task: bool) -> int:
    """At most how many distinct elements an access touches."""
    counters = frozenset().union(*(index.vars for index in access.indices)) - {
        stage.task if by_one_task else None
    }
    return min(math.prod(index.hi - index.lo + 1 for index in access.indices), math.prod(sizes_of(counters)))


def _operations(phase: Phase) -> int:
    """Work that does not vary within the phase is hoisted out of its loop."""
    varying = {*phase.vars, phase.over}
    parts = [part for part in walk(*phase.exprs) if part.op not in _FREE_OPS]
    return sum(1 if varying.isdisjoint(part.vars) else phase.terms for part in parts)


def _latency(phase: Phase, target: Target) -> float:
    """Of work that a thread can only do in turn: a sort's rounds, a warp's joins, and a search's polls."""
    tuning = target.tuning
    if phase.over and phase.sorts:
        each, (fixed, per_key) = ceil_div(phase.over.size, target.threads), tuning.merge_round
        is_drawn = phase.vars[0].size <= _MAX_DRAWN_KEYS and phase.over.size >= target.threads
        return (2 if is_drawn else ((phase.over.size - 1) // each).bit_length()) * (fixed + per_key * each)
    polls: dict[Expr, int] = {}
    for part in walk(*phase.exprs):
        polls[part] = max(map(polls.__getitem__, part.operands), default=0) + isinstance(part.attr, Mailbox)
    is_ordered = phase.is_keyed and isinstance(phase.buffer, Local) and phase.buffer.parts > 1
    joins = ceil_div(phase.terms, target.threads) * tuning.ordered_join * is_ordered
    return joins + max(max(polls.values()) - 1, 0) * tuning.poll_latency


def _simulate(
    schedule: Schedule, memory: Memory, costs: Mapping[Stage, StageCosts], target: Target
) -> dict[Stage, float]:
    """Memory serves the stages in order, and runs ahead of them by as much as the rings hold."""
    tuning, rate = target.tuning, target.bandwidth / 1e9 * target.tuning.bandwidth_use
    done: dict[Stage, float] = {}
    added, memory_free, end = {}, 0.0, 0.0
    for stage, own in costs.items():
        producers = [wait.producer for wait in schedule.waits[stage]]
        start = max((done[p] + tuning.hand_off for p in producers if p is not stage), default=0)
        done[stage] = start + own.busy_ns + tuning.hand_off * (stage in producers)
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
        added[stage], end = max(done[stage] - end, 0), max(end, done[stage])
    return added
