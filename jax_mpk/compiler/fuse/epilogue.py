"""Gives each heavy node the pointwise work on its own outputs, and the siblings that this work joins."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from jax_mpk.compiler.fuse.flow import Flow
from jax_mpk.compiler.fuse.heavy import Attention, Heavy, Product
from jax_mpk.compiler.fuse.layout import Layout
from jax_mpk.compiler.ir.expr import Expr, load, round_to
from jax_mpk.compiler.ir.graph import Node, axes
from jax_mpk.compiler.ir.index import Index, Var, flatten, indices_of
from jax_mpk.compiler.ir.relabel import invert
from jax_mpk.compiler.ir.rewrite import Rewriter, loads

_MAX_NODES = 48
_MAX_BRANCHES = 4
_MAX_STRIDE = 2


@dataclass(frozen=True)
class Anchor:
    """A stage's heavy work: `output[indices] = value`, over the heavy node's g and m, and `column`."""

    heavy: Heavy
    output: Node
    column: Var
    indices: tuple[Index, ...]
    value: Expr
    inside: frozenset[Node]
    # A column reads `stride` neighbouring columns of each branch: a product, from a first column on.
    branches: tuple[tuple[Product, int], ...] = ()
    stride: int = 1


def find_anchors(flow: Flow, layout: Layout, bare: frozenset[Node]) -> list[Anchor]:
    """One anchor for each heavy node or set of siblings. Those in `bare` get no epilogue."""
    anchors, claimed = [], set[Node]()
    for node in layout.order:
        if isinstance(node, Heavy) and flow.body(node) is None and node not in claimed:
            # The smallest output is the cheapest to hand on; of equals, the latest leaves least to redo.
            ends = list(islice(_ends(flow, layout, node, claimed), 1 if node in bare else None))[::-1]
            ends.sort(key=lambda end: end[0].size * end[0].dtype.itemsize)
            anchor = next(filter(None, (_pull_back(flow, node, *end) for end in ends)))
            claimed |= anchor.inside
            anchors.append(anchor)
    return anchors


def _ends(
    flow: Flow, layout: Layout, heavy: Heavy, claimed: set[Node]
) -> Iterator[tuple[Node, frozenset[Node]]]:
    """Each node that every use of `heavy` passes through by pointwise work, with the nodes on the way."""
    level = layout.ready[heavy]
    inside: set[Node] = set()
    pending: list[int] = []

    def absorb(node: Node) -> bool:
        if node in inside or layout.ready[node] < level:
            return True
        if node in claimed or node in flow.stored or len(inside) > _MAX_NODES:
            return False
        if flow.body(node) is not None:
            if not all(map(absorb, flow.operands(node))):
                return False
        elif node is not heavy and not _are_siblings(heavy, node):
            return False
        inside.add(node)
        for consumer in layout.consumers[node]:
            heapq.heappush(pending, layout.position[consumer])
        return True

    node: Node = heavy
    while absorb(node):
        live = [n for n in inside if n in layout.roots or not inside.issuperset(layout.consumers[n])]
        if live == [node]:
            yield node, frozenset(inside)
        while pending and layout.order[pending[0]] in inside:
            heapq.heappop(pending)
        if not pending:
            return
        node = layout.order[pending[0]]


def _are_siblings(a: Node, b: Node) -> bool:
    if not (isinstance(a, Product) and isinstance(b, Product)):
        return False
    same = [(p.g, p.m, p.k, p.x, p.format, p.weight.dtype, p.weight.decode) for p in (a, b)]
    return same[0] == same[1]


def _pull_back(flow: Flow, heavy: Heavy, output: Node, inside: frozenset[Node]) -> Anchor | None:
    """Expresses `output` in the heavy node's own variables, if a tile of it reads only a tile of that."""
    done: dict[Expr, Expr] = {}

    def on_load(access: Expr) -> Expr:
        if access not in done:
            opened = (
                flow.open(access, on_load) if access.attr in inside and len(done) < 4 * _MAX_NODES else None
            )
            rounds = opened and access.attr in flow.rounded
            done[access] = round_to(opened, access.attr.dtype) if opened and rounds else opened or access
        return done[access]

    own = axes(output.shape)
    value = on_load(load(output, indices_of(own)))
    accesses = [access for access in loads(value) if access.attr in inside]
    if not accesses or any(flow.body(access.attr) is not None for access in accesses):
        return None
    widest = max(accesses, key=lambda access: len(access.indices[2].vars))
    inverse = invert(widest.indices, own, ("g", "m", "n", "rest"))
    if inverse is None or inverse.rest.size > 1 or inverse.counters[:2] != (heavy.g, heavy.m):
        return None

    def rejoined(access: Expr) -> Expr:
        if access.attr not in inside:
            return access
        along = zip(access.indices, access.attr.shape, strict=True)
        return load(access.attr, [flatten([index], [size]) for index, size in along])

    move = Rewriter(inverse.bindings, rejoined)
    value, column = move(value), inverse.counters[2]
    accesses = [access for access in loads(value) if access.attr in inside]
    if any(
        access.indices[:2] != (heavy.g.index, heavy.m.index) or access.indices[2].reads for access in accesses
    ):
        return None
    indices = tuple(move.index(var.index) for var in own)
    if isinstance(heavy, Attention):
        return Anchor(heavy, output, column, indices, value, inside)
    found = _branches(accesses, column)
    return found and Anchor(heavy, output, column, indices, value, inside, *found)


def _branches(accesses: list[Expr], column: Var) -> tuple[tuple[tuple[Product, int], ...], int] | None:
    stride = accesses[0].indices[2].scale_of(column)
    if not 0 < stride <= _MAX_STRIDE:
        return None
    branches: dict[tuple[Product, int], None] = {}
    for access in accesses:
        product, index = access.attr, access.indices[2]
        first, width = index.offset - index.offset % stride, stride * column.size
        chunk = product.format.chunk_width
        if (
            index.terms != ((column, stride),)
            or first + width > product.n.size
            or first % chunk
            or width % chunk
        ):
            return None
        branches[product, first] = None
    return (tuple(branches), stride) if len(branches) <= _MAX_BRANCHES else None
