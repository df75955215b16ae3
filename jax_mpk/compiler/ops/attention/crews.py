"""Forms attention's rows into crews that read the same slots, and deals their work out among the workers.

All of it is light work on the masks and the page tables, which layers share. csrc/tiled_attention_shape.h
reads its tables.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from jax_mpk.compiler.algebra.choices import choice_of
from jax_mpk.compiler.algebra.contraction import gathered_vars
from jax_mpk.compiler.integers import ceil_div, round_up
from jax_mpk.compiler.ir.dtypes import F32, I32
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import Expr, all_of, apply, clamp, const, from_index, select, within
from jax_mpk.compiler.ir.graph import Change, Pin, Reduce
from jax_mpk.compiler.ir.index import Index, Var
from jax_mpk.compiler.ir.relabel import digits, merge, position
from jax_mpk.compiler.ir.rewrite import Rewriter, substitute, walk
from jax_mpk.compiler.ops.attention.cost import MMA_ROWS
from jax_mpk.compiler.ops.attention.node import Attention
from jax_mpk.compiler.target import Target, Tuning

_PASS_COST = 1  # in tiles of each head: for its query, and for its partial sums
_MAX_RAGGED_UNITS = 1024  # each is compared with every other
_MAX_COST = 1 << 29
_FEW_TERMS = 1 << 12
_ROW_BITS = 16  # of a crew's record, above which it has the cost of a tile


class Sizes(NamedTuple):
    """A unit is one request's rows for each head, or a tile of them, or a token's if requests are ragged."""

    units: int
    unit_rows: int
    crew_units: int  # at most
    heads: int
    tiles: int
    warp_rows: int
    warps: int
    workers: int
    value_size: int
    least_quota: int = 1
    tile_costs: tuple[tuple[int, int], ...] = ((0, 1),)  # each for crews of more than so many rows

    def tile_cost(self, rows: int) -> int:
        return max(cost for fewer, cost in self.tile_costs if rows > fewer)

    def pass_heads(self, rows: int) -> int:
        """Of a crew with so many."""
        teams = max(self.warps >> (ceil_div(rows, MMA_ROWS) - 1).bit_length(), 1)
        return min(teams, self.heads & -self.heads)

    @property
    def unit_passes(self) -> int:
        crews = range(1, self.crew_units + 1)
        return max(ceil_div(self.heads // self.pass_heads(n * self.unit_rows), n) for n in crews)

    @property
    def parts_shape(self) -> tuple[int, int, int]:
        """Each cut between workers adds a piece."""
        return (
            (self.units * self.unit_passes + self.workers) * self.warps,
            self.warp_rows,
            self.value_size + 4,
        )

    def parameters(self) -> dict[str, int]:
        own = {name.title().replace("_", ""): size for name, size in self._asdict().items()}
        own["CrewRows"] = own.pop("CrewUnits") * self.unit_rows
        own |= {"MostTileCost": own.pop("TileCosts")[-1][1], "RowBits": _ROW_BITS}
        pieces = self.parts_shape[0] // self.warps
        return own | {"PassCost": _PASS_COST, "UnitPasses": self.unit_passes, "Pieces": pieces}


@dataclass(frozen=True)
class Crews:
    sizes: Sizes
    member: Var  # a crew's first unit, and one of its heads
    row: Var  # of a crew
    rows: dict[Var, Index]  # attention's g and m, from those two
    seat: tuple[Expr, ...]  # the crew, the head and the row, from g and m
    tables: tuple[Expr, ...]  # loads of all of the deal, and of all crews' records

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return *self.seat, *self.tables

    def changed(self, change: Change) -> Crews:
        return replace(self, seat=tuple(map(change, self.seat)), tables=tuple(map(change, self.tables)))


class Axes(NamedTuple):
    """Attention's groups, as requests that each see their own slots, and heads that see them alike."""

    request: Var
    head: Var
    g: Index  # from those two
    from_g: tuple[Index, Index]
    choice: Index | None  # over requests: the number read from data that alone decides which slots they read


def axes_of(editor: Editor, attention: Attention) -> Axes:
    g, streams = attention.g, (attention.keys[0].stream, attention.value)
    exprs = [*(stream.raw for stream in streams), *attention.span]
    cut = digits([index for part in walk(*exprs) for index in part.indices], [g])
    own = frozenset().union(
        *(gathered_vars(stream.at(cut.join)) for stream in streams),
        *(substitute(end, cut.join).vars for end in attention.span),
    )
    requests, heads = ([var for var in cut.vars if (var in own) == side] for side in (True, False))
    (request, of_request), (head, of_head) = merge(requests, "request"), merge(heads, "head")
    joined = Rewriter(of_request | of_head).index(cut.join.get(g, g.index))
    raws = [substitute(stream.raw, {g: joined}) for stream in streams]
    choice = choice_of(editor, raws, request) if 1 < request.size <= _MAX_RAGGED_UNITS else None
    return Axes(request, head, joined, (position(requests, cut), position(heads, cut)), choice)


def sizes_of(attention: Attention, axes: Axes, target: Target) -> Sizes | None:
    """None if its cost would overflow."""
    rows, tuning = attention.m.size, target.tuning
    is_light = F32 not in (attention.query_dtype, attention.weight_dtype) and attention.v.size <= 128
    warp_rows = tuning.attention_warp_rows if is_light else MMA_ROWS
    row_tiles = ceil_div(rows, most := warp_rows * tuning.warps)
    unit_rows = rows if row_tiles == 1 else round_up(ceil_div(rows, row_tiles), warp_rows)
    crew_units = min(most // rows, axes.request.size) if axes.choice and row_tiles == 1 else 1
    units, heads = axes.request.size * row_tiles, axes.head.size
    warp_rows = min(warp_rows, round_up(ceil_div(crew_units * unit_rows, tuning.warps), MMA_ROWS))
    own = units, unit_rows, crew_units, heads, attention.tiles, warp_rows, tuning.warps, target.workers
    sizes = Sizes(*own, attention.v.size)
    if crew_units > 1:
        sizes = sizes._replace(tile_costs=_tile_costs(attention, tuning))
    # No less than a tile of the widest pass, so that every worker between a pass's ends has some of it.
    crews = (rows - 1) % unit_rows + 1, *range(unit_rows, crew_units * unit_rows + 1, unit_rows)
    quota = max(max(sizes.pass_heads(each), tuning.least_tiles) * sizes.tile_cost(each) for each in crews)
    is_countable = units * heads * (attention.tiles + _PASS_COST) * sizes.tile_cost(crews[-1]) < _MAX_COST
    return sizes._replace(least_quota=quota) if is_countable else None


def _tile_costs(attention: Attention, tuning: Tuning) -> tuple[tuple[int, int], ...]:
    """Memory sets the pace for few rows. Where more warps share a tile, fewer tiles are worked on at once."""
    read, one_block, two_blocks = tuning.crew_tile_costs
    denser, full = 2 / min(attention.value.raw.attr.dtype.itemsize, 2), tuning.warps * MMA_ROWS
    costs = (full // 4, one_block * denser / 2), (full // 2, one_block * denser), (full, two_blocks * denser)
    return (0, read), *((rows, round(cost)) for rows, cost in costs if cost > read)


def form_crews(editor: Editor, attention: Attention, axes: Axes, sizes: Sizes) -> Crews:
    work, m = _Work(editor, attention.source, sizes), attention.m
    unit, row_tiles = work.unit, sizes.units // axes.request.size
    member, row = Var("member", sizes.units * sizes.heads), Var("row", sizes.crew_units * sizes.unit_rows)
    first_unit, request, head = member.index // sizes.heads, *axes.from_g
    # The mask is the same for all heads.
    ends = [
        substitute(substitute(end, {attention.g: axes.g}), {axes.request: unit.index // row_tiles})
        for end in attention.span
    ]
    if sizes.crew_units > 1:
        assert axes.choice is not None
        leader = work.leaders(substitute(from_index(axes.choice), {axes.request: unit.index}))
        rows, ends = work.of_crews(leader, ends)
        own_request, own_m = _within(first_unit + row.index // m.size, axes.request), row.index % m.size
        crew = substitute(leader, {unit: request})
        seat_row = apply("sub", from_index(request * m.size + m.index), apply("mul", crew, _number(m.size)))
    else:
        left = from_index(-(unit.index % row_tiles * sizes.unit_rows) + m.size)
        rows = apply("min", left, _number(sizes.unit_rows))
        own_request = first_unit // row_tiles
        own_m = _within(first_unit % row_tiles * sizes.unit_rows + row.index, m)
        crew = from_index(request * row_tiles + m.index // sizes.unit_rows)
        seat_row = from_index(m.index % sizes.unit_rows)
    own_g = Rewriter({axes.request: own_request, axes.head: member.index % sizes.heads}).index(axes.g)
    seat = crew, from_index(head), seat_row
    return Crews(sizes, member, row, {attention.g: own_g, m: own_m}, seat, work.tables(rows, *ends))


def _within(index: Index, var: Var) -> Index:
    return clamp(from_index(index), 0, var.size - 1)


_number = partial(const, dtype=I32)


class _Work:
    """Makes nodes with an element for each unit."""

    def __init__(self, editor: Editor, source: str, sizes: Sizes) -> None:
        self._editor, self._source, self._sizes = editor, source, sizes
        self.unit, self._other = Var("unit", sizes.units), Var("other", sizes.units)

    def leaders(self, choice: Expr) -> Expr:
        """Each unit's crew. Neighbours that choose alike form crews, all full but the last."""
        unit, other, own = self.unit, self._other, from_index(self.unit.index)
        choice = self._stored([unit], choice)
        differs = all_of([self._is_before(), apply("ne", self._of_other(choice), choice)])
        start = self._over_others("max", select(differs, from_index(other.index + 1), _number(0)))
        seat = apply("rem", apply("sub", own, start), _number(self._sizes.crew_units))
        return self._stored([unit], apply("sub", own, seat))

    def of_crews(self, leader: Expr, ends: Sequence[Expr]) -> tuple[Expr, list[Expr]]:
        """The rows of the crew that each unit leads, and all that they see."""
        seat = Var("seat", self._sizes.crew_units)
        place = self.unit.index + seat.index
        of_seat: Callable[[Expr], Expr] = partial(substitute, bindings={self.unit: _within(place, self.unit)})
        is_member = all_of(
            [within(place, self.unit.size), apply("eq", of_seat(leader), from_index(self.unit.index))]
        )

        def combined(op: str, value: Expr, nothing: int) -> Expr:
            term = select(is_member, of_seat(value), _number(nothing))
            return self._editor.reduce(op, [self.unit], [seat], term, I32, self._source)

        rows = combined("add", _number(self._sizes.unit_rows), 0)
        return rows, [combined("min", ends[0], self._sizes.tiles), combined("max", ends[1], 0)]

    def tables(self, rows: Expr, first: Expr, end: Expr) -> tuple[Expr, Expr]:
        sizes, unit, zero = self._sizes, self.unit, _number(0)
        tiles = apply("max", apply("sub", end, first), zero)
        each = _number(sizes.tile_costs[0][1])
        for fewer, own in sizes.tile_costs[1:]:
            each = select(apply("lt", _number(fewer), rows), _number(own), each)
        cost = apply(
            "mul", apply("add", tiles, _number(_PASS_COST)), apply("mul", each, _number(sizes.heads))
        )
        cost = self._stored([unit], select(apply("lt", zero, tiles), cost, zero))
        start = self._over_others("add", select(self._is_before(), self._of_other(cost), zero))
        total = self._editor.reduce("add", [], [unit], cost, I32, self._source)
        quota = apply("div", apply("add", total, _number(sizes.workers - 1)), _number(sizes.workers))
        quota, worker = apply("max", quota, _number(sizes.least_quota)), Var("worker", sizes.workers)
        has_begun = apply("le", start, apply("mul", quota, from_index(worker.index)))
        begun = select(all_of([has_begun, apply("lt", zero, cost)]), from_index(unit.index), zero)
        first_unit = self._editor.reduce("max", [worker], [unit], begun, I32, self._source)
        record = apply("add", rows, apply("mul", each, _number(1 << _ROW_BITS))), first, tiles, start
        return self._table(worker, [first_unit, quota]), self._table(unit, record)

    def _table(self, var: Var, values: Sequence[Expr]) -> Expr:
        field = Var("field", len(values))
        value = values[-1]
        for number in reversed(range(len(values) - 1)):
            value = select(within(field.index, number + 1), values[number], value)
        return self._editor.table([var, field], value, I32, self._source, Pin("aside"))

    def _stored(self, vars: Sequence[Var], value: Expr) -> Expr:
        if not value.reads:
            return value
        stored = self._editor.node(vars, value, I32, self._source)
        if self.unit.size**2 > _FEW_TERMS:
            self._editor.pin(stored.attr, Pin("aside"))
        return stored

    def _over_others(self, op: str, term: Expr) -> Expr:
        total = self._editor.reduce(op, [self.unit], [self._other], term, I32, self._source)
        if isinstance(total.attr, Reduce) and self.unit.size**2 > _FEW_TERMS:
            self._editor.pin(total.attr, Pin("aside"))
        return total

    def _of_other(self, value: Expr) -> Expr:
        return substitute(value, {self.unit: self._other.index})

    def _is_before(self) -> Expr:
        return within(self.unit.index - 1 - self._other.index, self.unit.size)
