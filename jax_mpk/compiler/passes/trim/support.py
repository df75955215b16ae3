"""Carries known constants forward: where a value can differ from its padding."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from jax_mpk.compiler.ir.dtypes import BOOL, is_float
from jax_mpk.compiler.ir.expr import FALSE, TRUE, Expr, const
from jax_mpk.compiler.ir.graph import Map, Node, Reduce, axes, body_at, identity
from jax_mpk.compiler.ir.index import Index, Var
from jax_mpk.compiler.ir.rewrite import walk
from jax_mpk.compiler.ir.updates import Box
from jax_mpk.compiler.passes.trim.fills import applied, are_alike, value_of

# The lowest and highest value of some variables; the others may have any. None holds no point at all.
Ranges = Mapping[Var, tuple[int, int]] | None

_IDEMPOTENT = frozenset({"max", "min", "and", "or"})
_MAX_MASK_DEPTH = 6


class Support(NamedTuple):
    """Outside `ranges`, the value is `fill`, an expression of constants."""

    fill: Expr
    ranges: Ranges


class Supports:
    def __init__(self, order: Iterable[Node]) -> None:
        self._nodes: dict[Node, Support] = {}
        for node in order:
            if not isinstance(node, Map | Reduce) or not self.may_have(node):
                continue
            found = self.within(node.body).get(node.body)
            if found and isinstance(node, Reduce):
                found = _reduced(node, found)
            if found:
                own = found.ranges and {v: found.ranges[v] for v in axes(node.shape) if v in found.ranges}
                if own != {}:
                    self._nodes[node] = Support(found.fill, own)

    def box_of(self, node: Reduce) -> Box | None:
        """The box outside which a reduction has no terms, if it has one."""
        found = self._nodes.get(node)
        if found is None or found.ranges is None or not is_identity(found.fill, node):
            return None
        return tuple(found.ranges.get(var, (0, var.hi)) for var in axes(node.shape))

    def may_have(self, node: Map | Reduce) -> bool:
        """A quick test, which spares most nodes a walk."""
        return node.body.op == "select" or not self._nodes.keys().isdisjoint(node.operands)

    def within(self, expr: Expr) -> dict[Expr, Support]:
        """Those of an expression and of its parts, where they have any."""
        known: dict[Expr, Support] = {}
        for part in walk(expr):
            if (found := self._of(part, known)) and found.ranges != {}:
                known[part] = found
        return known

    def _of(self, expr: Expr, known: Mapping[Expr, Support]) -> Support | None:
        op, args = expr.op, [known.get(arg) for arg in expr.args]
        if op == "const":
            return Support(expr, None)
        if op == "load":
            return self._loaded(expr)
        if op == "cast" and expr.args[0].dtype == BOOL:
            return Support(const(0, expr.dtype), _where(expr.args[0], True))
        if op == "select":
            return _selected(expr, args[1], args[2]) or _computed(expr, args)
        return _multiplied(expr, args) if op in ("mul", "and") else _computed(expr, args)

    def _loaded(self, access: Expr) -> Support | None:
        found = self._nodes.get(access.attr)
        if found is None or found.ranges is None:
            return found
        along = zip(axes(access.attr.shape), access.indices, strict=True)
        ranges = (_solve(index, *found.ranges[var]) for var, index in along if var in found.ranges)
        return Support(found.fill, _meet(ranges))


def is_identity(fill: Expr, node: Reduce) -> bool:
    start = identity(node.op, node.dtype)
    return fill is start or value_of(fill) == start.value == 0


def _reduced(node: Reduce, terms: Support) -> Support | None:
    if node.op in _IDEMPOTENT:
        return terms
    return Support(identity(node.op, node.dtype), terms.ranges) if is_identity(terms.fill, node) else None


def _computed(expr: Expr, args: Sequence[Support | None]) -> Support | None:
    """Where all of its operands are padding."""
    known = [arg for arg in args if arg]
    if not args or len(known) < len(args) or (ranges := _hull(arg.ranges for arg in known)) == {}:
        return None
    fill = applied(expr, [arg.fill for arg in known])
    return Support(fill, ranges) if fill else None


def _multiplied(expr: Expr, args: Sequence[Support | None]) -> Support | None:
    """Zero times data counts as zero, but not zero times padding that is infinite or NaN."""
    both, known = _computed(expr, args), [arg for arg in args if arg]
    zeros = [arg.ranges for arg in known if value_of(arg.fill) == 0]
    if not zeros or (is_float(expr.dtype) and not all(math.isfinite(value_of(arg.fill)) for arg in known)):
        return both
    return Support(both.fill if both else const(0, expr.dtype), _meet(zeros))


def _selected(choice: Expr, yes: Support | None, no: Support | None) -> Support | None:
    condition = choice.args[0]
    if choice.args[2].op == "undefined":
        return Support(yes.fill, _meet([yes.ranges, _where(condition, True)])) if yes else None
    fills = dict.fromkeys(arm.fill for arm in (no, yes) if arm)
    for fill in sorted(fills, key=lambda fill: fill.op != "const" and value_of(fill) != 0):
        parts = (
            _meet([arm.ranges if arm and are_alike(arm.fill, fill) else {}, _where(condition, holds)])
            for arm, holds in ((yes, True), (no, False))
        )
        if (ranges := _hull(parts)) != {}:
            return Support(fill, ranges)
    return None


def _where(condition: Expr, holds: bool, depth: int = _MAX_MASK_DEPTH) -> Ranges:
    """Ranges around the points at which a condition holds, or fails."""
    op, args = condition.op, condition.args
    if op == "const":
        return {} if condition is (TRUE if holds else FALSE) else None
    if op == "within":
        (index,), size = condition.indices, condition.attr
        if holds:
            return _solve(index, 0, size - 1)
        return _hull([_solve(index, index.lo, -1), _solve(index, size, index.hi)])
    if depth == 0 or not condition.vars:
        return {}
    if op == "not":
        return _where(args[0], not holds, depth - 1)
    if op in ("and", "or"):
        return (_meet if (op == "and") == holds else _hull)([_where(arg, holds, depth - 1) for arg in args])
    if op == "select":
        arms = zip((True, False), args[1:], strict=True)
        return _hull(
            _meet([_where(args[0], side, depth - 1), _where(arm, holds, depth - 1)]) for side, arm in arms
        )
    if op == "load" and isinstance(condition.attr, Map) and not condition.is_tangled:
        return _where(body_at(condition, condition.attr.body), holds, depth - 1)
    return {}


def _solve(index: Index, lo: int, hi: int) -> Ranges:
    """Ranges around the points at which an index lies from `lo` to `hi`."""
    if max(index.lo, lo) > min(index.hi, hi):
        return None
    found = []
    for var, scale in index.terms:
        if isinstance(var, Var):
            rest = index - var.index * scale
            least, most = (lo - rest.hi, hi - rest.lo) if scale > 0 else (rest.lo - hi, rest.hi - lo)
            found.append({var: (-(-least // abs(scale)), most // abs(scale))})
    return _meet(found)


def _meet(several: Iterable[Ranges]) -> Ranges:
    common: dict[Var, tuple[int, int]] = {}
    for ranges in several:
        if ranges is None:
            return None
        for var, (lo, hi) in ranges.items():
            so_far = common.get(var, (0, var.hi))
            common[var] = max(lo, so_far[0]), min(hi, so_far[1])
    if any(lo > hi for lo, hi in common.values()):
        return None
    return {var: ends for var, ends in common.items() if ends != (0, var.hi)}


def _hull(several: Iterable[Ranges]) -> Ranges:
    def both(a: Ranges, b: Ranges) -> Ranges:
        if a is None or b is None:
            return b if a is None else a
        return _meet([{v: (min(a[v][0], b[v][0]), max(a[v][1], b[v][1])) for v in a if v in b}])

    return reduce(both, several, None)
