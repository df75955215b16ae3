"""One pass's changes to a graph. They are noted beside it, and `finish` makes a new graph of them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from jax_mpk.compiler.ir.dataflow import Dataflow, Note, ResultBuffer, Write, is_heavy, roots_of
from jax_mpk.compiler.ir.expr import Expr, load
from jax_mpk.compiler.ir.graph import GraphBuilder, Map, Node, Pin, body_at
from jax_mpk.compiler.ir.rewrite import LoadRule, Rewriter
from jax_mpk.compiler.ir.traversal import Memo, post_order
from jax_mpk.compiler.ir.updates import Updates


class Editor(GraphBuilder):
    def __init__(self, existing: Sequence[Node], notes: Iterable[Note] = ()) -> None:
        super().__init__(existing)
        self.notes = dict.fromkeys(notes)
        self._redefined: dict[Node, Map] = {}
        self._fields: defaultdict[Node, dict[str, Any]] = defaultdict(dict)
        self._updates = Updates()

    def redefine(self, node: Node, body: Expr) -> None:
        """Makes `node` a map with this body."""
        head = node.number, node.shape, node.dtype, node.source
        pin = None if is_heavy(node) else node.pin  # an operation's goes with the operation
        self._redefined[node] = Map(*head, body, pin=pin, is_rounded=node.is_rounded)

    def update(self, node: Node, **fields: Any) -> None:
        self._fields[node] |= fields

    def pin(self, node: Node, pin: Pin) -> None:
        self.update(node, pin=pin)

    def field(self, node: Node, name: str) -> Any:
        return self._fields.get(node, {}).get(name, getattr(node, name))

    def note(self, source: str, text: str) -> None:
        self.notes[Note(source, text)] = None

    def body(self, node: Node) -> Expr | None:
        """The body of a map that may be opened; None for every other kind of node."""
        node = self._redefined.get(node, node)
        return node.body if type(node) is Map else None

    def operands(self, node: Node) -> tuple[Node, ...]:
        return self._redefined.get(node, node).operands

    def open(self, access: Expr, on_load: LoadRule | None = None) -> Expr | None:
        """What a load of a map stands for; None for any other expression, or if it is too tangled."""
        body = self.body(access.attr) if access.op == "load" else None
        if body is None or access.is_tangled:
            return None
        if original := self._updates.untouched(access):
            return on_load(original) if on_load else original
        return body_at(access, body, on_load)

    def inline(self, expr: Expr, wanted: Callable[[Expr], bool], limit: int = 256) -> Expr:
        """Opens every wanted load of a map, and so on in what that reveals, up to `limit` loads."""

        def opened(access: Expr) -> Expr:
            return (memo.begun <= limit and wanted(access) and self.open(access, memo)) or access

        memo = Memo(opened, lambda access: levels_of(self.body(access.attr)))
        return Rewriter({}, memo)(expr)

    def order(self, roots: Iterable[Node]) -> list[Node]:
        return post_order(roots, self.operands)

    def consumers(self, order: Iterable[Node]) -> dict[Node, list[Node]]:
        found: dict[Node, list[Node]] = {}
        for node in order:
            found[node] = []
            for operand in self.operands(node):
                found[operand].append(node)
        return found

    def finish(
        self, results: Iterable[ResultBuffer], writes: Sequence[Write], updaters: Sequence[Node]
    ) -> Dataflow:
        new: dict[Node, Node] = {}
        relink = Rewriter({}, lambda old: load(new[old.attr], old.indices) if old.attr in new else old)
        for old in self.order([*roots_of(writes), *updaters]):
            node = self._redefined.get(old, old)
            if any(operand in new for operand in node.operands):
                node = node.changed(relink)
            if old in self._fields:
                node = replace(node, **self._fields[old])
            if node is not old:
                new[old] = node
        relinked = tuple(write.rewritten(relink) for write in writes)
        return Dataflow(
            tuple(results), relinked, tuple(new.get(old, old) for old in updaters), tuple(self.notes)
        )


def levels_of(body: Expr | None) -> int:
    """The stack that opening a map with this body takes, for a `Memo`."""
    return 2 + (body.depth if body else 0)
