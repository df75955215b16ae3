"""Tile: gives each heavy operation its epilogue, its workers, and the cut into tasks that costs least."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from jax_mpk.compiler.ir.dataflow import Dataflow
from jax_mpk.compiler.ir.graph import Node
from jax_mpk.compiler.ops.base import Anchor, Tiling
from jax_mpk.compiler.passes.epilogues import find_anchors
from jax_mpk.compiler.passes.shares import share_workers
from jax_mpk.compiler.target import Target


class Grid(NamedTuple):
    anchor: Anchor
    tiling: Tiling
    workers: int


@dataclass(frozen=True)
class Tiled:
    flow: Dataflow
    grids: Mapping[Node, Grid]  # by the node that the epilogue ends in


def tile(flow: Dataflow, target: Target) -> Tiled:
    anchors = find_anchors(flow, lambda anchor: anchor.operation.tile(anchor, target.workers, target))
    grids = {}
    for anchor, workers in share_workers(flow, anchors, target):
        tiling = anchor.operation.tile(anchor, workers, target)
        assert tiling is not None, "what fits does so on any number of workers"
        grids[anchor.output] = Grid(anchor, tiling, min(workers, tiling.tasks))
    return Tiled(flow, grids)
