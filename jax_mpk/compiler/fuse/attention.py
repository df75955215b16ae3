"""Finds attention: contract, pointwise, softmax, contract, over one cache axis.

It matches algebra, not a spelling. Any sum over slots of `exp(score - shift) * factor` equals
`exp(top - shift) * factor` times the same sum with `top`, the highest score, as the shift. So the
maximum, the denominator and the weighted sum each become light work on one Attention node, whatever
is done with them: sinks, merged caches and late division need no rules of their own.
"""

from itertools import pairwise
from typing import NamedTuple

from jax_mpk.compiler.fuse.contraction import (
    ONE,
    Contraction,
    Factorizer,
    multiplier_dtype,
    product_of,
    reciprocal,
)
from jax_mpk.compiler.fuse.flow import Flow, nodes_read
from jax_mpk.compiler.fuse.heavy import CHUNK_BYTES, Attention, Stream
from jax_mpk.compiler.fuse.visibility import visible_span
from jax_mpk.compiler.ir.dtypes import BF16, F16, F32, DType
from jax_mpk.compiler.ir.expr import Expr, apply, const, load, select, symbol
from jax_mpk.compiler.ir.graph import Node, Reduce, axes
from jax_mpk.compiler.ir.index import Index, Var, constant, flatten
from jax_mpk.compiler.ir.relabel import invert
from jax_mpk.compiler.ir.rewrite import Rewriter, loads, replace, substitute, walk

MAX_HEAD_SIZE = 256  # a warp holds a whole output row in registers
WARP_SLOTS = 16
MAX_TILE_SLOTS = 128
_MAX_POINTWISE_NODES = 200
ZERO = const(0, F32)


class _Use(NamedTuple):
    """A reduction over the slots. Fields marked (own) are over its own axes."""

    node: Reduce
    score: Expr  # over g, m, s
    at: tuple[Index, Index]  # g and m (own)
    shift: Expr = ZERO  # (own)
    factor: Expr = ONE  # (own)
    weight: Expr = ONE  # over g, m, s
    weight_dtype: DType = F32
    value: Stream | None = None  # over g, s, v
    v: Var = Var("v", 1)
    at_v: Index = constant(0)  # (own)


class AttentionMatcher:
    def __init__(
        self, flow: Flow, factorizer: Factorizer, consumers: dict[Node, list[Node]], tile_bytes: int
    ):
        self._flow, self._factorizer, self._consumers, self._tile_bytes = (
            flow,
            factorizer,
            consumers,
            tile_bytes,
        )

    def match(self, logits: Reduce, found: Contraction) -> None:
        """Redefines the softmax reductions over `logits`, if it is the first half of attention."""
        key, k = found.stream, found.k
        if (
            k.size > MAX_HEAD_SIZE
            or found.n.size == 1
            or k in key.changed.vars
            or not key.is_chunked_along(k)
        ):
            return
        if not key.is_elementwise or found.group_scale is not ONE:
            return
        derived, reductions = self._downstream(logits)
        if not any((body := self._flow.body(node)) and body.op == "exp" for node in derived):
            return
        cut = {node: total for node in reductions if (total := self._cut_at_joins(node, derived))}
        whole = {part: node for node, total in cut.items() for part in _pieces(node, total)}
        candidates = [*(node for node in reductions if node not in cut), *whole]
        uses = [use for node in candidates if (use := self._use(node, logits, found, derived))]
        for use in uses:
            if use.value is None:
                continue
            attention = self._build(found, use)
            for other in uses:
                if other is use or (other.value is None and other.score is use.score):
                    self._redefine(other, attention)
                    if other.node in whole:
                        self._adopt(whole[other.node], cut[whole[other.node]])

    def _adopt(self, node: Reduce, total: Expr) -> None:
        """Redefines a reduction by its pieces, where another cache's logits will find theirs."""
        self._flow.redefine(node, total)
        for part in _pieces(node, total):
            for operand in part.operands:
                self._consumers.setdefault(operand, []).append(part)

    def _downstream(self, logits: Node) -> tuple[set[Node], list[Reduce]]:
        """The maps that are computed from `logits` pointwise, and the reductions that read those."""
        derived, pending = {logits}, [logits]
        reductions: dict[Reduce, None] = {}
        while pending and len(derived) < _MAX_POINTWISE_NODES:
            for node in self._consumers.get(pending.pop(), ()):
                if self._flow.body(node) is None:
                    if isinstance(node, Reduce) and node.op in ("add", "max") and node.body.dtype == F32:
                        reductions[node] = None
                elif node not in derived and isinstance(node, Reduce) == (node is logits):
                    derived.add(node)
                    pending.append(node)
        return derived, list(reductions)

    def _cut_at_joins(self, node: Reduce, derived: set[Node]) -> Expr | None:
        """Cuts a reduction along a concatenation, as of a sink or a second cache, into one for each piece."""
        if len(node.over) > 1:
            return None
        (slot,) = node.over
        body = self._flow.inline(node.body, lambda access: access.attr in derived and slot in access.vars)
        cuts = {0, slot.size}
        for expr in walk(body):
            if expr.op == "select" and expr.args[2].op == "undefined" and expr.args[0].op == "within":
                cuts |= _concatenation_cuts(body, slot)
                break
        if len(cuts) == 2:
            return None
        pieces = []
        for start, end in pairwise(sorted(cuts)):
            part = Var("part", end - start)
            inner = substitute(body, {slot: part.index + start})
            pieces.append(self._flow.graph.reduce(node.op, axes(node.shape), [part], inner, F32, node.source))
        total = pieces[0]
        for piece in pieces[1:]:
            total = apply(node.op, total, piece)
        return total

    def _use(self, node: Reduce, logits: Reduce, found: Contraction, derived: set[Node]) -> _Use | None:
        over = set(node.over)

        def opened(expr: Expr) -> Expr:
            return self._flow.inline(expr, lambda access: not access.vars.isdisjoint(over))

        value, weight_dtype, shift = None, F32, ZERO
        factors: list[Expr] = []
        if node.op == "max":
            score = opened(node.body)
        else:
            factored = self._factorizer.factor(node.body, node.over)
            if factored and derived.isdisjoint(nodes_read(*factored.stream.exprs)):
                value, weight_dtype = factored.stream, multiplier_dtype(factored.stream, factored.others)
                factors = [opened(factor) for factor in factored.scales]
            summand = opened(factored.others[0] if factored and value else node.body)
            factors += _factors(summand, over)
            powers = [factor for factor in factors if logits in nodes_read(factor) and factor.vars & over]
            if len(powers) != 1 or powers[0].op != "exp":
                return None
            factors.remove(powers[0])
            score, shift = _split_shift(powers[0].args[0], over)
        score = _without_rounding(score)

        accesses = [access for access in loads(score) if access.attr is logits]
        if len(accesses) != 1:
            return None
        locate = Rewriter(dict(zip(axes(logits.shape), accesses[0].indices, strict=True)))
        at = [locate.index(index) for index in found.indices]
        inverse = invert(at, [*axes(node.shape), *node.over], ("g", "m", "s", "v"))
        if inverse is None or at[2].vars != over or (at[0].vars | at[1].vars) & over:
            return None
        g, m, s = inverse.counters
        move = Rewriter(inverse.bindings)
        whole = (g.size, m.size, s.size) == (found.g.size, found.m.size, found.n.size)
        located = [flatten([move.index(index)], [var.size]) for index, var in zip(at, (g, m, s), strict=True)]
        if not whole or located != [g.index, m.index, s.index]:
            return None

        logit = product_of(
            [symbol("logit", F32, [m.index, s.index]), substitute(found.scale, {found.n: s.index})]
        )
        score = replace(move(score), {move(accesses[0]): logit})
        weight = move(product_of([factor for factor in factors if factor.vars & over]))
        factor = product_of([factor for factor in factors if not factor.vars & over])
        v = inverse.rest
        if v in score.vars | weight.vars or not self._is_independent(score, weight, logits=logits):
            return None
        if value is None:
            return _Use(node, score, (at[0], at[1]), shift, factor) if weight is ONE else None
        value = value.at(inverse.bindings)
        if any(m in expr.vars for expr in value.exprs) or v in value.changed.vars:
            return None
        if v.size > MAX_HEAD_SIZE or not value.is_elementwise or not value.is_chunked_along(v):
            return None
        if weight_dtype == F16 and weight is not ONE:
            weight_dtype = F32
        return _Use(
            node, score, (at[0], at[1]), shift, factor, weight, weight_dtype, value, v, inverse.rest_index
        )

    def _is_independent(self, *exprs: Expr, logits: Node) -> bool:
        """Whether nothing that the expressions load is computed from `logits`, which would be a cycle."""
        pending, seen = list(nodes_read(*exprs)), set()
        while pending:
            node = pending.pop()
            if node is logits:
                return False
            if node not in seen and node.number > logits.number:
                seen.add(node)
                pending += node.operands
        return True

    def _build(self, found: Contraction, use: _Use) -> Attention:
        assert use.value is not None
        g, m, k, s = found.g, found.m, found.k, Var("s", found.n.size)
        key = found.stream.at({found.n: s.index})
        slot_bytes = k.size * key.dtype.itemsize + use.v.size * use.value.dtype.itemsize
        tile_slots = WARP_SLOTS
        while tile_slots < min(MAX_TILE_SLOTS, s.size) and 2 * tile_slots * slot_bytes <= self._tile_bytes:
            tile_slots *= 2
        return Attention(
            number=self._flow.graph.next_number(),
            shape=(g.size, m.size, use.v.size + 2),
            dtype=F32,
            source=use.node.source,
            g=g,
            m=m,
            s=s,
            k=k,
            v=use.v,
            query=product_of(found.others),
            query_dtype=multiplier_dtype(key, found.others) if _fills_matrices(key, k) else F32,
            key=key,
            score=use.score,
            weight=use.weight,
            weight_dtype=use.weight_dtype if _fills_matrices(use.value, use.v) else F32,
            value=use.value,
            tile_slots=tile_slots,
            span=visible_span(self._flow, use.score, (g, m, s), tile_slots, use.node.source),
        )

    def _redefine(self, use: _Use, attention: Attention) -> None:
        top = load(attention, (*use.at, constant(attention.v.size)))
        if use.node.op == "max":
            self._flow.redefine(use.node, top)
            return
        column = constant(attention.v.size + 1) if use.value is None else use.at_v
        rescale = apply("exp", apply("sub", top, use.shift))
        self._flow.redefine(use.node, product_of([load(attention, (*use.at, column)), rescale, use.factor]))


def _fills_matrices(stream: Stream, along: Var) -> bool:
    """Tensor cores take a cache's rows two chunks at a time."""
    return along.size * stream.dtype.itemsize % (2 * CHUNK_BYTES) == 0


def _pieces(node: Reduce, total: Expr) -> list[Reduce]:
    return [part for part in nodes_read(total) if isinstance(part, Reduce) and part.number > node.number]


def _concatenation_cuts(body: Expr, slot: Var) -> set[int]:
    cuts = set()
    for expr in walk(body):
        if expr.op == "within" and expr.indices[0].terms == ((slot, 1),):
            start = -expr.indices[0].offset
            cuts |= {cut for cut in (start, start + expr.attr) if 0 < cut < slot.size}
    return cuts


def _without_rounding(expr: Expr) -> Expr:
    while expr.op == "round" and expr.attr in (BF16, F16):
        expr = expr.args[0]
    return expr


def _factors(expr: Expr, over: set[Var]) -> list[Expr]:
    if expr.vars.isdisjoint(over):
        return [expr]
    expr = _without_rounding(expr)
    if expr.op == "mul":
        return _factors(expr.args[0], over) + _factors(expr.args[1], over)
    if expr.op == "div":
        return [*_factors(expr.args[0], over), reciprocal(expr.args[1])]
    if expr.op == "select" and expr.args[2] is ZERO:
        return [*_factors(expr.args[1], over), select(expr.args[0], ONE, ZERO)]
    return [expr]


def _split_shift(power: Expr, over: set[Var]) -> tuple[Expr, Expr]:
    """`score` and `shift` with `power == score - shift`, where the shift is the same for every slot."""
    power = _without_rounding(power)
    if power.op == "sub" and power.args[1].vars.isdisjoint(over):
        return power.args[0], power.args[1]
    return power, ZERO
