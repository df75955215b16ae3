"""Finds low-rank adapters: `x @ W + (x @ A) @ B`, in any einsum.

`x @ A` is a small product that runs beside `x @ W`, and is done first. Its few numbers reach the epilogue of
the large one, where light work multiplies them by that task's columns of B. So nothing waits for another hop.
"""

from collections.abc import Iterator, Mapping, Sequence

from jax_mpk.compiler.algebra.matching import Matching
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.graph import Node, Reduce

_LOW = 4  # how many times shorter than the others the sum over the rank is, at least
_MAX_MAPS = 8  # between two of the three products


def find_adapters(matching: Matching) -> dict[Reduce, Reduce]:
    """Each product with B that is better done as light work, and the product with A that it reads."""
    editor, target, found = matching.editor, matching.target, {}
    consumers = matching.factorizer.precision.consumers
    for node in matching.reductions():
        if _is_product(node) and node.size * node.length <= target.tuning.adapter_terms * target.workers:
            first = [each for each in _origins(editor, node) if each.length >= _LOW * node.length]
            is_low = len(first) == 1 and 2 * first[0].size <= node.size
            if is_low and _is_added_to_a_longer_one(editor, consumers, node):
                found[node] = first[0]
    return found


def _is_product(node: Node) -> bool:
    return isinstance(node, Reduce) and (node.op, node.body.op) == ("add", "mul")


def _origins(editor: Editor, node: Node) -> Iterator[Reduce]:
    """The products from which a few maps make its operands."""
    found = list(editor.operands(node))
    for at, each in enumerate(found):
        if editor.body(each) is None:
            yield from [each] if isinstance(each, Reduce) and _is_product(each) else []
        elif at < _MAX_MAPS:
            found += [operand for operand in editor.operands(each) if operand not in found]


def _is_added_to_a_longer_one(editor: Editor, consumers: Mapping[Node, Sequence[Node]], own: Reduce) -> bool:
    node: Node = own
    for _ in range(_MAX_MAPS):
        readers = consumers.get(node, ())
        if len(readers) != 1 or (body := editor.body(node := readers[0])) is None:
            return False
        others = (other for other in _origins(editor, node) if other.size >= own.size)
        if body.op in ("add", "sub") and any(other.length >= _LOW * own.length for other in others):
            return True
    return False
