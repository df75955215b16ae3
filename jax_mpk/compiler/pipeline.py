"""Runs the passes in order. Each is a pure function, and a plan keeps what each gave."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jax_mpk.compiler.costs import Costs, find_costs, xla_time
from jax_mpk.compiler.emit import MARKS, emit
from jax_mpk.compiler.importer import import_jaxpr
from jax_mpk.compiler.ir.dataflow import Dataflow, Note
from jax_mpk.compiler.ir.graph import Graph, Input, Result
from jax_mpk.compiler.ir.plan import Memory, Schedule
from jax_mpk.compiler.ir.tasks import Tasks
from jax_mpk.compiler.limits import require_buffers
from jax_mpk.compiler.passes.allocate import allocate
from jax_mpk.compiler.passes.match import match
from jax_mpk.compiler.passes.materialise import materialise
from jax_mpk.compiler.passes.schedule import schedule
from jax_mpk.compiler.passes.split import split
from jax_mpk.compiler.passes.tile import Tiled, tile
from jax_mpk.compiler.passes.trim import trim
from jax_mpk.compiler.passes.verify import verify
from jax_mpk.compiler.program import Output, Program
from jax_mpk.compiler.slow_paths import find_slow_paths
from jax_mpk.compiler.target import WARP, Target

# The IR's interning tables are shared by all compilations.
_interning = threading.RLock()

Declared = tuple[Any, Any]  # an argument's shape and dtype, as jax has them


@contextmanager
def compiling() -> Iterator[None]:
    """Pauses the cycle collector, whose walks over an IR that is all alive would take a fifth of the time."""
    with _interning:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_collecting:
                gc.enable()


@dataclass(frozen=True)
class Plan:
    """A verified schedule, and all that led to it."""

    target: Target
    imported: Graph
    graph: Graph  # trimmed
    matched: Dataflow
    tiled: Tiled
    tasks: Tasks
    schedule: Schedule
    memory: Memory

    @cached_property
    def costs(self) -> Costs:
        with compiling():
            return find_costs(self.schedule, self.memory, self.target)

    @cached_property
    def xla_ns(self) -> float:
        return xla_time(self.imported, self.costs, self.target)

    @cached_property
    def slow_paths(self) -> tuple[Note, ...]:
        return find_slow_paths(self.tasks, self.schedule, self.costs, self.xla_ns, self.target)


def compile_jaxpr(jaxpr: Any, target: Target, platform: str | None = None) -> Program:
    """Compiles a closed jaxpr, to run on `platform`. The CPU can run another target's plan."""
    return program_of(plan_jaxpr(jaxpr, target, platform))


def plan_jaxpr(jaxpr: Any, target: Target, platform: str | None = None, *, profile: bool = False) -> Plan:
    """With `profile`, the call has one more result, of times."""
    with compiling():
        return plan_graph(*import_for(jaxpr, target, platform), target, profile)


def import_for(jaxpr: Any, target: Target, platform: str | None) -> tuple[Graph, list[Declared]]:
    """The only pass that needs jax's back end."""
    target.require_usable()
    declared = [(getattr(aval, "shape", None), getattr(aval, "dtype", None)) for aval in jaxpr.in_avals]
    with compiling():
        return import_jaxpr(jaxpr, platform or target.platform, target.chained_rows), declared


def plan_graph(imported: Graph, declared: list[Declared], target: Target, profile: bool = False) -> Plan:
    def may_alias(argument: Input, result: Result) -> bool:
        is_rank = argument.position == len(declared)
        return not is_rank and declared[argument.position] == (result.declared.shape, result.declared.dtype)

    with compiling():
        graph = trim(imported)
        require_buffers(sum(isinstance(node, Input) for node in graph.order) + len(graph.computed) + profile)
        matched = match(graph, target, may_alias)
        tiled = tile(split(matched, target), target)
        tasks = materialise(tiled, target)
        scheduled = schedule(tasks, target)
        memory = allocate(tasks, scheduled, target, profile)
        verify(scheduled, memory, target)
    return Plan(target, imported, graph, matched, tiled, tasks, scheduled, memory)


def program_of(plan: Plan) -> Program:
    target, graph, stages, memory = plan.target, plan.graph, plan.schedule.stages, plan.memory
    with compiling():
        source, table = emit(plan.schedule, memory, target)

    results = [result.declared for result in graph.computed]
    if memory.workspace is not None:
        results.append(jax.ShapeDtypeStruct((memory.workspace_bytes,), np.uint8))
    if memory.profile is not None:
        results.append(jax.ShapeDtypeStruct((len(stages), target.workers, len(MARKS)), np.uint32))
    computed, inputs = iter(range(len(results))), plan.tasks.inputs
    return Program(
        target=target,
        source=source,
        labels=tuple(stage.label for stage in stages),
        workers=target.workers,
        threads=target.threads + target.tuning.loader_warps * WARP * bool(memory.shared.tiles),
        shared_bytes=memory.shared.nbytes,
        arena_bytes=memory.arena_bytes,
        operands=tuple(node.position for node in inputs if node.is_argument),
        constants=(*(graph.constants[node.position] for node in inputs if not node.is_argument), table),
        results=tuple(results),
        aliases={memory.parameters[r.alias]: r.position for r in plan.tasks.results if r.alias},
        outputs=tuple(
            Output("argument", r) if isinstance(r, int) else Output("result", next(computed))
            for r in graph.results
        ),
        warnings=tuple(f"At {note.source}, {note.text}." for note in plan.slow_paths if note.is_warning),
        mesh_axes=graph.mesh_axes,
        ranks=memory.peers.ranks,
        mailbox_bytes=memory.peers.mailbox_bytes,
    )
