"""Reshapes the reductions that threads would share badly: long ones with few outputs, and short with many."""

import itertools
import math
from collections.abc import Container, Sequence
from functools import partial, reduce

from jax_mpk.compiler.integers import ceil_div, round_up
from jax_mpk.compiler.ir.dataflow import is_heavy
from jax_mpk.compiler.ir.dtypes import compute_type
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import apply, select, within
from jax_mpk.compiler.ir.graph import Node, Pin, Reduce, axes, identity
from jax_mpk.compiler.ir.index import Var, constant, sizes_of
from jax_mpk.compiler.ir.keyed import keyed
from jax_mpk.compiler.ir.relabel import merge
from jax_mpk.compiler.ir.rewrite import substitute
from jax_mpk.compiler.passes.footprint import large_loads
from jax_mpk.compiler.target import Target

_PIECE_MULTIPLE = 256
_VECTOR = 4  # parts that a reader loads at once; spare ones are empty
_MAX_UNROLLED_LENGTH = 16
_MAX_NESTED_TERMS = 32
_MIN_BINS = 8
_MIN_SURVEYED_TERMS = 1 << 17
_TASK_BINS = 1024
_MIN_UNROLLED_OUTPUTS = 512


def unroll_short_reductions(editor: Editor, nodes: Sequence[Node], spared: Container[Node]) -> None:
    """As pointwise work, such as adding up experts, one loads whole vectors and all of them at once.

    Each term repeats the code of the unrolled reductions that it is made from, so such nests are bounded.
    """
    nests: dict[Node, tuple[int, int]] = {}  # each node's level, and the most copies that it has of one term
    for node in nodes:
        # Work of an earlier level, such as a residual stream, is mostly loaded and not repeated.
        level, count = max((nests[operand] for operand in editor.operands(node)), default=(0, 1))
        if (
            isinstance(node, Reduce)
            and editor.body(node) is None
            and node not in spared
            and _should_unroll(node, count)
        ):
            _unroll(editor, node)
            count *= node.length
        nests[node] = (level + 1, 1) if is_heavy(node) or editor.field(node, "pin") else (level, count)


def _should_unroll(node: Reduce, copies: int) -> bool:
    if (
        node.length > min(_MAX_UNROLLED_LENGTH, _MAX_NESTED_TERMS // copies)
        or node.size < _MIN_UNROLLED_OUTPUTS
    ):
        return False
    scatter = keyed(node)
    return not scatter or math.prod(sizes_of(scatter.keys)) < _MIN_UNROLLED_OUTPUTS


def _unroll(editor: Editor, node: Reduce) -> None:
    places = itertools.product(*(map(constant, range(var.size)) for var in node.over))
    terms = [substitute(node.body, dict(zip(node.over, place, strict=True))) for place in places]
    editor.redefine(node, reduce(partial(apply, node.op), terms))


def split_long_reduction(editor: Editor, node: Reduce, target: Target) -> None:
    length, workers = node.length, target.workers
    # One pass serves many bins of a histogram, so it is passes that must fill the workers.
    passes, tuning = _passes_of_histogram(node, target), target.tuning
    # A task must take a run of outputs where memory runs across them, or it would use a part of each sector.
    run = 1 if passes else _run_of_outputs(editor, node, target)
    tasks = passes or ceil_div(node.size, run) * (run > 1)
    is_spread = (
        3 * tasks > 2 * workers if run > 1 else 2 * passes > workers if passes else node.size >= 4 * workers
    )
    if length * run <= tuning.whole_reduction * (1 + (run > 1)) or is_spread:
        if (
            passes * length > tuning.repeated_terms
        ):  # or each reader would make them all, for its own few bins
            editor.pin(node, Pin())
        return
    piece = round_up(ceil_div(length, max(workers // max(tasks, 1), 2)), _PIECE_MULTIPLE)
    count = ceil_div(length, piece)
    part, inner = Var("part", min(round_up(count, _VECTOR), max(count, workers))), Var("inner", piece)
    flat, parts = merge(node.over, "flat")
    at = part.index * piece + inner.index
    body = substitute(substitute(node.body, parts), {flat: at % length})
    body = select(within(at, length), body, identity(node.op, node.dtype))
    outer, wide = axes(node.shape), compute_type(node.dtype)
    pieces = editor.reduce(node.op, [part, *outer], [inner], body, wide, node.source)
    editor.pin(pieces.attr, Pin(order=(*range(1, len(pieces.attr.shape)), 0)))  # readers sum along the parts
    editor.redefine(node, editor.reduce(node.op, outer, [part], pieces, wide, node.source))


def _run_of_outputs(editor: Editor, node: Reduce, target: Target) -> int:
    """How many lie in one run of its largest load."""
    if node.size * node.length < _MIN_SURVEYED_TERMS or node.size == 1:
        return 1
    for largest in large_loads(node.body, editor.body)[:1]:
        if column := largest.runs_along(axes(node.shape)):
            return min(column.size, largest.run(target.tuning.run_bytes))
    return 1


def _passes_of_histogram(node: Reduce, target: Target) -> int:
    """Over its terms, if it is a keyed reduction with more terms than bins. Otherwise 0."""
    terms = keyed(node) if node.size * node.length > target.tuning.repeated_terms else None
    bins = terms.bins if terms else 0
    return node.size // bins * ceil_div(bins, _TASK_BINS) if _MIN_BINS <= bins <= node.length else 0
