"""What a matcher works with."""

from collections.abc import Callable, Sequence

from jax_mpk.compiler.algebra.conditions import Precision
from jax_mpk.compiler.algebra.contraction import Contraction, Factorizer
from jax_mpk.compiler.algebra.parts import Part
from jax_mpk.compiler.algebra.states import States
from jax_mpk.compiler.ir.dataflow import ResultBuffer
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.graph import Input, Node, Reduce, Result, nodes_read
from jax_mpk.compiler.target import Target


class Matching:
    def __init__(
        self,
        editor: Editor,
        results: Sequence[Result],
        may_alias: Callable[[Input, Result], bool],
        target: Target,
    ) -> None:
        self.editor, self.results, self.target = editor, results, target
        self.states = States(editor, may_alias)
        # The results that operations store themselves, by position, and those operations.
        self.updated: dict[int, ResultBuffer] = {}
        self.updaters: list[Node] = []
        self.remainders: dict[int, Sequence[Part]] = {}  # the parts of those results that they leave
        self.factorizer = Factorizer(editor, Precision(editor, self.roots))
        # Why a larger pattern that a reduction seemed to be part of did not take it.
        self.declined: dict[Node, str] = {}
        self.kept_whole: set[Node] = set()  # reductions that are not to be unrolled
        self._contractions: dict[Reduce, Contraction | None] = {}

    @property
    def roots(self) -> list[Node]:
        written = (result.value for at, result in enumerate(self.results) if at not in self.updated)
        left = (part.value for parts in self.remainders.values() for part in parts)
        return [*nodes_read(*written, *left), *self.updaters]

    def refresh(self) -> None:
        """After a rewrite has changed who reads what."""
        self.factorizer.precision = Precision(self.editor, self.roots)

    def update_in_place(self, result: ResultBuffer, operations: Sequence[Node], left: Sequence[Part]) -> None:
        self.updated[result.position], self.remainders[result.position] = result, left
        self.updaters += operations

    def nodes(self) -> list[Node]:
        return self.editor.order(self.roots)

    def reductions(self) -> list[Reduce]:
        """Those that nothing has redefined."""
        return [node for node in self.nodes() if isinstance(node, Reduce) and self.editor.body(node) is None]

    def contraction(self, node: Reduce) -> Contraction | None:
        if node not in self._contractions:
            self._contractions[node] = self.factorizer.contraction(node)
        return self._contractions[node]
