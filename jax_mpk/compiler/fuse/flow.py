"""The graph as the fusion passes see it: some nodes redefined, some kept in memory."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from jax_mpk.compiler.ir.expr import Expr
from jax_mpk.compiler.ir.graph import Graph, Map, Node, axes, topological
from jax_mpk.compiler.ir.rewrite import LoadRule, Rewriter, loads


class Note(NamedTuple):
    """A slow path that was taken, for `explain`."""

    source: str
    text: str
    is_warning: bool = False  # so slow that the user should hear of it unasked


@dataclass
class Flow:
    graph: Graph
    # Nodes that a stage of their own computes, which every reader must load.
    stored: set[Node] = field(default_factory=set)
    # Those of them that delay their readers by a hop; the others are computed beside the critical path.
    leading: set[Node] = field(default_factory=set)
    # Narrow nodes that are rounded wherever they are computed, so that all copies agree.
    rounded: set[Node] = field(default_factory=set)
    notes: list[Note] = field(default_factory=list)
    _redefined: dict[Node, tuple[Expr, tuple[Node, ...]]] = field(default_factory=dict)

    def redefine(self, node: Node, body: Expr) -> None:
        """Makes `node` a map with this body."""
        self._redefined[node] = body, nodes_read(body)

    def store(self, node: Node) -> None:
        """Gives `node` a stage on the critical path."""
        self.stored.add(node)
        self.leading.add(node)

    def body(self, node: Node) -> Expr | None:
        """The body of a map; None for every other kind of node."""
        if node in self._redefined:
            return self._redefined[node][0]
        return node.body if isinstance(node, Map) else None

    def operands(self, node: Node) -> tuple[Node, ...]:
        return self._redefined[node][1] if node in self._redefined else node.operands

    def open(self, access: Expr, on_load: LoadRule | None = None) -> Expr | None:
        """What a load of a map stands for; None for any other expression."""
        body = self.body(access.attr) if access.op == "load" else None
        if body is None:
            return None
        return Rewriter(dict(zip(axes(access.attr.shape), access.indices, strict=True)), on_load)(body)

    def inline(self, expr: Expr, wanted: Callable[[Expr], bool], limit: int = 256) -> Expr:
        """Opens every wanted load of a map, and so on in what that reveals, up to `limit` loads."""
        done: dict[Expr, Expr] = {}

        def on_load(access: Expr) -> Expr:
            if access not in done:
                done[access] = access
                if len(done) <= limit and wanted(access):
                    done[access] = self.open(access, on_load) or access
            return done[access]

        return Rewriter({}, on_load)(expr)

    def order(self, roots: Iterable[Node]) -> list[Node]:
        return topological(roots, self.operands)

    def consumers(self, order: Iterable[Node]) -> dict[Node, list[Node]]:
        found: dict[Node, list[Node]] = {}
        for node in order:
            found[node] = []
            for operand in self.operands(node):
                found[operand].append(node)
        return found

    def note(self, source: str, text: str, is_warning: bool = False) -> None:
        if (note := Note(source, text, is_warning)) not in self.notes:
            self.notes.append(note)


def nodes_read(*exprs: Expr) -> tuple[Node, ...]:
    return tuple(dict.fromkeys(access.attr for access in loads(*exprs)))
