"""How attention is cut into tiles and tasks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from jax_mpk.compiler.integers import ceil_div, round_up
from jax_mpk.compiler.ir.dtypes import F32
from jax_mpk.compiler.target import Target, Tuning

if TYPE_CHECKING:
    from jax_mpk.compiler.ops.attention.node import Attention

WHOLE_HEAD_SIZE = 256  # up to which a warp holds a whole output row in registers
SLICE = 64  # the features that a warp takes of a wider head
MAX_VALUE_SIZE = 8 * SLICE
MAX_KEY_SIZE = 10 * SLICE
MMA_ROWS = 8
WARP_SLOTS = 16


@dataclass(frozen=True)
class AttentionTiling:
    """A task has `rows` rows of a group, and one of the `splits` of the cache's visible tiles.

    Groups that a worker would take in turn are the `members` of one task, which prepares them all at once.
    """

    tasks: int
    members: int
    rows: int
    splits: int
    solo_tiles: int  # a span up to this long is not split


class Slicing(NamedTuple):
    key_slices: int
    value_slices: int  # none if the values are the keys' first features, and so share their tile
    piece_slots: int  # of a tile's, that pass through the ring together

    def exchanged_bytes(self, rows: int, tile_slots: int, target: Target) -> int:
        """Of a tile's scores, and of each warp's logits."""
        return (
            (1 + min(self.key_slices, target.tuning.warps))
            * round_up(rows, MMA_ROWS)
            * tile_slots
            * F32.itemsize
        )


def slots_per_tile(slots: int, slot_bytes: int, tuning: Tuning) -> int:
    count = WARP_SLOTS
    while count < min(tuning.attention_tile_slots, slots) and 2 * count * slot_bytes <= tuning.tile_bytes:
        count *= 2
    return count


def _row_bytes(attention: Attention, target: Target) -> int:
    """Of all the warps' sums for one row."""
    return (attention.v.size + 2) * F32.itemsize * target.tuning.warps


def fewest_row_tiles(attention: Attention, target: Target) -> int:
    most_rows = target.tuning.product_rows // (1 if attention.keys[0].k.size + attention.v.size <= 128 else 2)
    return ceil_div(
        attention.m.size, min(most_rows, target.local_bytes // 2 // _row_bytes(attention, target))
    )


def best_tiling(attention: Attention, workers: int, target: Target) -> AttentionTiling:
    tuning, groups, rows, slots = target.tuning, attention.g.size, attention.m.size, attention.tile_slots
    row_bytes, row_tiles = _row_bytes(attention, target), fewest_row_tiles(attention, target)
    # What the ring holds before the query arrives costs one SM less to finish than a hop to share it.
    solo_tiles = max(tuning.solo_bytes // (slots * attention.slot_bytes), tuning.solo_slots // slots)
    most_splits = tuning.attention_splits if attention.v.size <= 128 else tuning.wide_head_splits
    if attention.query_dtype == F32:
        most_splits = min(most_splits, tuning.float_splits)
    splits = min(workers // (groups * row_tiles), attention.tiles // 2, most_splits)
    splits = max(splits, 1) if attention.tiles > solo_tiles and attention.parts == 1 else 1
    # Idle workers may as well read it again, for fewer rows.
    row_tiles = max(row_tiles, min(workers // (groups * splits) // 2, rows))
    own_rows = ceil_div(rows, row_tiles)
    row_tiles = ceil_div(rows, own_rows)
    most_members = min(tuning.attention_members, target.local_bytes // 2 // (own_rows * row_bytes))
    members = _members(groups, row_tiles, workers, most_members)
    return AttentionTiling(groups // members * row_tiles * splits, members, own_rows, splits, solo_tiles)


def _members(groups: int, row_tiles: int, workers: int, most: int) -> int:
    """As many as give no worker more groups than it would have anyway."""

    def turns(members: int) -> int:
        return ceil_div(groups // members * row_tiles, workers) * members

    return max(
        members for members in range(1, most + 1) if groups % members == 0 and turns(members) == turns(1)
    )


def busy_time(nbytes: int, elements: int, is_float: bool, tuning: Tuning) -> float:
    """For one task to go through so much of a cache, were memory no limit."""
    return elements / tuning.float_attention_rate if is_float else nbytes / tuning.attention_rate
