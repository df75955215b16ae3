"""Reads a sum of products as one large, streamed factor and the factors that multiply it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from jax_mpk.compiler.algebra.conditions import Precision, is_tame
from jax_mpk.compiler.algebra.decodings import Decodings
from jax_mpk.compiler.algebra.ranges import holds, integer_range, unwrapped_range
from jax_mpk.compiler.formats.lossless import LosslessStream, is_packed_element
from jax_mpk.compiler.formats.streams import Stream, element, is_large
from jax_mpk.compiler.formats.tables import Table
from jax_mpk.compiler.formats.weights import Scaling
from jax_mpk.compiler.ir.dtypes import BF16, F32, DType
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import (
    FALSE,
    Expr,
    apply,
    cast,
    clamp,
    const,
    from_index,
    load,
    rebuild,
    round_to,
    select,
    undefined,
)
from jax_mpk.compiler.ir.graph import Input, Node, Reduce, Streamed, axes
from jax_mpk.compiler.ir.index import Clamp, Index, Var
from jax_mpk.compiler.ir.relabel import digits, merge, position
from jax_mpk.compiler.ir.rewrite import Rewriter, atoms
from jax_mpk.compiler.ir.traversal import Memo, post_order

_MAX_SCALES = 16  # of one operand; with more it counts as computed
_LIKE_SIZES = 4  # times apart, at most
_MATRIX_ROWS = 64  # more than any batch has
_MAX_PATCH_DEPTH = 160  # it grows by one with each update that may touch a slot
ONE = const(1, F32)


def product_of(factors: Sequence[Expr]) -> Expr:
    result = ONE
    for factor in factors:
        if factor is not ONE:
            result = factor if result is ONE else apply("mul", result, factor)
    return result


def reciprocal(expr: Expr) -> Expr:
    return apply("div", ONE, expr)


def declared_type(value: Expr) -> DType:
    """The type that the jaxpr gives a float."""
    return value.attr.dtype if value.op == "load" else value.attr if value.op == "round" else F32


def multiplier_dtype(stream: Stream, factors: Sequence[Expr]) -> DType:
    """The type to hold the other operand in: a narrow float, if that loses no precision."""
    if len(factors) != 1:
        return F32
    declared = declared_type(factors[0])
    return declared if stream.decodes_to(declared) else F32


def gathered_vars(stream: Stream) -> frozenset[Var]:
    """The variables that pick a matrix, or which data the stream's address is read from."""
    found = (atom.vars for atom in atoms(stream.address) if isinstance(atom, Clamp) and atom.reads)
    return stream.stack_vars.union(*found)


class Zero(NamedTuple):
    """What is taken from a quantised number: before any of its scales, or after them all."""

    value: Expr
    is_scaled: bool


@dataclass(frozen=True)
class Factored:
    stream: Stream
    scales: tuple[Expr, ...] = ()  # what the streamed operand was multiplied by before the contraction
    others: tuple[Expr, ...] = ()
    roundings: tuple[tuple[int, Expr], ...] = ()  # of the scaled operand, each after so many of its scales
    zero: Zero | None = None
    dtype: DType = F32  # in which the program holds the scaled operand

    def scaled_by(self, scale: Expr) -> "Factored | None":
        return None if self.zero and self.zero.is_scaled else replace(self, scales=(*self.scales, scale))


@dataclass(frozen=True)
class Contraction:
    """A factored sum over g (shared by both sides), m (the small side's), n (the stream's) and k."""

    g: Var
    m: Var
    n: Var
    k: Var
    stream: Stream
    scale: Expr  # over g, n
    group_scale: Expr  # over g, n, k
    scaling: Scaling
    others: tuple[Expr, ...]  # over g, m, k
    indices: tuple[Index, Index, Index]  # g, m and n, from the reduction's own axes
    zero: Zero | None = None  # over g, n, k
    drops_rounding: bool = False  # of the scaled weights to bfloat16, which no result could show
    weight_dtype: DType = F32  # in which the program holds them


class Factorizer:
    def __init__(self, editor: Editor, precision: Precision) -> None:
        self._editor, self.precision = editor, precision
        self._streams = Memo[tuple[Expr, Sequence[Var]], Factored | None](lambda key: self._find_stream(*key))
        self._carries_stream = Memo(self._may_carry_stream)
        self._carries_code = Memo(self._may_carry_code)
        self._decodings = Decodings(editor)

    def factor(self, body: Expr, over: Sequence[Var], with_zero: bool = False) -> Factored | None:
        """Splits a summand around the largest streamed operand that varies with `over`.

        One that has zero points counts only for a caller that can apply them.
        """
        while body.op == "load" and self._carries_stream(body) and (opened := self._editor.open(body)):
            body = opened
        if body.op != "mul" or body.dtype != F32:
            return None
        options = []
        for large, other in (body.args, body.args[::-1]):
            if (found := self._stream(large, over)) and (with_zero or not found.zero):
                options.append(replace(found, others=(other,), dtype=declared_type(large)))
        return _streamed_of(options, over)

    def stream_in(self, expr: Expr, over: Sequence[Var]) -> Stream | None:
        """The large operand that `expr` is, with no scale."""
        found = self._stream(expr, over)
        return found.stream if found and not (found.scales or found.zero) else None

    def must_round(self, node: Node, factored: Factored) -> bool:
        """Whether the rounding of the scaled operand could show in a result."""
        return any(
            not self.precision.hides(node, BF16) or self.precision.is_observable(rounding)
            for _, rounding in factored.roundings
        )

    def contraction(
        self, node: Reduce, gathers_are_groups: bool = False, with_zero: bool = False
    ) -> Contraction | None:
        """A scale follows the sum only if the operand is bounded or the scale tame, and no rounding shows."""
        factored = self.factor(node.body, node.over, with_zero) if node.op == "add" else None
        if factored is None:
            return None
        outer = axes(node.shape)
        cut = digits([factored.stream.address], [*outer, *node.over])
        join = Rewriter(cut.join)
        stream = factored.stream.at(cut.join)
        inner = [var for var in cut.vars if cut.part[var].vars <= set(node.over)]
        own, others = (list(map(join, factors)) for factors in (factored.scales, factored.others))
        large = frozenset().union(*(expr.vars for expr in (*stream.exprs, stream.decode)))
        columns = large.difference(inner, *(factor.vars for factor in others))
        scales, group_scales = [], []
        scaling: Scaling = "after"
        if self.must_round(node, factored):
            if any(count < len(own) for count, _ in factored.roundings) or any(f.vars - large for f in own):
                return None
            scaling, group_scales, own = "rounded", own, []
        if zero := factored.zero:
            zero = zero._replace(value=join(zero.value))
            if zero.is_scaled:
                group_scales, own = group_scales + own, []
            if any(factor.vars - large for factor in (zero.value, *group_scales)):
                return None
        for factor in own:
            may_follow = stream.is_bounded or is_tame(self._editor, factor)
            is_constant = factor.vars.isdisjoint(inner)
            if is_constant and may_follow:
                scales.append(factor)
            elif factor.vars <= large and (is_constant or factor.vars & columns):
                group_scales.append(factor)
                scaling = scaling if may_follow else "first"
            else:
                others.insert(-1, factor)
        small = frozenset().union(*(factor.vars for factor in others))
        small |= gathered_vars(stream) if gathers_are_groups else frozenset()
        address = stream.address

        def by_stride(vars: Sequence[Var]) -> list[Var]:
            """In memory's order, with the halves of a packed byte last; as they are, if pages break it."""
            known = all(address.scale_of(var) or var in stream.decode.vars for var in vars)
            return sorted(vars, key=lambda var: -abs(address.scale_of(var))) if known else list(vars)

        kept = [var for var in cut.vars if var not in inner]
        groups = (
            [var for var in kept if var in large and var in small],
            [var for var in kept if var not in large],
            by_stride([var for var in kept if var in large and var not in small]),
            by_stride(inner),
        )
        merged = [merge(group, name) for group, name in zip(groups, "gmnk", strict=True)]
        bindings = {var: index for _, parts in merged for var, index in parts.items()}
        move = Rewriter(bindings)
        g, m, n, k = (flat for flat, _ in merged)
        at_g, at_m, at_n = (position(group, cut) for group in groups[:3])
        scale, group_scale = move(product_of(scales)), move(product_of(group_scales))
        moved = tuple(move(factor) for factor in others)
        at = at_g, at_m, at_n
        zero = zero and zero._replace(value=move(zero.value))
        drops = bool(factored.roundings) and scaling != "rounded"
        return Contraction(
            g,
            m,
            n,
            k,
            stream.at(bindings),
            scale,
            group_scale,
            scaling,
            moved,
            at,
            zero,
            drops,
            factored.dtype,
        )

    def _stream(self, expr: Expr, over: Sequence[Var]) -> Factored | None:
        if not self._carries_stream(expr) or expr.vars.isdisjoint(over):
            return None
        found = self._streams((expr, tuple(over)))
        return found if found and len(found.scales) <= _MAX_SCALES else None

    def _find_stream(self, expr: Expr, over: Sequence[Var]) -> Factored | None:
        if expr.op == "load" and not isinstance(expr.attr, Table):
            opened = self._editor.open(expr)
            if opened is not None:
                return self._stream(opened, over)
            if not isinstance(expr.attr, Input | Streamed):
                return None
            stream = Stream(expr, FALSE, undefined(expr.dtype), element(expr.attr.dtype))
            return Factored(stream) if expr.attr.dtype.itemsize <= 4 else None
        if is_packed_element(expr):
            packed = LosslessStream.of(expr)
            return Factored(packed) if packed else None
        is_plain = expr.op in ("round", "cast") or (expr.op in ("mul", "div") and expr.dtype == F32)
        if not is_plain and self._decodings.is_code(expr):
            coded = self._decodings.stream(expr)
            return Factored(coded) if coded else None
        if expr.op in ("add", "sub"):
            return self._less_zero(expr, over)
        if expr.op == "select":
            return self._patched(expr, over)
        if expr.op == "mul" and expr.dtype == F32:
            sides = [(self._stream(a, over), b) for a, b in (expr.args, expr.args[::-1])]
            found = [scaled for side, scale in sides if side and (scaled := side.scaled_by(scale))]
            return max(found, key=lambda side: _span(side.stream), default=None)
        inner = self._stream(expr.args[0], over)
        if inner is None and expr.op == "round":
            return self._rounded_update(expr, over)
        if inner is None or (expr.op in ("mul", "div") and expr.dtype != F32):
            return None
        if expr.op == "div":
            return inner.scaled_by(reciprocal(expr.args[1]))
        if inner.zero and not inner.scales and self._keeps_its_value(expr):
            return inner
        if inner.scales or inner.zero:
            if expr.op != "round" or expr.attr != BF16:
                return None
            return replace(inner, roundings=(*inner.roundings, (len(inner.scales), expr)))
        stream = inner.stream
        if expr.op == "round" and expr.attr == stream.dtype and stream.is_verbatim:
            return inner
        return Factored(replace(stream, decode=rebuild(expr, [stream.decode], [])))

    def _less_zero(self, expr: Expr, over: Sequence[Var]) -> Factored | None:
        """A sum or a difference of quantised numbers and their zero points, if it cannot wrap."""
        is_roomy = expr.dtype.kind == "i" and expr.dtype.itemsize >= 4
        if not (expr.dtype == F32 or is_roomy or holds(expr.dtype, unwrapped_range(self._editor, expr))):
            return None
        options = []
        for levels, other in (expr.args, expr.args[::-1])[: 1 + (expr.op == "add")]:
            inner = self._stream(levels, over)
            if inner is None or not inner.stream.is_quantised or inner.stream.changed is not FALSE:
                continue
            value = cast(other, F32) if expr.op == "sub" else apply("neg", cast(other, F32))
            if not inner.roundings and not (inner.zero and inner.scales):
                value = apply("add", inner.zero.value, value) if inner.zero else value
                options.append(replace(inner, zero=Zero(value, is_scaled=bool(inner.scales))))
        return max(options, key=lambda option: _span(option.stream), default=None)

    def _keeps_its_value(self, conversion: Expr) -> bool:
        dtype = conversion.attr if conversion.op == "round" else conversion.dtype
        return dtype == F32 or holds(dtype, integer_range(self._editor, conversion.args[0]))

    def _patched(self, expr: Expr, over: Sequence[Var]) -> Factored | None:
        condition, yes, no = expr.args
        if no.op == "undefined":
            return self._stream(yes, over)
        if no.op == "const" and no.dtype == F32 and math.isnan(no.value):
            inner = self._stream(yes, over)
            if inner and not (inner.zero and inner.zero.is_scaled):
                # It commutes with a rounding, so it goes first.
                later = tuple((count + 1, rounding) for count, rounding in inner.roundings)
                return replace(inner, scales=(select(condition, ONE, no), *inner.scales), roundings=later)
        options = []
        for changed, fresh, old in ((condition, yes, no), (apply("not", condition), no, yes)):
            inner = self._stream(old, over)
            if inner and not inner.scales and not inner.zero and (stream := inner.stream).is_verbatim:
                if stream.changed.depth > _MAX_PATCH_DEPTH or not _is_exact(fresh, stream.dtype):
                    continue
                fresh = fresh if stream.changed is FALSE else _either(changed, fresh, stream.fresh)
                options.append(replace(stream, changed=apply("or", changed, stream.changed), fresh=fresh))
        return Factored(max(options, key=lambda stream: stream.raw.attr.size)) if options else None

    def _rounded_update(self, expr: Expr, over: Sequence[Var]) -> Factored | None:
        """A narrow array that was updated in a wider type, and converted back."""
        update = self._editor.open(expr.args[0]) or expr.args[0]
        if update.op != "select":
            return None
        condition, *arms = update.args
        return self._stream(select(condition, *(round_to(arm, expr.attr) for arm in arms)), over)

    def _may_carry_stream(self, expr: Expr) -> bool:
        """A quick test that spares `_stream` from opening activations."""
        if expr.op == "load":
            body = self._editor.body(expr.attr)
            is_stored = (
                self._carries_stream(body) if body else is_large(expr.attr) or isinstance(expr.attr, Streamed)
            )
            return is_stored or self._decodings.is_code(expr)
        if expr.op in ("add", "sub"):
            return self._decodings.is_code(expr) or any(map(self._carries_code, expr.args))
        through = {"select": expr.args[1:], "mul": expr.args}.get(expr.op, ())
        if expr.op in ("round", "cast", "div"):
            through = expr.args[:1]
        return (
            any(map(self._carries_stream, through))
            or is_packed_element(expr)
            or self._decodings.is_code(expr)
        )

    def _may_carry_code(self, expr: Expr) -> bool:
        """The same for quantised numbers, which may have been scaled and shifted, but not summed."""
        if self._decodings.is_code(expr):
            return True
        if expr.op == "load":
            body = self._editor.body(expr.attr)
            return body is not None and self._carries_code(body)
        return expr.op in ("round", "cast", "mul", "div", "add", "sub") and any(
            map(self._carries_code, expr.args)
        )


def _is_exact(expr: Expr, dtype: DType) -> bool:
    """Whether the jaxpr itself holds this value in `dtype`, so that a patch may round it."""

    def is_held(arm: Expr) -> bool:
        if arm.op in ("undefined", "select"):
            return True
        if arm.op == "const":
            return const(arm.value, dtype) is arm
        return declared_type(arm) == dtype

    arms = post_order([expr], lambda part: part.args[1:] if part.op == "select" else ())
    return expr.dtype == dtype or all(map(is_held, arms))


def _either(condition: Expr, yes: Expr, no: Expr) -> Expr:
    """A select. Between rows of one array, it chooses the index, so that the array is computed once."""
    if yes.op == no.op == "round" and yes.attr == no.attr:
        return round_to(_either(condition, yes.args[0], no.args[0]), yes.attr)
    if yes.op != "load" or no.op != "load" or yes.attr is not no.attr:
        return select(condition, yes, no)
    along = list(zip(yes.indices, no.indices, yes.attr.shape, strict=True))
    if any(a is not b and a.terms for a, b, _ in along):
        return select(condition, yes, no)
    chosen = (
        a if a is b else clamp(select(condition, from_index(a), from_index(b)), 0, n - 1) for a, b, n in along
    )
    return load(yes.attr, list(chosen))


def _streamed_of(options: Sequence[Factored], over: Sequence[Var]) -> Factored | None:
    """The larger operand. Of two matrices of like size, the one that gives the result its columns."""
    spans = [_span(option.stream) for option in options]
    if len(options) == 2 and max(spans) <= _LIKE_SIZES * min(spans):
        a, b = (option.stream.address.vars.difference(over) for option in options)
        if min(math.prod(var.size for var in own) for own in (a - b, b - a)) > _MATRIX_ROWS:
            # Rows that are looked up one by one, as embeddings are, are the activations.
            is_a, is_b = (
                own <= gathered_vars(o.stream) for own, o in zip((a - b, b - a), options, strict=True)
            )
            if is_a != is_b:
                return options[is_a]
            return options[max(a ^ b, key=lambda var: var.name) in b]
    return options[spans.index(max(spans))] if options else None


def _span(stream: Stream) -> int:
    """How many numbers a stream covers, at most."""
    parts = 1 if stream.is_elementwise else max(stream.packings, default=1)
    vars = stream.raw.vars | stream.address.vars
    return min(math.prod(var.size for var in vars), stream.raw.attr.size * parts)
