"""Allocate: numbers the kernel's parameters, lays out scratch and locals, and sizes the ring."""

from collections.abc import Sequence
from dataclasses import replace

from jax_mpk.compiler.formats.streams import CHUNK_BYTES
from jax_mpk.compiler.integers import round_up
from jax_mpk.compiler.ir.dataflow import ResultBuffer
from jax_mpk.compiler.ir.dtypes import U32
from jax_mpk.compiler.ir.graph import Input
from jax_mpk.compiler.ir.plan import (
    LINE_BYTES,
    PROGRESS_AT,
    PROGRESS_BYTES,
    SLOTS,
    Lifetime,
    Memory,
    Peers,
    Schedule,
    SharedMemory,
)
from jax_mpk.compiler.ir.tasks import Local, Mailbox, Stage, Tasks
from jax_mpk.compiler.passes.workspace import lay_out_workspace
from jax_mpk.compiler.target import Target

_BARRIER_BYTES = 8


def allocate(tasks: Tasks, schedule: Schedule, target: Target, profile: bool = False) -> Memory:
    table = len(tasks.inputs)
    parameters: dict[Input | ResultBuffer, int] = {node: at for at, node in enumerate(tasks.inputs)}
    parameters |= {result: table + 1 + result.position for result in tasks.results}
    lifetimes = _lifetimes(tasks, schedule)
    reused, workspace_bytes = lay_out_workspace(schedule, lifetimes, target.workers)
    buffers = len(parameters) + bool(reused) + profile + 2

    offsets: dict[Mailbox | Local, int] = dict(reused.items())
    counters = {
        s: Mailbox("counter", (), U32, U32, s.source) for s in schedule.stages if s in schedule.counted
    }
    arena_bytes, local_bytes = round_up(PROGRESS_AT + target.workers * PROGRESS_BYTES, LINE_BYTES), 0
    for mailbox in (*counters.values(), *(mailbox for mailbox in tasks.mailboxes if mailbox not in reused)):
        offsets[mailbox] = arena_bytes
        arena_bytes += round_up(mailbox.nbytes, LINE_BYTES)
    for stage in schedule.stages:
        end = 0
        for local in stage.locals:
            offsets[local] = end
            end += round_up(local.nbytes, CHUNK_BYTES)
        local_bytes = max(local_bytes, round_up(end, LINE_BYTES))

    peers = _peers(schedule.stages, target)
    barriers = 2 * target.tuning.ring_tiles + (peers.ranks > 1)  # the last one's place holds a tag
    ringless = SharedMemory(0, 0, 0, local_bytes, barriers * _BARRIER_BYTES, buffers)
    return Memory(
        parameters=parameters,
        table=table,
        workspace=len(parameters) + 1 if reused else None,
        profile=buffers - 2 if profile else None,
        offsets=offsets,
        in_workspace=frozenset(reused),
        counters=counters,
        lifetimes=lifetimes,
        arena_bytes=arena_bytes,
        workspace_bytes=workspace_bytes,
        shared=_with_ring(ringless, schedule.stages, target),
        peers=peers,
    )


def _peers(stages: Sequence[Stage], target: Target) -> Peers:
    trades = [stage.call.trade for stage in stages if stage.call and stage.call.trade]
    if not trades:
        return Peers()
    ranks, slot_bytes = trades[0].ranks, round_up(max(trade.slot_bytes for trade in trades), LINE_BYTES)
    return Peers(ranks, LINE_BYTES, slot_bytes, LINE_BYTES + target.workers * SLOTS * ranks * slot_bytes)


def _lifetimes(tasks: Tasks, schedule: Schedule) -> dict[Mailbox, Lifetime]:
    position = schedule.position
    writers = {write.buffer: at for stage, at in position.items() for write in stage.writes}
    return {
        mailbox: Lifetime(writers[mailbox], tuple(sorted(position[s] for s in tasks.readers[mailbox])))
        for mailbox in tasks.mailboxes
    }


def _with_ring(shared: SharedMemory, stages: Sequence[Stage], target: Target) -> SharedMemory:
    calls, tuning = [stage.call for stage in stages if stage.call and stage.call.tile_bytes], target.tuning
    if not calls or not target.has_ring:
        return shared
    tile_bytes = round_up(max(call.tile_bytes for call in calls), LINE_BYTES)
    tiles = min(tuning.ring_tiles, (target.shared_bytes - shared.nbytes) // tile_bytes)
    # A hand-off queues behind every load under way, so keep only as many as bandwidth needs.
    streaming = sum(call.streamed_bytes for call in calls) / target.workers / target.worker_bandwidth
    hopping = tuning.hop * len({stage.level for stage in stages if stage.call})
    cover = next(time for ratio, time in tuning.loading_times if streaming >= ratio * hopping)
    usual_bytes = min(tile_bytes, tuning.tile_bytes)  # one wide head's tiles make no other's larger
    in_flight = max(2, round(cover * target.worker_bandwidth / usual_bytes))
    return replace(shared, tile_bytes=tile_bytes, tiles=tiles, in_flight=min(tiles, in_flight))
