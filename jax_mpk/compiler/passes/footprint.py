"""Finds how the large loads behind a value lie in memory, before any task is built for it."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from jax_mpk.compiler.ir.editor import levels_of
from jax_mpk.compiler.ir.expr import Expr
from jax_mpk.compiler.ir.graph import Node, Reduce, body_at
from jax_mpk.compiler.ir.index import Index, Var, flatten, indices_of, sizes_of, variables
from jax_mpk.compiler.ir.layout import runs_along
from jax_mpk.compiler.ir.rewrite import Rewriter, distinct, loads, substitute
from jax_mpk.compiler.ir.traversal import Memo

_MAX_OPENED = 128
_LIKE_SIZES = 4  # times apart, at most


class Footprint(NamedTuple):
    access: Expr
    elements: int

    @property
    def address(self) -> Index:
        return flatten(self.access.indices, self.access.attr.shape)

    def run(self, nbytes: int) -> int:
        """How many of its elements make so many bytes."""
        return max(nbytes // self.access.attr.dtype.itemsize, 1)

    def runs_along(self, vars: Iterable[Var]) -> Var | None:
        return next((var for var in vars if var in self.access.vars and runs_along(self.address, var)), None)


def large_loads(value: Expr, body_of: Callable[[Node], Expr | None]) -> Sequence[Footprint]:
    """From the largest down. `body_of` gives the term of each map or reduction that would be recomputed."""

    def opened(access: Expr) -> Expr:
        node = access.attr
        if (body := body_of(node)) is None or access.is_tangled or memo.begun > _MAX_OPENED:
            return access
        if isinstance(node, Reduce) and body is node.body:
            own = variables(f"r{node.number}x", sizes_of(node.over))
            body = substitute(body, dict(zip(node.over, indices_of(own), strict=True)))
        return body_at(access, body, memo)

    memo = Memo(opened, lambda access: levels_of(body_of(access.attr)))
    found = [Footprint(access, distinct(access)) for access in loads(Rewriter({}, memo)(value))]
    found.sort(key=lambda each: -each.elements)
    return [each for each in found if _LIKE_SIZES * each.elements >= found[0].elements]
