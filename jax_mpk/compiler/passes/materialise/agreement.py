"""Finds the float sums whose readers might disagree.

Each reader of a small sum recomputes it, and on a GPU the order of its terms follows the reader's own tile. A
last bit is then harmless, unless the sum is compared with something made from it, as with a threshold.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from operator import or_

from jax_mpk.compiler.ir.dataflow import Dataflow, is_heavy
from jax_mpk.compiler.ir.dtypes import is_float
from jax_mpk.compiler.ir.graph import Node, nodes_read
from jax_mpk.compiler.ir.rewrite import walk
from jax_mpk.compiler.ir.tasks import Local, Phase, Stage
from jax_mpk.compiler.loops import plan_loops
from jax_mpk.compiler.target import Target

_COMPARISONS = frozenset({"eq", "ne", "lt", "le"})


def disputed_sums(stages: Sequence[Stage], flow: Dataflow, target: Target) -> Iterator[Node]:
    computed: defaultdict[Node, list[tuple[Stage, Phase]]] = defaultdict(list)
    for stage in stages:
        for phase in stage.prologue:
            total = phase.buffer
            if (
                isinstance(total, Local)
                and total.node
                and total.op in ("add", "mul")
                and is_float(total.dtype)
            ):
                computed[total.node].append((stage, phase))
    repeated = [node for node, places in computed.items() if len(places) > 1]
    for node in _compared_with_themselves(repeated, flow):
        if len({_order(*place, target) for place in computed[node]}) > 1:
            yield node


def _order(stage: Stage, phase: Phase, target: Target) -> object:
    """All that decides the order of a sum's terms."""
    if phase.is_keyed:
        return phase.buffer
    loops = plan_loops(
        [other for other in stage.prologue if other.step == phase.step and not other.sorts], target
    )
    loop = next(loop for loop in loops if any(own.buffer is phase.buffer for own in loop.phases))
    return loop.team, loop.lane.size, loop.is_across, phase.over


def _compared_with_themselves(totals: Sequence[Node], flow: Dataflow) -> list[Node]:
    """In one pass for them all. Each node has a bit for each total from which light work makes it."""
    bits = {total: 1 << at for at, total in enumerate(totals)}
    made_from: dict[Node, int] = {}
    compared = 0

    def sources(nodes: Iterable[Node]) -> int:
        return reduce(or_, map(made_from.__getitem__, nodes), 0)

    for node in flow.order:
        inherited = 0 if is_heavy(node) else sources(node.operands)
        made_from[node] = inherited | bits.get(node, 0)
        for test in walk(*node.bodies) if inherited else ():
            if test.op in _COMPARISONS and test.args[0] is not test.args[1]:
                compared |= sources(nodes_read(test.args[0])) & sources(nodes_read(test.args[1]))
    return [total for total, bit in bits.items() if compared & bit]
