"""Finds the number, read from data, by which rows pick a matrix or a request's pages."""

import math
from collections.abc import Iterable

from jax_mpk.compiler.ir.dtypes import BOOL, I32
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import Expr, cast, clamp
from jax_mpk.compiler.ir.index import Clamp, Division, Index, Var, flatten, linear

_MAX_CHOICES = 1 << 20


def choice_of(editor: Editor, exprs: Iterable[Expr], g: Var) -> Index | None:
    """A number from 0 on that is read from data, and through which alone `exprs` vary with `g`."""
    digits: dict[Index, None] = {}
    pending, seen = list[Expr | Index](exprs), set[Expr | Index]()
    while pending:
        if g not in (part := pending.pop()).vars or part in seen:
            continue
        seen.add(part)
        if isinstance(part, Index):
            for atom in (atom for atom, _ in part.terms if g in atom.vars):
                if isinstance(atom, Division):
                    pending.append(atom.base)
                elif not isinstance(atom, Clamp):
                    return None
                elif atom.vars == {g} and atom.reads:
                    digits[linear([(atom, 1)], -atom.lo)] = None
                else:
                    pending.append(atom.value)
        elif part.vars == {g} and part.reads and part.dtype == BOOL:
            digits[clamp(cast(part, I32), 0, 1)] = None
        else:
            opened = editor.open(part)
            pending += [opened] if opened else [*part.args, *part.indices]
    sizes = [digit.hi + 1 for digit in digits]
    return flatten(list(digits), sizes) if digits and math.prod(sizes) <= _MAX_CHOICES else None
