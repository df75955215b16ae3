"""Proves that a value is one constant along an axis, but at a few places that data picks.

A one-hot is such a value. So is a sum of a few, a scatter into zeros, and all that is multiplied by one.
"""

import math
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from jax_mpk.compiler.formats.evaluation import evaluate
from jax_mpk.compiler.ir.dtypes import BOOL, is_float
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import FALSE, TRUE, Expr, clamp, const, from_index, rebuild
from jax_mpk.compiler.ir.graph import Node, Reduce, axes
from jax_mpk.compiler.ir.index import Index, Var
from jax_mpk.compiler.ir.relabel import merge
from jax_mpk.compiler.ir.rewrite import Rewriter, walk
from jax_mpk.compiler.ir.traversal import post_order

_MAX_KEYS = 64
# The values of functions that the host cannot evaluate, where every back end is exact.
_EXACT = {("exp", -math.inf): 0, ("exp", math.inf): math.inf, ("logistic", -math.inf): 0, ("tanh", 0): 0}


class Key(NamedTuple):
    """One place on the axis for each value of `counter`."""

    place: Index
    counter: Var = Var("counter", 1)


class Sparse(NamedTuple):
    """Away from its keys the value is `rest`. They may repeat, and it may be `rest` there too."""

    rest: Expr
    keys: tuple[Key, ...] = ()

    @property
    def places(self) -> int:
        return sum(key.counter.size for key in self.keys)


class Sparsity:
    """Zero times anything counts as zero, and minus infinity plus anything as minus infinity."""

    def __init__(self, editor: Editor, order: Iterable[Node]) -> None:
        self._nodes: dict[tuple[Node, int], Sparse] = {}
        self._sparse: set[Node] = set()
        self.candidates: set[Node] = set()  # those whose bodies may be sparse along some variable
        for node in order:
            body = editor.body(node) or (node.body if isinstance(node, Reduce) else None)
            if body is None or (self._sparse.isdisjoint(editor.operands(node)) and not _compares(body)):
                continue
            self.candidates.add(node)
            for axis, var in enumerate(axes(node.shape)):
                found = self.along(body, var)
                if found and isinstance(node, Reduce) and editor.body(node) is None:
                    found = _reduced(found, node)
                if found and found.places < min(var.size, _MAX_KEYS):
                    self._nodes[node, axis] = found
                    self._sparse.add(node)

    def along(self, expr: Expr, var: Var) -> Sparse | None:
        known: dict[Expr, Sparse | None] = {}
        for part in post_order([expr], attrgetter("args")):
            if part.op == "const":
                known[part] = Sparse(part)
            elif var not in part.vars:
                known[part] = None
            elif part.op == "load":
                known[part] = self._loaded(part, var)
            else:
                known[part] = _one_hot(part, var) or _computed(part, var, [known[arg] for arg in part.args])
        return known[expr]

    def _loaded(self, access: Expr, var: Var) -> Sparse | None:
        axis, *others = (axis for axis, index in enumerate(access.indices) if var in index.vars)
        found, index = self._nodes.get((access.attr, axis)), access.indices[axis]
        if found is None or others or _root(index, var) is None:
            return None
        move = Rewriter(dict(zip(axes(access.attr.shape), access.indices, strict=True)))
        roots = ((_root(index - move.index(place), var), counter) for place, counter in found.keys)
        return Sparse(found.rest, tuple(Key(root, counter) for root, counter in roots if root))


def _compares(body: Expr) -> bool:
    return any(part.op in ("eq", "ne", "within") and part.reads for part in walk(body))


def _one_hot(test: Expr, var: Var) -> Sparse | None:
    differences = [test.indices[0]] if test.op == "within" and test.attr == 1 else []
    for side, other in (test.args, test.args[::-1]) if test.op in ("eq", "ne") else ():
        if side.op == "index":
            differences.append((own := side.indices[0]) - clamp(other, own.lo, own.hi))
    key = next(filter(None, (_root(difference, var) for difference in differences)), None)
    return Sparse(TRUE if test.op == "ne" else FALSE, (Key(key),)) if key and key.reads else None


def _root(index: Index, var: Var) -> Index | None:
    """The only value of `var` at which `index` can be zero."""
    if not index.is_linear_in(var) or abs(scale := index.scale_of(var)) != 1:
        return None
    return clamp(from_index(var.index - index * scale), 0, var.hi)


def _computed(expr: Expr, var: Var, args: Sequence[Sparse | None]) -> Sparse | None:
    options = [arg for at, arg in enumerate(args) if arg and _absorbs(expr, var, at, arg.rest.value)]
    if expr.op == "select":
        condition, yes, no = args
        if condition and (taken := yes if condition.rest.value else no):
            options.append(_joined(taken.rest, [taken, condition]))
        if yes and no and yes.rest is no.rest:
            options.append(_joined(yes.rest, [yes, no]))
    elif args and len(known := [arg for arg in args if arg]) == len(args):
        rest = _folded(expr, [arg.rest for arg in known])
        options += [_joined(rest, known)] if rest else []
    return min(options, key=attrgetter("places"), default=None)


def _absorbs(expr: Expr, var: Var, position: int, value: float) -> bool:
    """Whether an operand with this value is the result too."""
    if position and expr.op in ("div", "sub"):
        return False
    if expr.op == "div":
        return value == 0 and is_float(expr.dtype) and var not in expr.args[1].vars
    if expr.op == "or":
        return expr.dtype == BOOL and bool(value)
    return value == {"mul": 0, "and": 0, "add": -math.inf, "sub": -math.inf}.get(expr.op)


def _folded(expr: Expr, args: Sequence[Expr]) -> Expr | None:
    if (exact := _EXACT.get((expr.op, args[0].value))) is not None:
        return const(exact, expr.dtype)
    try:
        with np.errstate(all="ignore"):
            return const(evaluate(rebuild(expr, args, ()), np.zeros(1))[0], expr.dtype)
    except KeyError:
        return None


def _joined(rest: Expr, parts: Iterable[Sparse]) -> Sparse:
    return Sparse(rest, tuple(dict.fromkeys(key for part in parts for key in part.keys)))


def _reduced(term: Sparse, node: Reduce) -> Sparse | None:
    if node.op not in ("max", "min", "and", "or") and term.rest.value != 0:
        return None
    keys = []
    for place, counter in term.keys:
        counter, parts = merge([var for var in (*node.over, counter) if var in place.vars], counter.name)
        keys.append(Key(Rewriter(parts).index(place), counter))
    return Sparse(term.rest, tuple(keys))
