"""Finds a state that one task can own a slice at a time: read it, sum over it, and write it in place.

The conditions, without which the state is written anew:

- Each new element is made from the old one in its place, from sums over its own slice, and from values that
  do not depend on the state.
- Nothing else reads the state, old or new, but such sums. All of them run over the same axes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import pairwise, product

from jax_mpk.compiler.algebra.matching import Matching
from jax_mpk.compiler.algebra.states import Course, is_pointwise
from jax_mpk.compiler.ir.dataflow import ResultBuffer
from jax_mpk.compiler.ir.dtypes import F32
from jax_mpk.compiler.ir.expr import Expr, apply, load, round_to
from jax_mpk.compiler.ir.graph import Input, Node, Reduce, Result, axes, body_at, nodes_read
from jax_mpk.compiler.ir.index import ZERO, Index, Var, constant, flatten, indices_of, sizes_of
from jax_mpk.compiler.ir.relabel import invert, merge
from jax_mpk.compiler.ir.rewrite import Rewriter, chain, loads, substitute
from jax_mpk.compiler.ir.traversal import Memo, post_order
from jax_mpk.compiler.ir.updates import are_apart, box_of
from jax_mpk.compiler.ops.recurrence.node import Recurrence
from jax_mpk.compiler.ops.recurrence.task import earlier_sum, old_element

_MAX_OPENED = 96  # loads, for one expression
_MAX_SUMS = 8
_MAX_PARTS = 1024


class _Declined(Exception):
    pass


@dataclass
class _Part:
    """A box of the state, such as one layer of a stack: `state[indices] = value` for all `vars`."""

    vars: tuple[Var, ...]
    indices: tuple[Index, ...]
    value: Expr
    sums: dict[Reduce, Expr] = field(default_factory=dict)  # each with its load of the state


def match(matching: Matching) -> None:
    for position, result in enumerate(matching.results):
        for base, course in matching.states.replaced_by(result).items():
            is_free = all(base is not taken.alias for taken in matching.updated.values())
            if course in (Course.DECAYED, Course.SUMMED) and is_free:
                buffer = ResultBuffer(position, result.shape, result.dtype, base)
                try:
                    found = list(_StateMatcher(matching, result, buffer).recurrences())
                except _Declined:
                    continue
                for recurrence, places in found:
                    matching.update_in_place(recurrence, buffer)
                    for column, (node, at) in enumerate(places.items()):
                        matching.editor.redefine(node, load(recurrence, (at, ZERO, constant(column))))
                break


class _StateMatcher:
    def __init__(self, matching: Matching, result: Result, buffer: ResultBuffer) -> None:
        assert buffer.alias is not None
        self._editor, self._target, self._result, self._buffer = (
            matching.editor,
            matching.target,
            result,
            buffer,
        )
        self._base: Input = buffer.alias
        self._consumers = matching.factorizer.precision.consumers
        self._other_roots = set(nodes_read(*(r.value for r in matching.results if r is not result)))
        # The state, and all that is made from it element by element.
        self._spread = set(post_order(list[Node]([self._base]), self._pointwise_readers))

    def recurrences(self) -> Iterator[tuple[Recurrence, dict[Reduce, Index]]]:
        """One for each part that changes, with the slice that each element of its sums belongs to."""
        if not self._spread.isdisjoint(self._other_roots):
            raise _Declined
        parts = [part for part in self._parts() if part.value is not load(self._base, part.indices)]
        readers = {reader for node in self._spread for reader in self._consumers[node]} - self._spread
        for node in sorted(readers, key=lambda reader: reader.number):
            if not isinstance(node, Reduce) or node.op not in ("add", "max", "min") or node.body.dtype != F32:
                raise _Declined
            accesses = [a for a in loads(self._opened(node.body, self._spread)) if a.attr is self._base]
            near = [p for p in parts for a in accesses if not are_apart(box_of(p.indices), box_of(a.indices))]
            if len(near) != 1 or len(accesses) != 1:
                raise _Declined
            near[0].sums[node] = accesses[0]
        if not parts:
            raise _Declined
        yield from map(self._recurrence, parts)

    def _pointwise_readers(self, node: Node) -> list[Node]:
        return [reader for reader in self._consumers.get(node, ()) if is_pointwise(self._editor, reader)]

    def _parts(self) -> Iterator[_Part]:
        """The result, cut wherever a concatenation or an update at a constant place joins it."""
        vars = axes(self._result.shape)
        pending = [_Part(vars, indices_of(vars), self._result.value)]
        for _ in range(_MAX_PARTS):
            if not pending:
                return
            part = pending.pop()
            while part.value.op == "load" and (opened := self._editor.open(part.value)):
                part.value = opened
            if pieces := _cut(part):
                pending += pieces
            else:
                yield part
        raise _Declined

    def _recurrence(self, part: _Part) -> tuple[Recurrence, dict[Reduce, Index]]:
        if not 0 < len(part.sums) <= _MAX_SUMS:
            raise _Declined
        first, access = next(iter(part.sums.items()))
        is_summed = [not index.vars.isdisjoint(first.over) for index in access.indices]
        sides = [[v for v, summed in zip(part.vars, is_summed, strict=True) if summed == s] for s in (0, 1)]
        (g, owned), (k, summed) = merge(sides[0], "g"), merge(sides[1], "k")
        old = substitute(load(self._base, part.indices), owned | summed)

        def located(access: Expr) -> list[Index]:
            within = dict(
                zip(
                    part.vars,
                    (i - at.lo for i, at in zip(access.indices, part.indices, strict=True)),
                    strict=True,
                )
            )
            return [flatten([within[var] for var in side], sizes_of(side)) for side in sides]

        places = {node: located(own)[0] for node, own in part.sums.items()}
        inner = self._inner_nodes(part)

        def local(access: Expr) -> Expr:
            """What a task has in place of a load."""
            if access.attr is self._base:
                if located(access) != [g.index, k.index] or box_of(access.indices) != box_of(old.indices):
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
        for node, own in part.sums.items():
            inverse = invert(located(own), [*axes(node.shape), *node.over], ("g", "k", "rest"))
            if inverse is None or inverse.counters != (g, k) or inverse.rest.size > 1:
                raise _Declined
            if not places[node].vars.isdisjoint(node.over) or node.length != k.size:
                raise _Declined
            sums.append((node.op, closed(substitute(node.body, inverse.bindings))))
        new = closed(substitute(part.value, owned | summed))
        last_axis = max(axis for axis, var in enumerate(part.vars) if var.size > 1)
        head = self._editor.next_number(), (g.size, 1, len(sums)), F32, self._result.source, g, Var("m", 1)
        layout = sizes_of(sides[0]), is_summed[last_axis]
        found = Recurrence(*head, k, old, tuple(sums), new, self._buffer, *layout)
        if not found.slice_counts(self._target):
            raise _Declined
        return found, places

    def _inner_nodes(self, part: _Part) -> set[Node]:
        """Those on a way from the state or its sums to a sum or a new element."""
        earliest = min(node.number for node in part.sums)

        def later_operands(node: Node) -> list[Node]:
            return [operand for operand in node.operands if operand.number >= earliest]

        bodies = (self._opened(expr, self._spread) for expr in (part.value, *(n.body for n in part.sums)))
        summed: set[Node] = set(part.sums)
        for node in post_order(nodes_read(*bodies), later_operands):
            if node not in summed and not summed.isdisjoint(node.operands):
                if not is_pointwise(self._editor, node):
                    raise _Declined
                summed.add(node)
        inner = summed | self._spread
        # With no reader but itself, as for a softmax of an argument, it is no state.
        if summed.isdisjoint(self._other_roots) and all(inner.issuperset(self._consumers[n]) for n in summed):
            raise _Declined
        return inner - part.sums.keys()

    def _opened(self, expr: Expr, inner: set[Node]) -> Expr:
        def opened(access: Expr) -> Expr:
            if access.attr not in inner or access.attr is self._base:
                return access
            if memo.begun > _MAX_OPENED or access.is_tangled:
                raise _Declined
            return self._editor.open(access, memo) or _spelled_out(access, memo)

        memo = Memo(opened)
        return Rewriter({}, memo)(expr)


def _spelled_out(access: Expr, on_load: Memo[Expr, Expr]) -> Expr:
    node = access.attr
    places = product(*(map(constant, range(var.size)) for var in node.over))
    terms = (substitute(node.body, dict(zip(node.over, place, strict=True))) for place in places)
    return body_at(access, reduce(partial(apply, "add"), terms), on_load)


def _cut(part: _Part) -> Sequence[_Part]:
    tests = chain("and", part.value.args[0]) if part.value.op == "select" else ()
    for test in (test for test in tests if test.op == "within"):
        (index,) = test.indices
        for var in (var for var in part.vars if index.terms == ((var, 1),)):
            ends = {0, var.size} | {min(max(at - index.offset, 0), var.size) for at in (0, test.attr)}
            pieces = []
            for start, end in pairwise(sorted(ends)):
                own = Var(var.name, end - start)
                move = Rewriter({var: own.index + start})
                vars = tuple(own if old is var else old for old in part.vars)
                pieces.append(_Part(vars, tuple(map(move.index, part.indices)), move(part.value)))
            return pieces
    return ()
