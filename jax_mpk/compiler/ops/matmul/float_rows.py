"""Puts float32 rows on tensor cores. Three bfloat16 terms hold a float32 exactly, and each is a row."""

from dataclasses import replace

from jax_mpk.compiler.algebra.choices import choice_of
from jax_mpk.compiler.algebra.contraction import Contraction, product_of
from jax_mpk.compiler.formats.weights import Format
from jax_mpk.compiler.ir.bits import from_bits, to_bits
from jax_mpk.compiler.ir.dtypes import BF16, F32, U32
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import Expr, apply, const, select, within
from jax_mpk.compiler.ir.index import Var
from jax_mpk.compiler.ir.rewrite import substitute
from jax_mpk.compiler.ops.matmul.grouped import crews_for
from jax_mpk.compiler.target import Target

TERMS = 3
_LEAST_HOPS = 5  # that the weights take to stream, since adding up the terms' results may cost two
_LEAST_TERMS = 1 << 20
_HEAD, _ZERO = const(0xFFFF0000, U32), const(0, F32)


def is_bound_by_arithmetic(editor: Editor, found: Contraction, format: Format, target: Target) -> bool:
    """Whether even a few rows gain by terms: floats keep up only with very few, on plain weights."""
    g, stream = found.g, found.stream
    matrix_bytes = int(found.n.size * found.k.size * format.weight_bytes)
    is_long = g.size * matrix_bytes / target.bandwidth * 1e9 >= _LEAST_HOPS * target.tuning.hop
    is_slow = stream.is_quantised or 2 * found.m.size > target.tuning.float_rows
    if format.uses_mma or format.scaling != "after" or not is_slow or not is_long:
        return False
    matrix = choice_of(editor, stream.exprs, g) if found.m.size == 1 else None
    # A crew's members are single rows, and it saves more.
    return not (matrix and crews_for(g.size, matrix.hi + 1, matrix_bytes, False, target))


def has_float_weights(found: Contraction, format: Format, target: Target) -> bool:
    """Whether they are float32, and meet so many rows that the task should cut them into terms too."""
    is_plain = found.stream.dtype == F32 and found.stream.code.kind == "Verbatim" and not format.scale_span
    terms = found.g.size * found.m.size * found.n.size * found.k.size
    return is_plain and found.m.size > target.tuning.float_rows and terms >= _LEAST_TERMS


def in_terms(editor: Editor, found: Contraction, source: str) -> Contraction:
    """The contraction with all rows' first terms, then their second, and their third."""
    g, m, k = found.g, found.m, found.k
    row = Var("m", TERMS * m.size)
    left, scale = (
        substitute(each, {m: row.index % m.size}) for each in (product_of(found.others), found.scale)
    )
    terms: list[Expr] = []
    for _ in range(TERMS):
        # Rounding could overflow, and an infinity must leave no NaN.
        terms.append(head := from_bits(apply("and", to_bits(left, F32), _HEAD), F32))
        left = select(apply("eq", head, left), _ZERO, apply("sub", left, head))
    x = terms.pop()
    for number in reversed(range(TERMS - 1)):
        x = select(within(row.index, (number + 1) * m.size), terms[number], x)
    return replace(found, m=row, others=(editor.node([g, row, k], x, BF16, source),), scale=scale)
