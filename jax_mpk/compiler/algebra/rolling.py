"""Rolls up a loop over the matrices of one array, as over experts, into the einsum that it could have been.

    stack([f(x, w[0]), f(x, w[1]), ...]) = f(x, w[e]) along a new axis e
    f(x, w[0]) + f(x, w[1]) + ... = sum over e of f(x, w[e])
    switch(c, [f(x, w[0]), f(x, w[1]), ...]) = f(x, w[e]) at e = c

Conditions: the turns differ only in integers that go up evenly, none reads another, and nothing else reads
what they compute.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from jax_mpk.compiler.algebra.conditions import Precision
from jax_mpk.compiler.algebra.matching import Matching
from jax_mpk.compiler.formats.streams import is_large
from jax_mpk.compiler.ir.dtypes import I32, is_float
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import Expr, apply, as_index, clamp, const, from_index, rebuild, select
from jax_mpk.compiler.ir.graph import Map, Node, Reduce, axes
from jax_mpk.compiler.ir.index import Atom, Clamp, Index, Var, linear
from jax_mpk.compiler.ir.rewrite import distinct, substitute
from jax_mpk.compiler.ir.traversal import Memo

_FEWEST_TURNS = 4
_LARGEST_OFFSET = 1 << 30  # an index has 32 bits


class _Unlike(Exception):
    """The turns are not those of one loop."""


class _Roller:
    """Finds one expression, over `turn`, that equals each of several."""

    def __init__(self, editor: Editor, turns: int) -> None:
        self.turn, self._editor = Var("turn", turns), editor
        self.rolled = Memo(self._expression)
        self.replaced: dict[Node, tuple[Node, ...]] = {}  # each with its likes in all turns
        self.slices_weights = False

    def _expression(self, parts: tuple[Expr, ...]) -> Expr:
        first = parts[0]
        if len(set(parts)) == 1:
            return first
        _require_alike([(part.dtype, len(part.args)) for part in parts])
        if len(integers := [index for part in parts if (index := as_index(part))]) == len(parts):
            return from_index(self._index(integers), first.dtype)
        _require_alike([(part.op, len(part.indices)) for part in parts])
        indices = [self._index(each) for each in zip(*(part.indices for part in parts), strict=True)]
        if first.op == "load" and len({part.attr for part in parts}) > 1:
            at = dict(zip(axes(first.attr.shape), indices, strict=True))
            return substitute(self._node(tuple(part.attr for part in parts)), at)
        _require_alike([part.attr for part in parts])
        self.slices_weights |= first.op == "load" and is_large(first.attr)
        args = [self.rolled(each) for each in zip(*(part.args for part in parts), strict=True)]
        return rebuild(first, args, indices)

    def _index(self, indices: Sequence[Index]) -> Index:
        start, step = indices[0].offset, indices[1].offset - indices[0].offset
        if abs(start) + abs(step) * len(indices) > _LARGEST_OFFSET:
            raise _Unlike
        _require_alike([index.offset - step * turn for turn, index in enumerate(indices)])
        _require_alike([tuple(scale for _, scale in index.terms) for index in indices])
        terms = zip(*(index.terms for index in indices), strict=True)
        parts = (self._atom([atom for atom, _ in each]) * each[0][1] for each in terms)
        return sum(parts, self.turn.index * step + start)

    def _atom(self, atoms: Sequence[Atom]) -> Index:
        first = atoms[0]
        if len(values := tuple(atom.value for atom in atoms if isinstance(atom, Clamp))) < len(atoms):
            _require_alike(atoms)
            return linear([(first, 1)])
        _require_alike([(atom.lo, atom.hi) for atom in atoms])
        return clamp(self.rolled(values), first.lo, first.hi)

    def _node(self, nodes: tuple[Node, ...]) -> Expr:
        first, editor = nodes[0], self._editor
        # Layers look alike too, but each meets the nodes of the one before.
        if any(self.replaced.setdefault(node, nodes) != nodes for node in nodes) or any(
            type(node) not in (Map, Reduce) or node.pin or node.is_rounded for node in nodes
        ):
            raise _Unlike
        sums = [
            (n.op, n.over) if isinstance(n, Reduce) and not editor.body(n) else ("add", ()) for n in nodes
        ]
        _require_alike([(node.shape, node.dtype, own) for node, own in zip(nodes, sums, strict=True)])
        (op, over), body = sums[0], self.rolled(tuple(editor.body(n) or n.bodies[0] for n in nodes))
        return editor.reduce(op, [self.turn, *axes(first.shape)], over, body, first.dtype, first.source)


def _require_alike(values: Sequence[Any]) -> None:
    if len(set(values)) > 1:
        raise _Unlike


def roll_loops(matching: Matching) -> None:
    editor, precision, gone = matching.editor, matching.factorizer.precision, set[Node]()
    for node in reversed(matching.nodes()):
        if node not in gone and (body := editor.body(node)) and is_float(node.dtype):
            loop = _Loop(editor, precision, node)
            if rolled := loop.as_stack(body) or loop.as_sum(body) or loop.as_choice(body):
                editor.redefine(node, rolled)
            gone |= loop.inside
    matching.refresh()


class _Loop:
    """What may be the end of a loop: a node that stacks its turns' results, adds them up, or chooses one."""

    def __init__(self, editor: Editor, precision: Precision, node: Node) -> None:
        self._editor, self._precision, self._node = editor, precision, node
        self.inside = {node}  # with the nodes that it alone reads, and that have been looked into

    def as_stack(self, body: Expr) -> Expr | None:
        for axis in axes(self._node.shape):
            if (pieces := self._pieces(body, axis)) and (found := self._rolled(pieces)):
                return substitute(found[0], {found[1]: axis.index})
        return None

    def as_sum(self, body: Expr) -> Expr | None:
        node, lines = self._node, defaultdict[str, list[Expr]](list)
        for term in self._terms(body):
            lines[term.attr.source if term.op == "load" else node.source].append(term)
        found = {line: self._rolled(terms) for line, terms in lines.items()}
        for line, own in found.items():
            if own:
                lines[line] = [
                    self._editor.reduce("add", axes(node.shape), [own[1]], own[0], node.dtype, line)
                ]
        terms = [term for own in lines.values() for term in own]
        return reduce(partial(apply, "add"), terms) if any(found.values()) else None

    def as_choice(self, body: Expr) -> Expr | None:
        """The first value whose test holds. The last resort may be a turn too, as in a `switch`."""
        node, tests, values = self._node, list[Expr](), list[Expr]()
        # An update has a smaller value, and must stay one to be done in place.
        while body.op == "select" and body.args[0].reads and distinct(body.args[1]) == node.size:
            tests.append(body.args[0])
            values.append(body.args[1])
            body = (not self._is_stack(body.args[2]) and self._opened(body.args[2], "select")) or body.args[2]
        if not (found := self._rolled([*values, body]) or self._rolled(values)):
            return None
        (rolled, turn), first = found, const(len(tests), I32)
        for number, test in reversed(list(enumerate(tests))):
            first = select(test, const(number, I32), first)
        first = self._editor.node(axes(node.shape), first, I32, node.source)
        chosen = substitute(rolled, {turn: clamp(first, 0, turn.hi)})
        return (
            chosen
            if turn.size > len(tests)
            else select(apply("lt", first, const(turn.size, I32)), chosen, body)
        )

    def _is_stack(self, value: Expr) -> bool:
        body = self._editor.body(value.attr) if value.op == "load" else None
        return bool(body and body.op == "select" and not body.args[0].reads)

    def _pieces(self, body: Expr, axis: Var) -> list[Expr] | None:
        """One for each place on the axis, if the body stacks them. A long stack is one of shorter ones."""
        found: list[Expr] = []
        while body.op == "select":
            test, piece, body = body.args
            if test.op != "within" or test.indices[0] is not axis.index - len(found):
                return None
            part = Var(axis.name, test.attr)
            piece = substitute(piece, {axis: part.index + len(found)})
            if part.size == 1:
                found.append(piece)
            elif (opened := self._opened(piece, "select")) and (inner := self._pieces(opened, part)):
                found += inner
            else:
                return None
        return found if len(found) == axis.size else None

    def _terms(self, body: Expr) -> list[Expr]:
        terms, pending = [], list(body.args[::-1]) if body.op == "add" else []
        while pending:
            if opened := self._opened(term := pending.pop(), "add"):
                pending += opened.args[::-1]
            else:
                terms.append(term)
        return terms

    def _opened(self, access: Expr, op: str) -> Expr | None:
        """Each node is opened once at most, so `x + x` costs nothing more."""
        if access.op != "load" or (node := access.attr) in self.inside or node.dtype != self._node.dtype:
            return None
        body, is_own = self._editor.body(node), self._is_read_only_by(node, self.inside)
        if not (
            body and body.op == op and is_own and (opened := self._editor.open(access)) and opened.op == op
        ):
            return None
        self.inside.add(node)
        return opened

    def _rolled(self, turns: Sequence[Expr]) -> tuple[Expr, Var] | None:
        if len(turns) < _FEWEST_TURNS:
            return None
        roller = _Roller(self._editor, len(turns))
        try:
            rolled = roller.rolled(tuple(turns))
        except _Unlike:
            return None
        readers = self.inside | roller.replaced.keys()
        is_product = roller.slices_weights and any(isinstance(node, Reduce) for node in roller.replaced)
        if not (is_product and all(self._is_read_only_by(node, readers) for node in roller.replaced)):
            return None
        self.inside = readers
        return rolled, roller.turn

    def _is_read_only_by(self, node: Node, readers: set[Node]) -> bool:
        return node not in self._precision.roots and readers.issuperset(self._precision.consumers[node])
