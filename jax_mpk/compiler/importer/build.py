"""Applies the rules to a flattened jaxpr."""

from collections.abc import Sequence
from typing import Any

import jax

from jax_mpk.compiler.importer.constants import Constants, input_value, is_key
from jax_mpk.compiler.importer.folding import fold_constants
from jax_mpk.compiler.importer.rules.views import joined
from jax_mpk.compiler.importer.steps import Slot, Step, flatten_jaxpr
from jax_mpk.compiler.importer.support import check
from jax_mpk.compiler.importer.table import has_pairs, rule_for
from jax_mpk.compiler.importer.values import ArrayType, Site, Value, axis_indices
from jax_mpk.compiler.ir.expr import const
from jax_mpk.compiler.ir.graph import Graph, GraphBuilder, Result
from jax_mpk.compiler.target import MAX_CHAINED_ROWS


def import_jaxpr(closed_jaxpr: Any, platform: str = "cpu", chained_rows: int = MAX_CHAINED_ROWS) -> Graph:
    """The tensor IR of a jaxpr on a platform. Raises UnsupportedError for what it cannot hold."""
    trace = flatten_jaxpr(closed_jaxpr, platform)
    check(trace)
    builder = _Builder(fold_constants(trace), chained_rows)
    for position, slot in enumerate(trace.arguments):
        builder.add_argument(position, slot)
    for step in trace.steps:
        builder.add_step(step)
    results = tuple(map(builder.result, trace.results))
    return Graph(tuple(builder.graph.constants), results, trace.ranks.names)


def _type_of(slot: Slot) -> ArrayType:
    assert slot.type is not None, "check() refuses other types"
    return slot.type


def _empty(kind: ArrayType) -> Value:
    zero = const(0, kind.dtype)
    return Value(kind.shape, kind.dtype, zero, zero if kind.is_pair else None)


def _as_list(values: Value | Sequence[Value]) -> Sequence[Value]:
    return [values] if isinstance(values, Value) else values


class _Builder:
    def __init__(self, from_tables: set[Slot], chained_rows: int) -> None:
        self.graph = GraphBuilder()
        self._constants = Constants(self.graph)
        self._from_tables, self._chained_rows = from_tables, chained_rows
        self._values: dict[Slot, Value] = {}
        self._sources: dict[Slot, str] = {}
        self._positions: dict[Slot | Value, int] = {}

    def add_argument(self, position: int, slot: Slot) -> None:
        self._positions[slot] = position
        if slot.type is not None and 0 not in slot.type.shape:
            node = self.graph.argument(position, slot.type.stored_shape, slot.type.dtype)
            self._values[slot] = input_value(self.graph, node, slot.type)
            if not slot.type.is_packed:  # its conversion to bytes has the same value
                self._positions[self._values[slot]] = position

    def add_step(self, step: Step) -> None:
        kinds = [_type_of(slot) for slot in step.outputs]
        if all(0 in kind.shape for kind in kinds):
            return
        rule, site = rule_for(step), Site(self.graph, step.source, step.params, kinds, self._chained_rows)
        operands = [self._value(slot) for slot in step.inputs]
        if rule.pairs == "halves" and has_pairs(step):
            first, second = (_as_list(rule.lower(site, *(x.half(n) for x in operands))) for n in (0, 1))
            values: Sequence[Value] = [a.paired_with(b) for a, b in zip(first, second, strict=True)]
        else:
            values = _as_list(rule.lower(site, *operands))
        for slot, kind, value in zip(step.outputs, kinds, values, strict=True):
            if 0 not in kind.shape:
                if value.expr.is_tangled:
                    halves = (site.map(value.half(n).expr, value.shape, value.dtype) for n in (0, 1))
                    value = next(halves) if value.second is None else Value.paired_with(*halves)
                self._values[slot], self._sources[slot] = value, step.source

    def _value(self, slot: Slot) -> Value:
        if slot not in self._values:
            kind = _type_of(slot)
            if 0 in kind.shape:
                return _empty(kind)
            # A scalar that may differ between layers stays in memory, so that they share their code.
            self._values[slot] = self._constants.value(
                slot.array, slot.aval, kind, slot not in self._from_tables
            )
        return self._values[slot]

    def result(self, slot: Slot) -> Result | int:
        if slot in self._positions:
            return self._positions[slot]
        value, kind = self._value(slot), _type_of(slot)
        if value in self._positions:
            return self._positions[value]
        expr, shape = value.expr, kind.stored_shape
        if value.second is not None:
            halves = [Value((*kind.shape, 1), kind.dtype, half) for half in (value.expr, value.second)]
            expr = joined(halves, len(kind.shape), axis_indices(shape))
        if is_key(slot.aval):
            declared = jax.ShapeDtypeStruct(shape, kind.dtype)
        else:
            declared = jax.ShapeDtypeStruct(kind.shape, slot.aval.dtype)
        return Result(shape, kind.dtype, expr, declared, self._sources.get(slot, "a constant"))
