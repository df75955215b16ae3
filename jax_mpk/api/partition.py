"""Divides a jaxpr's equations between XLA and the fewest kernels.

Each equation gets a phase, no earlier than those of its inputs. XLA runs the even phases, and each odd
one is a kernel. Placing every equation as early as possible gives the fewest phases. Within that number
each is then placed as late as possible, beside its readers, so that little crosses between kernels.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from jax.extend.core import Literal

from jax_mpk.compiler.importer.steps import IDENTITIES

# A kernel reads through these at no cost, while computing one ahead of its reader could copy a weight.
VIEWS = IDENTITIES | {"broadcast_in_dim", "convert_element_type", "iota", "reshape", "rev", "slice"}
VIEWS |= {"split", "squeeze", "transpose", "unstack"}


@dataclass(frozen=True)
class Segment:
    """Equations that run together, in order. A view is repeated in each segment that reads it."""

    is_kernel: bool
    eqns: list[Any]
    outputs: list[Any]  # the variables that are read after the segment

    def inputs(self) -> list[Any]:
        defined = {var for eqn in self.eqns for var in eqn.outvars}
        return list(dict.fromkeys(v for eqn in self.eqns for v in variables(eqn.invars) if v not in defined))


def variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def partition(
    eqns: Sequence[Any], outvars: Sequence[Any], is_supported: Callable[[Any], bool]
) -> list[Segment]:
    """The segments to run, in order. Equations that are not needed are in none."""
    eqns = _live(eqns, outvars)
    producer = {var: index for index, eqn in enumerate(eqns) for var in eqn.outvars}
    sources = _dependencies(eqns, producer)
    in_kernel = [is_supported(eqn) for eqn in eqns]

    # A view of values that no kernel computes belongs to no phase, and never needs a kernel of its own.
    floating: set[int] = set()
    for index, eqn in enumerate(eqns):
        is_view = in_kernel[index] and eqn.primitive.name in VIEWS
        if is_view and all(source in floating or not in_kernel[source] for source in sources[index]):
            floating.add(index)

    def nearest_phase(index: int, phase: int, direction: int) -> int:
        return phase if index in floating or phase % 2 == in_kernel[index] else phase + direction

    earliest: list[int] = []
    for index in range(len(eqns)):
        earliest.append(nearest_phase(index, max((earliest[s] for s in sources[index]), default=0), +1))
    last = (max(earliest, default=0) + 1) // 2 * 2  # XLA's, so that it can make the views that are results

    latest = [last] * len(eqns)
    phases: list[set[int]] = [set() for _ in eqns]
    for var in variables(outvars):
        if producer.get(var) in floating:
            phases[producer[var]].add(last)
    for index in reversed(range(len(eqns))):
        latest[index] = nearest_phase(index, latest[index], -1)
        if index not in floating:
            phases[index] = {latest[index]}
        for source in sources[index]:
            latest[source] = min(latest[source], latest[index])
            if source in floating:
                phases[source] |= phases[index]

    members: list[list[Any]] = [[] for _ in range(last + 1)]
    for eqn, its_phases in zip(eqns, phases, strict=True):
        for phase in its_phases:
            members[phase].append(eqn)
    return _segments(members, outvars)


def _segments(members: list[list[Any]], outvars: Sequence[Any]) -> list[Segment]:
    segments, wanted = [], set(variables(outvars))
    for phase, eqns in reversed(list(enumerate(members))):
        if eqns:
            outputs = [var for eqn in eqns for var in eqn.outvars if var in wanted]
            segments.append(Segment(phase % 2 == 1, eqns, outputs))
            wanted = wanted.difference(outputs).union(segments[-1].inputs())
    return segments[::-1]


def _has_effects(eqn: Any) -> bool:
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def _live(eqns: Sequence[Any], outvars: Sequence[Any]) -> list[Any]:
    needed, kept = set(variables(outvars)), []
    for eqn in reversed(eqns):
        if _has_effects(eqn) or not needed.isdisjoint(eqn.outvars):
            needed.update(variables(eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def _dependencies(eqns: Sequence[Any], producer: dict[Any, int]) -> list[set[int]]:
    """For each equation, those that it reads. Equations with effects also keep their order."""
    sources, previous_effect = [], set[int]()
    for index, eqn in enumerate(eqns):
        sources.append({producer[var] for var in variables(eqn.invars) if var in producer})
        if _has_effects(eqn):
            sources[-1] |= previous_effect
            previous_effect = {index}
    return sources
