"""`jax_mpk.unpack`."""

from jax_mpk.compiler.formats.lossless import Sides, packed_element
from jax_mpk.compiler.importer.rules.bits import with_const
from jax_mpk.compiler.importer.table import rule
from jax_mpk.compiler.importer.values import Site, Value, axis_indices, axis_vars, opened
from jax_mpk.compiler.ir.expr import apply, clamp, const, select
from jax_mpk.compiler.ir.graph import Input
from jax_mpk.packing import BLOCK

_HALF = BLOCK // 2


def _as_stored(site: Site, array: Value, own_axes: int) -> Value:
    """A load of an input if the array only picks whole matrices from one, and of a map otherwise."""
    expr, own = array.expr, axis_indices(array.shape)[-own_axes:]
    while (inner := opened(expr)) is not expr:
        expr = inner
    if (
        expr.op == "load"
        and isinstance(expr.attr, Input)
        and expr.attr.shape[-own_axes:] == array.shape[-own_axes:]
    ):
        chooses = frozenset().union(*(index.vars for index in expr.indices[:-own_axes]))
        if expr.indices[-own_axes:] == own and chooses.isdisjoint(axis_vars(array.shape)[-own_axes:]):
            return array._replace(expr=expr)
    return array._replace(expr=site.graph.node(axis_vars(array.shape), array.expr, array.dtype, site.source))


@rule("unpack_lossless")
def _unpack(site: Site, *arrays: Value) -> Value:
    words, escapes, rows, columns, spilled = (
        _as_stored(site, array, own) for array, own in zip(arrays, (3, 2, 2, 2, 3), strict=True)
    )
    *stack, row, column = site.indices
    block, place = (*stack, row // BLOCK, column // BLOCK), row % _HALF * _HALF + column % _HALF
    escape = escapes.at(block)
    # Blocks that are not spilled all read the same line.
    is_listed = with_const("ne", with_const("and", escape, 255), 0)
    slot = select(is_listed, const(1, escape.dtype), with_const("shift_right_logical", escape, 8))
    slot = apply("sub", with_const("max", slot, 1), const(1, slot.dtype))
    sides = Sides(
        escape,
        rows.at((*stack, row // BLOCK, row % BLOCK)),
        columns.at((*stack, column // BLOCK, column % BLOCK)),
        spilled.at((*stack, clamp(slot, 0, spilled.shape[-3] - 1), row % BLOCK, column % BLOCK)),
    )
    planes = [words.at((*block, place + plane * _HALF * _HALF)) for plane in range(3)]
    return site.map(packed_element(planes, sides, row, column))
