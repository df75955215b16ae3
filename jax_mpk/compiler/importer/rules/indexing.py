"""Reads and writes at positions that are data.

Every write has one shape, from which later passes derive stores in place:
`select(conjunction of tests on the array's own axes, new, old at the same indices)`.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_mpk.compiler.importer.rules.pointwise import combine
from jax_mpk.compiler.importer.rules.views import strided
from jax_mpk.compiler.importer.steps import Step
from jax_mpk.compiler.importer.table import Lowering, rule
from jax_mpk.compiler.importer.values import I64, Site, Value, axis_vars, index_value, opened
from jax_mpk.compiler.ir.dtypes import I32, is_float
from jax_mpk.compiler.ir.expr import (
    Expr,
    all_of,
    apply,
    as_index,
    cast,
    clamp,
    const,
    from_index,
    select,
    within,
)
from jax_mpk.compiler.ir.graph import identity
from jax_mpk.compiler.ir.index import (
    ZERO,
    Index,
    Var,
    constant,
    flatten,
    indices_of,
    sizes_of,
    unflatten,
    variables,
)
from jax_mpk.compiler.ir.keyed import window_of
from jax_mpk.compiler.ir.rewrite import Transform, chain, substitute

# Rows that combine with a far larger array are chained only so far: in place, each would take two stages.
_MAX_CHAINED_TERMS = 2
_SPARSE = 1024
_MAX_FOLLOWED_MAPS = 24


def _component(indices: Value, row: Sequence[Index], n: int) -> Expr:
    """One coordinate of a row of indices, seen through the concatenation that assembled them."""
    expr = indices.at((*row, constant(n)))
    while (inner := opened(expr)) is not expr:
        if inner.op not in ("load", "const", "index") or any(index.reads for index in inner.indices):
            break
        expr = inner
    return expr


def _clipped(start: Expr, last: int) -> Index:
    return clamp(start, 0, min(last, np.iinfo(start.dtype).max))


def _in_range(start: Expr, last: int) -> Expr:
    if (index := as_index(start)) is not None:
        return within(index, last + 1)
    highest = const(min(last, np.iinfo(start.dtype).max), start.dtype)
    return apply("and", apply("le", const(0, start.dtype), start), apply("le", start, highest))


@rule("dynamic_slice", pairs="halves")
def _dynamic_slice(site: Site, x: Value, *starts: Value) -> Value:
    along = zip(site.indices, starts, x.shape, site.shape, strict=True)
    return site.map(x.at([i + _clipped(start.expr, whole - size) for i, start, whole, size in along]))


@rule("dynamic_update_slice", pairs="halves")
def _dynamic_update_slice(site: Site, old: Value, new: Value, *starts: Value) -> Value:
    if 0 in new.shape:
        return old
    along = zip(site.indices, starts, old.shape, new.shape, strict=True)
    inside = [(i - _clipped(start.expr, whole - size), size) for i, start, whole, size in along]
    hit = all_of(within(offset, size) for offset, size in inside)
    return site.map(select(hit, new.at([offset % size for offset, size in inside]), old.expr))


def _fill_of(site: Site) -> Value:
    fill = np.asarray(site.params["fill_value"])
    if site.results[0].is_pair and fill.dtype.kind == "c":
        return Value((), site.dtype, const(fill.real, site.dtype), const(fill.imag, site.dtype))
    zero = const(0, site.dtype) if site.results[0].is_pair else None
    return Value((), site.dtype, const(fill, site.dtype), zero)


def _no_filled_keys(step: Step) -> str | None:
    kind = step.outputs[0].type
    is_key = kind is not None and kind.is_pair and kind.dtype.kind == "u"
    return "PRNG keys have no fill value" if is_key and step.params["mode"].name == "FILL_OR_DROP" else None


@rule("gather", pairs="whole", limit=_no_filled_keys)
def _gather(site: Site, x: Value, indices: Value) -> Value:
    numbers, sizes = site.params["dimension_numbers"], site.params["slice_sizes"]
    row = [index for axis, index in enumerate(site.indices) if axis not in numbers.offset_dims]
    offsets = (site.indices[axis] for axis in numbers.offset_dims)
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    where = [ZERO if axis in dropped else next(offsets) for axis in range(len(x.shape))]
    for axis, row_axis in zip(
        numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
    ):
        where[axis] = row[row_axis]
    tests = []
    for n, axis in enumerate(numbers.start_index_map):
        start, last = _component(indices, row, n), x.shape[axis] - sizes[axis]
        where[axis] += _clipped(start, last)
        tests.append(_in_range(start, last))

    def half(which: int) -> Value:
        found = x.half(which).at(where)
        if site.params["mode"].name == "FILL_OR_DROP":
            found = select(all_of(tests), found, _fill_of(site).half(which).expr)
        return site.map(found)

    return half(0) if x.second is None else half(0).paired_with(half(1))


@dataclass
class _Writes:
    """Element `axes(shape)` receives `value` from each setting of `rows` for which `hit` holds."""

    rows: list[Var]
    hit: Expr
    value: Expr

    def of_row(self, row: Sequence[Index]) -> tuple[Expr, Expr]:
        bindings = dict(zip(self.rows, row, strict=True))
        return substitute(self.hit, bindings), substitute(self.value, bindings)


def _window(position: Index, start: Expr, size: int, whole: int) -> tuple[Expr, Index]:
    """Whether a window covers `position`, and where. A window that sticks out covers nothing."""
    index = as_index(start)
    if index is not None and (size == 1 or (index.lo >= 0 and index.hi <= whole - size)):
        return within(position - index, size), (position - index) % size
    start = cast(start, I32) if start.dtype.itemsize < 4 else start
    if size == 1:
        start = cast(start, I64) if whole >= 2**31 and start.dtype == I32 else start
        return apply("eq", from_index(position, start.dtype), start), ZERO
    signed = I32 if whole < 2**31 else I64
    start = select(_in_range(start, whole - size), cast(start, signed), const(-size, signed))
    offset = position - clamp(start, -size, whole - size)
    return within(offset, size), offset % size


def _own_row(start: Expr, free: Sequence[Var]) -> tuple[Var, int, int] | None:
    """The row variable, stride and offset of a coordinate that is a multiple of one row's number."""
    index = as_index(start)
    if index is None or len(index.terms) != 1:
        return None
    var, stride = index.terms[0]
    return (var, stride, index.offset) if isinstance(var, Var) and var in free else None


def _writes(site: Site, numbers: Any, indices: Value, new: Value, by_element: bool = False) -> _Writes:
    """With `by_element`, each element of a window that moves from row to row is a row of its own."""
    rows = variables("u", indices.shape[:-1])
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window_axes = [axis for axis in range(len(site.shape)) if axis not in dropped]
    new_axis = dict(zip(window_axes, numbers.update_window_dims, strict=True))
    sizes = [new.shape[new_axis[axis]] if axis in new_axis else 1 for axis in range(len(site.shape))]
    starts = [const(0, I32)] * len(sizes)
    for axis, row in zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True):
        starts[axis] = from_index(rows[row].index)
    for n, axis in enumerate(numbers.scatter_dims_to_operand_dims):
        starts[axis] = _component(indices, indices_of(rows), n)
        if site.params["mode"].name == "CLIP":
            starts[axis] = from_index(_clipped(starts[axis], site.shape[axis] - sizes[axis]), indices.dtype)

    free, solved, tests, offsets = [row for row in rows if row.size > 1], {}, [], {}
    for axis, (position, start, size) in enumerate(zip(site.indices, starts, sizes, strict=True)):
        if size == 1 and (own := _own_row(start, free)):
            row, stride, first = own
            hit, solved[row] = strided((position - first) * (1 if stride > 0 else -1), row.size, abs(stride))
            free.remove(row)
            offsets[axis] = ZERO
        else:
            hit, offsets[axis] = _window(position, start, size, site.shape[axis])
            if by_element and hit.op == "within" and 1 < size < site.shape[axis] and start.vars & set(free):
                free.append(element := Var(f"w{axis}", size))
                hit, offsets[axis] = within(hit.indices[0] - element.index, 1), element.index
        tests.append(hit)
    inside, outside = {new_axis[axis]: offsets[axis] for axis in window_axes}, iter(indices_of(rows))
    value = new.at([inside[axis] if axis in inside else next(outside) for axis in range(len(new.shape))])
    return _Writes(free, substitute(all_of(tests), solved), substitute(value, solved))


def _scatter(op: str | None) -> Lowering:
    def lower(site: Site, old: Value, indices: Value, new: Value) -> Value:
        if 0 in new.shape:
            return old
        writes = _writes(site, site.params["dimension_numbers"], indices, new)
        shape = sizes_of(writes.rows)
        is_sparse = op is not None and math.prod(site.shape) >= _SPARSE * math.prod(new.shape)
        if math.prod(shape) <= (_MAX_CHAINED_TERMS if is_sparse else site.chained_rows):
            body = old.expr
            for row in itertools.product(*map(range, shape)):
                hit, value = writes.of_row([constant(n) for n in row])
                body = select(hit, value if op is None else combine(op, body, value), body)
            return site.map(body)
        writes = _writes(site, site.params["dimension_numbers"], indices, new, by_element=True)
        return site.map(_of_many_rows(site, op, writes, old.expr))

    return lower


def _of_many_rows(site: Site, op: str | None, writes: _Writes, old: Expr) -> Expr:
    """By a keyed reduction. Tests that all rows share, as of a layer in a stack, stay outside it."""
    rows, shape, tests = writes.rows, sizes_of(writes.rows), list(chain("and", writes.hit))
    shared = [test for test in tests if test.vars.isdisjoint(rows)]
    hit, alike = all_of(test for test in tests if test not in shared), _same_for_all_rows(site, writes)
    if op is None or (alike and op in ("min", "max")):
        number = index_value(flatten(indices_of(rows), shape), I32)
        last = site.reduce("max", rows, select(hit, number, identity("max", I32)), dtype=I32).expr
        value = alike or writes.of_row(unflatten(clamp(last, 0, math.prod(shape) - 1), shape))[1]
        is_hit = all_of([*shared, apply("le", const(0, I32), last)])
        return select(is_hit, combine(op, old, value) if op else value, old)
    among = "add" if op == "sub" else op
    if alike and among == "add" and is_float(site.dtype):  # a count needs no fixed order
        count = site.reduce("add", rows, select(hit, const(1, I32), const(0, I32)), dtype=I32).expr
        total, is_hit = apply("mul", cast(count, alike.dtype), alike), apply("ne", count, const(0, I32))
    else:
        nothing = identity(among, site.dtype)
        total = site.reduce(among, rows, select(hit, writes.value, nothing), dtype=nothing.dtype).expr
        is_hit = apply("ne", total, nothing)
    # An element that no row reaches keeps its bits.
    return select(all_of([*shared, is_hit]), combine(op, old, total), old)


def _same_for_all_rows(site: Site, writes: _Writes) -> Expr | None:
    """The value, if it follows from where a row lands, as when it was gathered from there."""
    places: dict[Expr, Expr] = {}
    for test, var in itertools.product(chain("and", writes.hit), axis_vars(site.shape)):
        key, size = window_of(test, var)
        if key and size == 1 and not key.vars.isdisjoint(writes.rows):
            places[key] = from_index(var.index, key.dtype)
    followed: set[Expr] = set()

    def at_its_place(part: Expr) -> Expr | None:
        if part.vars.isdisjoint(writes.rows) or part in places:
            return places.get(part, part)
        if len(followed) == _MAX_FOLLOWED_MAPS or (body := opened(part)) is part:
            return None
        followed.add(part)
        body = move(body)
        return site.map(body, dtype=part.attr.dtype).expr if body.vars.isdisjoint(writes.rows) else part

    move = Transform(at_its_place)
    value = move(writes.value)
    return value if value.vars.isdisjoint(writes.rows) else None


def _plain_assignment(step: Step) -> str | None:
    return None if step.params["update_jaxpr"] is None else "`.at[...].apply` is not supported"


rule("scatter", pairs="halves", limit=_plain_assignment)(_scatter(None))
for _op in ("add", "sub"):
    rule(f"scatter-{_op}", pairs="halves", rounds=True)(_scatter(_op))
for _op in ("mul", "min", "max"):
    rule(f"scatter-{_op}", rounds=_op == "mul")(_scatter(_op))
