"""Joins the shifts of scores that lose their maximum twice, as in `softmax(x - x.max())`.

The second maximum is that of `x - top`, so it is `top - top`: zero, or NaN where the top is not finite.
"""

from jax_mpk.compiler.algebra.matching import Matching
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import Expr, apply
from jax_mpk.compiler.ir.graph import Reduce, body_at
from jax_mpk.compiler.ir.index import Var
from jax_mpk.compiler.ops.attention.logits import exponentials_of
from jax_mpk.compiler.ops.attention.softmax import MINUS_INFINITY


def join_shifts(matching: Matching) -> None:
    editor, changed = matching.editor, False
    for node in matching.nodes():
        body = editor.body(node)
        if not (body and body.op == "sub" and (second := _maximum(editor, body.args[1]))):
            continue
        own, term = (_difference(editor, each) for each in (body.args[0], second[0]))
        if own and term and term[1].vars.isdisjoint(second[1]) and exponentials_of(matching, node):
            score, top = term
            if _maximum(editor, top) == (_plain(editor, score), second[1]):
                editor.redefine(node, apply("sub", own[0], apply("add", own[1], apply("sub", top, top))))
                changed = True
    if changed:
        matching.refresh()


def _plain(editor: Editor, value: Expr) -> Expr:
    """Without the copies of it, and any maximum with minus infinity."""
    while opened := editor.open(value):
        if opened.op == "max" and MINUS_INFINITY in opened.args:
            opened = opened.args[opened.args[0] is MINUS_INFINITY]
        if opened.op != "load":
            break
        value = opened
    return value


def _maximum(editor: Editor, value: Expr) -> tuple[Expr, tuple[Var, ...]] | None:
    """What it is the maximum of, and over which variables."""
    node = (value := _plain(editor, value)).attr
    if value.op != "load" or not isinstance(node, Reduce) or node.op != "max" or editor.body(node):
        return None
    return _plain(editor, body_at(value, node.body)), node.over


def _difference(editor: Editor, value: Expr) -> tuple[Expr, ...] | None:
    opened = editor.open(_plain(editor, value))
    return opened.args if opened and opened.op == "sub" else None
