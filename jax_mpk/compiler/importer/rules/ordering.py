"""Primitives that rank elements. Each compares unsigned keys that are ordered as the elements are."""

import math
from collections.abc import Sequence

import numpy as np

from jax_mpk.compiler.importer.rules.bits import high_word, pack, with_const
from jax_mpk.compiler.importer.rules.views import concatenated
from jax_mpk.compiler.importer.steps import Step
from jax_mpk.compiler.importer.table import Lowering, rule
from jax_mpk.compiler.importer.values import (
    I64,
    Site,
    Value,
    axis_indices,
    axis_vars,
    index_value,
    inserted,
    replaced,
)
from jax_mpk.compiler.ir.bits import from_bits, to_bits, unsigned
from jax_mpk.compiler.ir.dtypes import I32, U32, U64, DType, is_float
from jax_mpk.compiler.ir.expr import Expr, apply, cast, clamp, const, from_index, select
from jax_mpk.compiler.ir.index import Index, Var
from jax_mpk.compiler.ir.sorting import Sorter, key_of, position_in, word_in

_MAX_SORTED = 1 << 30  # a position, padded, must fit in 31 bits
_MAX_COUNTED = 256  # along an axis whose ranks are counted, which is the square of that in work
_FEW = 16
_COMPARISONS_A_TURN = 2048  # that a task makes sooner than it finishes one more reduction


def _sign_bit(dtype: DType) -> int:
    return 1 << 8 * dtype.itemsize - 1


def _key(x: Expr) -> Expr:
    """A key of 32 or 64 bits. Floats take their total order: -NaN, -inf, ..., -0, +0, ..., inf, NaN."""
    if is_float(x.dtype):
        bits = to_bits(x, x.dtype)
        negative = with_const("shift_right_arithmetic", bits, 8 * x.dtype.itemsize - 1)
        return apply("xor", bits, with_const("or", negative, _sign_bit(x.dtype)))
    wide = U64 if x.dtype.itemsize == 8 else U32
    return with_const("xor", cast(x, wide), _sign_bit(wide)) if x.dtype.kind == "i" else cast(x, wide)


def _from_key(key: Expr, dtype: DType) -> Expr:
    if is_float(dtype):
        negative = with_const("shift_right_arithmetic", apply("not", key), 8 * dtype.itemsize - 1)
        return from_bits(apply("xor", key, with_const("or", negative, _sign_bit(dtype))), dtype)
    return cast(with_const("xor", key, _sign_bit(key.dtype)) if dtype.kind == "i" else key, dtype)


def _numeric_key(x: Expr, descending: bool = False) -> Expr:
    """As `_key`, but the two zeros are equal, and every NaN has the highest key."""
    key = _key(apply("add", x, const(0, x.dtype)) if is_float(x.dtype) else x)  # -0 + 0 is +0
    key = apply("not", key) if descending else key
    if not is_float(x.dtype):
        return key
    return select(apply("ne", x, x), const(np.iinfo(unsigned(x.dtype)).max, key.dtype), key)


def _with_position(key: Expr, position: Index) -> Expr:
    """Of two equal keys, the earlier becomes the larger."""
    return pack(key, apply("not", index_value(position, U32)))


def _position_in(packed: Expr, dtype: DType) -> Expr:
    return cast(apply("not", cast(packed, U32)), dtype)


def _in_total_order(op: str) -> Lowering:
    return lambda site, a, b: site.map(apply(op, _key(a.rounded.expr), _key(b.rounded.expr)))


for _op in ("lt", "le"):
    rule(f"{_op}_to")(_in_total_order(_op))


def _arg_extreme(smallest: bool) -> Lowering:
    def lower(site: Site, x: Value) -> Value:
        (axis,) = site.params["axes"]
        along = Var("r0", x.shape[axis])
        key = _numeric_key(x.rounded.at(inserted(site.indices, axis, along.index)), smallest)
        if key.dtype == U32 and along.size <= 2**32:
            best = site.reduce("max", [along], _with_position(key, along.index), dtype=U64)
            return site.map(_position_in(best.expr, site.dtype))
        is_best = apply("eq", key, site.reduce("max", [along], key, dtype=key.dtype).expr)
        candidate = select(is_best, index_value(along.index, I64), const(along.size, I64))
        return site.map(cast(site.reduce("min", [along], candidate, dtype=I64).expr, site.dtype))

    return lower


rule("argmax")(_arg_extreme(smallest=False))
rule("argmin")(_arg_extreme(smallest=True))


def _sorted_positions(site: Site, keys: Sequence[Value], axis: int, count: int) -> Value:
    """Where the first `count` elements of a stable ascending sort come from."""
    shape = keys[0].shape
    if shape[axis] > _MAX_COUNTED:
        return _positions_by_merging(site, keys, axis, count)
    indices, other = axis_indices(shape), Var("r0", shape[axis])
    precedes = apply("lt", from_index(other.index), from_index(indices[axis]))
    for key in reversed(keys):
        theirs = key.at(replaced(indices, axis, other.index))
        precedes = select(apply("eq", theirs, key.expr), precedes, apply("lt", theirs, key.expr))
    ranks = site.reduce("add", [other], cast(precedes, I32), shape, I32)
    shape = replaced(shape, axis, count)
    indices = axis_indices(shape)
    lands_here = apply("eq", from_index(indices[axis]), ranks.at(replaced(indices, axis, other.index)))
    return site.reduce("max", [other], select(lands_here, from_index(other.index), const(0, I32)), shape, I32)


def _smallest_keys(site: Site, word: Value, axis: int, count: int) -> Expr:
    """The first `count` of an array of 32-bit words in ascending order, each above its position."""
    rows = replaced(axis_vars(word.shape), axis)
    sorter, indices = Sorter(site.graph, rows, site.source), axis_indices(replaced(word.shape, axis, count))
    keys = sorter.smallest(
        lambda at: key_of(word.at(replaced(indices, axis, at)), at), word.shape[axis], count
    )
    return keys(indices[axis])


def _positions_by_merging(site: Site, keys: Sequence[Value], axis: int, count: int) -> Value:
    """One stable sort for each word of the keys, from the least significant up."""
    words = [
        key._replace(dtype=U32, expr=word)
        for key in keys
        for word in ([high_word(key.expr), cast(key.expr, U32)] if key.dtype == U64 else [key.expr])
    ]
    positions: Value | None = None
    while words:
        word = _taken(site, words.pop(), positions, axis) if positions else words.pop()
        shape = word.shape if words else replaced(word.shape, axis, count)
        order = site.map(position_in(_smallest_keys(site, word, axis, shape[axis])), shape, I32)
        positions = _taken(site, positions, order, axis) if positions else order
    assert positions is not None
    return positions


def _taken(site: Site, x: Value, positions: Value, axis: int) -> Value:
    where = replaced(axis_indices(positions.shape), axis, clamp(positions.expr, 0, x.shape[axis] - 1))
    return site.map(x.at(where), positions.shape, x.dtype)


def _short_enough_to_sort(step: Step) -> str | None:
    shape = step.inputs[0].aval.shape
    size = shape[step.params.get("dimension", _top_axis(step.params, len(shape)))]
    return f"it orders at most {_MAX_SORTED:,} elements" if size > _MAX_SORTED else None


@rule("sort", limit=_short_enough_to_sort)
def _sort(site: Site, *operands: Value) -> list[Value]:
    axis = site.params["dimension"]
    bodies = [_numeric_key(x.rounded.expr) for x in operands[: site.params["num_keys"]]]
    keys = [site.map(body, dtype=body.dtype) for body in bodies]
    positions = _sorted_positions(site, keys, axis, site.shape[axis])
    return [_taken(site, x, positions, axis) for x in operands]


def _top_axis(params: dict[str, int], rank: int) -> int:
    return params.get("axis", params.get("reduction_dimension", -1)) % rank


def _aggregates(step: Step) -> str | None:
    if not step.params.get("aggregate_to_topk", True):
        return "aggregate_to_topk must be true"
    return _short_enough_to_sort(step)


@rule("top_k", "approx_top_k", limit=_aggregates)
def _top_k(site: Site, x: Value) -> list[Value]:
    axis, k = _top_axis(site.params, len(x.shape)), site.params["k"]
    size, index_type = x.shape[axis], site.results[1].dtype

    def oriented(key: Expr) -> Expr:
        return key if site.params.get("is_max_k", True) else apply("not", key)

    key = oriented(_key(x.rounded.expr))
    if key.dtype == U64 or (k > _FEW and size < _MAX_COUNTED):
        positions = _sorted_positions(site, [site.map(apply("not", key), x.shape, key.dtype)], axis, k)
        return [
            _taken(site, x, positions, axis),
            site.map(cast(positions.expr, index_type), dtype=index_type),
        ]
    if k > 2 and size >= _MAX_COUNTED:
        best = _smallest_keys(site, site.map(apply("not", key), x.shape, U32), axis, k)
        values = site.map(_from_key(oriented(apply("not", word_in(best))), x.expr.dtype))
        return [values, site.map(cast(position_in(best), index_type), dtype=index_type)]
    packed = site.map(_with_position(key, axis_indices(x.shape)[axis]), x.shape, U64)
    is_few_to_compare = k > 2 and math.prod(x.shape) * size <= k * _COMPARISONS_A_TURN
    top = (_largest_by_rank if is_few_to_compare else _largest_in_turn)(site, packed, axis, k).expr
    values = site.map(_from_key(oriented(high_word(top)), x.expr.dtype))
    return [values, site.map(_position_in(top, index_type), dtype=index_type)]


def _largest_in_turn(site: Site, keys: Value, axis: int, count: int) -> Value:
    """Of distinct keys, in falling order."""
    along, shape = Var("r0", keys.shape[axis]), replaced(keys.shape, axis, 1)
    candidate = keys.at(replaced(axis_indices(shape), axis, along.index))
    best = [site.reduce("max", [along], candidate, shape, U64)]
    while len(best) < count:
        below = select(apply("lt", candidate, best[-1].expr), candidate, const(0, U64))
        best.append(site.reduce("max", [along], below, shape, U64))
    return concatenated(site, best, axis)


def _largest_by_rank(site: Site, keys: Value, axis: int, count: int) -> Value:
    """The same in two reductions, by comparing every key with every other."""
    along, shape = Var("r0", keys.shape[axis]), replaced(keys.shape, axis, count)
    is_above = apply("lt", keys.expr, keys.at(replaced(axis_indices(keys.shape), axis, along.index)))
    ranks = site.reduce("add", [along], cast(is_above, I32), keys.shape, I32)
    indices = axis_indices(shape)
    others = replaced(indices, axis, along.index)
    lands_here = apply("eq", from_index(indices[axis]), ranks.at(others))
    return site.reduce("max", [along], select(lands_here, keys.at(others), const(0, U64)), shape, U64)
