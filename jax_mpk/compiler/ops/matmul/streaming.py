"""The format in which a product streams a contraction's weight, and what tensor cores may do with it."""

import itertools
from dataclasses import replace

from jax_mpk.compiler.algebra.conditions import is_tame
from jax_mpk.compiler.algebra.contraction import (
    ONE,
    Contraction,
    declared_type,
    multiplier_dtype,
    product_of,
)
from jax_mpk.compiler.algebra.ranges import holds, integer_range
from jax_mpk.compiler.formats.lossless import LosslessStream
from jax_mpk.compiler.formats.streams import Stream
from jax_mpk.compiler.formats.weights import K_BLOCK, SHORTEST_SPAN, Format
from jax_mpk.compiler.ir.dtypes import BF16, F8_E4M3, F16, F32, DType
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import Expr, round_to
from jax_mpk.compiler.ir.index import Var
from jax_mpk.compiler.ir.rewrite import substitute
from jax_mpk.packing import BLOCK

MISALIGNED = "a matrix whose rows are not 16-byte aligned"
_LONGEST_EXACT_SPAN = 512  # a product is split only between spans


def streamed_weight(editor: Editor, found: Contraction) -> tuple[Stream, Format] | str:
    """The weight as the primitives take it, or what keeps them from it."""
    stream, n, k = found.stream, found.n, found.k
    packed_k = packed_n = 1
    if not stream.is_elementwise:
        for parts, var in itertools.product(stream.packings, (k, n)):
            if unpacked := stream.unpacked(var, parts):
                stream, packed_k, packed_n = unpacked, parts if var is k else 1, parts if var is n else 1
                break
        else:
            return "a matrix that is packed otherwise than as neighbours in a byte or a word"
    if isinstance(stream, LosslessStream):
        k_major = stream.runs_along(n, k)
        if not k_major and not stream.runs_along(k, n):
            return f"a packed matrix that is cut or reshaped across its blocks of {BLOCK} by {BLOCK}"
    else:
        k_major = packed_n == 1 and stream.is_chunked_along(k, packed_k)
        if not k_major and not stream.is_chunked_along(n, packed_n):
            return MISALIGNED
    is_exact = found.scaling != "after"
    zero = found.zero
    if found.drops_rounding and stream.code.kind == "Table" and not zero and not stream.decodes_to(BF16):
        stream = replace(stream, decode=round_to(stream.decode, BF16))  # it moves to before the scale
    longest = min(k.size, _LONGEST_EXACT_SPAN) if is_exact or zero else k.size
    by_group = product_of([found.group_scale, zero.value if zero else ONE])
    span = 0 if by_group is ONE and not zero else _scale_span(by_group, k, longest)
    if span is None:
        return f"a matrix whose scales do not each cover a multiple of {SHORTEST_SPAN} rows"
    x_dtype = F32 if is_exact else multiplier_dtype(stream, found.others)
    layout = stream.dtype.itemsize, k_major, packed_k, packed_n
    format = Format(*layout, F32, span, found.scaling, isinstance(stream, LosslessStream))
    format = format._replace(is_fp4=stream.code.kind == "E2M1")
    if zero:
        format = format._replace(zeros="after_scale" if zero.is_scaled else "before_scale")
    if zero or format.has_short_spans:
        dtype = _type_for_both(editor, found.group_scale, zero.value if zero else ONE)
        format = format._replace(scale_dtype=dtype)
    return stream, with_x_in(x_dtype, editor, replace(found, stream=stream), format)


def with_x_in(dtype: DType, editor: Editor, found: Contraction, format: Format) -> Format:
    """On tensor cores of this type. Unchanged, if its scales keep it from them."""
    may_shift = _is_shifted_exactly(editor, found, dtype)
    # Another scale, if it follows the sum, may be what keeps the weights within float16's range.
    is_narrow = found.weight_dtype == dtype != F32 and _is_held_in(dtype, found.group_scale)
    may_scale = may_shift and is_narrow and (dtype == BF16 or is_tame(editor, found.scale))
    moved = format._replace(x_dtype=dtype, may_shift=may_shift, may_scale=may_scale)
    return format if moved.must_scale and not may_scale else moved


def _is_held_in(dtype: DType, value: Expr) -> bool:
    """Both narrow types hold every float8_e4m3."""
    return declared_type(value) in (dtype, F8_E4M3)


def _is_shifted_exactly(editor: Editor, found: Contraction, dtype: DType) -> bool:
    zero, code = found.zero, found.stream.code
    if zero is None:
        return True
    if zero.is_scaled or code.kind != "Integer" or not (zeros := integer_range(editor, zero.value)):
        return False
    levels = 1 << 8 * found.stream.dtype.itemsize // code.parts
    low, high = code.offset - zeros[1], code.offset + levels - 1 - zeros[0]
    return holds(dtype, zeros) and holds(dtype, (low, high))


def _type_for_both(editor: Editor, scale: Expr, zero: Expr) -> DType:
    """The narrowest that holds scales and zero points as the jaxpr has them."""

    def fits(value: Expr, dtype: DType) -> bool:
        value = value.args[0] if value.op == "neg" else value
        return _is_held_in(dtype, value) or holds(dtype, integer_range(editor, value))

    return next((dtype for dtype in (BF16, F16) if fits(scale, dtype) and fits(zero, dtype)), F32)


def _scale_span(scale: Expr, k: Var, longest: int) -> int | None:
    """The longest run along k that shares a scale, in whole blocks if there is one."""
    spans = range(longest // SHORTEST_SPAN * SHORTEST_SPAN, 0, -SHORTEST_SPAN)
    for span in sorted(spans, key=lambda span: span % K_BLOCK):
        run, inside = Var("run", k.size // span), Var("inside", span)
        if k.size % span == 0 and inside not in substitute(scale, {k: run.index * span + inside.index}).vars:
            return span
    return None
