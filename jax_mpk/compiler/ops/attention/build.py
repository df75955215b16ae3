"""Builds the node for a softmax that has been matched, and makes its reductions light work on it."""

from collections.abc import Callable, Sequence
from functools import partial

from jax_mpk.compiler.algebra.contraction import (
    ONE,
    multiplier_dtype,
    product_of,
)
from jax_mpk.compiler.algebra.matching import Matching
from jax_mpk.compiler.formats.streams import CHUNK_BYTES, Stream
from jax_mpk.compiler.integers import round_up
from jax_mpk.compiler.ir.dtypes import BOOL, F16, F32
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import Expr, load
from jax_mpk.compiler.ir.graph import Pin, Reduce, axes
from jax_mpk.compiler.ir.index import Var, constant
from jax_mpk.compiler.ops.attention.cost import (
    SLICE,
    WHOLE_HEAD_SIZE,
    slots_per_tile,
)
from jax_mpk.compiler.ops.attention.keys import KeyPart
from jax_mpk.compiler.ops.attention.logits import Logits
from jax_mpk.compiler.ops.attention.node import Attention
from jax_mpk.compiler.ops.attention.sliced import SlicedAttention, slots_per_tile_and_piece
from jax_mpk.compiler.ops.attention.softmax import (
    ZERO,
)
from jax_mpk.compiler.ops.attention.uses import Softmax, Use
from jax_mpk.compiler.ops.attention.visibility import tail_tiles, visible_span
from jax_mpk.compiler.target import Target


def replace_by_attention(matching: Matching, logits: Logits, softmax: Softmax) -> None:
    attention = _attention(matching.editor, matching.target, logits, softmax)
    for use in (softmax.weighted, *softmax.others):
        _redefine(matching.editor, use, attention)


def _attention(editor: Editor, target: Target, logits: Logits, softmax: Softmax) -> Attention:
    found, keys = logits.found, key_parts(logits)
    use, score = softmax.weighted, softmax.score
    assert use.value is not None
    g, m, s, tuning = found.g, found.m, Var("s", found.n.size), target.tuning
    make: Callable[..., Attention] = Attention
    if is_sliced(keys, use.v):
        streams = [(keys[0].stream, [part.k for part in keys]), (use.value, [use.v])]
        widths = (sum(round_up(k.size, SLICE) for k in ks) * each.dtype.itemsize for each, ks in streams)
        tile_slots, piece_slots = slots_per_tile_and_piece(s.size, max(widths), target)
        make = partial(SlicedAttention, piece_slots=piece_slots)
    else:
        tile_slots = slots_per_tile(
            s.size, keys[0].slot_bytes + use.v.size * use.value.dtype.itemsize, tuning
        )
    weight = use.weight(score)
    fits = _fills_matrices(use.value, use.v) and (use.weight_dtype != F16 or _is_a_mask(weight))
    tail = tail_tiles(use.value.changed, s, tile_slots)
    return make(
        number=editor.next_number(),
        shape=(g.size, m.size, use.v.size + 2),
        dtype=F32,
        source=use.node.source,
        g=g,
        m=m,
        s=s,
        v=use.v,
        keys=tuple(part._replace(stream=part.stream.at({found.n: s.index})) for part in keys),
        score=score,
        weight=weight,
        weight_dtype=use.weight_dtype if fits else F32,
        share=softmax.share or ONE,
        value=use.value,
        tile_slots=tile_slots,
        tail_tiles=tail,
        span=visible_span(editor, score, (g, m, s), tile_slots, tail, use.node.source, tuning),
    )


def _redefine(editor: Editor, use: Use, attention: Attention) -> None:
    top = load(attention, (*use.at, constant(attention.v.size)))
    if use.term is None:
        editor.redefine(use.node, top)
        return
    column = constant(attention.v.size + 1) if use.value is None else use.at_v
    anywhere = partial(_in_any_slot, editor, use.node)
    total = use.term.total(load(attention, (*use.at, column)), top, set(use.node.over), anywhere)
    editor.redefine(use.node, product_of([total, use.value_factor]))


def _in_any_slot(editor: Editor, node: Reduce, condition: Expr) -> Expr:
    found = editor.reduce("or", axes(node.shape), node.over, condition, BOOL, node.source)
    editor.pin(found.attr, Pin("aside"))
    return found


def key_parts(logits: Logits) -> list[KeyPart]:
    found = logits.found
    query = [factor for factor in (*found.others, found.group_scale) if factor is not ONE]
    first = KeyPart(found.k, product_of(query), multiplier_dtype(found.stream, query), found.stream)
    parts = [first, logits.rest] if logits.rest else [first]
    return [
        part if _fills_matrices(part.stream, part.k) else part._replace(query_dtype=F32) for part in parts
    ]


def is_sliced(keys: Sequence[KeyPart], v: Var) -> bool:
    return len(keys) > 1 or max(keys[0].k.size, v.size) > WHOLE_HEAD_SIZE


def _is_a_mask(weight: Expr) -> bool:
    """Any other weight could leave float16's range."""
    return weight is ONE or (weight.op == "select" and weight.args[1:] == (ONE, ZERO))


def _fills_matrices(stream: Stream, along: Var) -> bool:
    """Tensor cores take a slot's features two chunks at a time, and transpose only 16-bit elements."""
    is_in_reach = stream.dtype.itemsize == 2 or (
        stream.dtype.itemsize == 1 and stream.is_chunked_along(along)
    )
    return is_in_reach and along.size * stream.dtype.itemsize % (2 * CHUNK_BYTES) == 0
