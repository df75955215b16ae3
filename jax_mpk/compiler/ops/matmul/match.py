"""Turns contractions with a large operand into products."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from jax_mpk.compiler.algebra.contraction import (
    ONE,
    Contraction,
    Factorizer,
    declared_type,
    gathered_vars,
    multiplier_dtype,
    product_of,
)
from jax_mpk.compiler.algebra.matching import Matching
from jax_mpk.compiler.algebra.picking import pick_experts
from jax_mpk.compiler.algebra.rolling import roll_loops
from jax_mpk.compiler.formats.streams import CHUNK_BYTES, MIN_STREAMED_ELEMENTS, Stream, stored_operand
from jax_mpk.compiler.formats.weights import Format
from jax_mpk.compiler.ir.dataflow import is_heavy
from jax_mpk.compiler.ir.dtypes import BF16, F16, F32
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import FALSE, Expr, apply, const, load, undefined
from jax_mpk.compiler.ir.graph import Node, Pin, Reduce, Sorted, axes
from jax_mpk.compiler.ir.index import indices_of, sizes_of, variables
from jax_mpk.compiler.ir.relabel import digits
from jax_mpk.compiler.ir.rewrite import substitute
from jax_mpk.compiler.ops.matmul.adapters import find_adapters
from jax_mpk.compiler.ops.matmul.cost import Shape, feasible_depths
from jax_mpk.compiler.ops.matmul.float_rows import TERMS, has_float_weights, in_terms, is_bound_by_arithmetic
from jax_mpk.compiler.ops.matmul.grouped import grouped
from jax_mpk.compiler.ops.matmul.node import Product
from jax_mpk.compiler.ops.matmul.norms import defer_norm
from jax_mpk.compiler.ops.matmul.picking_cost import picking_pays
from jax_mpk.compiler.ops.matmul.realigning import Realigner
from jax_mpk.compiler.ops.matmul.streaming import MISALIGNED, streamed_weight, with_x_in
from jax_mpk.compiler.ops.matmul.wide import Operands, WideProduct
from jax_mpk.compiler.ops.matmul.wide_cost import should_be_wide
from jax_mpk.compiler.target import Target

_NOTED_TERMS = 1 << 20
_ROWS_FOR_A_COPY = 4
_MOST_ROWS = 256  # of a decode step
_COMPUTED = "a matrix that is computed, not just converted and scaled, uses plain loads"


def normalise(matching: Matching) -> None:
    roll_loops(matching)
    pick_experts(matching, partial(picking_pays, target=matching.target))
    for node in matching.reductions():
        _join_scaled_groups(matching.editor, matching.factorizer, node)
    matching.refresh()


def match(matching: Matching) -> None:
    operands, realigner = Operands(matching.editor), Realigner(matching.editor)
    adapters = find_adapters(matching)
    matching.kept_whole.update(adapters)
    beside = set(adapters.values())
    # Those come last, when it is known whether a stage stores their x.
    for node in sorted((n for n in matching.reductions() if n not in adapters), key=beside.__contains__):
        found = _contraction(matching, node)
        if found and _is_misaligned(matching.editor, found) and (aligned := realigner.realigned(node, found)):
            matching.factorizer.precision.inherit(aligned, node)
            node, found = aligned, matching.contraction(aligned)
        if found:
            reason = _match(matching, node, found, operands, node in beside)
        else:
            reason = _unless_small(node, _COMPUTED)
        if reason:
            matching.editor.note(node.source, reason)
    _note_dense_experts(matching, [node for node in matching.nodes() if isinstance(node, Product)])


def _contraction(matching: Matching, node: Reduce) -> Contraction | None:
    factored = matching.factorizer.factor(node.body, node.over, with_zero=True) if node.op == "add" else None
    if factored and factored.zero:
        return matching.factorizer.contraction(node, with_zero=True)
    return matching.contraction(node)


def _is_misaligned(editor: Editor, found: Contraction) -> bool:
    return found.stream.changed is FALSE and streamed_weight(editor, found) == MISALIGNED


def _unless_small(node: Reduce, reason: str) -> str | None:
    is_large = node.op == "add" and node.body.op == "mul" and node.size * node.length >= _NOTED_TERMS
    return reason if is_large else None


def _match(
    matching: Matching, node: Reduce, found: Contraction, operands: Operands, is_beside: bool
) -> str | None:
    """Redefines `node` as a view of a product if its operand can be streamed. Says what is slow, if any."""
    editor, factorizer, target = matching.editor, matching.factorizer, matching.target
    if found.n.size == 1:
        return _unless_small(node, "dot products that share no operand use plain loads")
    if found.n.size * found.k.size < MIN_STREAMED_ELEMENTS:
        return _unless_small(node, f"matrices of under {MIN_STREAMED_ELEMENTS} elements use plain loads")
    if found.n.size <= target.tuning.product_rows and found.m.size > _MOST_ROWS:
        return _unless_small(node, _COMPUTED)  # the operand that could stream is the activation
    if found.stream.changed is not FALSE:
        copied = _on_a_copy(editor, found, node.source)
        if node not in matching.declined:
            how = "it is copied first" if copied else "it uses plain loads"
            editor.note(node.source, f"a contraction over an updated array is not attention: {how}")
        if copied is None:
            return None
        found = copied
    # A task that keeps to one gathered matrix finds its address once.
    if found.k in gathered_vars(found.stream) and (inner := _sum_each_gathered(editor, factorizer, node)):
        node, found = inner
    if found.n in gathered_vars(found.stream):
        regrouped = factorizer.contraction(node, gathers_are_groups=True, with_zero=True)
        found = regrouped if regrouped and regrouped.n.size > 1 else found
    found = _with_shared_group_scales(editor, found)
    streamed = streamed_weight(editor, found)
    if isinstance(streamed, str):
        is_pointwise = found.k.size <= target.tuning.product_rows  # as the weighted sum of a few experts is
        return None if is_pointwise else f"{streamed} uses plain loads"
    rows, at = found.m.size, found.indices
    if target.has_ring and (
        rows > target.tuning.float_rows or is_bound_by_arithmetic(editor, found, streamed[1], target)
    ):
        found, streamed = _on_tensor_cores(editor, found, streamed, node.source, target)
    (stream, format), g, m, n, k = streamed, found.g, found.m, found.n, found.k

    def define(*pieces: Product) -> None:
        terms = (
            load(piece, (at[0], at[1] + first, at[2])) for piece in pieces for first in range(0, m.size, rows)
        )
        editor.redefine(node, reduce(partial(apply, "add"), terms))

    shape = Shape(g.size, m.size, n.size, k.size, 1, 1, format)
    head = editor.next_number(), (g.size, m.size, n.size), F32, node.source
    scales = found.scale, found.group_scale, found.zero.value if found.zero else const(0, F32)
    x, deferred, pin = product_of(found.others), ONE, Pin("beside") if is_beside else None
    stored = operands.existing(x, g, m, k, format.x_dtype) if is_beside else None
    if (stored or not is_beside) and should_be_wide(shape, target):
        x = operands.stored(x, g, m, k, format.x_dtype, node.source)
        define(WideProduct(*head, g, m, n, k, x, stream, format, *scales, pin=pin))
        return None
    depths = feasible_depths(shape, target)
    if not depths:
        return "a contraction too long for 256 tasks to hold uses plain loads"
    x = stored or x
    whole = Product(*head, g, m, n, k, x, stream, format, *scales, pin=pin)
    if len(depths) == 1 and (shared := grouped(editor, whole, operands, target)):
        define(shared)
        _note_padding(editor, shared)
        return _without_tensor_cores(format, shared.seat.size)
    if format.x_dtype != F16 and not stored:  # float16 lacks the range for an unscaled operand
        x, deferred = defer_norm(editor, factorizer.precision, node, x, k)
    product = replace(whole, x=x, scale=product_of([found.scale, deferred]))
    pieces = [product]
    if len(depths) > 1:
        pieces = [product.piece(editor, *span) for span in zip((0, depths[0]), depths, strict=True)]
    define(*pieces)
    return _without_tensor_cores(format, m.size)


def _on_a_copy(editor: Editor, found: Contraction, source: str) -> Contraction | None:
    """Of an array that the step updates, if so many rows read it that tensor cores repay the copy."""
    stream, g, n, k = found.stream, found.g, found.n, found.k
    if found.m.size < _ROWS_FOR_A_COPY or g.size * found.m.size * n.size * k.size < _NOTED_TERMS:
        return None
    aligned = [var for var in (k, n) if var.size * stream.dtype.itemsize % CHUNK_BYTES == 0]
    if not aligned or stream.dtype not in (BF16, F16, F32):
        return None
    last = max(aligned, key=stream.is_chunked_along)
    copy = stored_operand(editor, stream.patched, stream.dtype, [g, n if last is k else k, last], source)
    return replace(found, stream=Stream(copy, FALSE, undefined(copy.dtype), stream.decode))


def _on_tensor_cores(
    editor: Editor, found: Contraction, streamed: tuple[Stream, Format], source: str, target: Target
) -> tuple[Contraction, tuple[Stream, Format]]:
    """For a product whose float arithmetic would be slower than memory."""
    stream, format = streamed
    if format.scaling == "rounded" and list(map(declared_type, found.others)) == [BF16]:
        is_plain = not format.is_lossless and format.packed_k * format.packed_n == 1
        return found, (stream, format._replace(x_dtype=BF16)) if is_plain else streamed
    if format.uses_mma or format.scaling != "after":
        return found, streamed
    if has_float_weights(found, format, target):
        format = format._replace(x_dtype=BF16, weight_terms=TERMS, may_scale=False)
        if list(map(declared_type, found.others)) == [BF16]:
            return found, (stream, format)
        return in_terms(editor, found, source), (stream, format._replace(x_terms=TERMS))
    if not stream.decodes_to(BF16):
        return found, streamed
    format = with_x_in(BF16, editor, replace(found, stream=stream), format)
    if not format.uses_mma:
        return found, streamed
    return in_terms(editor, found, source), (stream, format._replace(x_terms=TERMS))


def _with_shared_group_scales(editor: Editor, found: Contraction) -> Contraction:
    """Scales that all columns share, as in one row of blocks, would make x too precise for tensor cores."""
    *scales, x = found.others
    stream, is_by_row = found.stream, any(found.m in scale.vars for scale in scales)
    if not scales or is_by_row or not stream.is_bounded or multiplier_dtype(stream, [x]) == F32:
        return found
    moved = replace(found, others=(x,), group_scale=product_of([found.group_scale, *scales]))
    return found if isinstance(streamed_weight(editor, moved), str) else moved


def _without_tensor_cores(format: Format, rows: int) -> str | None:
    if format.scaling != "after" and not format.uses_mma:
        return "weights that are scaled or rounded one by one use no tensor cores"
    if not format.uses_mma and (rows > 1 or format.weight_bytes < 2):
        return "a product whose operands do not both fit bfloat16 or float16 uses no tensor cores"
    return None


def _join_scaled_groups(editor: Editor, factorizer: Factorizer, node: Reduce) -> None:
    """Redefines a sum over groups, of a contraction times each group's scale, as one contraction.

    Conditions: the weights are quantised, nothing else reads those sums, and no rounding of them can show.
    """
    precision, consumers = factorizer.precision, factorizer.precision.consumers

    def opened(expr: Expr) -> Expr:
        while True:
            if expr.op == "round" and expr.attr in (BF16, F16) and precision.hides(node, expr.attr):
                expr = expr.args[0]
            elif expr.op == "load" and len(consumers.get(expr.attr, ())) == 1 and (body := editor.open(expr)):
                expr = body
            else:
                return expr

    if node.op != "add" or (term := opened(node.body)).op != "mul" or term.dtype != F32:
        return
    for sums, scale in (term.args, term.args[::-1]):
        inner = (sums := opened(sums)).attr
        if (
            sums.op != "load"
            or not isinstance(inner, Reduce)
            or inner.op != "add"
            or len(consumers.get(inner, ())) != 1
            or not scale.vars <= sums.vars  # it is a matrix in its own right, as a cache is to a query
        ):
            continue
        within = variables("w", sizes_of(inner.over))
        bindings = zip((*axes(inner.shape), *inner.over), (*sums.indices, *indices_of(within)), strict=True)
        body = substitute(inner.body, dict(bindings))
        factored = factorizer.factor(body, within, with_zero=True)
        if (
            factored is None
            or factored.roundings
            or not factored.stream.is_quantised
            or gathered_vars(factored.stream) & set(node.over)
        ):
            continue
        (x,) = factored.others
        weight = next(arg for arg in opened(body).args if arg is not x)
        joined = apply("mul", apply("mul", weight, scale), x)
        total = editor.reduce("add", axes(node.shape), [*node.over, *within], joined, F32, inner.source)
        found = factorizer.contraction(total.attr, with_zero=True)
        if (
            found
            and found.stream.changed is FALSE
            and found.group_scale is not ONE
            and len(found.others) == 1  # or the scale is the rows' own, as a one-hot is
            and not isinstance(streamed_weight(editor, found), str)
        ):
            editor.redefine(node, total)
            return


def _sum_each_gathered(
    editor: Editor, factorizer: Factorizer, node: Reduce
) -> tuple[Reduce, Contraction] | None:
    """Redefines a sum over several gathered matrices at once as the sum of a contraction with each."""
    factored = factorizer.factor(node.body, node.over, with_zero=True)
    assert factored is not None
    cut = digits([factored.stream.address], node.over)
    gathered = gathered_vars(factored.stream.at(cut.join))
    which, rest = ([var for var in cut.vars if (var in gathered) == side] for side in (True, False))
    if not which or not rest:
        return None
    outer = axes(node.shape)
    each = editor.reduce("add", [*outer, *which], rest, substitute(node.body, cut.join), F32, node.source)
    factorizer.precision.inherit(each.attr, node)
    found = factorizer.contraction(each.attr, with_zero=True)
    if found is None:
        return None
    editor.redefine(node, editor.reduce("add", outer, which, each, F32, node.source))
    return each.attr, found


def _note_padding(editor: Editor, product: Product) -> None:
    x = editor.open(product.x) or product.x
    if x.op == "select" and not x.args[0].reads and x.args[0].vars == {product.g} and not x.args[2].reads:
        editor.note(product.source, f"all {product.g.size} rows meet a matrix, padding too")


def _note_dense_experts(matching: Matching, products: Sequence[Product]) -> None:
    """Notes each stack of matrices that is read whole, though a router has a column for each of them."""
    ranked = set[Node]()  # whatever light work takes to a sort or a maximum
    for node in reversed(matching.nodes()):
        is_ranking = isinstance(node, Sorted) or (isinstance(node, Reduce) and node.op == "max")
        if is_ranking or (node in ranked and not is_heavy(node)):
            ranked.update(matching.editor.operands(node))
    routers = {product.n.size for product in products if product.g.size == 1 and product in ranked}
    for product in (product for product in products if not product.format.is_lossless):
        if (raw := product.weight.raw).attr in matching.declined:
            continue
        stacked = [index for index in raw.indices[:-2] if index.terms]
        if len(stacked) != 1 or stacked[0].reads or stacked[0].vars != {product.n}:
            continue  # experts share their operand, and the heads of a recurrent state do not
        if (
            product.n in raw.indices[-1].vars | raw.indices[-2].vars
            and (count := stacked[0].hi + 1) in routers
        ):
            cure = "pick their results by top_k's indices, and read them in no other way"
            matching.editor.note(product.source, f"this reads every expert, all {count}: {cure}")
