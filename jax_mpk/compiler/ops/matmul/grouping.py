"""Sorts the rows that each gather a matrix into crews, whose members all chose the same one."""

import math

from jax_mpk.compiler.ir.dtypes import I32
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import Expr, all_of, apply, cast, const, from_index, select, within
from jax_mpk.compiler.ir.graph import Pin, identity
from jax_mpk.compiler.ir.index import Index, Var
from jax_mpk.compiler.ir.rewrite import substitute
from jax_mpk.compiler.target import Tuning


def most_crews(rows: int, choices: int, size: int) -> int:
    """However the rows choose. Only one crew of each choice can have empty seats."""
    return min(rows, choices + (rows - choices) // size)


def expected_crews(rows: int, choices: int, size: int) -> int:
    """If the rows choose evenly."""
    chosen = choices * (1 - (1 - 1 / choices) ** rows)
    return min(math.ceil(max(chosen, rows / size)), most_crews(rows, choices, size))


def members_of(
    editor: Editor, choice: Index, g: Var, crew: Var, seat: Var, source: str, tuning: Tuning
) -> Expr:
    """The row in each seat of each crew, or a larger number for none. Empty seats and crews come last."""
    other = Var("other", g.size)

    def for_other(expr: Expr) -> Expr:
        return substitute(expr, {g: other.index})

    def count(*conditions: Expr) -> Expr:
        total = editor.reduce("add", [g], [other], cast(all_of(conditions), I32), I32, source)
        if g.size**2 > tuning.repeated_terms // 4:
            editor.pin(total.attr, Pin())
        return total

    key, size = editor.node([g], from_index(choice), I32, source), const(seat.size, I32)
    is_alike, is_lower = (apply(op, for_other(key), key) for op in ("eq", "lt"))
    is_earlier = within(g.index - 1 - other.index, g.size)
    own_seat = apply("rem", count(is_alike, is_earlier), size)
    # Crews lie in the order of their choices, so that two which read one matrix meet in L2.
    is_no_later = apply("or", is_lower, all_of([is_alike, within(g.index - other.index, g.size)]))
    crews_so_far = count(is_no_later, apply("eq", for_other(own_seat), const(0, I32)))
    place = editor.node([g], apply("add", apply("mul", crews_so_far, size), own_seat), I32, source)
    # Along one axis, many rows reach their seats in one pass.
    each = Var("each", crew.size * seat.size)
    sits_here = apply("eq", from_index(each.index), apply("sub", place, size))
    member = select(sits_here, from_index(g.index), identity("min", I32))
    members = editor.reduce("min", [each], [g], member, I32, source)
    editor.pin(members.attr, Pin())
    return substitute(members, {each: crew.index * seat.size + seat.index})
