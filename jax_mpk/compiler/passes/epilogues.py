"""Gives each heavy operation the pointwise work on its own outputs, and the siblings that this work joins."""

import heapq
from collections.abc import Callable, Iterator
from itertools import islice

from jax_mpk.compiler.ir.dataflow import Dataflow
from jax_mpk.compiler.ir.editor import levels_of
from jax_mpk.compiler.ir.expr import Expr, load, round_to
from jax_mpk.compiler.ir.graph import Map, Node, axes, body_at
from jax_mpk.compiler.ir.index import flatten, indices_of
from jax_mpk.compiler.ir.relabel import invert
from jax_mpk.compiler.ir.rewrite import Rewriter, loads
from jax_mpk.compiler.ir.traversal import Memo
from jax_mpk.compiler.ops.base import Anchor, Operation

_MAX_NODES = 48


def find_anchors(flow: Dataflow, fits: Callable[[Anchor], object] = bool) -> list[Anchor]:
    """One anchor for each operation or set of siblings, with the best epilogue that `fits`."""
    anchors, claimed = [], set[Node]()
    for node in flow.order:
        if isinstance(node, Operation) and node not in claimed:
            # The smallest output is the cheapest to hand on; of equals, the latest leaves least to redo.
            ends = list(islice(_ends(flow, node, claimed), None if node.takes_epilogue else 1))[::-1]
            ends.sort(key=lambda end: end[0].size * end[0].dtype.itemsize)
            anchor = next(found for end in ends if (found := _pull_back(node, *end)) and fits(found))
            claimed |= anchor.inside
            anchors.append(anchor)
    return anchors


def _ends(flow: Dataflow, operation: Operation, claimed: set[Node]) -> Iterator[tuple[Node, frozenset[Node]]]:
    """Each node that every use of `operation` passes through by pointwise work, with the nodes on the way."""
    level = flow.level[operation]
    inside: set[Node] = set()
    pending: list[int] = []

    def absorb(node: Node, depth: int = 0) -> bool:
        is_late = flow.level[node] == level and flow.is_known_beside(node) > flow.is_known_beside(operation)
        if node in inside or flow.level[node] < level or is_late:
            return True
        has_own_stage = node.pin and node.pin.when not in ("in an epilogue", "beside")
        if node in claimed or has_own_stage or max(len(inside), depth) > _MAX_NODES:
            return False
        if isinstance(node, Map):
            if not all(absorb(operand, depth + 1) for operand in node.operands):
                return False
        elif node is not operation and not operation.is_sibling(node):
            return False
        inside.add(node)
        for consumer in flow.consumers[node]:
            heapq.heappush(pending, flow.position[consumer])
        return True

    node: Node = operation
    while absorb(node):
        live = [n for n in inside if n in flow.roots or not inside.issuperset(flow.consumers[n])]
        if live == [node]:
            yield node, frozenset(inside)
        while pending and flow.order[pending[0]] in inside:
            heapq.heappop(pending)
        if not pending:
            return
        node = flow.order[pending[0]]


def _pull_back(operation: Operation, output: Node, inside: frozenset[Node]) -> Anchor | None:
    """Expresses `output` in the operation's own variables, if a tile of it reads only a tile of that."""

    def opened(access: Expr) -> Expr:
        node = access.attr
        if (
            node not in inside
            or not isinstance(node, Map)
            or memo.begun > 4 * _MAX_NODES
            or access.is_tangled
        ):
            return access
        value = body_at(access, node.body, memo)
        return round_to(value, node.dtype) if node.is_rounded else value

    memo = Memo(opened, lambda access: levels_of(getattr(access.attr, "body", None)))
    own, g, m = axes(output.shape), operation.g, operation.m
    value = memo(load(output, indices_of(own)))
    accesses = [access for access in loads(value) if access.attr in inside]
    if not accesses or any(isinstance(access.attr, Map) for access in accesses):
        return None
    widest = max(accesses, key=lambda access: len(access.indices[2].vars))
    inverse = invert(widest.indices, own, ("g", "m", "n", "rest"))
    if inverse is None or inverse.rest.size > 1 or inverse.counters[:2] != (g, m):
        return None

    def rejoined(access: Expr) -> Expr:
        if access.attr not in inside:
            return access
        along = zip(access.indices, access.attr.shape, strict=True)
        return load(access.attr, [flatten([index], [size]) for index, size in along])

    move = Rewriter(inverse.bindings, rejoined)
    value, column = move(value), inverse.counters[2]
    accesses = [access for access in loads(value) if access.attr in inside]
    if any(access.indices[:2] != (g.index, m.index) or access.indices[2].reads for access in accesses):
        return None
    indices = tuple(move.index(var.index) for var in own)
    return operation.anchored(Anchor(operation, output, column, indices, value, inside), accesses)
