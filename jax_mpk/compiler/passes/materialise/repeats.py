"""Weighs the work that a stage's tasks each recompute against a stage that would do it once."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from jax_mpk.compiler.integers import ceil_div
from jax_mpk.compiler.ir.graph import Node
from jax_mpk.compiler.ir.rewrite import operations_in
from jax_mpk.compiler.ir.traversal import post_order
from jax_mpk.compiler.target import Target


class Repeats:
    """What one task computes and loads, by node. A reader of None is the task itself."""

    def __init__(self, target: Target, cell_bytes: Callable[[Node], int]) -> None:
        self._target, self._cell_bytes = target, cell_bytes
        self._operands: defaultdict[Node | None, dict[Node, None]] = defaultdict(dict)
        self._elements: Counter[Node] = Counter()
        self._terms: Counter[Node] = Counter()  # of the nodes that it computes

    def note_reader(self, reader: Node | None, node: Node) -> None:
        self._operands[reader][node] = None

    def note_elements(self, node: Node, elements: int, terms: int = 0) -> None:
        """With no terms, they are loaded."""
        self._elements[node] += elements
        if terms:
            self._terms[node] += terms

    def costliest(self, tasks: int, workers: int, own: Node | None) -> Node | None:
        """The node whose own stage would save most, if any would save time."""
        tuning, turns = self._target.tuning, ceil_div(tasks, workers)
        least = tuning.hop + tuning.summing_stage + tuning.staging_margin
        times = {node: self._time(node) for node in self._elements}

        def time_under(roots: Iterable[Node], spared: Node | None = None) -> float:
            under = post_order(roots, lambda node: () if node is spared else self._operands.get(node, ()))
            return sum(times.get(node, 0) for node in under if node is not spared)

        def gain(node: Node) -> float:
            if turns * (whole := time_under([node])) < least:
                return 0
            saved = total - time_under(self._operands[None], node) - self._loading_time(node)
            share = max(node.size / self._target.workers, 1) / min(self._elements[node], node.size)
            stored = 2 * node.size * self._cell_bytes(node) / self._target.bandwidth * 1e9
            return turns * saved - (least + whole * share + stored)

        if turns * (total := time_under(self._operands[None])) < least:
            return None
        gains = {node: gain(node) for node in self._terms if node is not own}
        return max((node for node in gains if gains[node] > 0), key=gains.__getitem__, default=None)

    def _time(self, node: Node) -> float:
        if node not in self._terms:
            return self._loading_time(node)
        return self._terms[node] * operations_in(*node.bodies) / self._target.tuning.repeated_rate

    def _loading_time(self, node: Node) -> float:
        return min(self._elements[node], node.size) * self._cell_bytes(node) / self._target.tuning.poll_rate
