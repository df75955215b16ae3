"""Finds attention: contract, pointwise, softmax, contract, over one cache axis.

It matches algebra, not a spelling. Any sum over slots of `exp(score - shift) * weight` equals
`exp(top - shift)` times the same sum with `top`, the highest score, as the shift. So the maximum, the
denominator and the weighted sum each become light work on one Attention node, whatever is done with them:
sinks, merged caches and late division need no rules of their own.

That holds in floats only on these conditions, and otherwise nothing is rewritten:

- Such reductions are all that reads the logits. A second computation of them would round otherwise.
- The slot with the top score counts in every sum, or else the shift is at least the top. If not, the
  terms that count could underflow beside a stale one.
- A rounding of the weights that the program spells out is that of the values' own narrow type, or cannot
  show in a result. The kernel rounds them before they are normalised.
"""

from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise

from jax_mpk.compiler.algebra.absorption import absorb_projections
from jax_mpk.compiler.algebra.conditions import is_tame
from jax_mpk.compiler.algebra.contraction import (
    Contraction,
    Factored,
    multiplier_dtype,
    product_of,
)
from jax_mpk.compiler.algebra.matching import Matching
from jax_mpk.compiler.formats.lossless import LosslessStream
from jax_mpk.compiler.formats.streams import CHUNK_BYTES, Stream
from jax_mpk.compiler.integers import round_up
from jax_mpk.compiler.ir.dataflow import is_heavy
from jax_mpk.compiler.ir.dtypes import F32, NARROW_FLOATS
from jax_mpk.compiler.ir.expr import FALSE, Expr, all_of, apply, select, symbol
from jax_mpk.compiler.ir.graph import Node, Reduce, Sorted, axes, nodes_read
from jax_mpk.compiler.ir.index import Var, flatten
from jax_mpk.compiler.ir.relabel import invert
from jax_mpk.compiler.ir.rewrite import Rewriter, loads, replace, substitute, walk
from jax_mpk.compiler.ops.attention.build import is_sliced, key_parts, replace_by_attention
from jax_mpk.compiler.ops.attention.computed import store_computed_caches
from jax_mpk.compiler.ops.attention.cost import (
    MAX_KEY_SIZE,
    MAX_VALUE_SIZE,
    SLICE,
    WHOLE_HEAD_SIZE,
)
from jax_mpk.compiler.ops.attention.logits import Logits, candidates, cut_concatenated_keys, pair_products
from jax_mpk.compiler.ops.attention.shifts import join_shifts
from jax_mpk.compiler.ops.attention.softmax import (
    MINUS_INFINITY,
    Term,
    assuming,
    excludes,
)
from jax_mpk.compiler.ops.attention.uses import Softmax, Use

_MAX_NESTED_JOINS = 3
_MAX_POINTWISE_NODES = 200
_NOT_OVER_SLOTS = "a sum or a maximum does not run over exactly the slots of each row"


class _Declined(Exception):
    """Completes "this softmax is not attention, because"."""


def normalise(matching: Matching) -> None:
    join_shifts(matching)
    cut_concatenated_keys(matching)
    absorb_projections(matching)
    store_computed_caches(matching)
    pair_products(matching)


def match(matching: Matching) -> None:
    matcher, taken = _Matcher(matching), set[Node]()
    for logits in candidates(matching):
        if logits.node not in taken and (logits.terms or matching.editor.body(logits.node) is None):
            try:
                matcher.match(logits)
            except _Declined as reason:
                matcher.explain(logits, str(reason))
            taken.update(logits.terms)


def _require_streamable(stream: Stream, along: Var, slot: Var, name: str, size: int, limit: int) -> None:
    if size > limit:
        raise _Declined(f"its {name} have {size} features a head, and the limit is {limit}")
    if along in stream.changed.vars:
        raise _Declined(f"the step replaces only some features of its {name}")
    if not stream.is_elementwise or isinstance(stream, LosslessStream):
        raise _Declined(f"its {name} are packed")
    is_slots_last = stream.is_chunked_along(slot) and along.size * stream.dtype.itemsize % CHUNK_BYTES == 0
    if not (stream.is_chunked_along(along) or is_slots_last):
        raise _Declined(f"its {name} do not lie in whole, aligned runs of {CHUNK_BYTES} bytes")


class _Matcher:
    def __init__(self, matching: Matching):
        self._matching, self._editor, self._factorizer = matching, matching.editor, matching.factorizer
        self._precision, self._consumers = self._factorizer.precision, self._factorizer.precision.consumers
        self._position = {node: at for at, node in enumerate(self._consumers)}
        # Reductions that were made pointwise before any attention was matched.
        self._rewritten = {n for n in self._consumers if isinstance(n, Reduce) and self._editor.body(n)}

    def explain(self, candidate: Logits, reason: str) -> None:
        """Notes the reason, if the logits go through a softmax into a weighted sum, as attention's do."""
        logits, found = candidate.node, candidate.found
        if found.k.size > MAX_KEY_SIZE and found.stream.changed is FALSE:
            return  # as for an encoder's output, which two products read at full speed
        pending: list[tuple[Node, bool]] = [(logits, False)]
        seen, sums = set[Node](), list[Reduce]()
        while pending and len(seen) < _MAX_POINTWISE_NODES:
            node, is_past_exp = pending.pop()
            for reader in self._consumers.get(node, ()):
                if isinstance(reader, Reduce) and reader not in self._rewritten:
                    is_left = reader.op == "add" and self._editor.body(reader) is None
                    sums += [reader] * (is_past_exp and is_left and reader.length >= found.n.size)
                elif (
                    reader not in seen and reader.size >= logits.size and (body := self._editor.body(reader))
                ):
                    seen.add(reader)
                    pending.append((reader, is_past_exp or body.op == "exp"))
        has_denominator = any(node.size == found.g.size * found.m.size for node in sums)
        if len(sums) > 1 and has_denominator and any(node.body.op == "mul" for node in sums):
            text = f"this softmax is not attention, because {reason}: all of its cache is read"
            self._editor.note(logits.source, text)
            self._matching.declined |= dict.fromkeys([logits, *candidate.terms, *sums], reason)

    def match(self, candidate: Logits) -> None:
        """Redefines the softmax reductions over the logits, if they are the first half of attention."""
        logits, found = candidate.node, candidate.found
        keys = key_parts(candidate)
        for part in keys:
            features = sum(round_up(each.k.size, SLICE) for each in keys) if candidate.rest else part.k.size
            _require_streamable(part.stream, part.k, found.n, "keys", features, MAX_KEY_SIZE)
        if found.n in found.group_scale.vars or found.scaling == "rounded":
            raise _Declined("its keys are scaled or rounded one by one")
        derived, reductions = self._downstream(logits)
        if not any((body := self._editor.body(node)) and body.op == "exp" for node in derived):
            return
        cut = {node: total for node in reductions if (total := self._cut_at_joins(node, derived - {logits}))}
        whole = {part: node for node, total in cut.items() for part in _pieces(node, total)}
        uses = []
        for node in (*(node for node in reductions if node not in cut), *whole):
            try:
                uses.append(self._best_use(node, derived, logits, found))
            except _Declined:
                if self._reads(logits, node.body, derived):
                    raise
        softmaxes = self._share_out(uses, cut)
        for use in (softmax.weighted for softmax in softmaxes):
            streams = [(use.value, use.v), *((part.stream, part.k) for part in keys)]
            if is_sliced(keys, use.v) and not all(own and own.is_chunked_along(k) for own, k in streams):
                raise _Declined(
                    f"its slots lie last, and its heads have over {WHOLE_HEAD_SIZE} features or two parts"
                )
        for softmax in softmaxes:
            replace_by_attention(self._matching, candidate, softmax)
        for node in cut:
            self._adopt(node, cut[node])
        for use in uses:
            if use.term is None:
                self._keep_wide(whole.get(use.node, use.node))

    def _best_use(self, node: Reduce, derived: set[Node], logits: Node, found: Contraction) -> Use:
        """A large factor is the values if it can be, and otherwise a weight, such as a mask."""
        values = self._values_in(node, derived)
        try:
            return self._use(node, values, logits, found)
        except _Declined:
            with suppress(_Declined):
                if values:
                    return self._use(node, None, logits, found)
            raise

    def _adopt(self, node: Reduce, total: Expr) -> None:
        """Redefines a reduction by its pieces, where another cache's logits will find theirs."""
        self._editor.redefine(node, total)
        for part in _pieces(node, total):
            self._consumers.setdefault(part, []).append(node)
            for operand in part.operands:
                self._consumers.setdefault(operand, []).append(part)

    def _keep_wide(self, maximum: Node) -> None:
        """The kernel's scores have excess precision. Rounded, their maximum would no longer cancel them."""
        pending, seen = [maximum], {maximum}
        while pending and len(seen) < _MAX_POINTWISE_NODES:
            node = pending.pop()
            if node.dtype in NARROW_FLOATS:
                self._editor.update(node, dtype=F32)
            for reader in self._consumers.get(node, ()):
                body = self._editor.body(reader)
                is_score = reader.op == "max" if isinstance(reader, Reduce) else body and body.op != "exp"
                if is_score and reader not in seen:
                    seen.add(reader)
                    pending.append(reader)

    def _downstream(self, logits: Node) -> tuple[set[Node], list[Reduce]]:
        """The maps that are computed from `logits` pointwise, and the reductions that read those."""
        derived, pending = {logits}, [logits]
        reductions: dict[Reduce, None] = {}
        while pending:
            if len(derived) > _MAX_POINTWISE_NODES or pending[-1] in self._precision.roots:
                raise _Declined("its scores or weights are returned, or read by much else")
            for node in self._consumers.get(pending.pop(), ()):
                if isinstance(node, Sorted) or is_heavy(node):
                    raise _Declined("its scores are read by more than sums and maxima")
                if not isinstance(node, Reduce) or node in self._rewritten:
                    pending += [node] * (node not in derived)
                    derived.add(node)
                elif self._editor.body(node) is None:
                    if node.op not in ("add", "max") or node.body.dtype != F32:
                        raise _Declined("its scores are read by more than sums and maxima")
                    reductions[node] = None
        return derived, list(reductions)

    def _reads(self, logits: Node, body: Expr, derived: set[Node]) -> bool:
        """A piece of a concatenation may have nothing of these logits in it."""
        opened = self._editor.inline(
            body, lambda access: access.attr in derived and access.attr is not logits
        )
        return not derived.isdisjoint(nodes_read(opened))

    def _cut_at_joins(self, node: Reduce, derived: set[Node]) -> Expr | None:
        """Cuts a reduction along a concatenation, as of a sink or a second cache, into one for each piece."""
        if len(node.over) > 1:
            return None
        (slot,) = node.over
        body = self._editor.inline(node.body, lambda access: access.attr in derived and slot in access.vars)
        if len(parts := _parts(body, slot)) == 1:
            return None
        pieces = [
            self._editor.reduce(node.op, axes(node.shape), [part], inner, F32, node.source)
            for inner, part in parts
        ]
        total = pieces[0]
        for piece in pieces[1:]:
            total = apply(node.op, total, piece)
        for piece_node in _pieces(node, total):
            self._precision.inherit(piece_node, node)
        return total

    def _values_in(self, node: Reduce, derived: set[Node]) -> Factored | None:
        factored = self._factorizer.factor(node.body, node.over) if node.op == "add" else None
        return factored if factored and derived.isdisjoint(nodes_read(*factored.stream.exprs)) else None

    def _use(self, node: Reduce, factored: Factored | None, logits: Node, found: Contraction) -> Use:
        over = set(node.over)

        def opened(expr: Expr) -> Expr:
            return self._editor.inline(
                expr, lambda access: access.attr is not logits and not access.vars.isdisjoint(over)
            )

        term = None
        if node.op == "max":
            score = opened(node.body)
        else:
            summand = opened(factored.others[0] if factored else node.body)
            term = Term.read(summand, over, lambda expr: logits in nodes_read(expr))
            if term is None:
                raise _Declined("a sum over its slots is not one of exponentials, times factors")
            if factored and self._factorizer.must_round(node, factored):
                raise _Declined("its values are scaled or rounded one by one")
            score = term.score

        accesses = [access for access in loads(score) if access.attr is logits]
        if len(accesses) != 1:
            raise _Declined("a score is not made from exactly one product of a query and a key")
        locate = Rewriter(dict(zip(axes(logits.shape), accesses[0].indices, strict=True)))
        at = [locate.index(index) for index in found.indices]
        inverse = invert(at, [*axes(node.shape), *node.over], ("g", "m", "s", "v"))
        if inverse is None or at[2].vars != over or (at[0].vars | at[1].vars) & over:
            raise _Declined(_NOT_OVER_SLOTS)
        g, m, s = inverse.counters
        move = Rewriter(inverse.bindings)
        whole = (g.size, m.size, s.size) == (found.g.size, found.m.size, found.n.size)
        located = [flatten([move.index(index)], [var.size]) for index, var in zip(at, (g, m, s), strict=True)]
        if not whole or located != [g.index, m.index, s.index]:
            raise _Declined(_NOT_OVER_SLOTS)

        logit = product_of(
            [symbol("logit", F32, [m.index, s.index]), substitute(found.scale, {found.n: s.index})]
        )
        use = Use(node, replace(move(score), {move(accesses[0]): logit}), (at[0], at[1]), term)
        v, after_the_sum = inverse.rest, []
        if term:
            use.conditions, use.weights = (
                list(map(move, term.conditions(over))),
                list(map(move, term.weights)),
            )
        if factored:
            value, scales = factored.stream.at(inverse.bindings), list(map(opened, factored.scales))
            if any(m in expr.vars for expr in value.exprs):
                raise _Declined("rows that share their keys do not share their values")
            _require_streamable(value, v, s, "values", v.size, MAX_VALUE_SIZE)
            for scale in scales:
                if scale.vars.isdisjoint(over) and (value.is_bounded or is_tame(self._editor, scale)):
                    after_the_sum.append(scale)
            use.value, use.v, use.at_v, use.value_factor = (
                value,
                v,
                inverse.rest_index,
                product_of(after_the_sum),
            )
            use.value_scales = [move(scale) for scale in scales if scale not in after_the_sum]
            use.weight_dtype = multiplier_dtype(value, factored.others)
        in_kernel = [use.score, *use.conditions, *use.weights, *use.value_scales]
        if any(v in expr.vars for expr in in_kernel):
            raise _Declined("its values are computed, not just converted and scaled")
        if not self._is_independent(in_kernel, logits):
            raise _Declined("its mask or weights depend on other scores")
        return use

    def _is_independent(self, exprs: Iterable[Expr], logits: Node) -> bool:
        """Whether nothing that the expressions load is computed from `logits`, which would be a cycle."""
        pending, seen = list(nodes_read(*exprs)), set()
        earliest = self._position[logits]
        while pending:
            node = pending.pop()
            if node is logits:
                return False
            if node not in seen and self._position.get(node, earliest + 1) > earliest:
                seen.add(node)
                pending += self._editor.operands(node)
        return True

    def _share_out(self, uses: list[Use], cut: dict[Reduce, Expr]) -> list[Softmax]:
        """A softmax for each weighted sum of values. Between them they must serve all the uses."""
        maxima = [use for use in uses if use.term is None]

        def serves(score: Expr, use: Use) -> bool:
            if use.term is None:
                return use.score is score
            if assuming(score, use.gates) is not assuming(use.score, use.gates):
                return False
            if excludes(score, use.gates):
                return True
            return any(
                self._is_at_least(use.term.shift, top, use, cut) for top in maxima if top.score is score
            )

        softmaxes = []
        for use in (use for use in uses if use.value):
            own = select(all_of(use.gates), use.score, MINUS_INFINITY)
            scores = [score for score in (*(top.score for top in maxima), own) if serves(score, use)]
            if not scores:
                raise _Declined("its shift may lie below the top score, and a masked slot may hold that")
            softmaxes.append(Softmax(scores[0], use, []))
        for use in (use for use in uses if not use.value):
            for softmax in softmaxes:
                share = use.weight(softmax.score) if use.term else softmax.share
                if serves(softmax.score, use) and softmax.share in (None, share):
                    softmax.share = share
                    softmax.others.append(use)
                    break
            else:
                raise _Declined("its maximum or its denominator is not that of a weighted sum of values")
        if not softmaxes:
            raise _Declined("nothing sums values by its weights")
        if not all(map(self._may_move_roundings, softmaxes)):
            raise _Declined("its weights are rounded, and its values are not")
        return softmaxes

    def _may_move_roundings(self, softmax: Softmax) -> bool:
        assert softmax.weighted.value is not None
        return softmax.weighted.value.dtype.itemsize < F32.itemsize or all(
            self._precision.hides(use.node, dtype)
            for use in (softmax.weighted, *softmax.others)
            for dtype in (use.term.roundings if use.term else ())
        )

    def _is_at_least(self, shift: Expr, top: Use, use: Use, cut: dict[Reduce, Expr]) -> bool:
        """Whether a use's shift is the maximum `top` of its own row, or the larger of that and others."""
        pending, seen = [shift], set[Expr]()
        while pending and len(seen) < _MAX_POINTWISE_NODES:
            if (part := pending.pop()) in seen:
                continue
            seen.add(part)
            if part.op == "max":
                pending += part.args
            elif part.op == "load":
                place = Rewriter(dict(zip(axes(part.attr.shape), part.indices, strict=True)))
                if part.attr is top.node:
                    if all(place.index(index) is own for index, own in zip(top.at, use.at, strict=True)):
                        return True
                elif body := cut.get(part.attr) or self._editor.body(part.attr):
                    pending.append(place(body))
        return False


def _pieces(node: Reduce, total: Expr) -> list[Reduce]:
    return [part for part in nodes_read(total) if isinstance(part, Reduce) and part.number > node.number]


def _parts(body: Expr, slot: Var, depth: int = _MAX_NESTED_JOINS) -> list[tuple[Expr, Var]]:
    """The term within each piece of the concatenations that it reads, and the piece's own variable."""
    if not depth or not (cuts := _concatenation_cuts(body, slot)):
        return [(body, slot)]
    parts = []
    for start, end in pairwise([0, *sorted(cuts), slot.size]):
        part = Var("part", end - start)
        parts += _parts(substitute(body, {slot: part.index + start}), part, depth - 1)
    return parts


def _concatenation_cuts(body: Expr, slot: Var) -> set[int]:
    cuts, exprs = set[int](), walk(body)
    is_joined = any(
        e.op == "select" and (e.args[0].op, e.args[2].op) == ("within", "undefined") for e in exprs
    )
    for expr in exprs if is_joined else ():
        if expr.op == "within" and expr.indices[0].terms == ((slot, 1),):
            start = -expr.indices[0].offset
            cuts |= {cut for cut in (start, start + expr.attr) if 0 < cut < slot.size}
    return cuts
