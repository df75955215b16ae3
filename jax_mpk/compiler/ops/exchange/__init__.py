"""The exchange between devices: each rank pushes its part of an array to all, and receives all of theirs."""

from jax_mpk.compiler.algebra.matching import Matching
from jax_mpk.compiler.ir.expr import load
from jax_mpk.compiler.ir.graph import Gathered, axes
from jax_mpk.compiler.ir.index import ZERO, Var
from jax_mpk.compiler.ops.base import Matcher
from jax_mpk.compiler.ops.exchange.node import Exchange


def _match(matching: Matching) -> None:
    editor = matching.editor
    for node in matching.nodes():
        if isinstance(node, Gathered):
            head = editor.next_number(), (1, 1, node.size), node.dtype, node.source
            exchange = Exchange(*head, Var("g", 1), Var("m", 1), *node.over, node.body, node.rank)
            editor.redefine(node, load(exchange, (ZERO, ZERO, axes(node.shape)[0].index)))


MATCHER = Matcher(0, _match)
