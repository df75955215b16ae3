"""Trim: drops the work on padding. A sum loses its known zeros, and a node the ranges that nothing reads.

Libraries pad one token to a chunk, or ten rows to a tile, and slice the result. What is left of that is the
work of the token or the rows alone. Likewise a slice of a stack or of an update reads its own source.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from jax_mpk.compiler.ir.expr import Expr, all_of, load, select, within
from jax_mpk.compiler.ir.graph import (
    Gathered,
    Graph,
    GraphBuilder,
    Map,
    Node,
    Reduce,
    Result,
    Sorted,
    axes,
    identity,
)
from jax_mpk.compiler.ir.index import Index, Var, sizes_of
from jax_mpk.compiler.ir.rewrite import Rewriter, Transform, loads, substitute
from jax_mpk.compiler.ir.updates import Box, Updates, are_apart, box_of
from jax_mpk.compiler.passes.trim.demand import Cutter, holds, size_of, whole
from jax_mpk.compiler.passes.trim.support import Supports, is_identity


class _Piece(NamedTuple):
    """A box of a node, as an array of its own."""

    box: Box
    vars: tuple[Var, ...]
    over: tuple[Var, ...]
    body: Expr
    is_padded: bool = False  # whether a reduction is also read outside the box, where it has no terms


def trim(graph: Graph) -> Graph:
    forward = Rewriter({}, Updates().forwarded)
    results = (replace(r, value=forward(r.value)) if isinstance(r, Result) else r for r in graph.results)
    graph = replace(graph, results=tuple(results))
    pieces = _cut(graph, forward)
    builder, rebuilt = GraphBuilder(graph.order), dict[Node, list[tuple[_Piece, Expr]]]()

    def from_its_piece(access: Expr) -> Expr:
        if access.attr not in rebuilt:
            return access
        piece, value = next(
            each for each in rebuilt[access.attr] if holds(each[0].box, box_of(access.indices))
        )
        along = zip(piece.vars, access.indices, piece.box, strict=True)
        return substitute(value, {var: index - lo for var, index, (lo, _) in along})

    relink = Rewriter({}, from_its_piece)
    for node, own in reversed(pieces.items()):
        is_whole = own[0].box == whole(node.shape) and own[0].body is node.body
        if is_whole and rebuilt.keys().isdisjoint(node.operands):
            continue
        if isinstance(node, Sorted):
            (*rows, rank), body = own[0].vars, relink(node.body)
            rebuilt[node] = [(own[0], builder.sorted(rows, rank, node.over, body, node.first, node.source))]
        elif isinstance(node, Gathered):
            (element,), (own_axis,) = node.over, own[0].vars
            anew = builder.gathered(
                node.size // element.size, node.rank, element, relink(node.body), node.source
            )
            rebuilt[node] = [(own[0], load(anew, [own_axis.index]))]
        else:
            op, head = node.op if isinstance(node, Reduce) else "add", (node.dtype, node.source)
            rebuilt[node] = [(p, builder.reduce(op, p.vars, p.over, relink(p.body), *head)) for p in own]
            if own[0].is_padded:
                rebuilt[node] = [_padded_again(builder, node, *rebuilt[node][0], identity(op, node.dtype))]
    if not rebuilt:
        return graph
    results = (replace(r, value=relink(r.value)) if isinstance(r, Result) else r for r in graph.results)
    return replace(graph, results=tuple(results))


def _cut(graph: Graph, forward: Rewriter) -> dict[Map | Reduce | Sorted | Gathered, list[_Piece]]:
    """The pieces of each node that is still read, from the results back."""
    supports, cutter = Supports(graph.order), Cutter()
    wanted: defaultdict[Node, dict[Box, None]] = defaultdict(dict)

    def want(expr: Expr) -> None:
        for access in loads(expr):
            wanted[access.attr][box_of(access.indices)] = None

    for result in graph.computed:
        want(result.value)
    pieces: dict[Map | Reduce | Sorted | Gathered, list[_Piece]] = {}
    for node in reversed(graph.order):
        if isinstance(node, Map | Reduce) and node in wanted:
            own = _pieces(node, wanted[node], supports, cutter)
            pieces[node] = [piece._replace(body=forward(piece.body)) for piece in own]
            for piece in pieces[node]:
                want(piece.body)
        elif isinstance(node, Sorted | Gathered) and node in wanted:
            pieces[node] = [_Piece(whole(node.shape), axes(node.shape), node.over, node.body)]
            want(node.body)
    return pieces


def _pieces(node: Map | Reduce, wanted: Collection[Box], supports: Supports, cutter: Cutter) -> list[_Piece]:
    real = supports.box_of(node) if isinstance(node, Reduce) else None
    if real and not all(holds(real, box) or are_apart(real, box) for box in wanted):
        (box,) = cutter.pieces(node, [real])
        if size_of(box) < sum(map(size_of, cutter.pieces(node, wanted))):
            return [_piece(node, box, supports, cutter)._replace(is_padded=True)]
    return [_piece(node, box, supports, cutter) for box in cutter.pieces(node, wanted)]


def _padded_again(
    builder: GraphBuilder, node: Node, piece: _Piece, value: Expr, fill: Expr
) -> tuple[_Piece, Expr]:
    own = axes(node.shape)
    offsets = {var: outer.index - lo for var, outer, (lo, _) in zip(piece.vars, own, piece.box, strict=True)}
    is_inside = all_of(within(offset, var.size) for var, offset in offsets.items())
    body = select(
        is_inside, substitute(value, {var: offset % var.size for var, offset in offsets.items()}), fill
    )
    return _Piece(whole(node.shape), own, (), body), builder.map(own, body, node.dtype, node.source)


def _piece(node: Map | Reduce, box: Box, supports: Supports, cutter: Cutter) -> _Piece:
    vars, body = axes(node.shape), node.body
    over = node.over if isinstance(node, Reduce) else ()
    if box != whole(node.shape):
        vars, bindings = _narrowed(vars, box)
        body = substitute(body, bindings)
    if not supports.may_have(node) or (not over and body is node.body):
        return _Piece(box, vars, over, body)
    known = supports.within(body)
    if isinstance(node, Reduce) and (found := known.get(body)) and is_identity(found.fill, node):
        if found.ranges is None:
            return _Piece(box, vars, (), identity(node.op, node.dtype))
        terms = tuple(found.ranges.get(var, (0, var.hi)) for var in over)
        kept, bindings = _narrowed(over, cutter.aligned(body, over, terms))
        if 2 * math.prod(sizes_of(kept)) <= node.length:
            over, body = kept, substitute(body, bindings)
            known = supports.within(body)

    def filled(part: Expr) -> Expr | None:
        return (
            known[part].fill if part.op == "load" and part in known and known[part].ranges is None else None
        )

    return _Piece(box, vars, over, Transform(filled)(body))


def _narrowed(vars: Sequence[Var], box: Box) -> tuple[tuple[Var, ...], dict[Var, Index]]:
    """Variables that run over a box, and the old ones in their terms."""
    new = tuple(Var(var.name, hi - lo + 1) for var, (lo, hi) in zip(vars, box, strict=True))
    return new, {var: own.index + lo for var, own, (lo, _) in zip(vars, new, box, strict=True)}
