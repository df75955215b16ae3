"""The task IR, its schedule and its memory as text."""

from collections.abc import Iterator, Sequence

from jax_mpk.compiler.ir.dtypes import C_NAMES
from jax_mpk.compiler.ir.plan import Memory, Schedule
from jax_mpk.compiler.ir.tasks import LATE_STEP, Local, Phase, Stage
from jax_mpk.compiler.text.expressions import assignment, cited, field_lines, ranges, type_of


def stages_text(stages: Sequence[Stage]) -> str:
    lines = []
    for number, stage in enumerate(stages):
        title = f"{stage.kind} {stage.call.shape}" if stage.call else stage.kind
        lines.append(
            cited(f"stage {number}: {title}, level {stage.level}, task < {stage.tasks}", stage.source)
        )
        lines += [f"  {line}" for line in _body(stage)]
    return "\n".join(lines)


def schedule_text(schedule: Schedule) -> str:
    position, lines = schedule.position, []
    for stage, at in position.items():
        counted = ", which raise a counter" * (stage in schedule.counted)
        lines.append(f"stage {at}: {stage.workers} workers from {schedule.first_worker[stage]}{counted}")
        for wait in schedule.waits[stage]:
            most = int((wait.ranges[:, 1] - wait.ranges[:, 0]).max())
            lines.append(
                f"  waits for up to {most} of {wait.producer.tasks} tasks of stage {position[wait.producer]}"
            )
    return "\n".join(lines)


def memory_text(memory: Memory) -> str:
    lines = [
        f"{buffer}: device {type_of(buffer)}, parameter {at}" for buffer, at in memory.parameters.items()
    ]
    for mailbox, (writer, readers) in memory.lifetimes.items():
        stored = f" as {C_NAMES[mailbox.stored]}" * (mailbox.stored != mailbox.dtype)
        place = "workspace" if mailbox in memory.in_workspace else "arena"
        lines.append(
            f"{mailbox}: device {type_of(mailbox)}{stored}, {place} + {memory.offsets[mailbox]}, "
            f"written by stage {writer}, read by {', '.join(map(str, readers))}"
        )
    ring = memory.shared
    lines.append(f"ring: shared, {ring.tiles} tiles of {ring.tile_bytes} bytes, {ring.in_flight} in flight")
    lines += [f"locals: shared, {ring.local_bytes} bytes", f"arena: {memory.arena_bytes} bytes"]
    return "\n".join(lines + [f"workspace: {memory.workspace_bytes} bytes"] * bool(memory.workspace))


def _body(stage: Stage) -> Iterator[str]:
    for local in stage.locals:
        yield f"{local}: shared {type_of(local)}" + f" in {local.parts} parts" * (local.parts > 1)
    in_order = sorted(stage.prologue, key=lambda phase: phase.step)
    yield from _steps([phase for phase in in_order if phase.step < LATE_STEP])
    if stage.call:
        yield stage.kind
        yield from (f"  {line}" for line in field_lines(stage.call.fields()))
    late = [phase for phase in in_order if phase.step >= LATE_STEP]
    yield from [*_steps(late), "barrier"] if late else ()
    for phase in stage.epilogue:
        yield from _phase(phase)


def _steps(phases: Sequence[Phase]) -> Iterator[str]:
    for before, phase in zip([*phases[:1], *phases], phases, strict=False):
        yield from ["barrier"] * (phase.step > before.step)
        yield from _phase(phase)


def _phase(phase: Phase) -> list[str]:
    reduces = phase.over and isinstance(phase.buffer, Local)
    combine = f"{phase.buffer.op} over {ranges([phase.over])} of " if reduces else ""  # type: ignore[union-attr, list-item]
    if phase.is_keyed and isinstance(phase.buffer, Local):
        combine = f"{phase.buffer.op} of itself and "
    *lets, line = assignment(phase.vars, phase.buffer, phase.indices, phase.value, phase.guard, combine)
    return [*lets, cited(line, phase.source)]
