"""Finds a state that one task can own a slice at a time: read it, sum over it, and write it in place.

The state is a box of an argument, such as one layer of a stack, or some rows of an array that holds others.
The conditions, without which it is left to light work:

- Each new element is made from the old one in its place, from sums over its own slice, and from values that
  do not depend on the state.
- Nothing else reads the state, old or new, but such sums. All of them run over the same axes.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial, reduce
from itertools import pairwise, product

from jax_mpk.compiler.algebra.matching import Matching
from jax_mpk.compiler.algebra.parts import Part, parts_of
from jax_mpk.compiler.algebra.states import Course, is_pointwise
from jax_mpk.compiler.ir.dataflow import ResultBuffer
from jax_mpk.compiler.ir.dtypes import F32
from jax_mpk.compiler.ir.expr import Expr, apply, load, round_to
from jax_mpk.compiler.ir.graph import Input, Node, Reduce, Result, axes, body_at, nodes_read
from jax_mpk.compiler.ir.index import (
    ZERO,
    Index,
    Var,
    constant,
    flatten,
    indices_of,
    sizes_of,
    unflatten,
    variables,
)
from jax_mpk.compiler.ir.relabel import digits, invert, merge
from jax_mpk.compiler.ir.rewrite import Rewriter, loads, substitute
from jax_mpk.compiler.ir.traversal import Memo, post_order
from jax_mpk.compiler.ir.updates import are_apart, box_of
from jax_mpk.compiler.ops.recurrence.node import Recurrence
from jax_mpk.compiler.ops.recurrence.task import earlier_sum, old_element

_MAX_OPENED = 96  # loads, for one expression
_MAX_SUMS = 8

Sums = dict[Reduce, Expr]  # each with its load of the state


class _Declined(Exception):
    pass


def match(matching: Matching) -> None:
    for position, result in enumerate(matching.results):
        for base, course in matching.states.replaced_by(result).items():
            is_free = all(base is not taken.alias for taken in matching.updated.values())
            if course in (Course.DECAYED, Course.SUMMED) and is_free:
                buffer = ResultBuffer(position, result.shape, result.dtype, base)
                parts = parts_of(matching.editor, result)
                found = dict(_StateMatcher(matching, result, buffer, parts).recurrences())
                if not found:
                    continue
                left = [part for part in parts if part not in found]
                matching.update_in_place(buffer, [recurrence for recurrence, _ in found.values()], left)
                for recurrence, places in found.values():
                    for column, (node, at) in enumerate(places.items()):
                        matching.editor.redefine(node, load(recurrence, (at, ZERO, constant(column))))
                break


class _StateMatcher:
    def __init__(
        self, matching: Matching, result: Result, buffer: ResultBuffer, parts: Sequence[Part]
    ) -> None:
        assert buffer.alias is not None
        self._editor, self._target = matching.editor, matching.target
        self._result, self._buffer, self._parts = result, buffer, parts
        self._base: Input = buffer.alias
        self._consumers = matching.factorizer.precision.consumers
        self._other_values = [other.value for other in matching.results if other is not result]
        self._other_roots = set(nodes_read(*self._other_values))
        # The argument, and all that is made from it element by element.
        self._spread = set(post_order(list[Node]([self._base]), self._pointwise_readers))
        self._boxes = {part: box_of(part.indices) for part in parts if self._is_updated(part)}
        self._may_hold = Memo[Node, frozenset[Part]](
            lambda node: self._parts_read(self._editor.body(node) or node.bodies[0])
        )

    def recurrences(self) -> Iterator[tuple[Part, tuple[Recurrence, dict[Reduce, Index]]]]:
        """Each part that is one, with the slice that each element of its sums belongs to."""
        sums: dict[Part, Sums] = {part: {} for part in self._boxes}
        readers = {reader for node in self._spread for reader in self._consumers[node]} - self._spread
        for node in sorted(readers, key=lambda reader: reader.number):
            read = self._parts_read(*node.bodies)
            if isinstance(node, Reduce) and len(read) == 1 and (access := self._summed(node, *read)):
                sums.get(next(iter(read)), {})[node] = access
            else:
                for part in read:
                    sums.pop(part, None)
        others = [self._parts_read(part.value) - {part} for part in self._parts]
        for part in self._parts_read(*self._other_values).union(*others):
            sums.pop(part, None)
        for part in sums:
            with suppress(_Declined):
                yield part, self._recurrence(part, sums[part])

    def _pointwise_readers(self, node: Node) -> list[Node]:
        return [reader for reader in self._consumers.get(node, ()) if is_pointwise(self._editor, reader)]

    def _is_updated(self, part: Part) -> bool:
        with suppress(_Declined):
            opened = self._opened(part.value, self._spread.__contains__)
            is_own = any(part.is_element_of(self._base, access) for access in loads(opened))
            return is_own and opened.attr is not self._base
        return False

    def _near(self, access: Expr) -> Collection[Part]:
        """The updated parts that a load may be made from, element by element."""
        if access.attr is not self._base:
            return self._may_hold(access.attr) if access.attr in self._spread else ()
        own = box_of(access.indices)
        return [part for part, box in self._boxes.items() if not are_apart(box, own)]

    def _parts_read(self, *exprs: Expr) -> frozenset[Part]:
        """Or read on the way, should a stage store some node whole."""
        return frozenset().union(*map(self._near, loads(*exprs)))

    def _holds(self, part: Part, node: Node) -> bool:
        return node in self._spread and (node is self._base or part in self._may_hold(node))

    def _summed(self, node: Reduce, part: Part) -> Expr | None:
        """The one load of a part in a reduction's terms."""
        with suppress(_Declined):
            opened = self._opened(node.body, partial(self._holds, part))
            own = [access for access in loads(opened) if self._near(access)]
            if len(own) == 1 and node.op in ("add", "max", "min") and node.body.dtype == F32:
                return own[0]
        return None

    def _recurrence(self, part: Part, own_sums: Sums) -> tuple[Recurrence, dict[Reduce, Index]]:
        if not 0 < len(own_sums) <= _MAX_SUMS:
            raise _Declined

        def position(access: Expr) -> Index:
            within = [index - at.lo for index, at in zip(access.indices, part.indices, strict=True)]
            return flatten(within, sizes_of(part.vars))

        first, access = next(iter(own_sums.items()))
        vars, is_summed = _finer_axes(sizes_of(part.vars), position(access), first.over)
        sides = [[v for v, summed in zip(vars, is_summed, strict=True) if summed == s] for s in (0, 1)]
        (g, owned), (k, summed) = merge(sides[0], "g"), merge(sides[1], "k")
        flat = Rewriter(owned | summed).index(flatten(indices_of(vars), sizes_of(vars)))
        bindings = dict(zip(part.vars, unflatten(flat, sizes_of(part.vars)), strict=True))
        old = substitute(load(self._base, part.indices), bindings)

        def located(access: Expr) -> list[Index]:
            within = dict(zip(vars, unflatten(position(access), sizes_of(vars)), strict=True))
            return [flatten([within[var] for var in side], sizes_of(side)) for side in sides]

        places = {node: located(own)[0] for node, own in own_sums.items()}
        inner = self._inner_nodes(part, own_sums)

        def local(access: Expr) -> Expr:
            """What a task has in place of a load."""
            if access.attr is self._base and not are_apart(box_of(access.indices), self._boxes[part]):
                if position(access) is not position(old) or box_of(access.indices) != box_of(old.indices):
                    raise _Declined
                return old_element(self._base.dtype, g, k)
            if access.attr in places:
                at = Rewriter(dict(zip(axes(access.attr.shape), access.indices, strict=True)))
                if flatten([at.index(places[access.attr])], [g.size]) is not g.index:
                    raise _Declined
                return round_to(earlier_sum(list(places).index(access.attr), g), access.attr.dtype)
            return access

        def closed(expr: Expr) -> Expr:
            return Rewriter({}, local)(self._opened(expr, inner))

        sums = []
        for node, own in own_sums.items():
            inverse = invert(located(own), [*axes(node.shape), *node.over], ("g", "k", "rest"))
            if inverse is None or inverse.counters != (g, k) or inverse.rest.size > 1:
                raise _Declined
            if not places[node].vars.isdisjoint(node.over) or node.length != k.size:
                raise _Declined
            sums.append((node.op, closed(substitute(node.body, inverse.bindings))))
        new = closed(substitute(part.value, bindings))
        head = self._editor.next_number(), (g.size, 1, len(sums)), F32, first.source, g, Var("m", 1)
        found = Recurrence(*head, k, old, tuple(sums), new, self._buffer, sizes_of(sides[0]), is_summed[-1])
        if not found.slice_counts(self._target):
            raise _Declined
        return found, places

    def _inner_nodes(self, part: Part, sums: Sums) -> Callable[[Node], bool]:
        """Tells those on a way from the state or its sums to a sum or a new element."""
        earliest, holds_it = min(node.number for node in sums), partial(self._holds, part)

        def later_operands(node: Node) -> list[Node]:
            return [operand for operand in node.operands if operand.number >= earliest]

        bodies = (self._opened(expr, holds_it) for expr in (part.value, *(node.body for node in sums)))
        summed: set[Node] = set(sums)
        for node in post_order(nodes_read(*bodies), later_operands):
            if node not in summed and not summed.isdisjoint(node.operands):
                if not is_pointwise(self._editor, node):
                    raise _Declined
                summed.add(node)
        # With no reader but itself, as for a softmax of an argument, it is no state.
        readers = (reader for node in summed for reader in self._consumers[node])
        if summed.isdisjoint(self._other_roots) and all(n in summed or holds_it(n) for n in readers):
            raise _Declined
        return lambda node: node not in sums and (node in summed or holds_it(node))

    def _opened(self, expr: Expr, is_inner: Callable[[Node], bool]) -> Expr:
        def opened(access: Expr) -> Expr:
            if access.attr is self._base or not is_inner(access.attr):
                return access
            if memo.begun > _MAX_OPENED or access.is_tangled:
                raise _Declined
            return self._editor.open(access, memo) or _spelled_out(access, memo)

        memo = Memo(opened)
        return Rewriter({}, memo)(expr)


def _finer_axes(
    shape: Sequence[int], position: Index, over: Sequence[Var]
) -> tuple[Sequence[Var], list[bool]]:
    """A part's axes, cut wherever a reshape has hidden a summed one in them, and which are summed."""
    cut = digits([position], sorted(position.vars, key=lambda var: var.name))
    terms = Rewriter(cut.join).index(position).terms
    scales = {atom: scale for atom, scale in terms if isinstance(atom, Var) and scale > 0}
    if len(scales) < len(terms):
        raise _Declined
    summed = [(scale, scale * var.size) for var, scale in scales.items() if cut.part[var].vars <= set(over)]
    strides = {math.prod(shape[axis:]) for axis in range(len(shape) + 1)}.union(*summed)
    steps = list(pairwise(sorted(strides, reverse=True)))
    if not summed or max(strides) > math.prod(shape) or any(outer % inner for outer, inner in steps):
        raise _Declined
    vars = variables("a", [outer // inner for outer, inner in steps])
    return vars, [any(low <= inner < high for low, high in summed) for _, inner in steps]


def _spelled_out(access: Expr, on_load: Memo[Expr, Expr]) -> Expr:
    node = access.attr
    places = product(*(map(constant, range(var.size)) for var in node.over))
    terms = (substitute(node.body, dict(zip(node.over, place, strict=True))) for place in places)
    return body_at(access, reduce(partial(apply, "add"), terms), on_load)
