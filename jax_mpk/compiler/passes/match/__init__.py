"""Match: finds the heavy operations, and the results that can be written in place."""

from collections.abc import Callable, Sequence

from jax_mpk.compiler import ops
from jax_mpk.compiler.algebra.matching import Matching
from jax_mpk.compiler.ir.dataflow import Dataflow, Write, is_heavy, roots_of
from jax_mpk.compiler.ir.dtypes import NARROW_FLOATS
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.graph import Graph, Input, Node, Result
from jax_mpk.compiler.passes.match.blends import select_blended_places
from jax_mpk.compiler.passes.match.reductions import split_long_reduction, unroll_short_reductions
from jax_mpk.compiler.passes.match.scatters import search_patched_rows
from jax_mpk.compiler.passes.match.writes import WritePlanner
from jax_mpk.compiler.target import Target


def match(graph: Graph, target: Target, may_alias: Callable[[Input, Result], bool]) -> Dataflow:
    editor = Editor(graph.order)
    matching = Matching(editor, graph.computed, may_alias, target)
    select_blended_places(matching)
    for matcher in ops.matchers():
        matcher.normalise(matching)
    for matcher in ops.matchers():
        matcher.match(matching)
    for node in matching.reductions():
        split_long_reduction(editor, node, target)
    unroll_short_reductions(editor, matching.nodes(), matching.kept_whole)
    results, planned = WritePlanner(matching).plan()
    writes: Sequence[Write] = planned
    for matcher in ops.matchers():
        writes = matcher.revise(matching, writes)
    for operation in filter(is_heavy, matching.nodes()):
        search_patched_rows(editor, operation)
    _round_shared_nodes(editor, [*roots_of(writes), *matching.updaters])
    return editor.finish(results, writes, matching.updaters)


def _round_shared_nodes(editor: Editor, roots: list[Node]) -> None:
    """Two readers may each recompute a narrow node, or load it, and must get the same value."""
    is_root = dict.fromkeys(roots)
    for node, readers in editor.consumers(editor.order(roots)).items():
        is_shared = len(readers) + (node in is_root) > 1 and not isinstance(node, Input)
        if is_shared and editor.field(node, "dtype") in NARROW_FLOATS:
            editor.update(node, is_rounded=True)
