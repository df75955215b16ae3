"""Lossless packing of bfloat16 matrices in about 12 bits a weight. docs/lossless.md has the format."""

from __future__ import annotations

import math
from collections.abc import Sequence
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
    stack, rows, columns = _as_matrices(leaf.shape)
    if math.prod(leaf.shape) < _LEAST_ELEMENTS or rows % BLOCK or columns % BLOCK:
        return leaf
    blocks = rows * columns // BLOCK**2
    room = max(2, math.ceil(blocks / _BLOCKS_PER_SPILL))
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError("pack chooses shapes from the weights' values, so call it outside jit.")
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.eval_shape(partial(_encode, room=room), leaf)[0] if room <= _MOST_SPILLED * blocks else leaf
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


def _windows(exponents: Array) -> tuple[Array, Array]:
    """A shift for each row and each column. An element's window lies just above their sum."""
    counts = (exponents > 0) & (exponents < 255)
    typical = (exponents * counts).sum((0, 1)) // jnp.maximum(counts.sum((0, 1)), 1)
    # Measured against its columns' means, a row's top is not set by a few large columns.
    relative = exponents - (typical - typical.max())
    rows = (relative.max((2, 3), where=counts, initial=0, keepdims=True) - _CODES).clip(0, _BIAS)
    columns = (exponents - rows).max((0, 1), where=counts, initial=-255, keepdims=True) - _CODES
    return rows, jnp.where(counts.any((0, 1), keepdims=True), columns, 0).clip(1 - _BIAS, 0)


def _places() -> Array:
    return jnp.arange(BLOCK * BLOCK, dtype=jnp.uint32).reshape(BLOCK, 1, BLOCK)


def _encode_matrix(stored: Array, room: int) -> tuple[Array, ...]:
    """Of the bits [rows / 16, 16, columns / 16, 16]."""
    bits = stored.astype(jnp.int32)
    exponents, is_zero = bits >> 7 & 255, bits & 0x7FFF == 0
    rows, columns = _windows(exponents)
    shifts = rows + columns
    codes = jnp.where(is_zero, 0, (exponents - shifts).clip(1, _CODES))
    flips = jnp.where(is_zero, 0, exponents ^ (codes + shifts)).astype(jnp.uint32)
    entries, is_escape = _places() << 8 | flips, flips > 0
    first = entries.min((1, 3), where=is_escape, initial=0xFFFF)
    last, count = entries.max((1, 3), where=is_escape, initial=0), is_escape.sum((1, 3))
    spills = (count > 2) | ((shifts < 0) & ~is_zero).any((1, 3))
    slots = spills.cumsum(dtype=jnp.uint32).reshape(spills.shape)
    escapes = jnp.where(spills, slots << 8, jnp.where(count == 2, last << 16 | first, last))
    block_rows, block_columns = jnp.nonzero(spills, size=room)

    short = (bits & 0x807F | codes << 7).astype(jnp.uint16)
    a, b, c, spread = (short[:, r : r + _HALF, :, k : k + _HALF] for k in (0, _HALF) for r in (0, _HALF))
    planes = a | spread << 4 & 0x7800, b | spread << 8 & 0x7800, c | spread << 12 & 0x7000 | spread >> 4 & 0x800
    words = jnp.stack(planes).transpose(1, 3, 0, 2, 4).reshape(*spills.shape, _BLOCK_WORDS)
    scales = (((shift + _BIAS) << 7).astype(jnp.uint16).reshape(-1, BLOCK) for shift in (rows, columns))
    return words, escapes, *scales, stored[block_rows, :, block_columns], spills.sum()


def _decode_matrix(words: Array, escapes: Array, rows: Array, columns: Array, spilled: Array) -> Array:
    """In integers, which no back end flushes to zero."""
    a, b, c = words.reshape(*escapes.shape, 3, _HALF, _HALF).transpose(2, 0, 3, 1, 4)
    spread = a >> 4 & 0x780 | b >> 8 & 0x78 | c >> 12 & 7 | c << 4 & 0x8000
    halves = [jnp.concatenate(quadrants, 1) for quadrants in ((a, b), (c, spread))]
    short = jnp.concatenate(halves, 3) & 0x87FF
    scaled = short + rows[:, :, None, None] + columns - np.uint16(2 * _BIAS << 7)
    bits, escapes = jnp.where(short & 0x780 == 0, short, scaled), escapes[:, None, :, None]
    for entry in (escapes & 0xFFFF, escapes >> 16):
        bits ^= jnp.where(entry >> 8 == _places(), (entry & 255) << 7, 0).astype(jnp.uint16)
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
    raise TypeError(f"unpack got {listed}, which pack did not make. Convert or cut a matrix before packing it.")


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
