"""Lossless packing of bfloat16 matrices in about 12 bits a weight. docs/lossless.md has the format."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

Tree = TypeVar("Tree")

BLOCK = 16  # rows and columns: one operand of a tensor core
_HALF = BLOCK // 2
_BLOCK_WORDS = 3 * _HALF * _HALF
_CODES = 15  # exponents in a window; the sixteenth code is for zeros
_BIAS = 127
_LEAST_ELEMENTS = 1 << 18  # smaller matrices wait for latency, not for bytes
_LEAST_SIDE = 256  # a shorter axis before the last counts as heads, not as a matrix's rows
_BLOCKS_PER_SPILL = 512  # the usual room, which lets layers agree in shape
_MOST_SPILLED = 1 / 16
_ELEMENTS_AT_ONCE = 1 << 23


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A packed matrix, or a stack of them. Its arrays share the stack's axes, so a scan may run over them."""

    words: Array  # [..., rows / 16, columns / 16, 192]
    escapes: Array  # [..., rows / 16, columns / 16]
    row_scales: Array  # [..., rows / 16, 16]
    column_scales: Array  # [..., columns / 16, 16]
    spilled: Array  # [..., room, 16, 16]
    matrix_shape: tuple[int, ...] = field(metadata={"static": True})

    @property
    def arrays(self) -> tuple[Array, ...]:
        return self.words, self.escapes, self.row_scales, self.column_scales, self.spilled

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.words.shape[:-3], *self.matrix_shape

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(jnp.bfloat16)

    @property
    def nbytes(self) -> int:
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in self.arrays)


def pack(tree: Tree) -> Tree:
    """The tree with each large bfloat16 matrix in about 12 bits a weight. `unpack` restores every bit.

    Any other leaf, and a matrix that would not gain, stays as it is. Shapes give shapes.
    """
    return jax.tree.map(_pack_leaf, tree, is_leaf=_is_packed)


def unpack(tree: Tree) -> Tree:
    """The tree that was packed. In a megakernel, products decode their weights as they read them."""
    return jax.tree.map(_unpack_leaf, tree, is_leaf=_is_packed)


def _is_packed(leaf: Any) -> bool:
    return isinstance(leaf, Packed)


def _as_matrices(shape: tuple[int, ...]) -> tuple[tuple[int, ...], int, int]:
    """A stack's shape, its rows and its columns. An axis of heads joins the smaller of its neighbours."""
    *stack, rows, columns = shape
    if stack and rows < _LEAST_SIDE:
        outer = stack.pop()
        rows, columns = (outer, rows * columns) if columns < outer else (outer * rows, columns)
    return tuple(stack), rows, columns


def _pack_leaf(leaf: Any) -> Any:
    if _is_packed(leaf) or getattr(leaf, "dtype", None) != jnp.bfloat16 or len(leaf.shape) < 2:
        return leaf
    _, rows, columns = _as_matrices(leaf.shape)
    if math.prod(leaf.shape) < _LEAST_ELEMENTS or rows % BLOCK or columns % BLOCK:
        return leaf
    blocks = rows * columns // BLOCK**2
    room = max(2, math.ceil(blocks / _BLOCKS_PER_SPILL))
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError("pack chooses shapes from the weights' values, so call it outside jit.")
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return (
            jax.eval_shape(partial(_encode, room=room), leaf)[0] if room <= _MOST_SPILLED * blocks else leaf
        )
    packed, needed = _encode(leaf, room)
    if max(room, needed := int(needed)) > _MOST_SPILLED * blocks:
        return leaf
    return packed if needed <= room else _encode(leaf, room << (math.ceil(needed / room) - 1).bit_length())[0]


@partial(jax.jit, static_argnames="room")
def _encode(weights: Array, room: int) -> tuple[Packed, Array]:
    """With the most blocks that any matrix spills. The result is whole only if `room` holds that many."""
    stack, rows, columns = _as_matrices(weights.shape)
    bits = lax.bitcast_convert_type(weights, jnp.uint16)
    blocks = bits.reshape(-1, rows // BLOCK, BLOCK, columns // BLOCK, BLOCK)
    *arrays, needed = lax.map(partial(_encode_matrix, room=room), blocks)
    stacked: list[Any] = [array.reshape(*stack, *array.shape[1:]) for array in arrays]
    return Packed(*stacked, matrix_shape=weights.shape[len(stack) :]), needed.max()  # type: ignore[misc]


def _encode_matrix(bits: Array, room: int) -> tuple[Array, ...]:
    """Of the bits [rows / 16, 16, columns / 16, 16]. It takes a few strips of 16 rows at a time."""
    most = max(1, _ELEMENTS_AT_ONCE // math.prod(bits.shape[1:]))
    at_once = max(n for n in range(1, most + 1) if len(bits) % n == 0)  # a remainder would copy the matrix

    def each_strip(work: Callable[..., Any], *others: Array) -> Any:
        return lax.map(lambda strips: work(*strips), (bits, *others), batch_size=at_once)

    # Measured against its columns' means, a row's top is not set by a few large columns.
    exponents, is_normal = _exponents(bits)
    typical = exponents.sum((0, 1), where=is_normal) // jnp.maximum(is_normal.sum((0, 1)), 1)
    rows, tops = each_strip(partial(_row_shifts, offsets=typical - typical.max()))
    columns = jnp.where(typical > 0, tops.max(0) - _CODES, 0).clip(1 - _BIAS, 0)
    words, escapes, spills = each_strip(partial(_encode_strip, columns=columns), rows)

    slots = spills.cumsum(dtype=jnp.uint32).reshape(spills.shape)
    block_rows, block_columns = jnp.nonzero(spills, size=room)
    scales = (((shifts + _BIAS) << 7).astype(jnp.uint16) for shifts in (rows, columns))
    spilled = bits[block_rows, :, block_columns]
    return words, jnp.where(spills, slots << 8, escapes), *scales, spilled, spills.sum()


def _exponents(bits: Array) -> tuple[Array, Array]:
    exponents = (bits >> 7 & 255).astype(jnp.int32)
    return exponents, (exponents > 0) & (exponents < 255)


def _row_shifts(strip: Array, offsets: Array) -> tuple[Array, Array]:
    """With each column's top exponent after them. A window lies just above its row's and column's shifts."""
    exponents, is_normal = _exponents(strip)
    rows = ((exponents - offsets).max((1, 2), where=is_normal, initial=0) - _CODES).clip(0, _BIAS)
    tops = (exponents - rows[:, None, None]).max(0, where=is_normal, initial=-255)
    return rows, tops.astype(jnp.int16)


def _encode_strip(strip: Array, rows: Array, columns: Array) -> tuple[Array, Array, Array]:
    """For each block: its words, its escapes, and whether it must be spilled."""
    exponents, is_zero = _exponents(strip)[0], strip & 0x7FFF == 0
    shifts = rows[:, None, None] + columns
    codes = jnp.where(is_zero, 0, (exponents - shifts).clip(1, _CODES))
    flips = jnp.where(is_zero, 0, exponents ^ (codes + shifts)).astype(jnp.uint32)
    places = jnp.arange(BLOCK * BLOCK, dtype=jnp.uint32).reshape(BLOCK, 1, BLOCK)
    entries, is_escape = places << 8 | flips, flips > 0
    first = entries.min((0, 2), where=is_escape, initial=0xFFFF)
    last, count = entries.max((0, 2), where=is_escape, initial=0), is_escape.sum((0, 2))
    spills = (count > 2) | ((shifts < 0) & ~is_zero).any((0, 2))

    short = strip & 0x807F | codes.astype(jnp.uint16) << 7
    a, b, c, last_quadrant = (short[r : r + _HALF, :, k : k + _HALF] for k in (0, _HALF) for r in (0, _HALF))
    spread = last_quadrant << 4, last_quadrant << 8, last_quadrant << 12 & 0x7000 | last_quadrant >> 4 & 0x800
    planes = jnp.stack([own | part & 0x7800 for own, part in zip((a, b, c), spread, strict=True)])
    words = planes.transpose(2, 0, 1, 3).reshape(-1, _BLOCK_WORDS)
    return words, jnp.where(count == 2, last << 16 | first, last), spills


def _decode_matrix(words: Array, escapes: Array, rows: Array, columns: Array, spilled: Array) -> Array:
    """In integers, which no back end flushes to zero."""
    a, b, c = words.reshape(*escapes.shape, 3, _HALF, _HALF).transpose(2, 0, 3, 1, 4)
    spread = a >> 4 & 0x780 | b >> 8 & 0x78 | c >> 12 & 7 | c << 4 & 0x8000
    halves = [jnp.concatenate(quadrants, 1) for quadrants in ((a, b), (c, spread))]
    short = jnp.concatenate(halves, 3) & 0x87FF
    scaled = short + rows[:, :, None, None] + columns - np.uint16(2 * _BIAS << 7)
    bits, escapes = jnp.where(short & 0x780 == 0, short, scaled), escapes[:, None, :, None]
    # Matrices that shared a table of places would be fused, and so unpacked all at once.
    row, column = (lax.broadcasted_iota(jnp.uint32, bits.shape, axis) for axis in (1, 3))
    for entry in (escapes & 0xFFFF, escapes >> 16):
        is_here = (entry >> 12 == row) & (entry >> 8 & 15 == column)
        bits ^= jnp.where(is_here, (entry & 255) << 7, 0).astype(jnp.uint16)
    is_spilled = (escapes & 255 == 0) & (escapes > 0)
    whole = jnp.take(spilled, jnp.where(is_spilled, (escapes >> 8) - 1, 0)[:, 0, :, 0], axis=0, mode="clip")
    return jnp.where(is_spilled, whole.swapaxes(1, 2), bits).reshape(rows.size, columns.size)


def _decode(*arrays: Array) -> Array:
    decode = jnp.vectorize(_decode_matrix, signature="(r,c,w),(r,c),(r,b),(c,b),(s,b,b)->(m,n)")
    return lax.bitcast_convert_type(decode(*arrays), jnp.bfloat16)


def _unpack_leaf(leaf: Any) -> Any:
    if not _is_packed(leaf):
        return leaf
    if isinstance(leaf.words, jax.ShapeDtypeStruct):
        return jax.eval_shape(_unpack_leaf, leaf)
    return _unpack_p.bind(*leaf.arrays).reshape(leaf.shape)


def _unpacked_type(*arrays: Any) -> jax.core.ShapedArray:
    found = [(array.shape, array.dtype.name) for array in arrays]
    if arrays[1].ndim >= 2 and arrays[4].ndim >= 3:
        (*stack, rows, columns), room = arrays[1].shape, max(1, arrays[4].shape[-3])
        own = (rows, columns, _BLOCK_WORDS), (rows, columns), (rows, BLOCK), (columns, BLOCK)
        shapes = [(*stack, *shape) for shape in (*own, (room, BLOCK, BLOCK))]
        if found == list(zip(shapes, ("uint16", "uint32", "uint16", "uint16", "uint16"), strict=True)):
            return jax.core.ShapedArray((*stack, rows * BLOCK, columns * BLOCK), jnp.bfloat16)
    listed = ", ".join(array.str_short() for array in arrays)
    raise TypeError(
        f"unpack got {listed}, which pack did not make. Convert or cut a matrix before packing it."
    )


def _unpack_batched(arrays: Sequence[Array], axes: Sequence[int | None]) -> tuple[Array, int]:
    size = next(array.shape[axis] for array, axis in zip(arrays, axes, strict=True) if axis is not None)
    stacked = (
        jnp.broadcast_to(array, (size, *array.shape)) if axis is None else jnp.moveaxis(array, axis, 0)
        for array, axis in zip(arrays, axes, strict=True)
    )
    return _unpack_p.bind(*stacked), 0


@jax.jit
def _bind_under_jit(*arrays: Array) -> Array:
    return _unpack_p.bind(*arrays)


def _run(*arrays: Array) -> Array:
    with jax.disable_jit(False):
        return _bind_under_jit(*arrays)


# A primitive, so that the compiler knows a packed matrix when it sees one. XLA gets plain integer arithmetic.
_unpack_p = Primitive("unpack_lossless")
_unpack_p.def_abstract_eval(_unpacked_type)
_unpack_p.def_impl(_run)
batching.primitive_batchers[_unpack_p] = _unpack_batched
mlir.register_lowering(_unpack_p, mlir.lower_fun(_decode, multiple_results=False))
