"""Tile: lowers each fused unit to a stage of tasks, finds their events, and lays out the arena."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from jax_mpk.compiler.fuse import Fusion
from jax_mpk.compiler.fuse.cost import share_workers
from jax_mpk.compiler.fuse.flow import nodes_read
from jax_mpk.compiler.fuse.writes import Write
from jax_mpk.compiler.ir.dtypes import F32
from jax_mpk.compiler.ir.graph import Input, Node
from jax_mpk.compiler.ir.index import flatten
from jax_mpk.compiler.machine import Machine
from jax_mpk.compiler.tile.arena import Arena
from jax_mpk.compiler.tile.builder import Spill
from jax_mpk.compiler.tile.context import Context
from jax_mpk.compiler.tile.heavy import heavy_stage
from jax_mpk.compiler.tile.light import node_stage, write_stage
from jax_mpk.compiler.tile.regions import Wait, merged_splits, overlap
from jax_mpk.compiler.tile.stage import AttentionCall, Stage


@dataclass(frozen=True)
class Tasks:
    stages: list[Stage]  # each after those that it reads
    waits: dict[Stage, list[Wait]]
    arena: Arena


def tile(fusion: Fusion, machine: Machine) -> Tasks:
    shares = {
        anchor.output: (anchor, workers)
        for wave in fusion.waves
        for anchor, workers in zip(wave, share_workers(wave, machine), strict=True)
    }
    for anchor, _ in shares.values():
        # Whatever order a contraction gives its result, the next one reads along its columns.
        has_column = [anchor.column in index.vars for index in anchor.indices]
        anchor.output.storage_order = tuple(sorted(range(len(has_column)), key=has_column.__getitem__))
    context = Context(fusion, machine, frozenset(shares))
    layout, stored_early = fusion.layout, frozenset(fusion.flow.stored)
    stages: list[Stage] = []
    pending: list[int] = []

    def add(build: Callable[[], Stage]) -> None:
        stage = _with_spills(context, build)
        stages.append(stage)
        for node in (read.buffer for read in stage.reads):
            if isinstance(node, Node) and not isinstance(node, Input) and node not in context.wanted:
                context.wanted.add(node)
                if node not in context.copies:
                    heapq.heappush(pending, -layout.position[node])

    # Readers come first, so that a node gets a stage only if some stage loads it.
    separate = []
    for write in fusion.writes:
        node = _copied_node(write)
        if node in context.anchored or node in stored_early:
            context.copies.setdefault(node, []).append(write.output)
        else:
            separate.append(write)
    for node in context.copies:
        heapq.heappush(pending, -layout.position[node])
    for write in reversed(separate):
        level = 1 + max((layout.ready[node] for node in nodes_read(*write.exprs)), default=0)
        add(partial(write_stage, context, write, level))
    while pending:
        node = layout.order[-heapq.heappop(pending)]
        if node in shares:
            add(partial(heavy_stage, context, *shares[node]))
        else:
            add(partial(node_stage, context, node, layout.ready[node] + (node not in fusion.flow.leading)))

    stages.reverse()
    mailboxes = {node: context.stored_type(node) for node in layout.order if node in context.wanted}
    calls = [stage.call for stage in stages if isinstance(stage.call, AttentionCall)]
    mailboxes |= {call.exchange: F32 for call in calls if call.exchange}
    return Tasks(stages, _find_waits(stages), Arena.lay_out(mailboxes, machine.workers))


def _copied_node(write: Write) -> Node | None:
    """The node that a write copies whole and in order, if it does."""
    value, output = write.value, write.output
    if output.alias or value.op != "load" or value.attr.size != write.size:
        return None
    return (
        value.attr
        if flatten(value.indices, value.attr.shape) is flatten(write.indices, output.shape)
        else None
    )


def _with_spills(context: Context, build: Callable[[], Stage]) -> Stage:
    flow = context.fusion.flow
    while True:
        try:
            return build()
        except Spill as spill:
            flow.stored.add(spill.node)
            if not spill.is_address:  # a loader can only ever get one from another stage
                flow.note(
                    spill.node.source,
                    "work that is too large to repeat in its readers has a stage of its own",
                )


def _find_waits(stages: list[Stage]) -> dict[Stage, list[Wait]]:
    writers = {write.buffer: (stage, write) for stage in stages for write in stage.writes}
    waits = {}
    for stage in stages:
        needed: dict[Stage, np.ndarray] = {}
        for read in stage.reads:
            if read.buffer in writers:
                producer, write = writers[read.buffer]
                needed[producer] = overlap(stage, read, producer, write) | needed.get(producer, False)
        if isinstance(stage.call, AttentionCall) and stage.call.exchange:
            needed[stage] = merged_splits(stage)
        waits[stage] = [Wait.covering(producer, matrix) for producer, matrix in needed.items()]
    return waits
