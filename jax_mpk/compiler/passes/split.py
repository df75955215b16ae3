"""Split: lets each operation cut itself into parts that light work joins, as in split-K."""

from dataclasses import replace

from jax_mpk.compiler.ir.dataflow import Dataflow
from jax_mpk.compiler.ir.editor import Editor
from jax_mpk.compiler.passes.epilogues import find_anchors
from jax_mpk.compiler.passes.shares import share_workers
from jax_mpk.compiler.target import Target


def split(flow: Dataflow, target: Target) -> Dataflow:
    editor = Editor(flow.order, flow.notes)
    for anchor, workers in share_workers(flow, find_anchors(flow), target):
        anchor.operation.split(anchor, workers, target, flow, editor)
    return _with_turns(editor.finish(flow.results, flow.writes, flow.updaters))


def _with_turns(flow: Dataflow) -> Dataflow:
    """Gives a level of its own to each node that was meant for an epilogue, and ends none."""
    hopeful = {node: node.pin for node in flow.order if node.pin and node.pin.when == "in an epilogue"}
    if not hopeful:
        return flow
    editor, outputs = Editor(flow.order, flow.notes), {anchor.output for anchor in find_anchors(flow)}
    for node, pin in hopeful.items():
        if node not in outputs:
            editor.pin(node, replace(pin, when="in turn"))
    return editor.finish(flow.results, flow.writes, flow.updaters)
