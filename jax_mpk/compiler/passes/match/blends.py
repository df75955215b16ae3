"""Finds states that are updated by arithmetic with a one-hot, as in `old * (1 - hot) + new * hot`.

Each becomes a select between that arithmetic, at the one-hot's places, and the old value.
"""

from typing import NamedTuple

from jax_mpk.compiler.algebra.matching import Matching
from jax_mpk.compiler.algebra.sparsity import Key, Sparsity
from jax_mpk.compiler.algebra.states import MIN_ALIASED_ELEMENTS, moved_arguments
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import Expr, select, within
from jax_mpk.compiler.ir.graph import axes
from jax_mpk.compiler.ir.index import Var, constant
from jax_mpk.compiler.ir.rewrite import Rewriter, substitute

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1}
_MAX_DEPTH = 8  # of operations and loads between the old value and the new
_MAX_PLACES = 16


class _Blend(NamedTuple):
    old: Expr
    keys: tuple[Key, ...] = ()


def select_blended_places(matching: Matching) -> None:
    editor, order, changed = matching.editor, matching.nodes(), False
    sparsity, bases_of = Sparsity(editor, order), moved_arguments(editor)

    def is_state(value: Expr) -> bool:
        return any(matching.states.may_alias(base, r) for base in bases_of(value) for r in matching.results)

    # Readers go first, so that each sees the whole of its arithmetic.
    for node in reversed([node for node in order if node in sparsity.candidates]):
        if (body := editor.body(node)) is None or body.op == "load" or node.size < MIN_ALIASED_ELEMENTS:
            continue
        for var in (own := axes(node.shape)):
            value, keys = _peeled(editor, sparsity, body, var, _MAX_DEPTH)
            places = dict.fromkeys(
                Rewriter({counter: constant(n)}).index(place)
                for place, counter in keys
                for n in range(counter.size)
            )
            if 0 < len(places) <= min(_MAX_PLACES, var.size // 2) and is_state(value):
                for place in places:
                    new = editor.node(own, substitute(body, {var: place}), node.dtype, node.source)
                    value = select(within(var.index - place, 1), new, value)
                editor.redefine(node, value)
                changed = True
                break
    if changed:
        matching.refresh()


def _peeled(editor: Editor, sparsity: Sparsity, expr: Expr, var: Var, depth: int) -> _Blend:
    """What `expr` equals along `var`, but at its keys."""

    def peeled(part: Expr) -> _Blend:
        return _peeled(editor, sparsity, part, var, depth - 1) if depth else _Blend(part)

    if opened := editor.open(expr):
        return inner if (inner := peeled(opened)).keys else _Blend(expr)
    if expr.op in _NEUTRAL:
        for kept, other in (expr.args, expr.args[::-1])[: 1 if expr.op == "sub" else 2]:
            if (sparse := sparsity.along(other, var)) and sparse.rest.value == _NEUTRAL[expr.op]:
                old, keys = peeled(kept)
                return _Blend(old, (*keys, *sparse.keys))
    return _Blend(expr)
