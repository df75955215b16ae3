"""Conditions that confine a variable, and the reductions in which each term can reach only one element."""

import math
from typing import NamedTuple

from jax_mpk.compiler.ir.expr import FALSE, TRUE, Expr, all_of, as_index, from_index
from jax_mpk.compiler.ir.graph import Reduce, axes, identity
from jax_mpk.compiler.ir.index import Var, sizes_of
from jax_mpk.compiler.ir.rewrite import chain


def window_of(term: Expr, var: Var) -> tuple[Expr | None, int]:
    """The start and the size of the range of `var` in which `term` holds, if it is such a test."""
    if term.op == "within" and var in term.vars and term.indices[0].is_linear_in(var):
        index = term.indices[0]
        if index.scale_of(var) == 1:
            return from_index(var.index - index), term.attr
        if index.scale_of(var) == -1:
            return from_index(index + var.index - (term.attr - 1)), term.attr
    if term.op == "eq":
        for side, other in (term.args, term.args[::-1]):
            if as_index(side) is var.index and var not in other.vars:
                return other, 1
    return None, 0


class Keyed(NamedTuple):
    """A reduction's term: `value` where `condition` holds and some axes equal their keys; else nothing.

    A scatter is one, and so is a histogram. One pass over the terms then serves all of those axes.
    """

    keys: dict[Var, Expr]  # none of which depends on a keyed axis
    condition: Expr
    value: Expr

    @property
    def bins(self) -> int:
        return math.prod(sizes_of(self.keys))


def keyed(node: Reduce) -> Keyed | None:
    nothing, value = identity(node.op, node.dtype), node.body
    tests: list[Expr] = []
    while value.op == "select" and value.args[2] is nothing:
        tests += chain("and", value.args[0])
        value = value.args[1]
    if nothing is FALSE and not tests:  # the select has been folded away
        tests, value = list(chain("and", value)), TRUE
    keys: dict[Var, Expr] = {}
    for var in axes(node.shape):
        if any(var in key.vars for key in keys.values()):
            continue
        for test in tests:
            key, size = window_of(test, var)
            if key and size == 1 and key.vars.isdisjoint(keys) and not key.vars.isdisjoint(node.over):
                keys[var] = key
                tests.remove(test)
                break
    return Keyed(keys, all_of(tests), value) if keys else None
