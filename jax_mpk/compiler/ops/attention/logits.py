"""Finds what may be attention's logits: one contraction with a cache, or the sum of two.

DeepSeek keeps the rotary part of its keys apart. A program adds the two parts' products, or concatenates the
parts, which `cut_concatenated_keys` turns into the former.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from jax_mpk.compiler.algebra.contraction import ONE, Contraction, multiplier_dtype, product_of
from jax_mpk.compiler.algebra.matching import Matching
from jax_mpk.compiler.ir.dtypes import F32
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import Expr, apply
from jax_mpk.compiler.ir.graph import Node, Reduce, axes
from jax_mpk.compiler.ir.index import Var
from jax_mpk.compiler.ir.relabel import invert, merge
from jax_mpk.compiler.ir.rewrite import Rewriter, substitute
from jax_mpk.compiler.ops.attention.keys import KeyPart

_MIN_SLOTS = 16
_MAX_MOVES = 8
_MAX_SCORE_NODES = 32


class Logits(NamedTuple):
    node: Node
    found: Contraction  # whose indices are from the node's own axes
    rest: KeyPart | None = None  # a second part of the keys, over the same g, m and n
    terms: tuple[Node, ...] = ()  # the two contractions, if it is their sum


def candidates(matching: Matching) -> list[Logits]:
    """Sums of two come before their terms, which are worth a try only if nothing takes the sum."""
    found = ((node, matching.contraction(node)) for node in matching.reductions())
    singles: dict[Node, Contraction] = {node: each for node, each in found if each and each.n.size > 1}
    pairs = (_in_two_parts(matching, node, singles) for node, _ in _exponentiated_sums(matching))
    return [*filter(None, pairs), *(Logits(*single) for single in singles.items())]


def cut_concatenated_keys(matching: Matching) -> None:
    editor, changed = matching.editor, False
    for node in matching.reductions():
        if node.op != "add" or node.body.op != "mul" or node.body.dtype != F32 or len(node.over) > 1:
            continue
        (feature,) = node.over
        for query, key in (node.body.args, node.body.args[::-1]):
            is_cache = any(var.size >= _MIN_SLOTS for var in key.vars - query.vars)
            if is_cache and (join := _join(editor, key, feature)) and exponentials_of(matching, node):
                pieces = []
                for start, end in ((0, join), (join, feature.size)):
                    part = Var("part", end - start)
                    move = Rewriter({feature: part.index + start})
                    term = apply("mul", _moved(editor, move(query), part), _moved(editor, move(key), part))
                    pieces.append(editor.reduce("add", axes(node.shape), [part], term, F32, node.source))
                editor.redefine(node, apply("add", *pieces))
                changed = True
                break
    if changed:
        matching.refresh()


def pair_products(matching: Matching) -> None:
    """Where a score adds two contractions and a bias, has it add the contractions first."""
    editor, precision, changed = matching.editor, matching.factorizer.precision, False
    for node, body in _exponentiated_sums(matching):
        pending, terms = list(body.args), list[Expr]()
        while pending and len(terms) < _MAX_MOVES:
            term = pending.pop()
            is_own = term.op == "load" and len(precision.consumers[term.attr]) == 1
            opened = (is_own and term.attr not in precision.roots and editor.open(term)) or term
            if opened.op == "add" or (opened.op == "load" and opened is not term):
                pending += opened.args or [opened]
            else:
                terms.append(term)
        products = [t for t in terms if isinstance(t.attr, Reduce) and t.attr.size == node.size]
        if len(products) == 2 < len(terms) and not pending and body.dtype == F32:
            pair = editor.node(axes(node.shape), apply("add", *products), F32, node.source)
            biases = (term for term in terms if term not in products)
            editor.redefine(node, reduce(partial(apply, "add"), biases, pair))
            changed = True
    if changed:
        matching.refresh()


def _exponentiated_sums(matching: Matching) -> list[tuple[Node, Expr]]:
    bodies = ((node, matching.editor.body(node)) for node in matching.nodes())
    return [
        (node, body) for node, body in bodies if body and body.op == "add" and exponentials_of(matching, node)
    ]


def _join(editor: Editor, key: Expr, feature: Var) -> int | None:
    """Where two arrays meet along the features, if the key is their concatenation."""
    key = _moved(editor, key, feature)
    if key.op != "select" or key.args[2].op != "select" or key.args[2].args[2].op != "undefined":
        return None
    test = key.args[0]
    return test.attr if test.op == "within" and test.indices[0] is feature.index else None


def _moved(editor: Editor, expr: Expr, feature: Var) -> Expr:
    """A load, seen through the views and the concatenation that it picks one piece of."""
    for _ in range(_MAX_MOVES):
        body = editor.body(expr.attr) if expr.op == "load" and feature in expr.vars else None
        is_joined = body and body.op == "select" and body.args[2].op == "select" and not body.args[0].reads
        if not body or not (body.op == "load" or is_joined) or not (opened := editor.open(expr)):
            break
        expr = opened
    return expr


def exponentials_of(matching: Matching, scores: Node) -> list[Node]:
    """The exponentials that are made from a node pointwise."""
    consumers = matching.factorizer.precision.consumers
    pending, seen, found = [scores], {scores}, list[Node]()
    while pending and len(seen) < _MAX_SCORE_NODES:
        for reader in consumers.get(pending.pop(), ()):
            if reader not in seen and reader.size >= scores.size and (body := matching.editor.body(reader)):
                seen.add(reader)
                (found if body.op == "exp" else pending).append(reader)
    return found


def _in_two_parts(matching: Matching, node: Node, singles: Mapping[Node, Contraction]) -> Logits | None:
    body = matching.editor.body(node)
    assert body is not None
    (a, scale), (b, other_scale) = (_term(matching, arg) for arg in body.args)
    if scale is not other_scale or a.attr not in singles or b.attr not in singles:
        return None
    # The first part sets the groups. The second may be shared by more rows, and is then read again.
    first, second = sorted((a, b), key=lambda x: (singles[x.attr].m.size, -singles[x.attr].k.size))
    found, inner = singles[first.attr], second.attr
    locate = Rewriter(dict(zip(axes(first.attr.shape), first.indices, strict=True)))
    at_g, at_m, at_n = map(locate.index, found.indices)
    inverse = invert((at_g, at_m, at_n), axes(node.shape), ("g", "m", "n", "rest"))
    if inverse is None or inverse.counters != (found.g, found.m, found.n) or inverse.rest.size > 1:
        return None
    assert isinstance(inner, Reduce)
    k, parts = merge(inner.over, "k")
    own = dict(zip(axes(inner.shape), substitute(second, inverse.bindings).indices, strict=True))
    factored = matching.factorizer.factor(substitute(inner.body, own | parts), [k])
    if factored is None or factored.scales or found.scale is not ONE or found.group_scale is not ONE:
        return None
    stream, (query,) = factored.stream, factored.others
    is_alike = (stream.dtype, stream.decode) == (found.stream.dtype, found.stream.decode)
    if not is_alike or found.n in query.vars or any(found.m in expr.vars for expr in stream.exprs):
        return None
    whole = replace(found, indices=(at_g, at_m, at_n), scale=product_of([scale]))
    rest = KeyPart(k, query, multiplier_dtype(stream, [query]), stream)
    return Logits(node, whole, rest, (first.attr, inner))


def _term(matching: Matching, expr: Expr) -> tuple[Expr, Expr]:
    """What a summand loads if nothing else reads that, and the constant that multiplies it."""
    precision, scale = matching.factorizer.precision, ONE
    for _ in range(_MAX_MOVES):
        if expr.op == "mul" and scale is ONE and "const" in (arg.op for arg in expr.args):
            expr, scale = sorted(expr.args, key=lambda arg: arg.op == "const")
        elif expr.op != "load" or len(precision.consumers[expr.attr]) > 1 or expr.attr in precision.roots:
            break
        elif opened := matching.editor.open(expr):
            expr = opened
        else:
            return expr, scale
    return ONE, ONE
