"""Moves attention of many rows onto tiles, once it is known which caches the step writes in place.

A task of plain attention computes its own queries, and patches the cache's new rows into its tiles. That is
quickest for a few rows, and grows with them all. So here stages store the queries and write the caches first.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jax_mpk.compiler.algebra.matching import Matching
from jax_mpk.compiler.formats.streams import CHUNK_BYTES, Stream, stored_operand
from jax_mpk.compiler.ir.dataflow import Write, Written, roots_of
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import FALSE, Expr, load, undefined
from jax_mpk.compiler.ir.graph import Input, Node, Pin, axes, nodes_read
from jax_mpk.compiler.ir.index import indices_of
from jax_mpk.compiler.ir.rewrite import loads, substitute
from jax_mpk.compiler.ir.updates import are_apart, box_of
from jax_mpk.compiler.ops.attention.cost import MMA_ROWS
from jax_mpk.compiler.ops.attention.crews import Axes, Sizes, axes_of, form_crews, sizes_of
from jax_mpk.compiler.ops.attention.node import Attention
from jax_mpk.compiler.ops.attention.tiled import in_tiles

Streams = dict[Stream, Write | None]  # an attention's caches, each with the write that makes it


class _Chosen(NamedTuple):
    attention: Attention  # opened
    streams: Streams
    axes: Axes
    sizes: Sizes


def tile_many_rows(matching: Matching, writes: Sequence[Write]) -> list[Write]:
    """Gives the writes that are left for the step's end."""
    editor, least = matching.editor, matching.target.tuning.tiled_from_rows
    if not least or not matching.target.has_ring:
        return list(writes)
    order = editor.order([*roots_of(writes), *matching.updaters])
    chosen: dict[Node, _Chosen] = {}
    for node in order:
        if type(node) is Attention and (opened := _opened(editor, node)):
            axes = axes_of(editor, opened)
            is_many = axes.choice is not None or node.g.size * node.m.size >= least
            if (
                is_many
                and (sizes := sizes_of(opened, axes, matching.target))
                and (own := _writes_of(matching, node, writes))
            ):
                chosen[node] = _Chosen(opened, own, axes, sizes)
    _keep_sole_readers(chosen, editor.consumers(order), set(roots_of(writes)))

    written: dict[Write, Written] = {}
    for node, found in chosen.items():
        for write in filter(None, found.streams.values()):
            if write not in written:
                head = editor.next_number(), write.result.shape, write.result.dtype, write.source
                written[write] = Written(*head, write, pin=Pin())
        _replace(editor, node, found, [written[each] if each else None for each in found.streams.values()])
    matching.updaters += written.values()
    return [write for write in writes if write not in written]


def _opened(editor: Editor, attention: Attention) -> Attention | None:
    """With all that varies by slot in its own expressions. None if some would have to be polled."""
    s, (key,) = attention.s, attention.keys

    def opened(expr: Expr) -> Expr:
        return editor.inline(expr, lambda access: s in access.vars)

    def addressed(stream: Stream) -> Stream:
        raw = editor.inline(stream.raw, lambda access: True)
        return replace(stream, raw=raw)

    score, weight, share = map(opened, (attention.score, attention.weight, attention.share))
    is_polled = any(s in a.vars and not isinstance(a.attr, Input) for a in loads(score, weight, share))
    is_even = key.k.size * key.query_dtype.itemsize % CHUNK_BYTES == 0 and attention.v.size % MMA_ROWS == 0
    if is_polled or attention.tail_tiles or not is_even:
        return None
    keys, value = (key._replace(stream=addressed(key.stream)),), addressed(attention.value)
    return replace(attention, keys=keys, value=value, score=score, weight=weight, share=share)


def _writes_of(matching: Matching, attention: Attention, writes: Sequence[Write]) -> Streams | None:
    """None unless each cache is as it was, or as the step returns it after one write in place."""
    found: Streams = {}
    for stream in (attention.keys[0].stream, attention.value):
        raw, found[stream] = stream.raw, None
        if stream.changed is FALSE:
            continue
        box = box_of(raw.indices)
        own = [w for w in writes if w.result.alias is raw.attr and not are_apart(box_of(w.indices), box)]
        if len(own) != 1 or own[0].rereads is not None:
            return None
        result = matching.results[own[0].result.position]
        value = substitute(result.value, dict(zip(axes(result.shape), raw.indices, strict=True)))
        returned = matching.factorizer.stream_in(value, [attention.s])
        if returned is None or returned.exprs != stream.exprs:
            return None
        found[stream] = own[0]
    return found


def _keep_sole_readers(
    chosen: dict[Node, _Chosen], consumers: dict[Node, list[Node]], roots: set[Node]
) -> None:
    """An early write must not meet a read of what it replaces."""

    def reads_only_new(reader: Node, write: Write) -> bool:
        if reader not in chosen:
            return False
        attention, streams, *_ = chosen[reader]
        old = [stream.raw for stream, own in streams.items() if own is None]
        others = attention.keys[0].query, attention.score, attention.weight, attention.share
        return write.result.alias not in nodes_read(*old, *others)

    def is_safe(write: Write) -> bool:
        base = write.result.alias
        return (
            base is not None and base not in roots and all(reads_only_new(n, write) for n in consumers[base])
        )

    while unsafe := [
        n for n, own in chosen.items() if not all(map(is_safe, filter(None, own.streams.values())))
    ]:
        for node in unsafe:
            del chosen[node]


def _replace(editor: Editor, node: Node, found: _Chosen, written: Sequence[Written | None]) -> None:
    attention, (key,) = found.attention, found.attention.keys

    def in_memory(stream: Stream, own: Written | None) -> Stream:
        raw = load(own, stream.raw.indices) if own else stream.raw
        return Stream(raw, FALSE, undefined(raw.dtype), stream.decode)

    crews = form_crews(editor, attention, found.axes, found.sizes)
    query = stored_operand(editor, key.query, key.query_dtype, [attention.g, attention.m, key.k], node.source)
    keys = (key._replace(query=query, stream=in_memory(key.stream, written[0])),)
    whole = replace(attention, keys=keys, value=in_memory(attention.value, written[-1]))
    merged = in_tiles(whole, crews, (editor.next_number(), editor.next_number()))
    editor.redefine(node, load(merged, indices_of(axes(node.shape))))
