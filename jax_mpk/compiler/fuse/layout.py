"""Where each live node stands in the step: its order, its readers, and how many hops precede it."""

from dataclasses import dataclass

from jax_mpk.compiler.fuse.flow import Flow, nodes_read
from jax_mpk.compiler.fuse.heavy import Heavy
from jax_mpk.compiler.fuse.writes import Write
from jax_mpk.compiler.ir.graph import Node, Reduce
from jax_mpk.compiler.ir.rewrite import walk

_MAX_PUBLISHED_ELEMENTS = 1 << 18
_MAX_WHOLE_ELEMENTS = 1 << 14
_COSTLY_OPS = frozenset({"sin", "cos", "tan", "pow", "exp", "log", "tanh", "erf", "erfc", "threefry"})


@dataclass(frozen=True)
class Layout:
    roots: frozenset[Node]  # what the writes read
    order: list[Node]
    position: dict[Node, int]
    consumers: dict[Node, list[Node]]
    ready: dict[Node, int]  # the level of the latest stage that it needs; a stage's own for its node


def lay_out(flow: Flow, writes: list[Write]) -> Layout:
    roots = nodes_read(*(expr for write in writes for expr in write.exprs))
    order = flow.order(roots)
    ready: dict[Node, int] = {}
    for node in order:
        latest = max((ready[operand] for operand in flow.operands(node)), default=0)
        ready[node] = latest + (node in flow.leading or is_heavy(flow, node))
    return Layout(
        frozenset(roots), order, {node: i for i, node in enumerate(order)}, flow.consumers(order), ready
    )


def is_heavy(flow: Flow, node: Node) -> bool:
    return isinstance(node, Heavy) and flow.body(node) is None


def find_published(flow: Flow, layout: Layout, in_memory: set[Node]) -> set[Node]:
    """Light nodes worth a stage beside the critical path, for the readers that come a hop later.

    This bounds the recomputation of a residual stream, and computes rotary angles once.
    """
    published: set[Node] = set()
    prologues = {node for node in layout.order if is_heavy(flow, node)}
    for node in reversed(layout.order):
        if node in prologues:
            prologues.update(flow.operands(node))
    cost: dict[Node, int] = {}  # 0: a little work on arguments; 1: one load from the arena; 2: more
    for node in layout.order:
        body = flow.body(node)
        if node in in_memory:
            cost[node] = 1
        elif body is None:
            cost[node] = 2 * isinstance(node, Reduce)
        else:
            parts = walk(body)
            gathers = any(index.reads for part in parts if part.op == "load" for index in part.indices)
            own = 2 * ((gathers and node.size > 1) or any(part.op in _COSTLY_OPS for part in parts))
            cost[node] = min(2, own + sum(cost[part.attr] for part in parts if part.op == "load"))
        read_later = any(layout.ready[reader] > layout.ready[node] for reader in layout.consumers[node])
        # Light stages divide a large node among their tasks, so they repeat little by recomputing it.
        is_repeated = node in prologues or node.size <= _MAX_WHOLE_ELEMENTS or layout.ready[node] == 0
        if cost[node] == 2 and read_later and is_repeated and node.size <= _MAX_PUBLISHED_ELEMENTS:
            published.add(node)
            cost[node] = 1
    return published
