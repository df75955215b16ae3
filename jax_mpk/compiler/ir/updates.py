"""Sees past a long run of updates to one array, as to the layers of a stacked cache."""

from collections.abc import Sequence

from jax_mpk.compiler.ir.expr import Expr, load
from jax_mpk.compiler.ir.graph import Map, Node, axes
from jax_mpk.compiler.ir.index import Index, indices_of
from jax_mpk.compiler.ir.rewrite import Rewriter, chain
from jax_mpk.compiler.ir.traversal import Memo

_MAX_FORWARDED = 256

Box = tuple[tuple[int, int], ...]  # the lowest and the highest index along each axis


def box_of(indices: Sequence[Index]) -> Box:
    return tuple((index.lo, index.hi) for index in indices)


def are_apart(a: Box, b: Box) -> bool:
    return any(a_hi < b_lo or b_hi < a_lo for (a_lo, a_hi), (b_lo, b_hi) in zip(a, b, strict=True))


class Updates:
    def __init__(self) -> None:
        self._runs = Memo(self._find_run)

    def untouched(self, access: Expr) -> Expr | None:
        """The same element before the run of updates that made its array, if none of them comes near it."""
        run = self._runs(access.attr)
        return load(run[0], access.indices) if run and are_apart(run[1], box_of(access.indices)) else None

    def forwarded(self, access: Expr) -> Expr:
        """The same element of the array that it came from, past the updates and joins at constant places."""
        for _ in range(_MAX_FORWARDED):
            node = access.attr
            if not isinstance(node, Map) or node.body.op != "select" or access.is_tangled:
                break
            move, arm = Rewriter(dict(zip(axes(node.shape), access.indices, strict=True))), node.body
            while arm.op == "select" and (test := move(arm.args[0])).op == "const":
                arm = arm.args[1 if test.value else 2]
            if arm.op != "load" or arm.attr.dtype != node.dtype or any(i.reads for i in arm.indices):
                break
            if (earlier := self.untouched(access) or move(arm)).is_tangled:
                break
            access = earlier
        return access

    def _find_run(self, node: Node) -> tuple[Node, Box] | None:
        """The array before the updates, and a box that holds them all."""
        if not isinstance(node, Map) or node.body.op != "select":
            return None
        (condition, _, old), own = node.body.args, axes(node.shape)
        if old.op != "load" or old.indices != indices_of(own):
            return None
        if (old.attr.shape, old.attr.dtype) != (node.shape, node.dtype):
            return None
        box = dict(zip(own, box_of(old.indices), strict=True))
        for test in chain("and", condition):
            for var in test.vars if test.op == "within" else ():
                if (index := test.indices[0]).terms == ((var, 1),):
                    box[var] = -index.offset, test.attr - 1 - index.offset
        if (earlier := self._runs(old.attr)) is None:
            return old.attr, tuple(box.values())
        ends = zip(box.values(), earlier[1], strict=True)
        return earlier[0], tuple((min(a[0], b[0]), max(a[1], b[1])) for a, b in ends)
