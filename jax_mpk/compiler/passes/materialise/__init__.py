"""Materialise: decides which values pass through memory, and fills each task with all the others.

It follows tiling, because what a task can afford to recompute depends on its tile. Readers are built before
what they read, so a node gets a stage only if some stage loads it.
"""

import heapq
from collections.abc import Callable
from functools import partial

from jax_mpk.compiler.ir.dataflow import Written
from jax_mpk.compiler.ir.graph import Node, Sorted, nodes_read
from jax_mpk.compiler.ir.index import Var
from jax_mpk.compiler.ir.tasks import Stage, Tasks
from jax_mpk.compiler.limits import require_stages
from jax_mpk.compiler.passes.materialise.agreement import disputed_sums
from jax_mpk.compiler.passes.materialise.builder import Buildable, TaskBuilder
from jax_mpk.compiler.passes.materialise.homes import Homes
from jax_mpk.compiler.passes.materialise.light import node_stage, write_stage
from jax_mpk.compiler.passes.materialise.postponing import postponed
from jax_mpk.compiler.passes.materialise.prologue import DoesNotFit
from jax_mpk.compiler.passes.materialise.sorts import sorted_stage
from jax_mpk.compiler.passes.shares import share_among_writes
from jax_mpk.compiler.passes.tile import Grid, Tiled
from jax_mpk.compiler.target import Target


def materialise(tiled: Tiled, target: Target) -> Tasks:
    computed_once: set[Node] = set()
    while True:
        homes = Homes(tiled, target.tuning)
        for node in computed_once:
            homes.evict(node)
        tasks = _build_stages(tiled, homes, target)
        disputed = set(disputed_sums(tasks.stages, tiled.flow, target))
        if disputed <= computed_once:
            return tasks
        computed_once |= disputed


def _build_stages(tiled: Tiled, homes: Homes, target: Target) -> Tasks:
    flow = tiled.flow
    stages: list[Stage] = []
    pending: list[int] = []
    requested: set[Node] = set()

    def request(node: Node | None) -> None:
        if node and node not in requested:
            requested.add(node)
            heapq.heappush(pending, -flow.position[node])

    def add(build: Callable[[], Stage]) -> None:
        while True:
            try:
                stages.append(build())
                break
            except DoesNotFit as excess:
                homes.evict(excess.node)
        require_stages(len(stages))
        for read in stages[-1].reads:
            request(homes.require(read.buffer))

    forwarded = {write: homes.forward(write) for write in flow.writes}
    # States that are updated in place all are so at the end, side by side.
    in_place = sum(write.size for write in flow.writes if write.rereads is not None)
    for write, copied in reversed(forwarded.items()):
        request(copied)
        if not copied:
            level = 1 + max((flow.level[node] for node in nodes_read(*write.exprs)), default=0)
            workers = target.workers if write.rereads is None else target.workers * write.size // in_place
            kind = "write" if write.result.alias else "light"
            add(partial(write_stage, tiled, homes, target, write, level, max(workers, 1), kind))
    updaters, shares = set(flow.updaters), share_among_writes(flow, target)
    for output, updating in tiled.grids.items():
        request(output if updating.anchor.operation in updaters else None)
    for node in updaters:
        request(node if isinstance(node, Written) else None)
    while pending:
        node = flow.order[-heapq.heappop(pending)]
        workers = shares.get(node, target.workers)
        if homes.is_stored(node):  # by the stage of another
            continue
        if grid := tiled.grids.get(node):
            add(partial(_heavy_stage, homes, target, grid, flow.level[grid.anchor.operation]))
        elif isinstance(node, Written):
            add(partial(write_stage, tiled, homes, target, node.write, flow.level[node], workers, "light"))
        elif isinstance(node, Sorted):
            add(partial(sorted_stage, homes, target, node, flow.level[node]))
        else:
            level = flow.level[node] + (node.pin is None or node.pin.when == "aside")
            add(partial(node_stage, tiled, homes, target, node, level, workers))
            homes.note_stored(write.buffer for write in stages[-1].writes)

    stages.reverse()
    private = (mailbox for stage in stages if stage.call for mailbox in stage.call.mailboxes)
    return Tasks(postponed(stages, target), (*homes.mailboxes(), *private), flow.results, flow.notes)


def _heavy_stage(homes: Homes, target: Target, grid: Grid, level: int) -> Stage:
    operation = grid.anchor.operation
    assert isinstance(operation, Buildable)
    task = TaskBuilder(homes, target, Var("task", grid.tiling.tasks), level, operation.source, operation)
    return task.finish(operation.kind, grid.workers, operation.build(grid.anchor, grid.tiling, task))
