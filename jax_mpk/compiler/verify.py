"""Proves a schedule safe before any of it runs. Each check names the stage that fails it."""

import math

import numpy as np

from jax_mpk.compiler.fuse.writes import Output
from jax_mpk.compiler.ir.graph import Input
from jax_mpk.compiler.ir.index import sizes_of
from jax_mpk.compiler.schedule import Schedule, hazards
from jax_mpk.compiler.tile.regions import Wait, merged_splits, overlap
from jax_mpk.compiler.tile.stage import AttentionCall, Local, Stage
from jax_mpk.errors import PlanError


def verify(plan: Schedule) -> None:
    position = {stage: at for at, stage in enumerate(plan.stages)}
    for stage in plan.stages:
        _check_bounds(stage)
        _check_locals(stage, plan)
        _check_progress(stage, plan, position)
    _check_reads(plan)
    _check_overwrites(plan, position)
    if plan.shared.nbytes > plan.machine.target.shared_bytes:
        raise PlanError(
            f"The plan needs {plan.shared.nbytes} bytes of shared memory, more than the target has."
        )


def _require(condition: object, stage: Stage, fault: str) -> None:
    if not condition:
        raise PlanError(f"The {stage.label} {fault}.")


def _check_bounds(stage: Stage) -> None:
    accesses = [(load.attr, load.indices) for load in stage.loads]
    accesses += [(phase.array, phase.indices) for phase in (*stage.prologue, *stage.epilogue)]
    for array, indices in accesses:
        if not all(
            index.lo >= 0 and index.hi < size for index, size in zip(indices, array.shape, strict=True)
        ):
            _require(False, stage, f"may access {array}{list(indices)}, outside its shape {array.shape}")


def _check_locals(stage: Stage, plan: Schedule) -> None:
    end = 0
    for local in stage.locals:
        _require(local.offset >= end, stage, f"puts {local} over another local")
        end = local.offset + local.nbytes
    _require(end <= plan.shared.local_bytes, stage, "overruns its shared memory")


def _check_progress(stage: Stage, plan: Schedule, position: dict[Stage, int]) -> None:
    """Every wait is for an earlier task in the one order, so the earliest unfinished task can always run.

    That holds for the ring too. A loader takes its worker's tasks in the same order, waits only for
    what those tasks wait for, and reads no local, so the tiles ahead in the ring are never stuck behind it.
    """
    _require(
        1 <= stage.workers <= min(plan.machine.workers, stage.tasks), stage, "has workers that do not exist"
    )
    for wait in plan.waits[stage]:
        if wait.producer is stage:
            earlier = (wait.ranges[:, 1] <= np.arange(stage.tasks)).all()
            _require(earlier, stage, "has a task that waits for itself or a later one")
        else:
            _require(position[wait.producer] < position[stage], stage, "waits for a later stage")
    if stage.call and plan.machine.has_ring:
        _require(plan.shared.tiles >= plan.shared.in_flight >= 1, stage, "has no room for its ring")
        _require(stage.call.tile_bytes <= plan.shared.tile_bytes, stage, "has tiles too large for the ring")


def _is_covered(needed: np.ndarray, producer: Stage, waits: list[Wait]) -> bool:
    task = np.arange(producer.tasks)
    for wait in waits:
        if wait.producer is producer:
            needed = needed & ~((wait.ranges[:, :1] <= task) & (task < wait.ranges[:, 1:]))
    return not needed.any()


def _check_reads(plan: Schedule) -> None:
    writers = {}
    for stage in plan.stages:
        for phase in (*stage.prologue, *stage.epilogue):
            if isinstance(phase.array, Local | Output):
                continue
            _require(phase.array not in writers, stage, f"writes {phase.array} a second time")
            rounds = getattr(stage.call, "round", None)
            count = stage.tasks * math.prod(sizes_of(phase.vars)) * (rounds.size if rounds else 1)
            _require(count >= phase.array.size, stage, f"leaves part of {phase.array} unwritten")
            writers[phase.array] = stage
    for stage in plan.stages:
        for read in stage.reads:
            if isinstance(read.buffer, Input):
                continue
            _require(read.buffer in writers, stage, f"reads {read.buffer}, which nothing writes")
            producer = writers[read.buffer]  # type: ignore[index]
            for write in producer.writes:
                if write.buffer is read.buffer:
                    covered = _is_covered(overlap(stage, read, producer, write), producer, plan.waits[stage])
                    _require(covered, stage, f"may read {read.buffer} before the {producer.label} writes it")
        if isinstance(stage.call, AttentionCall) and stage.call.exchange:
            covered = _is_covered(merged_splits(stage), stage, plan.waits[stage])
            _require(covered, stage, "merges splits too soon")


def _check_overwrites(plan: Schedule, position: dict[Stage, int]) -> None:
    """Polling orders nothing but the polled word, so only a fence can protect an old value."""
    for reader, writer in hazards(plan.stages):
        fences = [
            wait.producer
            for wait in plan.waits[writer]
            if wait.producer.kind == "fence"
            and wait.producer.workers == plan.machine.workers
            and (wait.ranges == (0, wait.producer.tasks)).all()
        ]
        protected = any(position[reader] < position[fence] for fence in fences)
        _require(protected, writer, f"may overwrite what the {reader.label} has yet to read")
