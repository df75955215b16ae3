"""The tasks of a write that rereads its array. Each has a box to itself, and reads it before it writes."""

import math
from collections.abc import Sequence

from jax_mpk.compiler.ir.bits import from_bits, is_stored_bits, to_bits
from jax_mpk.compiler.ir.dataflow import Write
from jax_mpk.compiler.ir.dtypes import is_float
from jax_mpk.compiler.ir.expr import Expr, load
from jax_mpk.compiler.ir.index import Var, indices_of, sizes_of
from jax_mpk.compiler.ir.rewrite import Transform
from jax_mpk.compiler.loops import MAX_VECTOR
from jax_mpk.compiler.passes.materialise.builder import TaskBuilder
from jax_mpk.compiler.passes.materialise.transposing import transposed_bytes
from jax_mpk.compiler.target import Target


def owned_extents(write: Write, wanted: Sequence[int], target: Target) -> list[int]:
    """Near those wanted, of boxes that do not overlap, and that are whole where elements change places."""
    sizes = sizes_of(write.vars)
    if not write.rereads:
        pairs = zip(sizes, wanted, strict=True)
        return [min(_divisors(size, own), key=lambda n: max(n / own, 2 * own / n - 1)) for size, own in pairs]
    extents = [size if axis in write.rereads else 1 for axis, size in enumerate(sizes)]
    most = min(math.prod(wanted), transposed_bytes(target) // write.result.dtype.itemsize)
    for axis in (axis for axis in reversed(range(len(sizes))) if axis not in write.rereads):
        room = max(most // math.prod(extents), 1)
        extents[axis] = max(n for n in _divisors(sizes[axis], room) if n <= room)
    return extents


def _divisors(size: int, near: int) -> list[int]:
    """Whole vectors, where they can be."""
    unit = MAX_VECTOR if size % MAX_VECTOR == 0 and near >= MAX_VECTOR else 1
    low = [n for n in range(1, math.isqrt(size) + 1) if size % n == 0]
    return [n for n in (*low, *(size // n for n in low)) if n % unit == 0]


def from_own_element(write: Write, value: Expr) -> Expr:
    """`value`, whose loads of the old array name the written element as the write does."""
    base = write.result.alias
    assert base is not None
    return Transform(lambda part: load(base, write.indices) if part.attr is base else None)(value)


def from_own_box(task: TaskBuilder, box: Sequence[Var], write: Write, value: Expr) -> Expr:
    """`value`, with the old elements from a copy of the task's box in shared memory."""
    base = write.result.alias
    assert base is not None and write.rereads
    old = load(base, write.indices)
    old = to_bits(old, base.dtype) if is_float(base.dtype) else old
    held = task.local("old", sizes_of(box), old.dtype)
    task.assign(box, held, indices_of(box), old)

    def from_the_copy(part: Expr) -> Expr | None:
        access = part.args[0] if is_stored_bits(part) else part
        if access.attr is not base:
            return None
        along = enumerate(zip(box, access.indices, write.indices, strict=True))
        moved = write.rereads or ()
        found = load(held, [at - own.lo if axis in moved else var.index for axis, (var, at, own) in along])
        return from_bits(found, base.dtype) if access is part and is_float(base.dtype) else found

    return Transform(from_the_copy)(value)
