"""Attention's task: a prologue that prepares the query and the cache's new rows, and an epilogue."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from jax_mpk.compiler.formats.streams import CHUNK_BYTES, Stream
from jax_mpk.compiler.integers import ceil_div, round_up
from jax_mpk.compiler.ir.dtypes import BOOL, F32
from jax_mpk.compiler.ir.expr import FALSE, Expr, const, load, select, within
from jax_mpk.compiler.ir.index import ZERO, Index, Var, unflatten
from jax_mpk.compiler.ir.relabel import tile_start
from jax_mpk.compiler.ir.rewrite import Transform, loads, substitute, walk
from jax_mpk.compiler.ir.tasks import Mailbox
from jax_mpk.compiler.ops.attention.call import AttentionCall
from jax_mpk.compiler.ops.attention.cost import SLICE, AttentionTiling
from jax_mpk.compiler.ops.base import Anchor

if TYPE_CHECKING:
    from jax_mpk.compiler.ops.attention.node import Attention
    from jax_mpk.compiler.passes.materialise.builder import TaskBuilder


def build_task(
    attention: Attention, anchor: Anchor, tiling: AttentionTiling, task: TaskBuilder
) -> AttentionCall:
    row_tiles, warps = ceil_div(attention.m.size, tiling.rows), task.target.tuning.warps
    member, apart = Var("member", tiling.members), attention.g.size // tiling.members
    first_group, row_tile, _ = unflatten(task.number.index, (apart, row_tiles, tiling.splits))
    group = member.index * apart + first_group  # neighbours are often one sequence's heads, and equally long
    m, s, v, slicing = Var("m", tiling.rows), attention.s, attention.v, attention.slicing
    first_row, owns_row = tile_start(row_tile, m, attention.m.size)
    bindings = {attention.g: group, attention.m: first_row + m.index}
    task.never_tabulate(s)

    def prepared(expr: Expr) -> Expr:
        return task.prefetch(_unpolled(task, task.inline(substitute(expr, bindings)), s))

    sizes = [round_up(part.k.size, SLICE if slicing else 1) for part in attention.keys]
    pitch = sum(sizes) + CHUNK_BYTES // attention.query_dtype.itemsize
    row, rows = member.index * m.size + m.index, member.size * m.size
    query = task.local("query", (rows, pitch), attention.query_dtype)
    if slicing:
        exchanged = slicing.exchanged_bytes(rows, attention.tile_slots, task.target) // F32.itemsize
        sums, tops = task.local("sums", (max(rows, ceil_div(exchanged, v.size + 2)), v.size + 2), F32), None
    else:
        sums = task.local("sums", (rows, v.size + 2), F32, warps)
        tops = task.local("tops", (rows,), F32, warps)
    span = local_span = tuple(task.for_loaders(substitute(end, bindings)) for end in attention.span)
    if span[1].reads:
        held = task.local("span", (2, member.size), span[1].dtype)
        for side, end in enumerate(span):
            task.assign((member,), held, (ZERO + side, member.index), end)
        local_span = tuple(load(held, (ZERO + side, member.index)) for side in range(2))
    for part, start, size in zip(attention.keys, (0, sizes[0]), sizes, strict=False):
        k = Var("k", size)
        own = task.inline(substitute(part.query, bindings | {part.k: k.index % part.k.size}))
        padded = select(within(k.index, part.k.size), own, const(0, F32))
        task.assign((member, m, k), query, (row, k.index + start), padded)
    keys = tuple(part._replace(stream=_patched(task, part.stream.at(bindings), s)) for part in attention.keys)
    value = _patched(task, attention.value.at(bindings), s)
    score, weight, share = map(prepared, (attention.score, attention.weight, attention.share))

    def read_sums(access: Expr) -> Expr:
        return load(sums, (row, access.indices[2])) if access.attr is attention else access

    task.add_epilogue(anchor, (member, m, anchor.column), bindings, read_sums, owns_row)
    exchange = Mailbox(f"{attention}.splits", (tiling.tasks, *sums.shape), F32, F32, attention.source)
    return AttentionCall(
        tiling=tiling,
        slicing=slicing,
        parts=attention.parts,
        groups=attention.g.size,
        slot_bytes=attention.slot_bytes,
        tile_slots=attention.tile_slots,
        tail_tiles=attention.tail_tiles,
        task=task.number,
        member=member,
        m=m,
        s=s,
        v=v,
        query=query,
        keys=keys,
        score=score,
        weight=weight,
        weight_dtype=attention.weight_dtype,
        share=share,
        value=value,
        span=span,
        local_span=local_span,
        sums=sums,
        tops=tops,
        exchange=exchange if tiling.splits > 1 else None,
    )


def _unpolled(task: TaskBuilder, expr: Expr, s: Var) -> Expr:
    """Receives at once what other stages computed for all slots, as a mask. A poll would stall each tile."""

    def rule(part: Expr) -> Expr | None:
        if s not in part.vars or not any(isinstance(access.attr, Mailbox) for access in loads(part)):
            return part
        return None if any(each.op == "symbol" for each in walk(part)) else task.tabulate(part)

    return Transform(rule)(expr)


def _patched(task: TaskBuilder, stream: Stream, s: Var) -> Stream:
    """Computes a cache's new rows once, in the prologue; patching a tile then only copies them."""

    def precompute(part: Expr) -> Expr | None:
        if part.op != "load" or part.dtype == BOOL:
            return None
        rows = [Var(f"w{d}", size) for d, size in enumerate(part.attr.shape)]
        varies = [s in index.vars for index in part.indices]
        whole = [
            row.index if moves else index
            for row, index, moves in zip(rows, part.indices, varies, strict=True)
        ]
        if any(moves and row.size >= s.size for row, moves in zip(rows, varies, strict=True)):
            return part
        table = task.tabulate(task.inline(load(part.attr, whole)))
        chosen: dict[Var, Index] = dict(zip(rows, part.indices, strict=True))
        return substitute(table, chosen) if table else part

    if stream.changed is not FALSE:
        fresh = task.prefetch(task.inline(Transform(precompute)(stream.fresh)))
        stream = replace(stream, changed=task.prefetch(task.inline(stream.changed)), fresh=fresh)
    return replace(stream, raw=task.for_loaders(stream.raw))
