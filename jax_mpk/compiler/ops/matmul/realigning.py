"""Streams a matrix whose rows start anywhere in a chunk, as those of `[width, 50257]` do.

Rows that are a period apart start alike. So the matrix is as many aligned ones as the period has rows, and
each of those is read from the chunks that its rows lie in:

    memory  |a a a a|a b b b|b b c c|c c c d|d d d d|e e e e|e f ...     rows of 5, chunks of 4
    row     a, e: from place 0     b, f: from place 1     c: from place 2     d: from place 3
"""

import math
from dataclasses import replace
from functools import cache

from jax_mpk.compiler.algebra.contraction import ONE, Contraction, product_of
from jax_mpk.compiler.formats.streams import CHUNK_BYTES, Stream, element
from jax_mpk.compiler.integers import round_up
from jax_mpk.compiler.ir.dtypes import F32
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import Expr, apply, clamp, from_index, load
from jax_mpk.compiler.ir.graph import Input, Reduce
from jax_mpk.compiler.ir.index import Index, Var, linear
from jax_mpk.compiler.ir.rewrite import replace as replace_parts
from jax_mpk.compiler.ir.rewrite import substitute

_MIN_ELEMENTS = 1 << 18  # fewer are read as soon with plain loads


class Realigner:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._flat = cache(lambda array: replace(array, number=editor.next_number(), shape=(array.size,)))

    def realigned(self, node: Reduce, found: Contraction) -> Reduce | None:
        """Redefines `node` as light work on the contraction that it returns, if it can."""
        stream, n, k = found.stream, found.n, found.k
        is_plain = type(stream) is Stream and stream.is_elementwise and isinstance(stream.raw.attr, Input)
        if not is_plain or found.zero or found.group_scale is not ONE or n.size * k.size < _MIN_ELEMENTS:
            return None
        address, width = stream.address, CHUNK_BYTES // stream.dtype.itemsize
        row, column = (n, k) if address.scale_of(k) == 1 else (k, n)
        first = linear((term for term in address.terms if term[0] not in (n, k)), address.offset)
        pitch = address.scale_of(row)
        period = width // math.gcd(pitch, width)
        is_affine = address.scale_of(column) == 1 and pitch > 0 and first.vars.isdisjoint((n, k))
        if not is_affine or not (first - first.offset).is_multiple_of(width) or column.size < 4 * width:
            return None
        if row.size % period or stream.raw.attr.size % width:
            return None
        phase, rest = Var("phase", period), Var("rest", row.size // period)
        start = phase.index * pitch + first.offset  # of each phase's first row
        chunks = (first - first.offset) // width + rest.index * (period * pitch // width)
        along = self._across_k if row is k else self._along_k
        aligned, total = along(node, found, phase, rest, start, chunks, width)
        value = product_of([total, found.scale])
        self._editor.redefine(
            node, substitute(value, dict(zip((found.g, found.m, n), found.indices, strict=True)))
        )
        return aligned.attr

    def _across_k(
        self, node: Reduce, found: Contraction, phase: Var, rest: Var, start: Index, chunks: Index, width: int
    ) -> tuple[Expr, Expr]:
        """Each phase gives a part of every sum, in shifted columns. The spare ones are never read."""
        n, array = found.n, found.stream.raw.attr
        column = Var("column", round_up(n.size + width - 1, width))
        at = clamp(from_index(chunks + start // width + column.index // width), 0, array.size // width - 1)
        x = substitute(product_of(found.others), {found.k: rest.index * phase.size + phase.index})
        term = apply("mul", x, self._weight(found.stream, at * width + column.index % width))
        parts = self._editor.reduce("add", [found.g, phase, found.m, column], [rest], term, F32, node.source)
        own = substitute(parts, {column: n.index + start % width})
        return parts, self._editor.reduce("add", [found.g, found.m, n], [phase], own, F32, node.source)

    def _along_k(
        self, node: Reduce, found: Contraction, phase: Var, rest: Var, start: Index, chunks: Index, width: int
    ) -> tuple[Expr, Expr]:
        """The whole chunks inside each row are streamed, and light work adds the few weights at its ends."""
        n, k, x = found.n, found.k, product_of(found.others)
        inner = Var("inner", (k.size - width + 1) // width * width)
        skipped, end = (start * (width - 1)) % width, Var("end", k.size - inner.size)
        weight = self._weight(found.stream, (chunks + (start + width - 1) // width) * width + inner.index)
        term = apply("mul", substitute(x, {k: skipped + inner.index}), weight)
        parts = self._editor.reduce("add", [found.g, phase, found.m, rest], [inner], term, F32, node.source)
        of_n = {phase: n.index % phase.size, rest: n.index // phase.size}
        whole = apply("mul", x, _decoded(found.stream, found.stream.raw))
        ends = substitute(substitute(whole, {k: (skipped + inner.size + end.index) % k.size}), of_n)
        ends = self._editor.reduce("add", [found.g, found.m, n], [end], ends, F32, node.source)
        return parts, apply("add", substitute(parts, of_n), ends)

    def _weight(self, stream: Stream, address: Index) -> Expr:
        """From the same argument with one axis, where no index need be divided into a row and a column."""
        return _decoded(stream, load(self._flat(stream.raw.attr), [address]))


def _decoded(stream: Stream, stored: Expr) -> Expr:
    return replace_parts(stream.decode, {element(stream.dtype): stored})
