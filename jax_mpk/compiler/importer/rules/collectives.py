"""Collectives. Each gathers its operand from every rank, and picks from that or combines it.

The last operand of one that spans several devices is the rank. Over one device, nothing moves.
"""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from jax_mpk.compiler.importer.ranks import Ranks, axis_names, is_alone_on
from jax_mpk.compiler.importer.rules.pointwise import combine
from jax_mpk.compiler.importer.steps import Step
from jax_mpk.compiler.importer.table import Lowering, rule
from jax_mpk.compiler.importer.values import Site, Value, axis_indices, index_value, inserted, replaced
from jax_mpk.compiler.ir.bits import exact_bits, from_bits
from jax_mpk.compiler.ir.dtypes import I32
from jax_mpk.compiler.ir.expr import Expr, clamp, const, from_index, load, select, within
from jax_mpk.compiler.ir.index import ZERO, Index, Var, constant, flatten, unflatten

Indices = tuple[Index, ...]


class _Group:
    """The ranks that one rank's collective runs over, in the order that it gives them."""

    def __init__(self, site: Site, rank: Value | None) -> None:
        self._site = site
        self._mesh = mesh = site.params.get("ranks", Ranks())
        self._rank = clamp(rank.expr, 0, mesh.total - 1) if rank else ZERO
        self._place = unflatten(self._rank, mesh.sizes)
        self._axes = [mesh.names.index(name) for name in axis_names(site.params)] if rank else []
        self._sizes = [mesh.sizes[axis] for axis in self._axes]
        self.size = math.prod(self._sizes)
        self.own = self._position = flatten([self._place[axis] for axis in self._axes], self._sizes)
        self._groups: np.ndarray | None = None  # for each position, those of its group
        if rank and (listed := site.params.get("axis_index_groups")):
            self.size = len(listed[0])
            group, member = np.divmod(np.argsort(listed, None), self.size)
            self._groups, self.own = np.array(listed)[group], self.looked_up(member, self._position)

    def looked_up(self, table: np.ndarray, *indices: Index) -> Index:
        numbers = self._site.graph.constant(table.astype(np.int32), table.shape, I32)
        return clamp(load(numbers, indices), int(table.min()), int(table.max()))

    def _rank_of(self, member: Index) -> Index:
        position = member if self._groups is None else self.looked_up(self._groups, self._position, member)
        moved = dict(zip(self._axes, unflatten(position, self._sizes), strict=True))
        return flatten([moved.get(axis, own) for axis, own in enumerate(self._place)], self._mesh.sizes)

    def gather(self, x: Value) -> Callable[[Index, Indices], Expr]:
        """A function from a member and a position to that member's element of `x`."""
        if self._mesh.total == 1:
            return lambda _, at: x.at(at)
        graph, element = self._site.graph, Var("n", math.prod(x.shape))
        bits = exact_bits(graph, x.at(unflatten(element.index, x.shape)), x.dtype)
        node = graph.gathered(self._mesh.total, from_index(self._rank), element, bits, self._site.source)

        def at(member: Index, indices: Indices) -> Expr:
            place = self._rank_of(member) * element.size + flatten(indices, x.shape)
            return from_bits(load(node, [place]), x.dtype)

        return at

    def combined(self, op: str, x: Value, at: Indices) -> Expr:
        """From the first member to the last, so that every rank holds the same bits."""
        of, own = self.gather(x), axis_indices(x.shape)
        total = reduce(partial(combine, op), (of(constant(member), own) for member in range(self.size)))
        return Value(x.shape, x.dtype, total).at(at)


def _mesh_axes_only(step: Step) -> str | None:
    for name in () if "ranks" in step.params else axis_names(step.params):
        if not is_alone_on(step.eqn, name):
            return f"the axis {name!r} is not one of a shard_map around the megakernel"
    groups = step.params.get("axis_index_groups") or [()]
    return "its axis_index_groups differ in size" if len(set(map(len, groups))) > 1 else None


def _all_reduce(op: str) -> Lowering:
    def lower(site: Site, x: Value, rank: Value | None = None) -> Value:
        return site.map(_Group(site, rank).combined(op, x, site.indices))

    return lower


rule("psum", "psum_invariant", pairs="halves", limit=_mesh_axes_only)(_all_reduce("add"))
rule("pmax", limit=_mesh_axes_only)(_all_reduce("max"))
rule("pmin", limit=_mesh_axes_only)(_all_reduce("min"))


@rule("all_gather", "all_gather_invariant", pairs="halves", limit=_mesh_axes_only)
def _all_gather(site: Site, x: Value, rank: Value | None = None) -> Value:
    axis, of = site.params["all_gather_dimension"], _Group(site, rank).gather(x)
    along = site.indices[axis]
    if not site.params["tiled"]:
        return site.map(of(along, replaced(site.indices, axis)))
    return site.map(of(along // x.shape[axis], replaced(site.indices, axis, along % x.shape[axis])))


@rule("reduce_scatter", pairs="halves", limit=_mesh_axes_only)
def _reduce_scatter(site: Site, x: Value, rank: Value | None = None) -> Value:
    axis, group = site.params["scatter_dimension"], _Group(site, rank)
    if site.params["tiled"]:
        at = replaced(site.indices, axis, group.own * site.shape[axis] + site.indices[axis])
    else:
        at = inserted(site.indices, axis, group.own)
    return site.map(group.combined("add", x, at))


@rule("all_to_all", pairs="halves", limit=_mesh_axes_only)
def _all_to_all(site: Site, x: Value, rank: Value | None = None) -> Value:
    split, joined, group = site.params["split_axis"], site.params["concat_axis"], _Group(site, rank)
    piece = replaced(x.shape, split, x.shape[split] // group.size)
    along = site.indices[joined]
    at = replaced(site.indices, joined, along % piece[joined])
    at = replaced(at, split, group.own * piece[split] + at[split])
    return site.map(group.gather(x)(along // piece[joined], at))


def _in_mesh_order(step: Step) -> str | None:
    """Versions of jax give another order different meanings."""
    names = axis_names(step.params)
    in_order = (
        [name for name in step.params["ranks"].names if name in names] if "ranks" in step.params else names
    )
    return _mesh_axes_only(step) if list(names) == list(in_order) else "its axes are not in the mesh's order"


@rule("ppermute", pairs="halves", limit=_in_mesh_order)
def _permute(site: Site, x: Value, rank: Value | None = None) -> Value:
    group = _Group(site, rank)
    senders = np.full(group.size, group.size)
    for sender, receiver in site.params["perm"]:
        senders[receiver % group.size] = sender % group.size
    member = group.looked_up(senders, group.own)
    received = group.gather(x)(member % group.size, site.indices)
    return site.map(select(within(member, group.size), received, const(0, x.dtype)))


@rule("pbroadcast", pairs="halves", limit=_mesh_axes_only)
def _broadcast(site: Site, x: Value, rank: Value | None = None) -> Value:
    return site.map(_Group(site, rank).gather(x)(constant(site.params["source"]), site.indices))


@rule("axis_index", limit=_mesh_axes_only)
def _axis_index(site: Site, rank: Value | None = None) -> Value:
    return site.map(index_value(_Group(site, rank).own, site.dtype))
