"""A product in the tensor IR."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self, cast

from jax_mpk.compiler.formats.streams import Stream
from jax_mpk.compiler.formats.weights import Format
from jax_mpk.compiler.integers import ceil_div
from jax_mpk.compiler.ir.dataflow import Dataflow
from jax_mpk.compiler.ir.dtypes import F32, NARROW_FLOATS
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.ir.expr import Expr, apply, const, load, select, within
from jax_mpk.compiler.ir.graph import Change, Map, Node, Pin, Reduce, axes, nodes_read
from jax_mpk.compiler.ir.index import Var, indices_of, unflatten
from jax_mpk.compiler.ir.relabel import tile_start
from jax_mpk.compiler.ir.rewrite import Rewriter, loads, substitute, walk
from jax_mpk.compiler.ir.tasks import Call
from jax_mpk.compiler.ops.base import Anchor, Operation, Tiling
from jax_mpk.compiler.ops.matmul.cost import (
    ProductTiling,
    Shape,
    best_split,
    best_tiling,
    busy_time,
    is_cheap_to_sum,
)
from jax_mpk.compiler.ops.matmul.task import Rows, build_task
from jax_mpk.compiler.target import Target

if TYPE_CHECKING:
    from jax_mpk.compiler.passes.materialise.builder import TaskBuilder

_MAX_BRANCHES = 4
_MAX_STRIDE = 2
_SHARERS = 4  # operations that share the workers, typically


@dataclass(frozen=True, eq=False, repr=False)
class Product(Operation):
    """Its element (g, m, n) is `scale(g, m, n) * sum over k of x(g, m, k) * weight(g, n, k)`.

    Each weight is first multiplied by `group_scale(g, n, k)`, which changes every `scale_span` along k.
    So does `zero(g, n, k)`, which is taken from it before or after that, as the format says.
    """

    kind = "product"

    n: Var
    k: Var
    x: Expr
    weight: Stream
    format: Format
    scale: Expr
    group_scale: Expr
    zero: Expr
    parts: int = 1  # of a split along k, which count among its groups
    has_addend: bool = False  # whether light work follows those parts, before they are summed

    @property
    def bodies(self) -> tuple[Expr, ...]:
        return self.x, *self.weight.loads, self.scale, self.group_scale, self.zero

    def changed(self, change: Change) -> Self:
        x, scale, group_scale, zero = map(change, (self.x, self.scale, self.group_scale, self.zero))
        weight = self.weight.mapped(change)
        return replace(self, x=x, weight=weight, scale=scale, group_scale=group_scale, zero=zero)

    def fields(self) -> Mapping[str, Expr]:
        own = {"x": self.x, "weight": self.weight.raw, "scale": self.scale, "group_scale": self.group_scale}
        return own if self.format.zeros == "none" else own | {"zero": self.zero}

    @property
    def takes_epilogue(self) -> bool:
        return self.parts == 1 or self.has_addend

    def is_sibling(self, other: Node) -> bool:
        return isinstance(other, Product) and self._shared() == other._shared()

    def _shared(self) -> tuple[object, ...]:
        return self.g, self.m, self.k, self.x, self.format, self.weight.dtype, self.weight.decode

    def anchored(self, anchor: Anchor, accesses: Sequence[Expr]) -> Anchor | None:
        column, chunk = anchor.column, self.format.chunk_width
        stride = accesses[0].indices[2].scale_of(column)
        if not 0 < stride <= _MAX_STRIDE:
            return None
        branches: dict[tuple[Operation, int], None] = {}
        for access in accesses:
            product, index = access.attr, access.indices[2]
            first, width = index.offset - index.offset % stride, stride * column.size
            is_aligned = first % chunk == 0 and width % chunk == 0
            if index.terms != ((column, stride),) or first + width > product.n.size or not is_aligned:
                return None
            branches[product, first] = None
        fits = len(branches) <= _MAX_BRANCHES
        return replace(anchor, branches=tuple(branches), stride=stride) if fits else None

    def cost_shape(self, anchor: Anchor) -> Shape:
        sizes = self.g.size, self.m.size, anchor.column.size, self.k.size
        return Shape(*sizes, len(anchor.branches), anchor.stride, self.format)

    def streamed_bytes(self, anchor: Anchor) -> int:
        return self.cost_shape(anchor).weight_bytes

    def burden(self, anchor: Anchor, target: Target) -> int:
        """A shallow product spends its time on its rounds, and one without tensor cores on arithmetic."""
        shape, tiling = self.cost_shape(anchor), self.tile(anchor, max(target.workers // _SHARERS, 1), target)
        if tiling is None:
            return shape.weight_bytes
        rounds = shape.groups * ceil_div(shape.rows, tiling.rows) * ceil_div(shape.columns, tiling.columns)
        each = self._round_time(tiling, shape, target) + target.tuning.epilogue_time
        return max(shape.weight_bytes, int(rounds * each * target.worker_bandwidth))

    def _round_time(self, tiling: ProductTiling, shape: Shape, target: Target) -> float:
        return busy_time(tiling, shape, target)

    def split(self, anchor: Anchor, workers: int, target: Target, flow: Dataflow, editor: Editor) -> None:
        """Splits along k a product that is too narrow or too deep for its workers."""
        for total in _large_sums(flow, self, target):
            editor.pin(total, Pin())
        if (parts := self._best_split(anchor, workers, target, flow)) == 1:
            return
        for product in dict.fromkeys(product for product, _ in anchor.branches):
            cast(Product, product)._sum_parts(parts, editor, _taken_addend(anchor, flow, editor))
        is_summed_once = parts <= target.tuning.polled_parts and _is_read_once(flow, anchor.output)
        if not (anchor.output.pin or is_summed_once) and self._needs_summing_stage(
            anchor, parts, target, flow
        ):
            editor.pin(anchor.output, Pin())
        if anchor.output.dtype in NARROW_FLOATS:
            editor.update(anchor.output, is_rounded=True)

    def _best_split(self, anchor: Anchor, workers: int, target: Target, flow: Dataflow) -> int:
        return best_split(self.cost_shape(anchor), workers, target)

    def _needs_summing_stage(self, anchor: Anchor, parts: int, target: Target, flow: Dataflow) -> bool:
        return not is_cheap_to_sum(self.cost_shape(anchor), parts, target)

    def piece(self, editor: Editor, start: int, depth: int) -> Product:
        """The product over one range of k."""
        k = Var("k", depth)
        return replace(self.changed(Rewriter({self.k: k.index + start})), number=editor.next_number(), k=k)

    def _sum_parts(self, parts: int, editor: Editor, addend: Expr | None) -> None:
        """Redefines it as a sum of partial products over equal ranges of k. The first takes the addend."""
        groups = self.g.size
        g, k = Var("g", parts * groups), Var("k", self.k.size // parts)
        move = Rewriter({self.g: g.index % groups, self.k: g.index // groups * k.size + k.index})
        shape = g.size, *self.shape[1:]
        partial = replace(self.changed(move), number=editor.next_number(), shape=shape, g=g, k=k, parts=parts)
        own: Node = partial
        if addend:
            own_g, own_m, own_n = at = indices_of(axes(shape))
            term = substitute(addend, {self.g: own_g % groups, self.m: own_m, self.n: own_n})
            first = select(within(own_g, groups), term, const(0, F32))
            body = apply("add", load(replace(partial, has_addend=True), at), first)
            own = Map(editor.next_number(), shape, F32, self.source, body, pin=Pin("in an epilogue"))
        at_g, at_m, at_n = indices_of(axes(self.shape))
        total = load(own, (at_g, at_m, at_n))
        for part in range(1, parts):
            total = apply("add", total, load(own, (at_g + part * groups, at_m, at_n)))
        editor.redefine(self, total)

    def tile(self, anchor: Anchor, workers: int, target: Target) -> ProductTiling | None:
        return best_tiling(self.cost_shape(anchor), workers, target)

    def rows(self, tiling: ProductTiling, m: Var, task: TaskBuilder) -> Rows:
        counts = self.g.size, ceil_div(self.m.size, m.size), tiling.strips
        group, row_tile, strip = unflatten(task.number.index, counts)
        first, owned = tile_start(row_tile, m, self.m.size)
        return Rows(group, {self.g: group, self.m: first + m.index}, owned, strip)

    def build(self, anchor: Anchor, tiling: Tiling, task: TaskBuilder) -> Call:
        return build_task(self, anchor, cast(ProductTiling, tiling), task)


def _taken_addend(anchor: Anchor, flow: Dataflow, editor: Editor) -> Expr | None:
    """The term of an adapter that its epilogue adds, over its g, m and n. What it was becomes zero."""
    product = cast(Product, anchor.operation)
    own, parts = load(product, indices_of((product.g, product.m, anchor.column))), walk(anchor.value)
    readers = [part for part in parts if any(operand.attr is product for operand in part.operands)]
    if len(anchor.branches) > 1 or anchor.column is not product.n or len(readers) != 1:
        return None
    term = next((arg for arg in readers[0].args if arg is not own), own)
    if (
        readers[0].op != "add"
        or own not in readers[0].args
        or not isinstance(node := term.attr, Map | Reduce)
    ):
        return None
    is_only_added = sum(operand.attr is node for part in parts for operand in part.operands) == 1
    if (
        not (is_only_added and flow.is_known_beside(node) and len(flow.consumers[node]) == 1)
        or node in flow.roots
    ):
        return None
    editor.redefine(node, const(0, F32))
    return load(replace(node, number=editor.next_number()), term.indices)


def _is_read_once(flow: Dataflow, node: Node) -> bool:
    """Whether its only reader divides it among its tasks, as a summing stage would."""
    readers = flow.consumers[node]
    is_alone = len(readers) == 1 and node not in flow.roots
    return is_alone and isinstance(readers[0], Operation) and readers[0].reads_operands_once


def _large_sums(flow: Dataflow, product: Product, target: Target) -> Iterator[Map]:
    """The sums in its x, as of a batch's experts, whose terms are too many for each task to read them all."""
    level, pending, seen = flow.level[product] - 1, list(nodes_read(product.x)), set[Node]()
    while pending:
        node = pending.pop()
        if node in seen or not isinstance(node, Map) or node.pin or not 0 < level == flow.level[node]:
            continue
        seen.add(node)
        terms = [term for term in loads(node.body) if flow.level[term.attr] == level]
        count = sum(term.attr.size > node.size for term in terms)
        is_large = count > 2 and count * node.size * F32.itemsize > target.tuning.gathered_bytes
        if is_large and not _is_along_one_row(node):
            yield node
        else:
            pending += node.operands


def _is_along_one_row(total: Map) -> bool:
    """Whether all its terms lie in the only row of one operation, whose epilogue then adds them up."""
    origin: Node = total
    while isinstance(origin, Map) and len(origin.operands) == 1:
        (origin,) = origin.operands
    return isinstance(origin, Operation) and origin.takes_epilogue and origin.shape[:2] == (1, 1)
