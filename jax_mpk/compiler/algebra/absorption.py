"""Moves a projection from the many rows of a cache to the few that meet them.

    sum over d of q[d] * (sum over c of cache[s, c] * w[c, d])
        = sum over c of (sum over d of q[d] * w[c, d]) * cache[s, c]

The same step carries a weighted sum of projected values into the cache's own space. So an expanded latent
cache, or an encoder's output that is projected in every step, is only ever read.

Conditions: the work falls to a quarter; every reader of the projected rows is such a sum, but for biases
and constant scales; and a rounding of those rows that the program spells out cannot show in a result.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from jax_mpk.compiler.algebra.conditions import Precision, is_tame
from jax_mpk.compiler.algebra.matching import Matching
from jax_mpk.compiler.ir.dtypes import BF16, F32
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import Expr, apply
from jax_mpk.compiler.ir.graph import Node, Reduce, axes
from jax_mpk.compiler.ir.index import Index, Var, indices_of, sizes_of, variables
from jax_mpk.compiler.ir.relabel import digits
from jax_mpk.compiler.ir.rewrite import substitute, walk

_LEAST_GAIN = 4
_MIN_ROWS = 32
_MAX_STEPS = 16  # nodes and operations between the projection and the sum


class _Projected(NamedTuple):
    """`sum(few * many)`. `many` is a load of a sum of products, after steps that add a bias or scale it."""

    few: Expr
    inner: Expr
    steps: tuple[tuple[str, Expr], ...]  # from the last to the first
    is_narrow: bool


class _Absorbed(NamedTuple):
    """The same sum in digits of its variables, where `inner` is the sum of `near * far` over `shared`."""

    projected: _Projected
    outer: list[Var]
    over: list[Var]
    shared: tuple[Var, ...]
    near: Expr  # varies with `over`, as `far` does not
    far: Expr
    places: dict[Var, Index]  # each digit, from the old variables


def absorb_projections(matching: Matching) -> None:
    editor, precision = matching.editor, matching.factorizer.precision
    readers: defaultdict[Node, dict[Reduce, _Absorbed]] = defaultdict(dict)
    for node in matching.reductions():
        if _is_sum_of_products(node):
            for few, many in (node.body.args, node.body.args[::-1]):
                projected = _projected(editor, precision, node, few, many)
                if found := projected and _cheaper_order(node, projected):
                    readers[found.projected.inner.attr].setdefault(node, found)
                    break
    changed = False
    for inner, own in readers.items():
        if editor.body(inner) is None and _is_read_only_by(editor, precision, inner, own):
            changed = True
            for node, found in own.items():
                editor.redefine(node, _reordered(editor, node, found))
    if changed:
        matching.refresh()


def _is_sum_of_products(node: Node) -> bool:
    return isinstance(node, Reduce) and node.op == "add" and node.body.op == "mul" and node.body.dtype == F32


def _projected(
    editor: Editor, precision: Precision, node: Reduce, few: Expr, many: Expr
) -> _Projected | None:
    if len(many.vars) < 2:
        return None
    steps, is_narrow = list[tuple[str, Expr]](), False
    for _ in range(_MAX_STEPS):
        if many.op == "load":
            is_narrow |= many.attr.dtype == BF16
            if not (opened := editor.open(many)):
                found = _Projected(few, many, tuple(steps), is_narrow and precision.hides(node, BF16))
                return found if _is_sum_of_products(many.attr) else None
            many = opened
        elif many.op == "round" and many.attr == BF16 and precision.hides(node, BF16):
            many, is_narrow = many.args[0], True
        elif many.op in ("add", "mul") or (many.op == "div" and not many.args[1].vars):
            op, (many, operand) = many.op, sorted(many.args, key=lambda arg: -_points(arg.vars))
            is_bias = op == "add" and _points(operand.vars) * _MIN_ROWS <= _points(many.vars)
            if not is_bias and (op == "add" or operand.op != "const" or not is_tame(editor, operand)):
                return None
            steps.append((op, operand))
        else:
            return None
    return None


def _cheaper_order(node: Reduce, projected: _Projected) -> _Absorbed | None:
    inner = projected.inner.attr
    if projected.inner.is_tangled or any(index.reads for index in projected.inner.indices):
        return None
    cut = digits([i for part in walk(projected.inner) for i in part.indices], [*axes(node.shape), *node.over])
    few, access = (substitute(expr, cut.join) for expr in (projected.few, projected.inner))
    steps = tuple((op, substitute(operand, cut.join)) for op, operand in projected.steps)
    over = [var for var in cut.vars if cut.part[var].vars <= set(node.over)]
    outer, shared = [var for var in cut.vars if var not in over], variables("c", sizes_of(inner.over))
    bindings = dict(
        zip((*axes(inner.shape), *inner.over), (*access.indices, *indices_of(shared)), strict=True)
    )
    a, b = (substitute(arg, bindings) for arg in inner.body.args)
    for near, far in ((a, b), (b, a)):
        rows = max(
            _points(side.vars - other.vars - few.vars.difference(over)) for side, other in ((a, b), (b, a))
        )
        work = _points(few.vars | near.vars | set(over)) + node.size * inner.length
        is_cheaper = _LEAST_GAIN * work <= _points(access.vars) * inner.length
        if far.vars.isdisjoint(over) and rows >= _MIN_ROWS and is_cheaper:
            joined = projected._replace(few=few, steps=steps)
            return _Absorbed(joined, outer, over, shared, near, far, cut.part)
    return None


def _is_read_only_by(editor: Editor, precision: Precision, inner: Node, readers: Iterable[Node]) -> bool:
    pending, seen = [inner], {inner, *readers}
    while pending:
        if (node := pending.pop()) in precision.roots or (node is not inner and editor.body(node) is None):
            return False
        pending += [reader for reader in precision.consumers[node] if reader not in seen]
        seen.update(precision.consumers[node])
    return True


def _reordered(editor: Editor, node: Reduce, found: _Absorbed) -> Expr:
    (few, inner, steps, is_narrow), outer, over, shared, near, far, places = found
    dtype = BF16 if is_narrow else F32
    carried = editor.reduce("add", [*outer, *shared], over, apply("mul", few, near), dtype, inner.attr.source)
    total = editor.reduce("add", outer, shared, apply("mul", carried, far), F32, node.source)
    for op, operand in reversed(steps):
        if op == "add" and operand.vars.isdisjoint(over):
            operand = apply("mul", editor.reduce("add", outer, over, few, F32, node.source), operand)
        elif op == "add":
            operand = editor.reduce("add", outer, over, apply("mul", few, operand), F32, node.source)
        total = apply(op, total, operand)
    return substitute(total, {var: places[var] for var in outer})


def _points(vars: Iterable[Var]) -> int:
    return math.prod(sizes_of(vars))
