"""Makes a scatter into a large array cost what its rows do, and not what the array does."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from jax_mpk.compiler.ir.dataflow import Write
from jax_mpk.compiler.ir.dtypes import I32, U32
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import (
    FALSE,
    Expr,
    all_of,
    apply,
    clamp,
    const,
    from_index,
    load,
    select,
    within,
)
from jax_mpk.compiler.ir.graph import Node, Pin, Reduce, axes, identity
from jax_mpk.compiler.ir.index import Index, Var, flatten, indices_of, sizes_of, unflatten
from jax_mpk.compiler.ir.keyed import Keyed, keyed
from jax_mpk.compiler.ir.relabel import merge
from jax_mpk.compiler.ir.rewrite import Bindings, Rewriter, loads, substitute
from jax_mpk.compiler.ir.rewrite import replace as replace_parts
from jax_mpk.compiler.ir.sorting import Sorter, key_of, last_below, position_in, word_in

_MAX_SEARCHED_ROWS = 1024  # each task holds their list
_COMPARISONS_A_VISIT = 8  # of two rows' keys, that cost what a visit to one element does


def by_rows(editor: Editor, write: Write, condition: Expr) -> tuple[Write, Rewriter] | None:
    """The write over a scatter's rows, if `condition` holds only where a row lands, and there are few.

    The rewriter moves a guard likewise. Of the rows that land on one element, it leaves only the last.
    """
    for access in loads(condition):
        node = access.attr
        if not isinstance(node, Reduce) or editor.body(node) or not (terms := keyed(node)):
            continue
        places = dict(zip(axes(node.shape), access.indices, strict=True))
        digits = {axis: _digits_of(places[axis], axis.size, write.vars) for axis in terms.keys}
        solved = [var for own in digits.values() for var in own]
        others = {axis: index for axis, index in places.items() if axis not in terms.keys}
        if (
            all(digits.values())
            and len(set(solved)) == len(solved)
            and all(index.vars.isdisjoint(solved) for index in others.values())
            and replace_parts(condition, {access: identity(node.op, node.dtype)}) is FALSE
            and _is_sparse(node, terms, write)
        ):
            return _over_rows(editor, write, access, terms, digits, others)
    return None


def _digits_of(index: Index, size: int, vars: Sequence[Var]) -> list[Var]:
    """The variables that count through a whole axis in row-major order, as after a reshape; or none."""
    digits = [atom for atom, _ in index.terms if isinstance(atom, Var) and atom in vars]
    scales = [scale for _, scale in index.terms]
    is_whole = len(digits) == len(scales) and (index.lo, index.hi) == (0, size - 1) and scales[-1] == 1
    steps = zip(pairwise(scales), digits[1:], strict=False)
    return digits if is_whole and all(high == low * var.size for (high, low), var in steps) else []


def _is_sparse(node: Reduce, terms: Keyed, write: Write) -> bool:
    """Whether it pays to compare each row with every other."""
    batch = frozenset().union(*(key.vars for key in terms.keys.values())).difference(node.over)
    comparisons = math.prod(sizes_of(batch)) * node.length**2
    return node.length < terms.bins and comparisons <= _COMPARISONS_A_VISIT * write.size


def _over_rows(
    editor: Editor, write: Write, access: Expr, terms: Keyed, digits: dict[Var, list[Var]], others: Bindings
) -> tuple[Write, Rewriter]:
    node = access.attr
    row, parts = merge(node.over, f"row{len(write.vars)}x{node.number}")
    other, free = Var("other", row.size), list(others)

    def of_other(expr: Expr) -> Expr:
        return substitute(expr, {row: other.index})

    keys = {axis: substitute(key, parts) for axis, key in terms.keys.items()}
    lands = {axis: clamp(key, 0, axis.size - 1) for axis, key in keys.items()}
    # A key out of range stays so, and equals no place.
    wide = {axis: clamp(key, -1, axis.size) for axis, key in keys.items()}
    is_alike = all_of(apply("eq", of_other(from_index(wide[a])), from_index(lands[a])) for a in keys)
    number = select(is_alike, from_index(other.index), identity("max", I32))
    last = editor.reduce("max", [*free, row], [other], number, I32, node.source)
    editor.pin(last.attr, Pin("aside"))

    condition, value = (substitute(expr, {**parts, **lands}) for expr in (terms.condition, terms.value))
    nothing = identity(node.op, node.dtype)
    if _is_last_row(node, terms):
        found = select(condition, value, nothing)
        if_last = select(apply("eq", last, from_index(row.index)), found, nothing)
    else:
        is_inside = all_of(within(index, axis.size) for axis, index in wide.items())
        joins = all_of([apply("eq", from_index(row.index), of_other(last)), of_other(is_inside)])
        body = select(apply("and", joins, of_other(condition)), of_other(value), nothing)
        found = if_last = editor.reduce(node.op, [row, *free], [other], body, node.dtype, node.source)

    place = Rewriter(others)
    bindings: dict[Var, Index] = {}
    for axis, own in digits.items():
        bindings |= zip(own, unflatten(place.index(lands[axis]), sizes_of(own)), strict=True)
    moved = load(node, [Rewriter(bindings).index(index) for index in access.indices])

    def move(total: Expr) -> Rewriter:
        return Rewriter(bindings, lambda each: place(total) if each is moved else each)

    vars = (row, *(var for var in write.vars if var not in bindings))
    return replace(write.rewritten(move(found)), vars=vars), move(if_last)


def search_patched_rows(editor: Editor, operation: Node) -> None:
    """Has an operation find a cache's new rows in a sorted list of them, not in a table of all slots."""
    for node in operation.operands:
        if isinstance(node, Reduce) and not editor.body(node) and (terms := keyed(node)):
            is_short = node.length <= _MAX_SEARCHED_ROWS and terms.bins < 2**31 - 1
            if is_short and _is_last_row(node, terms):
                editor.redefine(node, _searched(editor, node, terms))


def _searched(editor: Editor, node: Reduce, terms: Keyed) -> Expr:
    slots = sizes_of(terms.keys)
    keys, nothing = terms.keys.items(), identity(node.op, node.dtype)
    is_inside = all_of(within(clamp(key, -1, axis.size), axis.size) for axis, key in keys)
    lands = flatten([clamp(key, 0, axis.size - 1) for axis, key in keys], slots)
    word = select(is_inside, from_index(lands, U32), const(math.prod(slots), U32))
    row, parts = merge(node.over, "row")
    sorter = Sorter(editor, [axis for axis in axes(node.shape) if axis not in terms.keys], node.source)
    rows = sorter.smallest(
        lambda at: substitute(key_of(substitute(word, parts), row.index), {row: at}), row.size, row.size
    )
    slot = flatten(indices_of(terms.keys), slots)
    last = rows(last_below(lambda at: word_in(rows(at)), row.size, from_index(slot + 1, U32)))
    is_new = apply("and", terms.condition, apply("eq", word_in(last), from_index(slot, U32)))
    return select(is_new, position_in(last), nothing)


def _is_last_row(node: Reduce, terms: Keyed) -> bool:
    """Whether each element is the number of the last row that lands on it, as in a scatter that assigns."""
    number = from_index(flatten(indices_of(node.over), sizes_of(node.over)))
    is_unconditional = terms.condition.vars.isdisjoint([*node.over, *terms.keys])
    return node.op == "max" and terms.value is number and is_unconditional
