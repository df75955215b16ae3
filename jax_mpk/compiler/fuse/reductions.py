"""Spreads a long reduction with few outputs over many tasks."""

import math

from jax_mpk.compiler.fuse.flow import Flow
from jax_mpk.compiler.ir.dtypes import compute_type
from jax_mpk.compiler.ir.expr import select, within
from jax_mpk.compiler.ir.graph import Reduce, axes, identity
from jax_mpk.compiler.ir.index import Var
from jax_mpk.compiler.ir.relabel import merge
from jax_mpk.compiler.ir.rewrite import substitute

_MAX_WHOLE_LENGTH = 16384  # up to here, one task is quicker than a second hop
_PIECE_MULTIPLE = 256


def split_long_reduction(flow: Flow, node: Reduce, workers: int) -> None:
    length = math.prod(var.size for var in node.over)
    if length <= _MAX_WHOLE_LENGTH or node.size >= 4 * workers:
        return
    piece = -(-length // (max(workers, 2) * _PIECE_MULTIPLE)) * _PIECE_MULTIPLE
    part, inner = Var("part", -(-length // piece)), Var("inner", piece)
    flat, parts = merge(node.over, "flat")
    at = part.index * piece + inner.index
    body = substitute(substitute(node.body, parts), {flat: at % length})
    body = select(within(at, length), body, identity(node.op, node.dtype))
    outer, wide = axes(node.shape), compute_type(node.dtype)
    partial = flow.graph.reduce(node.op, [part, *outer], [inner], body, wide, node.source)
    flow.store(partial.attr)
    flow.redefine(node, flow.graph.reduce(node.op, outer, [part], partial, wide, node.source))
