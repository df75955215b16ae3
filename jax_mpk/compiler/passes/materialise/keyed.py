"""Fills a task's table of a keyed reduction in one pass over its terms, not one for each element."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_mpk.compiler.integers import ceil_div
from jax_mpk.compiler.ir.dtypes import DType, compute_type, is_integer
from jax_mpk.compiler.ir.expr import Expr, all_of, clamp, from_index, within
from jax_mpk.compiler.ir.graph import Reduce, axes
from jax_mpk.compiler.ir.index import Index, Var, flatten, linear, sizes_of, unflatten
from jax_mpk.compiler.ir.keyed import keyed
from jax_mpk.compiler.ir.rewrite import Bindings, Rewriter
from jax_mpk.compiler.target import Target

_MIN_GAIN = 8
_MIN_TERMS = 8192  # fewer take no longer than clearing the table does
_MIN_STAGE_TERMS = 1 << 18
_MIN_ELEMENTS = 256  # of a task
_RUN = 16  # neighbours along a window, which share their sectors of memory
_MAX_TABLE_BYTES = 32 << 10
_ATOMIC_OPS = frozenset({"add", "min", "max", "and", "or", "xor"})


class Pass(NamedTuple):
    """For all `vars` where `guard` holds, `value` joins the table's element at `indices`."""

    vars: tuple[Var, ...]
    indices: tuple[Index, ...]
    value: Expr
    guard: Expr

    @property
    def terms(self) -> int:
        return math.prod(sizes_of(self.vars))


def parts_of(op: str, dtype: DType, target: Target) -> int:
    """Atomics give integers the same bits in any order. Otherwise each warp fills a table of its own."""
    return 1 if op in _ATOMIC_OPS and is_integer(dtype) and dtype.itemsize == 4 else target.tuning.warps


def _most_elements(node: Reduce, target: Target) -> int:
    """Of one task's table."""
    dtype = compute_type(node.dtype)
    room = min(_MAX_TABLE_BYTES, target.local_bytes // 2)
    return min(room // parts_of(node.op, dtype, target), target.tuning.table_bytes) // dtype.itemsize


def is_worth_keys(node: Reduce) -> bool:
    terms = keyed(node) if node.size * node.length >= _MIN_STAGE_TERMS else None
    return terms is not None and terms.bins >= _MIN_GAIN


def keyed_extents(vars: Sequence[Var], nodes: Sequence[Reduce], target: Target) -> list[int]:
    """A task's box in an array made from these reductions. Its keyed axes are long: they cost no terms."""
    node, shape = nodes[0], sizes_of(vars)
    terms, last = keyed(node), len(shape) - 1
    own = zip(axes(node.shape), [axis for axis, size in enumerate(shape) if size > 1], strict=False)
    is_aligned = terms and tuple(size for size in shape if size > 1) == node.shape
    first = [axis for var, axis in own if var in terms.keys][::-1] if terms and is_aligned else [last]
    most = min(_most_elements(node, target) for node in nodes)
    remaining = min(max(1 << (ceil_div(node.size, target.workers) - 1).bit_length(), _MIN_ELEMENTS), most)
    extents = [1] * len(shape)
    extents[last] = 1 if last in first else min(shape[last], _RUN)
    for axis in dict.fromkeys([*first, *range(last, -1, -1)]):
        others = math.prod(extents) // extents[axis]
        extents[axis] = max(extents[axis], min(shape[axis], remaining // others))
    return extents


def one_pass(
    node: Reduce, table: Sequence[Var], places: Sequence[Index], over: Var, parts: Bindings, target: Target
) -> Pass | None:
    """For the elements at `places`, as `table` varies. `parts` gives the node's own variables from `over`."""
    terms, size = keyed(node), math.prod(sizes_of(table))
    if not terms or size * over.size < _MIN_TERMS or size > _most_elements(node, target):
        return None
    bindings = dict(zip(axes(node.shape), places, strict=True)) | dict(parts)
    move, tests = Rewriter(bindings), []
    solved: dict[Var, Index] = {}
    for axis, key in terms.keys.items():
        place, lands = bindings[axis], clamp(move(key), -1, axis.size)
        own = [atom for atom, _ in place.terms if isinstance(atom, Var) and atom in table]
        inside, count = flatten([var.index for var in own], sizes_of(own)), math.prod(sizes_of(own))
        first = linear((*place.terms, *((atom, -scale) for atom, scale in inside.terms)), place.offset)
        is_shared = any(not index.vars.isdisjoint(own) for a, index in bindings.items() if a is not axis)
        if is_shared or not first.vars.isdisjoint(table):
            return None
        tests.append(within(lands - first, count))
        solved |= zip(
            own, unflatten(clamp(from_index(lands - first), 0, count - 1), sizes_of(own)), strict=True
        )
    if math.prod(sizes_of(solved)) < _MIN_GAIN:
        return None
    finish, free = Rewriter(solved), [var for var in table if var not in solved]
    # Neighbouring threads take neighbouring elements of a window, or else neighbouring terms.
    is_window = table[-1] in free
    guard = all_of([*tests, finish(move(terms.condition))])
    indices = tuple(finish.index(var.index) for var in table)
    return Pass((over, *free) if is_window else (*free, over), indices, finish(move(terms.value)), guard)
