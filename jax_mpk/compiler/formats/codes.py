"""Recognises how a byte or a word encodes its numbers, by trying the jaxpr's decoding on every pattern.

Masks, shifts, signs, tables and conversions can be spelled in many ways, and all that agree get one code.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from jax_mpk.compiler.formats.evaluation import Values, bits_read, evaluate
from jax_mpk.compiler.ir.dtypes import F8_E4M3, F16, DType, compute_type, is_integer
from jax_mpk.compiler.ir.expr import Expr
from jax_mpk.compiler.ir.index import Var, constant
from jax_mpk.compiler.ir.rewrite import substitute

LARGEST_EXACT = 256  # bfloat16 holds every integer up to this
_BYTES = np.arange(256)
_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
_E4M3 = _BYTES.astype(np.uint8).view(F8_E4M3).astype(np.float64)
_E4M3_AS_HALF = (_BYTES >> 7 << 15 | (_BYTES & 127) << 7).astype(np.uint16).view(F16).astype(np.float64)


def part_of(parts: int) -> Var:
    """Which of a stored element's numbers."""
    return Var("part", parts)


class Code(NamedTuple):
    """An integer is `(its bits ^ flip) + offset`. The first of two nibbles is the low one, unless swapped."""

    kind: str  # as `Coding` in csrc/streams.h has them
    parts: int = 1
    flip: int = 0
    offset: int = 0
    is_swapped: bool = False


class Decoding(NamedTuple):
    code: Code
    order: tuple[int, ...] = ()  # of a word: the part in each of its fields, from the lowest up
    table: tuple[float, ...] = ()  # the number for each nibble, if the code is a Table


def is_word(dtype: DType) -> bool:
    return is_integer(dtype) and dtype.itemsize == 4


@lru_cache(maxsize=256)
def recognise(decode: Expr, dtype: DType) -> Decoding:
    parts = next((var.size for var in decode.vars if var is part_of(var.size)), 1)
    other = Decoding(Code("Other", parts))
    if parts == 1 and (dtype.itemsize > 1 or dtype.kind == "b"):
        return Decoding(Code("Verbatim")) if decode.op == "symbol" else other
    each = [substitute(decode, {part_of(parts): constant(part)}) for part in range(parts)]
    try:
        with np.errstate(all="ignore"):
            fields = _word_fields(each, dtype) if is_word(dtype) else _byte_fields(each, dtype)
    except KeyError:
        return other
    if fields is None:
        return other
    places, numbers = fields
    order = tuple(np.argsort(places).tolist()) if is_word(dtype) else ()
    kind, flip, offset = _kind_of(numbers)
    table = tuple(numbers.tolist()) if kind == "Table" else ()
    return Decoding(Code(kind, parts, flip, offset, parts == 2 and places[0] == 1), order, table)


def _byte_fields(each: list[Expr], dtype: DType) -> tuple[list[int], Values] | None:
    """The field that each part comes from, and the number for each pattern of a field."""
    elements = _BYTES.astype(np.uint8).view(dtype).astype(compute_type(dtype))
    found = [evaluate(decode, elements) for decode in each]
    if len(found) == 1:
        return [0], found[0]
    for low in (0, 1):
        numbers = found[low][:16]
        if np.array_equal([found[low], found[1 - low]], [numbers[_BYTES & 15], numbers[_BYTES >> 4]]):
            return [low, 1 - low], numbers
    return None


def _word_fields(each: list[Expr], dtype: DType) -> tuple[list[int], Values] | None:
    """The same. A word has too many patterns to try, so each part must provably read just one field."""
    width = 32 // len(each)
    patterns, places, found = np.arange(1 << width), [], []
    for decode in each:
        read = bits_read(decode)
        place = max(read.bit_length() - 1, 0) // width
        if read % (1 << place * width):
            return None
        places.append(place)
        found.append(evaluate(decode, (patterns << place * width).astype(np.uint32).view(dtype)))
    is_alike = all(np.array_equal(numbers, found[0], equal_nan=True) for numbers in found)
    return (places, found[0]) if is_alike and len(set(places)) == len(each) else None


def _kind_of(numbers: Values) -> tuple[str, int, int]:
    """With an integer's flip and offset."""
    for flip in (0, len(numbers) // 2):
        offsets = numbers - (_BYTES[: len(numbers)] ^ flip)
        is_small = (np.abs(numbers) <= LARGEST_EXACT).all() and abs(offsets[0]) <= LARGEST_EXACT // 2
        if is_small and (offsets == int(offsets[0])).all():
            return "Integer", flip, int(offsets[0])
    for kind, known in (("E2M1", _E2M1), ("E4M3", _E4M3), ("E4M3AsHalf", _E4M3_AS_HALF)):
        if np.array_equal(numbers, known, equal_nan=True):
            return kind, 0, 0
    return "Table" if len(numbers) == 16 and np.isfinite(numbers).all() else "Other", 0, 0
