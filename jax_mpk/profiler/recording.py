"""Runs a step with its clocks compiled in, and sums up the times."""

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jax_mpk import runtime
from jax_mpk.api import trace
from jax_mpk.api.staging import is_one_shard_map
from jax_mpk.compiler.emit import MARKS
from jax_mpk.compiler.pipeline import Plan, plan_jaxpr, program_of
from jax_mpk.compiler.target import Target
from jax_mpk.errors import UnsupportedError
from jax_mpk.profiler import export
from jax_mpk.profiler.times import StageTimes
from jax_mpk.report import text
from jax_mpk.report.summary import Report, summarize
from jax_mpk.runtime.devices import device_target, platform_of, resolve_target

_WARM_UP_RUNS = 3


@dataclass(frozen=True)
class Profile:
    """One run of a step. Print it for time by stage; `write_trace` and `draw` show every task."""

    report: Report
    stages: tuple[StageTimes, ...]
    workers: int

    @property
    def total_us(self) -> float:
        return max((stage.ended.max() for stage in self.stages), default=0.0)

    @property
    def hops(self) -> int:
        return self.report.hops

    def __str__(self) -> str:
        alike: dict[tuple[str, str], list[list[float]]] = defaultdict(list)
        ends = [stage.ended.max() for stage in self.stages]
        frontier = 0.0
        for times, end in zip(self.stages, ends, strict=True):
            summary = times.summary
            sent = max([*(ends[at] for at in summary.after), times.began.min()])
            spans = times.received - sent, times.prepared - times.received, times.streamed - times.prepared
            medians = [
                float(np.median(span[times.is_working])) for span in (*spans, times.starved, times.finishing)
            ]
            alike[summary.title, text.short(summary.source)].append(
                [max(0, end - frontier), summary.bytes_read, *medians]
            )
            frontier = max(frontier, end)
        rows = []
        for name, members in alike.items():
            added, nbytes = np.sum(members, 0)[:2]
            rate = f"{nbytes / added / 1e3:,.0f}" if added > 0 and nbytes > 1e5 else "-"
            each = [f"{value:.2f}" for value in np.median(members, 0)[2:]]
            rows.append([*name, len(members), f"{added:.1f}", text.size(nbytes), rate, *each])
        header = (
            "stage",
            "source",
            "count",
            "us",
            "reads",
            "GB/s",
            "hand-off",
            "prologue",
            "stream",
            "starved",
            "epilogue",
        )
        return "\n".join([
            f"{self.total_us:,.1f} us on {self.report.target}, {self.hops} hops; "
            f"the memory floor with full caches is {self.report.floor_us:,.1f} us",
            "",
            *text.table(header, rows, 2),
            "",
            "us: how much later the step ends for these stages. The last five columns are medians for one",
            "task; starved is the part of stream spent waiting for memory. The clocks slow the step a bit.",
        ])  # fmt: skip

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON that Perfetto and Chrome's tracing page open."""
        export.write_trace(self.stages, path)

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Draws each worker's tasks against time, as SVG."""
        export.draw_timeline(self.stages, self.workers, self.total_us, path)


def profile(
    fn: Callable[..., Any], /, *args: Any, target: Target | str | None = None, **kwargs: Any
) -> Profile:
    """Runs `fn` as a megakernel that records times. The arguments are left as they are."""
    jaxpr, arrays, _ = trace(fn, *args, **kwargs)
    if any(isinstance(array, jax.ShapeDtypeStruct | jax.core.Tracer) for array in arrays):
        raise TypeError("profile runs the step, so it needs real arrays. explain takes abstract ones.")
    if is_one_shard_map(jaxpr):
        raise UnsupportedError(
            "profile runs a step on one device. explain gives the plan of one rank of several."
        )
    arrays = jax.device_put(arrays)
    placed = [array for array in arrays if array.committed] or [jax.device_put(0)]
    device = min(placed[0].devices(), key=lambda device: device.id)
    chosen = device_target(device) if target is None else resolve_target(target)
    plan = plan_jaxpr(jaxpr, chosen, platform_of(device), profile=True)
    if not plan.tasks.results:
        raise ValueError("This step computes nothing, so it has no kernel to profile.")
    program = program_of(plan)
    run = jax.jit(lambda *arrays: runtime.call_with_results(program, *arrays)[1][-1])
    for _ in range(_WARM_UP_RUNS):
        run(*arrays)
    clocks = np.asarray(run(*arrays))
    runtime.check()
    return read_clocks(plan, clocks, platform_of(device))


def read_clocks(plan: Plan, clocks: NDArray[np.uint32], platform: str) -> Profile:
    schedule, report = plan.schedule, summarize(plan)
    workers = plan.target.workers
    owners = [
        (schedule.first_worker[stage] + np.arange(stage.workers)) % workers for stage in schedule.stages
    ]
    raw = [clocks[at, mine] for at, mine in enumerate(owners)]
    # The clocks wrap every four seconds, so only their differences mean anything.
    signed = [(marks - raw[0][0, 0]).astype(np.int32) / 1e3 for marks in raw]
    start = min((marks[:, 0].min() for marks in signed), default=0)
    stages = []
    for stage, summary, mine, marks, own in zip(
        schedule.stages, report.stage_list, owners, signed, raw, strict=True
    ):
        at = dict(zip(MARKS, (marks - start).T, strict=True))
        has_loader = stage.call is not None and platform != "cpu"
        loading = (at["LoadBegan"], at["LoadEnded"]) if has_loader else None
        phases = at["Began"], at["Received"], at["Prepared"], at["Streamed"], at["Ended"]
        stages.append(StageTimes(summary, mine, *phases, own[:, MARKS.index("Starved")] / 1e3, loading))
    return Profile(report, tuple(stages), workers)
