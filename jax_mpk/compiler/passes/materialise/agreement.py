"""Finds the float sums whose readers might disagree.

Each reader of a small sum recomputes it, and on a GPU the order of its terms follows the reader's own tile. A
last bit is then harmless, unless the sum is compared with something made from it, as with a threshold.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from jax_mpk.compiler.emit.loops import plan_loops
from jax_mpk.compiler.ir.dataflow import Dataflow, is_heavy
from jax_mpk.compiler.ir.dtypes import is_float
from jax_mpk.compiler.ir.graph import Node, nodes_read
from jax_mpk.compiler.ir.rewrite import walk
from jax_mpk.compiler.ir.tasks import Local, Phase, Stage
from jax_mpk.compiler.target import Target

_COMPARISONS = frozenset({"eq", "ne", "lt", "le"})
_MAX_SURVEYED_NODES = 512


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
    for node, places in computed.items():
        is_suspect = len(places) > 1 and _is_compared_with_itself(node, flow)
        if is_suspect and len({_order(*place, target) for place in places}) > 1:
            yield node


def _order(stage: Stage, phase: Phase, target: Target) -> object:
    """All that decides the order of a sum's terms."""
    if phase.is_keyed:
        return phase.buffer
    loops = plan_loops(
        [other for other in stage.prologue if other.step == phase.step and not other.sorts], target
    )
    loop = next(loop for loop in loops if any(own.buffer is phase.buffer for own in loop.phases))
    return loop.team, loop.lane.size


def _is_compared_with_itself(total: Node, flow: Dataflow) -> bool:
    made, pending = {total}, [total]
    while pending and len(made) < _MAX_SURVEYED_NODES:
        readers = [node for node in flow.consumers[pending.pop(0)] if node not in made and not is_heavy(node)]
        made.update(readers)
        pending += readers
    tests = (part for node in made for part in walk(*node.bodies) if part.op in _COMPARISONS)
    return any(
        test.args[0] is not test.args[1] and all(not made.isdisjoint(nodes_read(side)) for side in test.args)
        for test in tests
    )
