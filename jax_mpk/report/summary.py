"""The figures of a plan."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import InitVar, asdict, dataclass, replace
from operator import attrgetter
from typing import Any

from jax_mpk.api import trace
from jax_mpk.compiler.ir.dataflow import Note
from jax_mpk.compiler.pipeline import Plan, plan_jaxpr
from jax_mpk.compiler.target import Target
from jax_mpk.report import drawing, listing, text
from jax_mpk.report.kernels import find_kernels
from jax_mpk.runtime.devices import resolve_target

_SUMMED = ("kernels", "stages", "tasks", "events", "hops", "bytes_read", "floor_us")
_LARGEST = ("shared_bytes", "ring_bytes", "arena_bytes")


@dataclass(frozen=True)
class StageSummary:
    kind: str  # light, write, fence, or a heavy operation, such as product or attention
    source: str
    shape: str
    tasks: int
    bytes_read: int
    after: tuple[int, ...]  # the stages that it waits for
    merges: bool  # whether some of its tasks wait for others, which is one more hand-off
    hops: int  # hand-offs on the longest chain that ends in it
    is_partial: bool = False  # whether it leaves parts for its readers to add up

    @property
    def title(self) -> str:
        return f"{self.kind} {self.shape}".strip()


@dataclass(frozen=True)
class Report:
    """What `explain` found. Print it, or read its attributes."""

    target: str
    kernels: int
    stages: int
    tasks: int
    events: int
    hops: int  # the longest chain of hand-offs between SMs
    bytes_read: int  # from arguments, with every cache full and each reread counted
    shared_bytes: int
    ring_bytes: int
    arena_bytes: int  # all of its scratch in device memory, cleared or not
    floor_us: float  # for what it needs of those, at the target's bandwidth
    slow_paths: tuple[Note, ...]
    stage_list: tuple[StageSummary, ...]
    estimate_us: float | None = None  # of a step in a loop on the device; None for a CPU
    # With `fallback`: a report for each kernel, of which the figures above are the sums, and XLA's part.
    kernel_reports: tuple["Report", ...] = ()
    left_to_xla: tuple[Note, ...] = ()
    ranks: int = 1  # that exchange values inside the kernel; every figure is for one of them
    plans: InitVar[Sequence[Plan]] = ()

    def __post_init__(self, plans: Sequence[Plan]) -> None:
        object.__setattr__(self, "plans", plans)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"plans": ()}  # a copy has the figures alone

    def __str__(self) -> str:
        if not self.left_to_xla:
            each = f"each of {self.ranks} " * (self.ranks > 1)
            return "\n".join([f"Plan for {each}{self.target}: {self._counts('kernel')}", *self._details()])
        lines = [
            f"Plan for {self.target}: {self._counts('kernel')}",
            "",
            "Left to XLA:",
            *_listed(self.left_to_xla),
        ]
        for number, report in enumerate(self.kernel_reports):
            lines += ["", f"Kernel {number}: {report._counts()}", *report._details()]
        return "\n".join(lines)

    def _counts(self, *first: str) -> str:
        nouns = *first, "stage", "task", "event", "hop"
        return ", ".join(text.count(getattr(self, f"{noun}s"), noun) for noun in nouns)

    def _details(self) -> list[str]:
        alike = Counter((s.title, text.short(s.source), s.tasks, s.bytes_read) for s in self.stage_list)
        rows = [
            (title, at, count, tasks, text.size(read)) for (title, at, tasks, read), count in alike.items()
        ]
        estimate = f", and an estimate of {self.estimate_us:,.0f} us" if self.estimate_us else ""
        return [
            f"Reads {text.size(self.bytes_read)} with full caches: "
            f"a memory floor of {self.floor_us:,.1f} us{estimate}",
            f"Shared memory {text.size(self.shared_bytes)}, with a ring of {text.size(self.ring_bytes)}; "
            f"arena {text.size(self.arena_bytes)}",
            "",
            *text.table(("stage", "source", "count", "tasks", "reads"), rows, 2),
            "",
            *_extra_hops(self.stage_list),
            *(["Slow paths:", *_listed(self.slow_paths)] if self.slow_paths else ["No slow paths."]),
        ]

    def to_dict(self) -> dict[str, Any]:
        notes = {
            name: [note._asdict() for note in getattr(self, name)] for name in ("slow_paths", "left_to_xla")
        }
        return asdict(self) | notes | {"kernel_reports": [report.to_dict() for report in self.kernel_reports]}

    def show(self, what: str) -> str:
        """The program after the passes that make its "ir", its "tasks" or its "source", or after one pass."""
        if self.kernels and not vars(self)["plans"]:
            raise ValueError("This report is a copy, which holds only figures: call explain again.")
        return listing.show(vars(self)["plans"], what)

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Draws the stage graph, as SVG or for Graphviz (.dot, .gv) by the file's suffix."""
        drawing.draw(self.stage_list, path)


def _extra_hops(stages: Sequence[StageSummary]) -> list[str]:
    """Why the longest chain has more hops than heavy stages."""
    reasons: Counter[Note] = Counter()
    stage = max(stages, key=attrgetter("hops"), default=None)
    while stage:
        before = max((stages[at] for at in stage.after), key=attrgetter("hops"), default=None)
        if stage.merges:
            reasons[Note(stage.source, "to merge the splits of a long cache")] += 1
        elif stage.kind == "light" and before and before.is_partial:
            reasons[Note(stage.source, f"in which the parts of a split {before.kind} are added up")] += 1
        elif stage.kind == "light" and before:
            reasons[Note(stage.source, "for light work that its readers do not repeat")] += 1
        stage = before
    counted = [Note(source, f"{text.count(n, 'hop')} {why}") for (source, why, _), n in reasons.most_common()]
    return (
        ["Beside a hop for each heavy stage, the longest chain has:", *_listed(counted), ""]
        if counted
        else []
    )


def _listed(notes: Sequence[Note]) -> list[str]:
    return [f"  {text.short(note.source)}: {note.text}" for note in notes]


def explain(
    fn: Callable[..., Any],
    /,
    *args: Any,
    target: Target | str | None = None,
    fallback: bool = False,
    **kwargs: Any,
) -> Report:
    """Plans `fn` as `megakernel` would. Arrays may be `jax.ShapeDtypeStruct`s; `target` may name a card."""
    jaxpr, chosen = trace(fn, *args, **kwargs).jaxpr, resolve_target(target)
    kernels, left_to_xla = find_kernels(jaxpr, chosen, fallback)
    plans = [plan_jaxpr(kernel, chosen) for kernel in kernels]
    return _joined(plans, left_to_xla, chosen) if left_to_xla or len(plans) != 1 else summarize(plans[0])


def summarize(plan: Plan) -> Report:
    schedule, memory, costs = plan.schedule, plan.memory, plan.costs
    stages = []
    for stage in schedule.stages:
        producers = [wait.producer for wait in schedule.waits[stage]]
        after = tuple(schedule.position[producer] for producer in producers if producer is not stage)
        summary = StageSummary(
            kind=stage.kind,
            source=stage.source,
            shape=stage.call.shape if stage.call else "",
            tasks=stage.tasks,
            bytes_read=costs.stages[stage].bytes_read,
            after=after,
            merges=stage in producers,
            hops=costs.hops[stage],
            is_partial=bool(stage.call and stage.call.is_partial),
        )
        stages.append(summary)
    return Report(
        target=plan.target.name,
        kernels=int(bool(plan.tasks.results)),
        stages=len(stages),
        tasks=sum(stage.tasks for stage in stages),
        events=len(set().union(*(wait.events for waits in schedule.waits.values() for wait in waits))),
        hops=max(costs.hops.values(), default=0),
        bytes_read=sum(stage.bytes_read for stage in stages),
        shared_bytes=memory.shared.nbytes,
        ring_bytes=memory.shared.tiles * memory.shared.tile_bytes,
        arena_bytes=memory.arena_bytes + memory.workspace_bytes,
        floor_us=costs.floor_ns / 1e3,
        slow_paths=plan.slow_paths,
        stage_list=tuple(stages),
        estimate_us=costs.estimate_ns / 1e3 if plan.target.platform == "cuda" else None,
        ranks=memory.peers.ranks,
        plans=[plan],
    )


def _joined(plans: Sequence[Plan], left_to_xla: Sequence[Note], target: Target) -> Report:
    """Each kernel counts once, though a loop of XLA's may run it often. XLA's time has no estimate."""
    reports, stages = tuple(map(summarize, plans)), list[StageSummary]()
    for report in reports:
        first, hops = len(stages), max((stage.hops + 1 for stage in stages), default=0)
        stages += [
            replace(stage, after=tuple(first + at for at in stage.after), hops=hops + stage.hops)
            for stage in report.stage_list
        ]
    figures = {name: sum(getattr(report, name) for report in reports) for name in _SUMMED}
    figures |= {name: max((getattr(report, name) for report in reports), default=0) for name in _LARGEST}
    return Report(
        target=target.name,
        **figures,
        slow_paths=tuple(dict.fromkeys(note for report in reports for note in report.slow_paths)),
        stage_list=tuple(stages),
        kernel_reports=reports,
        left_to_xla=tuple(left_to_xla),
        plans=plans,
    )
