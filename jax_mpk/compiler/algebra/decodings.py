"""Finds the values that are a function of one stored byte or word, such as an unpacked nibble."""

from jax_mpk.compiler.formats.codes import is_word
from jax_mpk.compiler.formats.streams import Stream, element, is_large
from jax_mpk.compiler.formats.tables import Table
from jax_mpk.compiler.ir.dtypes import is_integer
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import FALSE, Expr, undefined
from jax_mpk.compiler.ir.graph import Node
from jax_mpk.compiler.ir.index import flatten
from jax_mpk.compiler.ir.rewrite import Transform
from jax_mpk.compiler.ir.traversal import Memo

_MAX_NODES = 48
_CUTS = ("shift_right_logical", "shift_right_arithmetic", "and")
_OTHER_DATA: frozenset[Node | None] = frozenset([None])


class Decodings:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._sources = Memo(self._find_sources)
        self._word = Memo(self._find_word)

    def is_code(self, expr: Expr) -> bool:
        sources = self._sources(expr)
        return len(sources) == 1 and None not in sources

    def stream(self, expr: Expr) -> Stream | None:
        """For a code. Its decoding may vary with the position, too."""
        raws: set[Expr] = set()
        opened_nodes: set[Node] = set()

        def rule(part: Expr) -> Expr | None:
            if part.op != "load":
                return None
            if isinstance(table := part.attr, Table):
                return table.entry(flatten([to_decoding.index(at) for at in part.indices], table.shape))
            if len(opened_nodes) < _MAX_NODES and (opened := self._editor.open(part)):
                opened_nodes.add(part.attr)
                return to_decoding(opened)
            raws.add(part)
            return element(part.attr.dtype)

        to_decoding = Transform(rule)
        decode = to_decoding(expr)
        if len(raws) != 1 or len(opened_nodes) == _MAX_NODES:
            return None
        (raw,) = raws
        return Stream(raw, FALSE, undefined(raw.dtype), decode) if is_large(raw.attr) else None

    def _find_sources(self, expr: Expr) -> frozenset[Node | None]:
        """The large array that a value is decoded from, if any; None for several, or for other data."""
        operands, sources = expr.operands, frozenset[Node | None]()
        if expr.op == "load":
            if body := self._editor.body(node := expr.attr):
                sources = self._sources(body)
            elif not isinstance(node, Table):
                sources = frozenset([node]) if is_large(node) and node.dtype.itemsize == 1 else _OTHER_DATA
            if sources:  # its indices may pick a matrix; only a table's are part of a decoding
                return sources
        elif expr.op in _CUTS and (word := self._word(expr.args[0])):
            # Whole words are more likely positions or tokens, so only one that is cut counts.
            operands, sources = expr.args[1:], frozenset([word])
        sources = sources.union(*[self._sources(operand) for operand in operands if operand.reads])
        return sources if len(sources) < 2 else _OTHER_DATA

    def _find_word(self, expr: Expr) -> Node | None:
        """The large array of words whose bits these are."""
        if not is_integer(expr.dtype):
            return None
        if expr.op == "load":
            if body := self._editor.body(node := expr.attr):
                return self._word(body)
            return node if is_large(node) and is_word(node.dtype) else None
        return self._word(expr.args[0]) if expr.op in ("cast", "shift_left") else None
