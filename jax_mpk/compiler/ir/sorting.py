"""Sorts any number of keys, or finds the smallest of them, by `Sorted` nodes that each fit in one task.

A key has 64 bits, whose lower 32 are its position. So keys are distinct, and the order is stable.
No size depends on the data: ties and sorted input cost what anything else does.
"""

import math
from collections.abc import Callable, Sequence

from jax_mpk.compiler.integers import ceil_div, round_up
from jax_mpk.compiler.ir.dtypes import I32, U32, U64
from jax_mpk.compiler.ir.expr import Expr, apply, cast, clamp, const, from_index, select, within
from jax_mpk.compiler.ir.graph import GraphBuilder
from jax_mpk.compiler.ir.index import Index, Var, indices_of
from jax_mpk.compiler.ir.rewrite import substitute

Keys = Callable[[Index], Expr]
Runs = Callable[[Index, Index], Expr]  # by run, and by rank within it

TASK_KEYS = 2304  # nine for each of a GPU's threads, in two buffers of 18 KB
_MAX_MERGED_RUNS = 128
_BLOCK_KEYS = 16  # at most
_MIN_GROUP = 8
_TASKS_AT_ONCE = 128
_FIRST, _LAST = const(0, U64), const(2**64 - 1, U64)


def key_of(word: Expr, position: Index) -> Expr:
    return apply("or", apply("shift_left", cast(word, U64), const(32, U64)), cast(from_index(position), U64))


def word_in(key: Expr) -> Expr:
    return cast(apply("shift_right_logical", key, const(32, U64)), U32)


def position_in(key: Expr) -> Expr:
    return cast(key, I32)


def last_below(keys: Keys, size: int, bound: Expr) -> Index:
    """A binary search of ascending keys for the last that is under `bound`. If none is, it gives 0."""
    start, span = const(0, I32), size
    while span > 1:
        half = span // 2
        is_below = apply("lt", keys(clamp(start, 0, size - span) + half), bound)
        start, span = select(is_below, apply("add", start, const(half, I32)), start), span - half
    return clamp(start, 0, size - 1)


class Sorter:
    """Orders keys separately for each value of `rows`."""

    def __init__(self, graph: GraphBuilder, rows: Sequence[Var], source: str) -> None:
        self._graph, self._rows, self._source = graph, rows, source

    def smallest(self, keys: Keys, size: int, count: int) -> Keys:
        """The first `count` in ascending order."""
        if size <= TASK_KEYS:
            at = Var("at", size)
            return self._sorted([at], keys(at.index), count)
        runs = ceil_div(size, TASK_KEYS)
        group = 1 << min(TASK_KEYS // count, math.isqrt(size // count) * 2).bit_length() >> 1
        if group >= _MIN_GROUP and runs * math.prod(row.size for row in self._rows) > _TASKS_AT_ONCE:
            return self._in_best_groups(keys, size, count, group)
        runs = min(runs, _MAX_MERGED_RUNS)
        run, span = Var(f"run{len(self._rows)}", runs), round_up(ceil_div(size, runs), 8)
        length = min(span, count)
        ordered = self._for_each(run).smallest(
            lambda at: _padded(keys, size, run.index * span + at), span, length
        )
        return self._merged(_by_run(ordered, run, length), runs, length, count)

    def _for_each(self, var: Var) -> "Sorter":
        return Sorter(self._graph, [*self._rows, var], self._source)

    def _sorted(self, over: Sequence[Var], key: Expr, count: int, first: int = 0) -> Keys:
        rank = Var("rank", count)
        access = self._graph.sorted(self._rows, rank, over, key, first, self._source)
        return lambda index: substitute(access, {rank: index})

    def _in_best_groups(self, keys: Keys, size: int, count: int, width: int) -> Keys:
        """The smallest keys lie in the `count` groups of neighbours that have the smallest minima."""
        group, lane, rank = Var("group", ceil_div(size, width)), Var("lane", width), Var("best", count)
        member = _padded(keys, size, group.index * width + lane.index)
        least = self._graph.reduce("min", [*self._rows, group], [lane], word_in(member), U32, self._source)
        best = self.smallest(lambda at: key_of(substitute(least, {group: at}), at), group.size, count)
        number = position_in(best(rank.index))
        return self._sorted(
            [rank, lane], substitute(member, {group: clamp(number, 0, group.size - 1)}), count
        )

    def _merged(self, keys: Runs, runs: int, length: int, count: int) -> Keys:
        """Cuts the sorted runs into blocks, and puts those in the order of their first keys: a smaller merge.

        Of the blocks before any one in that order, only each run's last can reach past its first key. So a
        tile of the result lies among the blocks at its own place, a few more, and those stragglers.
        """
        length = min(length, count)
        if runs * length <= TASK_KEYS:
            over = Var("run", runs), Var("at", length)
            return self._sorted(over, keys(*indices_of(over)), count)
        width = min(max(TASK_KEYS * 2 // 7, TASK_KEYS - count) // runs, _BLOCK_KEYS)
        blocks, lane = ceil_div(length, width), Var("lane", width)

        def head(run: Index, block: Index) -> Expr:
            return key_of(word_in(keys(run, block * width)), run * blocks + block)

        def blocks_holding(smallest: int) -> int:
            return min((smallest - runs) // width + runs, smallest)

        def member(number: Expr) -> Expr:
            index = clamp(number, 0, runs * blocks - 1)
            at = index % blocks * width + lane.index
            return select(within(at, length), keys(index // blocks, at % length), _LAST)

        wanted = min(blocks_holding(count), runs * blocks)
        heads = self._merged(head, runs, blocks, wanted)
        if wanted * width <= TASK_KEYS:
            block = Var("block", wanted)
            return self._sorted([block, lane], member(position_in(heads(block.index))), count)

        own = TASK_KEYS // width - 2 * runs + ceil_div(runs, width)
        tile, block = Var("tile", ceil_div(count, own * width)), Var("block", TASK_KEYS // width)
        run, bound = block.index % runs, heads(tile.index * own)
        last = last_below(lambda index: head(run, index), blocks, bound)
        # A run with no straggler gives padding that sorts first, so that the tile always starts at one rank.
        straggler = select(
            apply("lt", head(run, last), bound), from_index(run * blocks + last), const(-1, I32)
        )
        place = tile.index * own + block.index - runs
        later = select(within(place, wanted), position_in(heads(place % wanted)), const(runs * blocks, I32))
        number = select(within(block.index, runs), straggler, later)
        key = select(apply("lt", number, const(runs * blocks, I32)), member(number), _LAST)
        key = select(apply("lt", number, const(0, I32)), _FIRST, key)
        size = own * width
        tiles = _by_run(self._for_each(tile)._sorted([block, lane], key, size, runs * width), tile, size)
        return lambda index: tiles(index // size, index % size)


def _padded(keys: Keys, size: int, index: Index) -> Expr:
    return select(within(index, size), keys(index % size), _LAST)


def _by_run(keys: Keys, run: Var, length: int) -> Runs:
    rank = Var("rank", length)
    key = keys(rank.index)
    return lambda number, index: substitute(key, {run: number, rank: index})
