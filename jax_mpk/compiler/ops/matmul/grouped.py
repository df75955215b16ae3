"""A product with gathered matrices, in which the rows that chose the same one share a read of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, NamedTuple, Self

from jax_mpk.compiler.algebra.choices import choice_of
from jax_mpk.compiler.integers import ceil_div, round_up
from jax_mpk.compiler.ir.dataflow import Dataflow
from jax_mpk.compiler.ir.dtypes import I32
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import Expr, apply, clamp, const, load
from jax_mpk.compiler.ir.graph import Change
from jax_mpk.compiler.ir.index import ZERO, Index, Var, unflatten
from jax_mpk.compiler.ir.rewrite import substitute
from jax_mpk.compiler.ops.base import Anchor
from jax_mpk.compiler.ops.matmul import wide_cost
from jax_mpk.compiler.ops.matmul.call import Grouping
from jax_mpk.compiler.ops.matmul.cost import MMA_COLUMNS, ProductTiling, Shape, best_tiling, feasible_splits
from jax_mpk.compiler.ops.matmul.grouping import expected_crews, members_of, most_crews
from jax_mpk.compiler.ops.matmul.node import Product
from jax_mpk.compiler.ops.matmul.task import Rows
from jax_mpk.compiler.ops.matmul.wide import Operands
from jax_mpk.compiler.target import Target

if TYPE_CHECKING:
    from jax_mpk.compiler.passes.materialise.builder import TaskBuilder

_MAX_TASKS = 32  # of one worker, for the crews that are expected


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GroupedProduct(Product):
    """Each of its groups is one row. A task takes a crew of them, and ends at once if that is empty."""

    crew: Var
    seat: Var
    members: Expr  # over those two
    expected: int  # crews that have members

    @property
    def bodies(self) -> tuple[Expr, ...]:
        return *super().bodies, self.members

    def changed(self, change: Change) -> Self:
        return replace(super().changed(change), members=change(self.members))

    def fields(self) -> Mapping[str, Expr]:
        return {**super().fields(), "members": self.members}

    def _shared(self) -> tuple[object, ...]:
        return *super()._shared(), self.members

    def cost_shape(self, anchor: Anchor) -> Shape:
        return super().cost_shape(anchor)._replace(groups=self.expected * self.parts, rows=self.seat.size)

    def _best_split(self, anchor: Anchor, workers: int, target: Target, flow: Dataflow) -> int:
        shape = self.cost_shape(anchor)
        unbranched = shape._replace(columns=self.n.size, branches=1, stride=1)
        return _fewest_parts(shape, target) or _fewest_parts(unbranched, target) or 1

    def _round_time(self, tiling: ProductTiling, shape: Shape, target: Target) -> float:
        if isinstance(tiling, wide_cost.WideTiling):
            return tiling.busy_time
        return super()._round_time(tiling, shape, target)

    def tile(self, anchor: Anchor, workers: int, target: Target) -> ProductTiling | None:
        """How many crews have work is not known yet. With many short tasks, workers end together anyway."""
        shape = self.cost_shape(anchor)
        one = shape._replace(groups=1)
        short = min(one.weight_bytes // target.tuning.crew_task_bytes, _MAX_TASKS * workers // shape.groups)
        tiling = _best_tiling(one, max(short, workers // shape.groups, 1), target)
        if tiling is None or tiling.rows < shape.rows:
            return None
        return replace(tiling, tasks=self.crew.size * self.parts * tiling.strips)

    def rows(self, tiling: ProductTiling, m: Var, task: TaskBuilder) -> Rows:
        crew, part, strip = unflatten(task.number.index, (self.crew.size, self.parts, tiling.strips))
        count = self.g.size // self.parts

        def member(seat: Index) -> Expr:
            return substitute(self.members, {self.crew: crew, self.seat: seat})

        def group(member: Expr) -> Index:
            return part * count + clamp(member, 0, count - 1)

        def is_there(member: Expr) -> Expr:
            return apply("lt", member, const(count, I32))

        # From shared memory, all threads agree on whether to leave, even after a timeout.
        seats = task.local("members", (m.size,), I32)
        task.assign((m,), seats, (m.index,), task.inline(member(m.index)))
        own, first = load(seats, (m.index,)), load(seats, (ZERO,))
        loaders_work = task.for_loaders(is_there(member(ZERO)))
        grouping = Grouping(count, is_there(first), loaders_work)
        return Rows(group(member(ZERO)), {self.g: group(own)}, is_there(own), strip, grouping)


class Crews(NamedTuple):
    seats: int
    expected: int  # that have members


def crews_for(
    rows: int, matrices: int, matrix_bytes: int, uses_mma: bool, target: Target, may_be_wide: bool = False
) -> Crews | None:
    """None unless they can be expected to read much less than the rows would, each on its own."""
    tuning = target.tuning
    if not min(tuning.grouped_from_rows, matrices) <= rows <= tuning.most_grouped_rows:
        return None
    # An empty seat costs a tensor core nothing, and other arithmetic as much as a member does.
    roomy = ceil_div(3 * rows, 2 * matrices) + 1
    seats = min(tuning.product_rows if roomy > tuning.product_rows // 2 + 2 else MMA_COLUMNS, rows)
    seats = seats if uses_mma and target.has_ring else min(roomy, MMA_COLUMNS, rows)
    if uses_mma and may_be_wide and roomy > tuning.product_rows:
        seats = min(round_up(roomy, 2 * MMA_COLUMNS), tuning.warpgroup_rows // 2, rows)
    expected = expected_crews(rows, matrices, seats)
    saved_ns = (rows - expected) * matrix_bytes / target.bandwidth * 1e9
    is_worthwhile = expected <= tuning.grouped_share * rows and saved_ns >= tuning.grouping_time
    return Crews(seats, expected) if is_worthwhile and seats > 1 else None


def grouped(editor: Editor, product: Product, operands: Operands, target: Target) -> GroupedProduct | None:
    """The product with its rows in crews, if that pays."""
    g, weight, tuning = product.g, product.weight, target.tuning
    if product.m.size > 1 or not (matrix := choice_of(editor, weight.exprs, g)):
        return None
    choice = choice_of(editor, [*weight.exprs, weight.decode, product.group_scale, product.zero], g)
    shape = Shape(1, 1, product.n.size, product.k.size, 1, 1, product.format)
    stack = g.size, matrix.hi + 1, shape.weight_bytes, product.format.uses_mma
    options = (crews_for(*stack, target, may_be_wide) for may_be_wide in (target.has_warpgroups, False))
    crews = next((c for c in options if c and _fewest_parts(shape._replace(rows=c.seats), target)), None)
    if choice is None or crews is None:
        return None
    seats, expected = crews
    if seats > tuning.product_rows:
        x = operands.stored_once(product.x, g, product.k, product.format.x_dtype, product.source)
        product = replace(product, x=x)
    crew, seat = Var("crew", most_crews(g.size, choice.hi + 1, seats)), Var("seat", seats)
    members = members_of(editor, choice, g, crew, seat, product.source, tuning)
    own = {field.name: getattr(product, field.name) for field in fields(product)}
    return GroupedProduct(**own, crew=crew, seat=seat, members=members, expected=expected)


def _best_tiling(shape: Shape, workers: int, target: Target) -> ProductTiling | None:
    is_wide = shape.rows > target.tuning.product_rows
    return (wide_cost.best_tiling if is_wide else best_tiling)(shape, workers, target)


def _fewest_parts(shape: Shape, target: Target) -> int | None:
    """Along k, so that a task takes a whole crew."""
    is_wide = shape.rows > target.tuning.product_rows
    for parts in (wide_cost.feasible_splits if is_wide else feasible_splits)(shape, target):
        tiling = _best_tiling(shape.split(parts), target.workers, target)
        if tiling and tiling.rows == shape.rows:
            return parts
    return None
