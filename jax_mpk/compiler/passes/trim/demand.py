"""Carries unused ranges backward: which boxes of a node are worth computing alone."""

import math
from collections.abc import Collection, Sequence

from jax_mpk.compiler.formats.streams import MIN_STREAMED_ELEMENTS
from jax_mpk.compiler.integers import round_up
from jax_mpk.compiler.ir.expr import Expr
from jax_mpk.compiler.ir.graph import Input, Map, Node, axes
from jax_mpk.compiler.ir.index import Div, Index, Var
from jax_mpk.compiler.ir.rewrite import loads
from jax_mpk.compiler.ir.traversal import Memo
from jax_mpk.compiler.ir.updates import Box, are_apart

_ALIGNMENT = 128  # elements: whole chunks, blocks and groups of scales, in any format
_ALIGNED_STRIDE = 16
_MAX_PIECES = 8


def whole(shape: Sequence[int]) -> Box:
    return tuple((0, size - 1) for size in shape)


def holds(outer: Box, inner: Box) -> bool:
    return all(lo <= first and last <= hi for (lo, hi), (first, last) in zip(outer, inner, strict=True))


class Cutter:
    """A cut must at least halve the work, and leave every large array streamable."""

    def __init__(self) -> None:
        self._along_memory = Memo(self._find_vars_along_memory)

    def pieces(self, node: Node, wanted: Collection[Box]) -> list[Box]:
        """Boxes that do not overlap, each wanted box lying in one of them."""
        if whole(node.shape) in wanted:
            return [whole(node.shape)]
        own, pieces = axes(node.shape), list[Box]()
        for box in wanted if len(wanted) <= _MAX_PIECES else [_hull(wanted)]:
            while met := [piece for piece in pieces if not are_apart(piece, box)]:
                pieces, box = [piece for piece in pieces if piece not in met], _hull([box, *met])
            pieces.append(box)
        if 2 * sum(map(size_of, pieces)) <= node.size:
            pieces = [self.aligned(node.bodies[0], own, piece) for piece in pieces]
        return pieces if 2 * sum(map(size_of, pieces)) <= node.size else [whole(node.shape)]

    def aligned(self, body: Expr, vars: Sequence[Var], box: Box) -> Box:
        along = self._along_memory(body)
        return tuple(
            (lo - lo % _ALIGNMENT, min(round_up(hi + 1, _ALIGNMENT) - 1, var.hi))
            if var in along
            else (lo, hi)
            for var, (lo, hi) in zip(vars, box, strict=True)
        )

    def _find_vars_along_memory(self, body: Expr) -> frozenset[Var]:
        """Those that step through neighbouring elements of a large input."""
        found: set[Var] = set()
        for access in loads(body):
            node = access.attr
            if isinstance(node, Input) and node.size >= MIN_STREAMED_ELEMENTS:
                found.update(_with_short_strides([i for i in access.indices if i.terms][-1:]))
            elif isinstance(node, Map) and node.size >= MIN_STREAMED_ELEMENTS:
                inner, along = (
                    self._along_memory(node.body),
                    zip(axes(node.shape), access.indices, strict=True),
                )
                found.update(_with_short_strides([index for var, index in along if var in inner]))
        return frozenset(found)


def _with_short_strides(indices: Sequence[Index]) -> list[Var]:
    short = [atom for index in indices for atom, scale in index.terms if abs(scale) < _ALIGNED_STRIDE]
    return [var for atom in short if isinstance(atom, Var | Div) and not atom.reads for var in atom.vars]


def _hull(boxes: Collection[Box]) -> Box:
    return tuple((min(lo for lo, _ in side), max(hi for _, hi in side)) for side in zip(*boxes, strict=True))


def size_of(box: Box) -> int:
    return math.prod(hi - lo + 1 for lo, hi in box)
