"""Whether products with picked matrices are quicker than those with all of them. Times are nanoseconds."""

from collections.abc import Sequence

from jax_mpk.compiler.algebra.picking import Stack
from jax_mpk.compiler.integers import ceil_div
from jax_mpk.compiler.ops.matmul.grouped import crews_for
from jax_mpk.compiler.target import Target

# Crews move their bytes about 1.3 times as slowly as one product does. The rest is a margin.
_CREW_SLOWDOWN = 1.5
_ROUTING_HOPS = 2  # in which no picked matrix can load


def picking_pays(stacks: Sequence[Stack], target: Target) -> bool:
    whole = {stack.node: _time(stack, stack.matrices, stack.rows, target) for stack in stacks}
    picked = sum(_picked_time(stack, target) for stack in stacks)
    return picked + _ROUTING_HOPS * target.tuning.hop < sum(whole.values())


def _picked_time(stack: Stack, target: Target) -> float:
    crews = crews_for(stack.picks, stack.matrices, stack.nbytes, stack.uses_mma, target)
    if crews is None or stack.rows_of_pick > 1:
        return _time(stack, stack.picks, stack.rows_of_pick, target)
    return _CREW_SLOWDOWN * _time(stack, crews.expected, crews.seats, target) + target.tuning.grouping_time


def _time(stack: Stack, reads: int, rows: int, target: Target) -> float:
    """Of so many reads of one matrix, each for so many rows."""
    tuning = target.tuning
    # Beyond one tile of rows, a product is no longer bound by memory.
    passes = ceil_div(rows, tuning.wide_rows if stack.uses_mma else tuning.product_rows // 2)
    return reads * passes * stack.nbytes / target.bandwidth * 1e9
