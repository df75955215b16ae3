"""The prefix sums of a histogram of a few keys, such as the rows that go to each expert."""

from functools import partial, reduce

from jax_mpk.compiler.importer.values import Site, Value, axis_vars, opened
from jax_mpk.compiler.ir.dtypes import I32
from jax_mpk.compiler.ir.expr import Expr, apply, const, from_index, select
from jax_mpk.compiler.ir.keyed import window_of

_ZERO = const(0, I32)


def running_counts(site: Site, x: Value, axis: int) -> Value | None:
    """If `x` is a chain of additions to single bins, a prefix adds up those whose bin it has reached."""
    var, body = axis_vars(x.shape)[axis], x.expr
    if x.dtype != I32:
        return None
    while (inner := opened(body)) is not body:
        body = inner
    terms: list[Expr] = []
    while body is not _ZERO:
        if body.op != "select":
            return None
        hit, added, body = body.args
        (key, size), amount = window_of(hit, var), _difference(added, body)
        if key is None or size != 1 or key.dtype != I32 or amount is None or var in amount.vars:
            return None
        is_reached = apply("and", apply("le", _ZERO, key), apply("le", key, from_index(var.index)))
        terms.append(select(is_reached, amount, _ZERO))
    return site.map(reduce(partial(apply, "add"), terms, _ZERO), x.shape, I32)


def _difference(total: Expr, part: Expr) -> Expr | None:
    if part is _ZERO:
        return total
    return total.args[total.args[0] is part] if total.op == "add" and part in total.args else None
