"""The tensor IR as text."""

from collections.abc import Iterable, Iterator
from dataclasses import fields

from jax_mpk.compiler.ir.dataflow import Dataflow, Written
from jax_mpk.compiler.ir.expr import TRUE
from jax_mpk.compiler.ir.graph import Gathered, Graph, Map, Node, Reduce, Sorted, axes
from jax_mpk.compiler.ir.index import Var, indices_of
from jax_mpk.compiler.ops.base import Operation
from jax_mpk.compiler.passes.tile import Tiled
from jax_mpk.compiler.text.expressions import Speller, assignment, cited, field_lines, ranges, type_of


def graph_text(graph: Graph) -> str:
    lines = list(_nodes(graph.order))
    for position, result in enumerate(graph.computed):
        vars = axes(result.shape)
        lines += assignment(vars, f"result{position}", indices_of(vars), result.value, TRUE)
    return "\n".join(lines)


def dataflow_text(flow: Dataflow) -> str:
    lines = list(_nodes(flow.order))
    lines += [f"{result} is {result.alias}, in place" for result in flow.results if result.alias]
    for write in flow.writes:
        lines += assignment(write.vars, write.result, write.indices, write.value, write.guard)
    return "\n".join(lines)


def tiled_text(tiled: Tiled) -> str:
    lines = []
    for output, (anchor, tiling, workers) in tiled.grids.items():
        operation = anchor.operation
        head = f"level {tiled.flow.level[operation]}: {operation.kind} {operation} on {workers} workers"
        vars = operation.g, operation.m, anchor.column
        epilogue = assignment(vars, output, anchor.indices, anchor.value, TRUE)
        lines += [cited(head, operation.source), *(f"  {line}" for line in (str(tiling), *epilogue))]
    return "\n".join(lines)


def _nodes(nodes: Iterable[Node]) -> Iterator[str]:
    for node in nodes:
        marks = ["rounded"] * node.is_rounded + ([f"pinned {node.pin.when}"] if node.pin else [])
        head = f"{node}: {', '.join([type_of(node), *marks])}"
        if isinstance(node, Map | Reduce | Sorted | Gathered):
            spell = Speller([node.body])
            combine = f"{node.op} over {ranges(node.over)} of " if isinstance(node, Reduce) else ""
            if isinstance(node, Sorted):
                combine = f"from rank {node.first}, sort over {ranges(node.over)} of "
            if isinstance(node, Gathered):
                combine = f"from each rank, over {ranges(node.over)}, "
            yield from spell.lets
            yield cited(f"{head} = {combine}{spell(node.body)}", node.source)
        elif isinstance(node, Operation):
            vars = (var for field in fields(node) if isinstance(var := getattr(node, field.name), Var))
            yield cited(f"{head} = {node.kind} over {ranges(vars)}", node.source)
            yield from (f"  {line}" for line in field_lines(node.fields()))
        elif isinstance(node, Written):
            write = node.write
            yield cited(f"{head} = {write.result}, after", node.source)
            lines = assignment(write.vars, write.result, write.indices, write.value, write.guard)
            yield from (f"  {line}" for line in lines)
        else:
            yield head
