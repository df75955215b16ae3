"""Turns contractions with a large operand into products."""

from dataclasses import replace

from jax_mpk.compiler.fuse.contraction import (
    MIN_STREAMED_ELEMENTS,
    Contraction,
    multiplier_dtype,
    product_of,
    reciprocal,
)
from jax_mpk.compiler.fuse.flow import Flow
from jax_mpk.compiler.fuse.heavy import CHUNK_BYTES, K_BLOCK, Product, possible_splits
from jax_mpk.compiler.ir.dtypes import BF16, F16, F32
from jax_mpk.compiler.ir.expr import FALSE, Expr, apply, load
from jax_mpk.compiler.ir.graph import Input, Reduce, axes
from jax_mpk.compiler.ir.index import Var, indices_of
from jax_mpk.compiler.ir.rewrite import Rewriter
from jax_mpk.compiler.machine import Machine

_MAX_SCALE_DEPTH = 6


def match_product(flow: Flow, node: Reduce, found: Contraction, machine: Machine) -> None:
    """Redefines `node` as a view of a product, if its operand can be streamed where it lies."""
    g, m, n, k, stream = found.g, found.m, found.n, found.k, found.stream
    if n.size == 1 or n.size * k.size < MIN_STREAMED_ELEMENTS:
        return
    k_major = stream.is_chunked_along(k)
    if stream.changed is not FALSE:
        flow.note(node.source, "a contraction over an updated array is not attention: it uses plain loads")
        return
    if not k_major and not stream.is_chunked_along(n):
        flow.note(node.source, "a matrix whose rows are not 16-byte aligned uses plain loads")
        return
    x_dtype = multiplier_dtype(stream, found.others)
    least_depth = k.size // possible_splits(k.size, stream.dtype.itemsize if k_major else CHUNK_BYTES)[-1]
    if (least_depth + 2 * K_BLOCK) * x_dtype.itemsize > machine.operand_bytes:
        flow.note(node.source, "a contraction too long to cut evenly uses plain loads")
        return
    if x_dtype == F32 and m.size > 1:
        flow.note(node.source, "a product whose operands are not both bfloat16 or float16 uses no tensor cores")
    x, scales = product_of(found.others), [found.scale]
    if x_dtype != F16:  # float16 lacks the range for an unscaled operand
        x = _defer_scales(flow, x, k, scales, _MAX_SCALE_DEPTH)
    number, shape = flow.graph.next_number(), (g.size, m.size, n.size)
    product = Product(number, shape, F32, node.source, g, m, n, k, x, x_dtype, stream, k_major, product_of(scales))
    flow.redefine(node, load(product, found.indices))


def _defer_scales(flow: Flow, x: Expr, k: Var, scales: list[Expr], depth: int) -> Expr:
    """Moves computed factors that are the same for every k, such as a norm's, into `scales`.

    The product can then start without waiting for them.
    """
    if k not in x.vars or depth == 0:
        return x
    before = len(scales)
    rest = x
    if (opened := flow.open(x)) is not None:
        rest = _defer_scales(flow, opened, k, scales, depth - 1)
    elif x.op == "round" and x.attr == BF16:
        rest = _defer_scales(flow, x.args[0], k, scales, depth)
    elif x.op == "div" and _is_computed_scale(x.args[1], k):
        scales.append(reciprocal(x.args[1]))
        rest = _defer_scales(flow, x.args[0], k, scales, depth)
    elif x.op == "mul":
        scales += [arg for arg in x.args if _is_computed_scale(arg, k)]
        varying = [arg for arg in x.args if not _is_computed_scale(arg, k)]
        rest = product_of([_defer_scales(flow, arg, k, scales, depth) for arg in varying])
    return rest if len(scales) > before else x


def _is_computed_scale(expr: Expr, k: Var) -> bool:
    return k not in expr.vars and expr.op == "load" and not isinstance(expr.attr, Input)


def split_product(flow: Flow, product: Product, parts: int) -> Product:
    """Redefines `product` as a sum of partial products over equal ranges of k."""
    groups = product.g.size
    g, k = Var("g", parts * groups), Var("k", product.k.size // parts)
    bindings = {product.g: g.index % groups, product.k: g.index // groups * k.size + k.index}
    move = Rewriter(bindings)
    partial = replace(
        product,
        number=flow.graph.next_number(),
        shape=(g.size, *product.shape[1:]),
        g=g,
        k=k,
        x=move(product.x),
        weight=product.weight.at(bindings),
        scale=move(product.scale),
    )
    at_g, at_m, at_n = indices_of(axes(product.shape))
    total = load(partial, (at_g, at_m, at_n))
    for part in range(1, parts):
        total = apply("add", total, load(partial, (at_g + part * groups, at_m, at_n)))
    flow.redefine(product, total)
    return partial
