"""Finds the stages that cost far more than their operands need, whatever the cause.

A pass that takes a slow path says why, in a note. The plan's costs show the slow paths that no pass saw.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from jax_mpk.compiler.costs import Costs
from jax_mpk.compiler.ir.dataflow import Note, ResultBuffer
from jax_mpk.compiler.ir.graph import Input, Sorted
from jax_mpk.compiler.ir.plan import Schedule
from jax_mpk.compiler.ir.rewrite import walk
from jax_mpk.compiler.ir.tasks import Local, Phase, Stage, Tasks
from jax_mpk.compiler.target import Target
from jax_mpk.compiler.text.quantities import size

# Less than these is lost in a step's noise.
_NOTED_BYTES = 1 << 20
_NOTED_SCRATCH_BYTES = 32 << 20
_NOTED_NS = 10_000
_NOTED_SHARE = 0.02  # of its time
_NOTED_HOPS = 12
_WARNED_RATIO = 1.1  # both times are estimates
_FAR = 3  # times what is needed
_LONG_SORT = 16_384  # keys in one row
_WARNED_SORT_SHARE = 0.05
_LAUNCH_SHARE = 0.6  # of a step that is little more than its launch


def find_slow_paths(
    tasks: Tasks, schedule: Schedule, costs: Costs, xla_ns: float, target: Target
) -> tuple[Note, ...]:
    """Those that are a warning come first."""
    lines: defaultdict[str, list[Stage]] = defaultdict(list)
    for stage in schedule.stages:
        lines[stage.source].append(stage)
    notes = [
        *tasks.notes,
        *(note for s in schedule.stages if s.call for note in s.call.slow_paths(s, target)),
    ]
    for source, stages in lines.items():
        notes += [Note(source, text) for text in _excesses(stages, costs, target)]
    notes += [*_scratch(costs), *_copied_state(tasks, costs), *_long_chains(schedule)]
    if target.has_ring:
        notes += _slower_than_xla(lines, costs, xla_ns)
        notes += [*_long_sorts(lines, costs), *_little_but_a_launch(lines, costs, target)]
    return tuple(sorted(dict.fromkeys(notes), key=lambda note: not note.is_warning))


def _excesses(stages: Sequence[Stage], costs: Costs, target: Target) -> Iterator[str]:
    own = [costs.stages[stage] for stage in stages]
    read, needed = sum(each.bytes_read for each in own), sum(each.bytes_needed for each in own)
    matters = (read - needed) / target.bandwidth * 1e9 > _NOTED_SHARE * costs.estimate_ns
    if read > 1.5 * needed + _NOTED_BYTES and matters:
        yield f"this reads {size(read)}, which is {read / needed:.2g} times its operands"
    operations = sum(each.operations for each in own)
    light = [stage for stage in stages if not stage.call]
    generated = sum(costs.stages[s].operations / s.workers for s in stages) / target.tuning.operation_rate
    moved = needed + sum(each.bytes_written for each in own)
    if generated > _FAR * moved / target.bandwidth * 1e9 + len(stages) * _NOTED_NS:
        where = "without tensor cores" if light else "around its tuned primitive"
        yield f"this does {operations:.2g} operations {where}, which take about {generated / 1e3:,.0f} us"


def _scratch(costs: Costs) -> Iterator[Note]:
    by_line: Counter[str] = Counter()
    for stage, own in costs.stages.items():
        by_line[stage.source] += own.scratch_bytes
    if by_line.total() >= max(_NOTED_SCRATCH_BYTES, _NOTED_SHARE * costs.bytes_needed):
        ((source, most),) = by_line.most_common(1)
        total = size(by_line.total())
        yield Note(source, f"each step writes and reads {total} of scratch, {size(most)} for this")


def _copied_state(tasks: Tasks, costs: Costs) -> Iterator[Note]:
    """Results that replace a large argument, but not in its memory."""
    explained = {note.source for note in tasks.notes}
    for stage in tasks.stages:
        read = {(a.buffer.shape, a.buffer.dtype) for a in stage.reads if isinstance(a.buffer, Input)}
        for result in (write.buffer for write in stage.writes if isinstance(write.buffer, ResultBuffer)):
            nbytes = result.size * result.dtype.itemsize
            is_state = not result.alias and (result.shape, result.dtype) in read
            if is_state and nbytes >= _NOTED_BYTES and stage.source not in explained:
                yield Note(
                    stage.source, f"a state of {size(nbytes)} is written anew, and a loop must copy it back"
                )


def _long_chains(schedule: Schedule) -> Iterator[Note]:
    """Runs of light stages that each wait for the last, while memory idles."""
    length: dict[Stage, int] = {}
    before: dict[Stage, Stage | None] = {}
    for stage in (stage for stage in schedule.stages if stage.kind == "light"):
        producers = (wait.producer for wait in schedule.waits[stage] if wait.producer in length)
        # A residual stream is a chain too, but one that keeps pace with the heavy stages beside it.
        last = before[stage] = max(producers, key=length.__getitem__, default=None)
        others = (wait.producer for wait in schedule.waits[stage] if wait.producer is not last)
        heavy = (other.level for other in others if other.call or length.get(other) == 1)
        is_paced = last is not None and max(heavy, default=-1) >= last.level
        length[stage] = length[last] + 1 if last and not is_paced else 1
    longest: dict[str, int] = {}
    for stage in length.keys() - {last for stage, last in before.items() if length[stage] > 1}:
        if length[stage] >= _NOTED_HOPS:
            sources, link = Counter[str](), stage
            for _ in range(length[stage]):
                sources[link.source] += 1
                link = before[link] or link
            source = sources.most_common(1)[0][0]
            longest[source] = max(longest.get(source, 0), length[stage])
    for source, hops in sorted(longest.items()):
        yield Note(source, f"a chain of {hops} hops runs one after another, while memory idles")


def _slower_than_xla(lines: dict[str, list[Stage]], costs: Costs, xla_ns: float) -> Iterator[Note]:
    sorting = (own for own in lines.values() if any(phase.sorts for s in own for phase in s.prologue))
    xla_ns += sum(_added_ns(own, costs) for own in sorting)  # sorts have a rule of their own
    if costs.estimate_ns > _WARNED_RATIO * xla_ns + _NOTED_NS:
        text = (
            f"this is the costliest part of a step that should take about {costs.estimate_ns / 1e3:,.0f} us, "
            f"against a memory floor of {costs.floor_ns / 1e3:,.0f} and about {xla_ns / 1e3:,.0f} under XLA: "
            "XLA may be faster, and explain says why"
        )
        yield Note(_costliest(lines, costs), text, is_warning=True)


def _long_sorts(lines: dict[str, list[Stage]], costs: Costs) -> Iterator[Note]:
    """Merging a whole vocabulary is no quicker than XLA's radix sort. Finding a few of its keys is."""
    for source, stages in lines.items():
        # Only a result that is merged tile by tile starts past its tasks' first keys.
        nodes = (local.node for stage in stages for local in stage.locals)
        tiled = [node for node in nodes if isinstance(node, Sorted) and node.first]
        is_long = any(math.prod(node.shape[-2:]) >= _LONG_SORT for node in tiled)
        if is_long and (share := _added_ns(stages, costs) / costs.estimate_ns) >= _NOTED_SHARE:
            text = (
                f"a long sort takes about {share:.0%} of the step: "
                "XLA may be faster at sorting, so take a top_k first if you can"
            )
            yield Note(source, text, is_warning=share >= _WARNED_SORT_SHARE)


def _little_but_a_launch(lines: dict[str, list[Stage]], costs: Costs, target: Target) -> Iterator[Note]:
    """A step with no product and no long selection is a kernel or two for XLA too, and those start sooner."""
    launch, stages = target.tuning.launch, costs.stages
    if not stages or launch < _LAUNCH_SHARE * costs.estimate_ns or any(stage.call for stage in stages):
        return
    reductions = [(stage, phase) for stage in stages for phase in stage.prologue if phase.over]
    longest = max((stage.tasks * phase.over.size for stage, phase in reductions if phase.over), default=0)
    if longest <= target.tuning.whole_reduction and not any(_is_a_product(phase) for _, phase in reductions):
        text = (
            f"the step does too little to repay a launch of about {launch / 1e3:.0f} us: "
            "XLA may be faster, so make it part of the decode step"
        )
        yield Note(_costliest(lines, costs), text, is_warning=True)


def _is_a_product(reduction: Phase) -> bool:
    factors = (part.args for part in walk(reduction.value) if part.op == "mul")
    is_sum = isinstance(reduction.buffer, Local) and reduction.buffer.op == "add"
    return is_sum and any(a is not b and reduction.over in a.vars & b.vars for a, b in factors)


def _added_ns(stages: Sequence[Stage], costs: Costs) -> float:
    return sum(costs.added_ns[stage] for stage in stages)


def _costliest(lines: dict[str, list[Stage]], costs: Costs) -> str:
    return max(lines, key=lambda line: _added_ns(lines[line], costs))
