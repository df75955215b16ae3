"""Cuts a result wherever a concatenation, or an update at a constant place, joins it."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import Expr, rebuild
from jax_mpk.compiler.ir.graph import Input, Result, axes
from jax_mpk.compiler.ir.index import Div, Index, Var, flatten, indices_of, sizes_of
from jax_mpk.compiler.ir.rewrite import Rewriter, chain

_MAX_PARTS = 1024
_MAX_OPENED = 8192  # maps, for one result


class Part(NamedTuple):
    """A box of a result, such as one layer of a stack: `result[indices] = value` for all `vars`."""

    vars: tuple[Var, ...]
    indices: tuple[Index, ...]
    value: Expr
    origin: Expr  # the same, past the maps that only move it

    @property
    def size(self) -> int:
        return math.prod(sizes_of(self.vars))

    def is_element_of(self, base: Input, access: Expr) -> bool:
        """Whether a load is of the element in the same place."""
        if access.attr is not base:
            return False
        return flatten(access.indices, base.shape) is flatten(self.indices, base.shape)


def parts_of(editor: Editor, result: Result) -> Sequence[Part]:
    """It stays whole if they would be too many."""
    vars = axes(result.shape)
    whole = Part(vars, indices_of(vars), result.value, result.value)
    parts, pending = list[Part](), [whole]
    for _ in range(_MAX_OPENED):
        if not pending or len(parts) + len(pending) > _MAX_PARTS:
            break
        part = pending.pop()
        if opened := _opened(editor, part.origin):
            is_moved = opened.op == "load" and opened.attr.dtype == result.dtype
            pending.append(part._replace(value=opened if is_moved else part.value, origin=opened))
        elif pieces := _cut(part):
            pending += reversed(pieces)
        else:
            parts.append(part)
    return [whole] if pending else parts


def _passed_on(value: Expr) -> Expr | None:
    """What a conversion converts, or what a gather takes wherever it does not fill."""
    if value.op in ("round", "cast"):
        return value.args[0]
    is_filled = value.op == "select" and value.args[0].reads and value.args[2].op == "const"
    return value.args[1] if is_filled else None


def _opened(editor: Editor, value: Expr) -> Expr | None:
    if (passed := _passed_on(value)) is None:
        return editor.open(value)
    inner = _opened(editor, passed)
    return inner and rebuild(value, [inner if arg is passed else arg for arg in value.args], [])


def _cut(part: Part) -> Sequence[Part]:
    choice = part.origin
    while passed := _passed_on(choice):
        choice = passed
    tests = chain("and", choice.args[0]) if choice.op == "select" else ()
    for test in (test for test in tests if test.op == "within" and len(test.indices[0].terms) == 1):
        ((atom, scale),), first, unit, shift = test.indices[0].terms, -test.indices[0].offset, 1, 0
        if isinstance(atom, Div) and len(atom.base.terms) == 1 and atom.base.terms[0][1] == 1:  # a reshape
            unit, shift, atom = atom.by, atom.base.offset, atom.base.terms[0][0]
        if scale == 1 and isinstance(atom, Var):
            joins = (at * unit - shift for at in (first, first + test.attr))
            ends = sorted({0, atom.size, *(at for at in joins if 0 < at < atom.size)})
            if len(ends) > 2:
                return [_between(part, atom, start, end) for start, end in pairwise(ends)]
    return ()


def _between(part: Part, var: Var, start: int, end: int) -> Part:
    own = Var(var.name, end - start)
    move = Rewriter({var: own.index + start})
    value = move(part.origin)
    return Part(
        tuple(own if old is var else old for old in part.vars),
        tuple(map(move.index, part.indices)),
        value,
        value,
    )
