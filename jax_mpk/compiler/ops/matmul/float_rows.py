"""Puts many float32 rows on tensor cores. Three bfloat16 terms hold a float32 exactly, and each is a row."""

from dataclasses import replace

from jax_mpk.compiler.algebra.contraction import Contraction, product_of
from jax_mpk.compiler.ir.dtypes import BF16, F32
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import Expr, apply, const, round_to, select, within
from jax_mpk.compiler.ir.index import Var
from jax_mpk.compiler.ir.rewrite import substitute

TERMS = 3
_INFINITY, _ZERO = const(float("inf"), F32), const(0, F32)


def in_terms(editor: Editor, found: Contraction, source: str) -> Contraction:
    """The contraction with all rows' first terms, then their second, and their third."""
    g, m, k = found.g, found.m, found.k
    row = Var("m", TERMS * m.size)
    left, scale = (
        substitute(each, {m: row.index % m.size}) for each in (product_of(found.others), found.scale)
    )
    terms: list[Expr] = []
    for _ in range(TERMS):
        terms.append(round_to(left, BF16))
        left = select(apply("lt", apply("abs", terms[-1]), _INFINITY), apply("sub", left, terms[-1]), _ZERO)
    x = terms.pop()
    for number in reversed(range(TERMS - 1)):
        x = select(within(row.index, (number + 1) * m.size), terms[number], x)
    return replace(found, m=row, others=(editor.node([g, row, k], x, BF16, source),), scale=scale)
