"""Flattens a jaxpr into a straight line of steps: calls inlined, scans unrolled, dead code dropped."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from jax_mpk.compiler.formats.streams import MIN_STREAMED_ELEMENTS
from jax_mpk.compiler.importer.compat import open_jaxpr, scan_counts
from jax_mpk.compiler.importer.ranks import Ranks, ranks_spanned
from jax_mpk.compiler.importer.sources import is_library_function, source_of
from jax_mpk.compiler.importer.values import array_type
from jax_mpk.compiler.ir.dtypes import NARROW_FLOATS
from jax_mpk.compiler.limits import MAX_STEPS, require_equations, require_stages

# Primitives that only call a jaxpr, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "remat2": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "composite": "jaxpr",
}

# Primitives whose results are their operands.
IDENTITIES = frozenset(
    {"copy", "device_put", "layout_constraint", "name", "optimization_barrier", "pvary", "random_clone"}
    | {"reshard", "sharding_constraint", "stop_gradient"}
)


class Slot:
    """An array that is assigned once. A constant's is `array`."""

    __slots__ = ("array", "aval", "type")

    def __init__(self, aval: Any, array: Any = None) -> None:
        self.aval, self.array, self.type = aval, array, array_type(aval)


@dataclass(eq=False, slots=True)
class Step:
    """One use of a primitive. `eqn` is None for those that unrolling adds."""

    name: str
    params: dict[str, Any]
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]
    source: str
    eqn: Any = None


@dataclass
class Trace:
    arguments: list[Slot]
    steps: list[Step]
    results: list[Slot]
    depends_on_platform: bool
    ranks: Ranks  # of its collectives, if it has any; the rank is then its last argument


def flatten_jaxpr(closed_jaxpr: Any, platform: str) -> Trace:
    """`platform` is the one that the step is lowered for, which picks among `platform_dependent` branches."""
    flattener = _Flattener(platform)
    size = _unrolled_size(closed_jaxpr, flattener.sizes)
    require_equations(size.equations)
    require_stages(size.products)
    arguments = [Slot(var.aval) for var in open_jaxpr(closed_jaxpr)[0].invars]
    results = flattener.call(closed_jaxpr, arguments, "an unknown line")
    steps = live_steps(flattener.steps, results)
    ranks = next((step.params["ranks"] for step in steps if "ranks" in step.params), Ranks())
    arguments += [flattener.rank] * (ranks.total > 1)
    return Trace(arguments, steps, results, flattener.saw_platforms, ranks)


def flatten_equation(eqn: Any, platform: str) -> Trace:
    flattener = _Flattener(platform)
    inputs = [Slot(atom.aval, atom.val if isinstance(atom, Literal) else None) for atom in eqn.invars]
    results = flattener.equation(eqn, inputs, source_of(eqn) or "an unknown line")
    return Trace(
        inputs, live_steps(flattener.steps, results), list(results), flattener.saw_platforms, Ranks()
    )


def live_steps(steps: Sequence[Step], results: Iterable[Slot]) -> list[Step]:
    needed, kept = set(results), []
    for step in reversed(steps):
        if not needed.isdisjoint(step.outputs) or _has_effects(step):
            needed.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def _has_effects(step: Step) -> bool:
    # jax tracks the use of a named axis as an effect, though nothing can observe it.
    effects = step.eqn.effects if step.eqn is not None else ()
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in effects)


class _Size(NamedTuple):
    equations: int
    products: int


def _unrolled_size(jaxpr: Any, known: dict[int, _Size]) -> _Size:
    """Of the equations that its results need. Nothing is unrolled to find it."""
    if id(jaxpr) not in known:
        opened, equations, products = open_jaxpr(jaxpr)[0], 0, 0
        needed = set(map(id, opened.outvars))
        for eqn in reversed(opened.eqns):
            if needed.isdisjoint(map(id, eqn.outvars)):
                continue
            needed.update(map(id, eqn.invars))
            name = eqn.primitive.name
            if name in CALLS:
                size = _unrolled_size(eqn.params[CALLS[name]], known)
            elif name == "cond":
                size = min(_unrolled_size(branch, known) for branch in eqn.params["branches"])
            elif name == "scan" and _is_unrolled(eqn, known):
                size = _Size(*(eqn.params["length"] * n for n in _unrolled_size(eqn.params["jaxpr"], known)))
            else:
                size = _Size(name not in IDENTITIES, name == "dot_general" and _has_large_operand(eqn))
            equations, products = equations + size.equations, products + size.products
        known[id(jaxpr)] = _Size(equations, products)
    return known[id(jaxpr)]


def _has_large_operand(eqn: Any) -> bool:
    return any(isinstance(n := atom.aval.size, int) and n >= MIN_STREAMED_ELEMENTS for atom in eqn.invars)


def _is_unrolled(scan: Any, known: dict[int, _Size]) -> bool:
    body = _unrolled_size(scan.params["jaxpr"], known)
    return bool(scan.params["length"] * (1 + body.equations) <= MAX_STEPS)


class _Flattener:
    """Whatever it cannot open stays one step, for which there is no rule."""

    def __init__(self, platform: str) -> None:
        self.steps: list[Step] = []
        self.saw_platforms = False
        self.sizes: dict[int, _Size] = {}
        self.rank = Slot(jax.core.ShapedArray((), np.int32))
        self._platform = platform
        self._library_depth = 0

    def call(self, callee: Any, inputs: Sequence[Slot], source: str) -> list[Slot]:
        jaxpr, consts = open_jaxpr(callee)
        slots = {var: Slot(var.aval, array) for var, array in zip(jaxpr.constvars, consts, strict=True)}
        slots.update(zip(jaxpr.invars, inputs, strict=True))

        def read(atoms: Iterable[Any]) -> list[Slot]:
            return [Slot(a.aval, a.val) if isinstance(a, Literal) else slots[a] for a in atoms]

        for eqn in jaxpr.eqns:
            line = source if self._library_depth else source_of(eqn) or source
            slots.update(zip(eqn.outvars, self.equation(eqn, read(eqn.invars), line), strict=True))
        return read(jaxpr.outvars)

    def equation(self, eqn: Any, inputs: list[Slot], source: str) -> Sequence[Slot]:
        name, params = eqn.primitive.name, eqn.params
        if name == "optimization_barrier":
            return [self._held(slot, source) for slot in inputs]
        if name in IDENTITIES:
            return inputs
        if name in CALLS:
            callee = params[CALLS[name]]
            is_library = name == "jit" and is_library_function(open_jaxpr(callee)[0])
            self._library_depth += is_library
            outputs = self.call(callee, inputs, source)
            self._library_depth -= is_library
            return outputs
        if name == "shard_map" and params["mesh"].size == 1:
            return self.call(params["jaxpr"], inputs, source)
        if name == "platform_index" and (branch := self._branch(params["platforms"])) is not None:
            return [Slot(eqn.outvars[0].aval, np.int32(branch))]
        if name == "cond":
            return self._cond(eqn, inputs, source)
        if name == "scan" and _is_unrolled(eqn, self.sizes):
            return self._scan(eqn, inputs, source)
        if name in ("random_bits", "random_split"):
            params = params | {"partitionable": eqn.ctx.threefry_partitionable}
        if ranks := ranks_spanned(eqn):
            params, inputs = params | {"ranks": ranks}, [*inputs, self.rank]
        return self._add(name, params, inputs, [var.aval for var in eqn.outvars], source, eqn)

    def _add(
        self,
        name: str,
        params: dict[str, Any],
        inputs: Sequence[Slot],
        avals: Sequence[Any],
        source: str,
        eqn: Any = None,
    ) -> list[Slot]:
        outputs = [Slot(aval) for aval in avals]
        self.steps.append(Step(name, params, inputs, outputs, source, eqn))
        return outputs

    def _held(self, slot: Slot, source: str) -> Slot:
        """A barrier is how a program denies XLA excess precision."""
        if slot.type is None or slot.type.dtype not in NARROW_FLOATS or slot.array is not None:
            return slot
        return self._add("optimization_barrier", {}, [slot], [slot.aval], source)[0]

    def _branch(self, platforms: Sequence[Sequence[str] | None]) -> int | None:
        """The default branch, if there is one, comes last."""
        self.saw_platforms = True
        return next((n for n, names in enumerate(platforms) if not names or self._platform in names), None)

    def _cond(self, eqn: Any, inputs: list[Slot], source: str) -> list[Slot]:
        which, *operands = inputs
        branches = eqn.params["branches"]
        if platforms := eqn.params.get("branches_platforms"):
            if (branch := self._branch(platforms)) is not None:
                return self.call(branches[branch], operands, source)
            return self._add("platform_dependent", {}, operands, [v.aval for v in eqn.outvars], source, eqn)
        if isinstance(which.array, int | np.generic | np.ndarray):
            return self.call(branches[int(which.array)], operands, source)
        choices = zip(*(self.call(branch, operands, source) for branch in branches), strict=True)
        return [
            self._add("select_n", {}, [which, *cases], [var.aval], source)[0]
            for var, cases in zip(eqn.outvars, choices, strict=True)
        ]

    def _scan(self, eqn: Any, inputs: list[Slot], source: str) -> list[Slot]:
        body, length = eqn.params["jaxpr"], eqn.params["length"]
        fixed, carried = scan_counts(eqn.params)
        consts, carry = inputs[:fixed], inputs[fixed : fixed + carried]
        row_vars = open_jaxpr(body)[0].invars[fixed + carried :]
        xs = [
            self._add("unstack", {"axis": 0}, [stacked], [var.aval] * length, source)
            for stacked, var in zip(inputs[fixed + carried :], row_vars, strict=True)
        ]
        ys: list[list[Slot]] = [[] for _ in range(length)]
        for trip in range(length)[:: -1 if eqn.params["reverse"] else 1]:
            outputs = self.call(body, [*consts, *carry, *(rows[trip] for rows in xs)], source)
            carry, ys[trip] = outputs[:carried], outputs[carried:]
        return carry + [
            self._add("stack", {"axis": 0}, [row[n] for row in ys], [var.aval], source)[0]
            for n, var in enumerate(eqn.outvars[carried:])
        ]
