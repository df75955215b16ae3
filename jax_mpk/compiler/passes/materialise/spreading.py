"""Shares a reduction among a block's threads, so that neighbouring threads read neighbouring memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_mpk.compiler.integers import ceil_div, floor_power, largest_divisor
from jax_mpk.compiler.ir.expr import Expr
from jax_mpk.compiler.ir.index import Index, Var, sizes_of
from jax_mpk.compiler.ir.layout import locate, runs_along, vector_width
from jax_mpk.compiler.ir.relabel import digits, merge
from jax_mpk.compiler.ir.rewrite import Rewriter, distinct, loads, substitute
from jax_mpk.compiler.ir.tasks import Local, Mailbox, Spread
from jax_mpk.compiler.target import WARP, Target

_MIN_TERMS = 16  # for each thread; fewer are all in flight at once, however they lie
_OWN_TERMS = 64  # of a row, that one thread needs to keep its loads in flight
_MAX_BLOCK = 8
_MAX_TOTALS = 32  # in a thread's registers
_MAX_PARTS = 4096  # of all rows, in shared memory


class Spreading(NamedTuple):
    rows: tuple[Var, ...]  # in the order in which threads take them
    over: Var
    body: Expr
    spread: Spread


def along_rows(rows: Sequence[Var], over: Var, body: Expr, target: Target) -> Spreading:
    """A team is a power of two, with four terms or more for each thread."""
    return Spreading(tuple(rows), over, body, Spread(_team(math.prod(sizes_of(rows)), over.size, target)))


def by_memory(rows: Sequence[Var], over: Var, body: Expr, task: Var, target: Target) -> Spreading:
    """The spreading that suits the largest load."""
    count, varying = math.prod(sizes_of(rows)), [access for access in loads(body) if over in access.vars]
    if not varying or count * over.size < _MIN_TERMS * target.threads:
        return along_rows(rows, over, body, target)
    largest = max(varying, key=lambda access: (distinct(access, task), not isinstance(access.attr, Local)))
    address = locate(largest.attr, largest.indices)[0]
    is_coalesced = (
        isinstance(largest.attr, Mailbox) and count >= target.threads and runs_along(address, rows[-1])
    )
    # A short reduction waits for latency alone, which blocks of rows and the parts of a team only add to.
    if count * over.size <= target.tuning.whole_reduction and (
        is_coalesced or isinstance(largest.attr, Local)
    ):
        return along_rows(rows, over, body, target)
    over, body, address = _in_memory_order(over, body, address)
    sharing = max((var for var in rows if var not in largest.vars), key=lambda var: var.size, default=None)
    column = None if runs_along(address, over) else next((v for v in rows if runs_along(address, v)), None)
    order = tuple(sorted(rows, key=lambda var: (var is column) - (var is sharing)))

    def block(most: int) -> int:
        return largest_divisor(sharing.size if sharing else 1, most)

    if column is None:
        own = block(_MAX_BLOCK)
        team = max(_team(count // own, over.size, target), min(floor_power(over.size // _OWN_TERMS), WARP))
        return Spreading(order, over, body, Spread(team, 0, own))
    # Only vectors can be polled together.
    polled = (access for access in varying if isinstance(access.attr, Mailbox) and column in access.vars)
    width = min(vector_width(locate(a.attr, a.indices)[0], column) for a in (largest, *polled))
    # Within shared memory, narrow vectors cost less than the parts of a team do.
    is_local = isinstance(largest.attr, Local)
    while width > 1 and count * (1 if is_local else over.size) // width < target.threads:
        width //= 2
    if is_local and count >= target.threads:
        return Spreading(order, over, body, Spread(1, width, block(min(count // width // target.threads, 4))))
    for own in map(block, range(min(_MAX_BLOCK, _MAX_TOTALS // width), 0, -1)):
        team = min(_team_among(count // own // width, target), floor_power(over.size))
        spread = Spread(team, width, own)
        if count * spread.parts(target.threads) <= _MAX_PARTS:
            break
    return Spreading(order, over, body, spread)


def _in_memory_order(over: Var, body: Expr, address: Index) -> tuple[Var, Expr, Index]:
    """Counts last through the one of several reduced axes that memory runs along."""
    cut = digits([address], [over])
    joined = Rewriter(cut.join).index(address)
    last = next((var for var in cut.vars[:-1] if runs_along(joined, var)), None)
    if last is None:
        return over, body, address
    # Its name tells this order of the terms from any other.
    flat, parts = merge(sorted(cut.vars, key=lambda var: var is last), last.name)
    return flat, substitute(substitute(body, cut.join), parts), Rewriter(parts).index(joined)


def _team(rows: int, length: int, target: Target) -> int:
    return min(1 << (ceil_div(length, 4) - 1).bit_length(), _team_among(rows, target))


def _team_among(rows: int, target: Target) -> int:
    return max(1, target.threads >> (rows - 1).bit_length())
