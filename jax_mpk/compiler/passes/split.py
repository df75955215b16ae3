"""Split: lets each operation cut itself into parts that light work joins, as in split-K."""

from jax_mpk.compiler.ir.dataflow import Dataflow
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.passes.epilogues import find_anchors, share_workers
from jax_mpk.compiler.target import Target


def split(flow: Dataflow, target: Target) -> Dataflow:
    editor = Editor(flow.order, flow.notes)
    for anchor, workers in share_workers(flow, find_anchors(flow), target):
        anchor.operation.split(anchor, workers, target, editor)
    return editor.finish(flow.results, flow.writes)
