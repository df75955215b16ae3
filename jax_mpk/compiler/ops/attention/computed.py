"""Has a stage store the keys or values for attention to stream.

These are those that the step computes for many slots, and those that lie along neither slots nor features.
"""

import math

from jax_mpk.compiler.algebra.matching import Matching
from jax_mpk.compiler.formats.streams import CHUNK_BYTES, Stream, stored_operand
from jax_mpk.compiler.ir.dtypes import BF16, F16, F32
from jax_mpk.compiler.ir.expr import apply
from jax_mpk.compiler.ir.graph import Node, Reduce, axes
from jax_mpk.compiler.ir.index import Var, sizes_of
from jax_mpk.compiler.ir.relabel import digits
from jax_mpk.compiler.ir.rewrite import Rewriter, substitute
from jax_mpk.compiler.ops.attention.logits import exponentials_of

_MIN_SLOTS = 128  # fewer are read sooner with plain loads than a stage can hand them on
_MAX_WEIGHT_NODES = 8


def store_computed_caches(matching: Matching) -> None:
    sums = [node for node in matching.reductions() if _is_contraction(node)]
    changed = False
    for logits in sums:
        for exponential in exponentials_of(matching, logits):
            weighted = _weighted_sums(matching, exponential)
            for node, weights in ((logits, None), *weighted) if weighted else ():
                changed |= matching.editor.body(node) is None and _store_operand(matching, node, weights)
    if changed:
        matching.refresh()


def _is_contraction(node: Node) -> bool:
    return isinstance(node, Reduce) and (node.op, node.body.op, node.body.dtype) == ("add", "mul", F32)


def _weighted_sums(matching: Matching, exponential: Node) -> list[tuple[Reduce, Node]]:
    """Each with the node that holds its weights."""
    pending, found = [exponential], []
    for _ in range(_MAX_WEIGHT_NODES):
        weights = pending.pop() if pending else None
        for reader in matching.factorizer.precision.consumers[weights] if weights else ():
            if matching.editor.body(reader):
                pending.append(reader)
            elif weights and isinstance(reader, Reduce) and _is_contraction(reader):
                found.append((reader, weights))
    return found


def _store_operand(matching: Matching, node: Reduce, weights: Node | None) -> bool:
    """Of the logits, or else of a sum by these weights. Says whether it did."""
    editor = matching.editor
    few, many = sorted(node.body.args, key=lambda arg: (arg.attr is not weights, _points(arg.vars)))
    if many.op != "load" or many.attr.dtype not in (BF16, F16, F32) or any(i.reads for i in many.indices):
        return False
    streamed = matching.factorizer.factor(node.body, node.over)
    is_in_memory = streamed is not None and streamed.others == (few,)
    cut = digits(many.indices, [*axes(node.shape), *node.over])
    few, many = (substitute(arg, cut.join) for arg in (few, many))
    used = [var for var in cut.vars if var in many.vars]
    summed = [var for var in used if cut.part[var].vars <= set(node.over)]
    own = [var for var in used if var not in few.vars and var not in summed]
    slots, features = (summed, own) if weights else (own, summed)
    if _points(slots) < _MIN_SLOTS or not features:
        return False
    if is_in_memory and (
        _is_streamable(matching, node) or _points(features) * many.attr.dtype.itemsize % CHUNK_BYTES
    ):
        return False
    order = [*(var for var in used if var not in features), *features]
    stored = stored_operand(editor, many, many.attr.dtype, order, node.source)
    term = Rewriter(cut.part)(apply("mul", few, stored))
    editor.redefine(node, editor.reduce("add", axes(node.shape), node.over, term, node.dtype, node.source))
    return True


def _is_streamable(matching: Matching, node: Reduce) -> bool:
    """Or at least no copy would make it so."""
    found = matching.factorizer.contraction(node)
    if found is None or type(found.stream) is not Stream or not found.stream.is_elementwise:
        return True
    return found.stream.is_chunked_along(found.k) or found.stream.is_chunked_along(found.n)


def _points(vars: frozenset[Var] | list[Var]) -> int:
    return math.prod(sizes_of(vars))
