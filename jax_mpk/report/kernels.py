"""A step's kernels, and with `fallback=True` the work between them."""

from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, jaxprs_in_params

from jax_mpk.api.primitive import PRIMITIVES
from jax_mpk.api.staging import is_one_shard_map, stage
from jax_mpk.compiler.importer.compat import open_jaxpr
from jax_mpk.compiler.importer.sources import source_of
from jax_mpk.compiler.importer.steps import CALLS
from jax_mpk.compiler.ir.dataflow import Note
from jax_mpk.compiler.target import Target


def find_kernels(jaxpr: ClosedJaxpr, target: Target, fallback: bool) -> tuple[list[ClosedJaxpr], list[Note]]:
    """The kernels' jaxprs in order, and for each of the user's lines the primitives that XLA runs."""
    if not fallback and not is_one_shard_map(jaxpr):
        return [jaxpr], []
    staged = jax.make_jaxpr(lambda *args: stage(jaxpr, args, target, fallback))(*jaxpr.in_avals)
    kernels, left = [], dict[str, dict[str, None]]()
    for eqn in _equations(staged):
        if eqn.primitive in PRIMITIVES:
            kernels.append(eqn.params["jaxpr"])
        elif fallback and eqn.primitive.name not in CALLS:
            left.setdefault(source_of(eqn) or "an unknown line", {})[eqn.primitive.name] = None
    return kernels, [Note(source, ", ".join(names)) for source, names in left.items()]


def _equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in open_jaxpr(jaxpr)[0].eqns:
        yield eqn
        for inner in () if eqn.primitive in PRIMITIVES else jaxprs_in_params(eqn.params):
            yield from _equations(inner)
