"""Walks over expressions: substitution, inlining and search."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from operator import attrgetter

from jax_mpk.compiler.ir.expr import Expr, clamp, load, rebuild, select
from jax_mpk.compiler.ir.index import Atom, Clamp, Div, Division, Index, Var, constant, linear, rejoined
from jax_mpk.compiler.ir.traversal import SHALLOW, Memo, post_order

COSTLY_OPS = frozenset({"sin", "cos", "tan", "pow", "exp", "log", "tanh", "erf", "erfc", "threefry"})
_SLOW_OPS = frozenset({"div", "rem", "sqrt", "logistic", "log1p", "expm1"})
_COSTLY_OPERATIONS = 6

Bindings = Mapping[Var, Index]
# Given a load whose indices are already rewritten, returns what stands in its place.
LoadRule = Callable[[Expr], Expr]


class Rewriter:
    """Replaces variables, all at once, and optionally loads. Dead branches are never visited."""

    def __init__(self, bindings: Bindings, on_load: LoadRule | None = None) -> None:
        self._bindings = {var: index for var, index in bindings.items() if index is not var.index}
        self._on_load = on_load
        self._done: dict[Expr, Expr] = {}
        self._indices: dict[Index, Index] = {}
        self._deep: Memo[Expr, Expr] | None = None

    def __call__(self, expr: Expr) -> Expr:
        if expr.vars.isdisjoint(self._bindings) and not (self._on_load and expr.reads):
            return expr
        done = self._done.get(expr)
        if done is None:
            done = self._done[expr] = self._rewrite(expr) if expr.depth <= SHALLOW else self._unwound(expr)
        return done

    def _unwound(self, expr: Expr) -> Expr:
        self._deep = self._deep or Memo(self._rewrite)
        return self._deep(expr)

    def _rewrite(self, expr: Expr) -> Expr:
        if expr.op == "select":
            condition = self(expr.args[0])
            if condition.op == "const":
                return self(expr.args[1 if condition.value else 2])
            return select(condition, self(expr.args[1]), self(expr.args[2]))
        indices = tuple([self.index(index) for index in expr.indices])
        if expr.op == "load":
            moved = expr if indices == expr.indices else load(expr.attr, indices)
            return self._on_load(moved) if self._on_load else moved
        args = tuple([self(arg) for arg in expr.args])
        return expr if args == expr.args and indices == expr.indices else rebuild(expr, args, indices)

    def index(self, index: Index) -> Index:
        if index.reads:
            if index not in self._indices:
                self._indices[index] = _map_atoms(index, self._atom)
            return self._indices[index]
        if index.vars.isdisjoint(self._bindings):
            return index
        return _substitute_static(index, tuple([self._bindings.get(var) for var in index.vars]))

    def _atom(self, atom: Atom) -> Index:
        if isinstance(atom, Clamp):
            return clamp(self(atom.value), atom.lo, atom.hi)
        if isinstance(atom, Division):
            base = self.index(atom.base)
            return base // atom.by if isinstance(atom, Div) else base % atom.by
        assert isinstance(atom, Var)
        return self._bindings.get(atom, atom.index)


def _map_atoms(index: Index, replace: Callable[[Atom], Index]) -> Index:
    terms: list[tuple[Atom, int]] = []
    offset = index.offset
    for atom, scale in index.terms:
        part = replace(atom)
        terms += [(inner, k * scale) for inner, k in part.terms]
        offset += part.offset * scale
    return linear(terms, offset) if terms else constant(offset)


# Layers repeat the same index arithmetic, so this is hit far more often than missed.
@lru_cache(maxsize=1 << 15)
def _substitute_static(index: Index, values: tuple[Index | None, ...]) -> Index:
    bindings = {var: value for var, value in zip(index.vars, values, strict=True) if value is not None}
    return rejoined(_map_atoms(index, Rewriter(bindings)._atom))


def substitute(expr: Expr, bindings: Bindings) -> Expr:
    return Rewriter(bindings)(expr)


class Transform(Rewriter):
    """Replaces the outermost subexpressions for which `rule` gives something."""

    def __init__(self, rule: Callable[[Expr], Expr | None]) -> None:
        super().__init__({})
        self._rule = rule

    def __call__(self, expr: Expr) -> Expr:
        if expr not in self._done:
            self._done[expr] = self._rewrite(expr) if expr.depth <= SHALLOW else self._unwound(expr)
        return self._done[expr]

    def _rewrite(self, expr: Expr) -> Expr:
        return self._rule(expr) or super()._rewrite(expr)


def replace(expr: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    return Transform(replacements.get)(expr)


def atoms(index: Index) -> Iterator[Atom]:
    """Every atom of an index, those inside quotients and remainders too."""
    for atom, _ in index.terms:
        yield atom
        if isinstance(atom, Division):
            yield from atoms(atom.base)


def walk(*roots: Expr) -> list[Expr]:
    """Each distinct subexpression, after its operands."""
    return post_order(roots, attrgetter("operands"))


def loads(*roots: Expr) -> list[Expr]:
    reading = post_order(roots, lambda expr: expr.operands if expr.reads else ())
    return [expr for expr in reading if expr.op == "load"]


def operations_in(*roots: Expr) -> int:
    """Roughly, the instructions that it takes to evaluate them once, but for their loads."""
    return sum(map(operations_of, walk(*roots)))


def operations_of(part: Expr) -> int:
    if part.op in ("const", "undefined", "symbol", "load"):
        return 0
    return _COSTLY_OPERATIONS if part.op in COSTLY_OPS or part.op in _SLOW_OPS else 1


def distinct(expr: Expr, fixed: Var | None = None) -> int:
    """At most how many values it takes, for one value of `fixed`."""
    count = math.prod(var.size for var in expr.vars if var is not fixed)
    if expr.op != "load":
        return count
    return min(count, math.prod(_values(index, fixed) for index in expr.indices))


def _values(index: Index, fixed: Var | None) -> int:
    count = 1
    for atom, _ in index.terms:
        if isinstance(atom, Div):
            own = _values(atom.base, fixed)
            count *= min(own, _reach(atom.base, fixed) // atom.by + 1 + (fixed in atom.vars))
        else:
            count *= min(math.prod(var.size for var in atom.vars if var is not fixed), atom.hi - atom.lo + 1)
    return min(count, index.hi - index.lo + 1)


def _reach(index: Index, fixed: Var | None) -> int:
    return sum(abs(scale) * (atom.hi - atom.lo) for atom, scale in index.terms if atom.vars != {fixed})


def chain(op: str, expr: Expr) -> Iterable[Expr]:
    """The distinct operands of a nest of one associative operation."""
    nest = post_order([expr], lambda part: part.args if part.op == op else ())
    return [part for part in nest if part.op != op]
