"""Shares out the workers among the heavy operations that run side by side."""

from collections import defaultdict
from collections.abc import Sequence

from jax_mpk.compiler.integers import ceil_div
from jax_mpk.compiler.ir.dataflow import Dataflow, Written, is_heavy
from jax_mpk.compiler.ir.expr import from_index
from jax_mpk.compiler.ir.graph import Input, Node, nodes_read
from jax_mpk.compiler.ir.rewrite import loads
from jax_mpk.compiler.ops.base import Anchor
from jax_mpk.compiler.target import Target

_FEW_WORKERS = 8
_AHEAD = 1.5  # times its fair share, up to which a small operation gets idle workers


def share_workers(flow: Dataflow, anchors: list[Anchor], target: Target) -> list[tuple[Anchor, int]]:
    """The anchors of one level run side by side, with workers in proportion to their bytes.

    With too few to divide well, they take turns on all of them. So do operations of different kinds, since
    how much of a cache will be read is not known yet.
    """
    levels: defaultdict[int, list[Anchor]] = defaultdict(list)
    for anchor in anchors:
        levels[flow.level[anchor.operation]].append(anchor)
    shares, steering = [], _steering(flow)
    for _, members in sorted(levels.items()):
        own: dict[Node, int] = {anchor.operation: target.workers for anchor in members}
        if target.workers >= 4 * len(members):
            for kind in {anchor.operation.kind for anchor in members}:
                own |= _divided(
                    [anchor for anchor in members if anchor.operation.kind == kind], steering, target
                )
        shares += [(anchor, own[anchor.operation]) for anchor in members]
    return shares


def share_among_writes(flow: Dataflow, target: Target) -> dict[Node, int]:
    """A cache's early writes, and the queries that are stored beside them, would otherwise take turns."""
    sizes: defaultdict[int, dict[Node, int]] = defaultdict(dict)
    for node in flow.order:
        if isinstance(node, Written):
            sizes[flow.level[node]][node] = node.write.size
    for node in flow.order:
        if node.pin and node.pin.is_operand and flow.level[node] in sizes:
            sizes[flow.level[node]][node] = node.size
    return {
        node: max(1, target.workers * size // total)
        for together in sizes.values()
        if (total := sum(together.values())) <= target.workers * target.tuning.shared_level
        for node, size in together.items()
    }


def _divided(anchors: Sequence[Anchor], steering: set[Node], target: Target) -> dict[Node, int]:
    """No expert can load until the router is done. So it gets more workers, unless the others hide it.

    An operation that the others' epilogues read gets twice its share.
    """
    if len(anchors) == 1:
        return {anchors[0].operation: target.workers}
    sizes: dict[Node, int] = {anchor.operation: anchor.operation.burden(anchor, target) for anchor in anchors}
    routers, total = [operation for operation in sizes if operation in steering], sum(sizes.values())
    hurried = {}
    for router in routers if total / target.bandwidth * 1e9 < target.tuning.steering_time else ():
        nbytes = next(a.operation.streamed_bytes(a) for a in anchors if a.operation is router)
        wanted = min(ceil_div(nbytes, target.tuning.steering_bytes), target.workers // (4 * len(routers)))
        if wanted > max(1, target.workers * sizes[router] // total):
            hurried[router] = wanted
    for operation in (each for each in sizes if each.pin and each.pin.when == "beside"):
        hurried[operation] = min(
            ceil_div(2 * target.workers * sizes[operation], total), target.workers // (2 * len(sizes))
        )
    workers, total = target.workers - sum(hurried.values()), total - sum(sizes[router] for router in hurried)
    shares = {each: hurried.get(each) or max(1, workers * size // total) for each, size in sizes.items()}
    # Rounding down may have halved a small share, and the others' tasks may leave workers idle.
    small = [each for each in shares if shares[each] < _FEW_WORKERS and each not in hurried]
    idle = target.workers - sum(_busy(a, shares[a.operation], target) for a in anchors) if small else 0
    for _ in range(idle):
        slowest = max(small, key=lambda each: sizes[each] / shares[each])
        shares[slowest] += total * shares[slowest] < _AHEAD * workers * sizes[slowest]
    return shares


def _busy(anchor: Anchor, workers: int, target: Target) -> int:
    tiling = anchor.operation.tile(anchor, workers, target) if workers >= _FEW_WORKERS else None
    return min(workers, tiling.tasks) if tiling else workers


def _steering(flow: Dataflow) -> set[Node]:
    """The nodes from which light work finds where a heavy operation reads its arguments."""
    found: set[Node] = set()
    for node in reversed(flow.order):
        if is_heavy(node):
            places = (index for a in loads(*node.bodies) if isinstance(a.attr, Input) for index in a.indices)
            found.update(nodes_read(*(from_index(index) for index in places if index.reads)))
        elif node in found:
            found.update(node.operands)
    return found
