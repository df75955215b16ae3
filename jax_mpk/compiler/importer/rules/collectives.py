"""Collectives over axes of size 1, which move nothing."""

from typing import Any

import jax

from jax_mpk.compiler.importer.rules.views import reshaped
from jax_mpk.compiler.importer.steps import Step
from jax_mpk.compiler.importer.table import rule
from jax_mpk.compiler.importer.values import Site, Value
from jax_mpk.compiler.ir.expr import const


def _axis_size(step: Step, name: Any) -> int | None:
    mesh = step.eqn.ctx.cur_abstract_mesh
    if mesh is not None and name in mesh.shape:
        return int(mesh.shape[name])
    try:
        return int(jax.lax.axis_size(name))
    except NameError:
        return None


def _one_device(step: Step) -> str | None:
    names = step.params.get("axes", step.params.get("axis_name"))
    for name in names if isinstance(names, tuple | list) else [names]:
        if isinstance(name, int) or _axis_size(step, name) != 1:
            return f"the axis {name!r} spans several devices, and a megakernel runs on one"
    return None


@rule("psum", "psum_invariant", "pmax", "pmin", pairs="halves", limit=_one_device)
@rule("all_gather", "all_gather_invariant", "all_to_all", "reduce_scatter", pairs="halves", limit=_one_device)
def _exchange(site: Site, *operands: Value) -> list[Value]:
    return [reshaped(x, result.shape) for x, result in zip(operands, site.results, strict=True)]


@rule("ppermute", pairs="halves", limit=_one_device)
def _permute(site: Site, x: Value) -> Value:
    return x if site.params["perm"] else site.map(const(0, x.dtype))


@rule("axis_index", limit=_one_device)
def _axis_index(site: Site) -> Value:
    return site.map(const(0, site.dtype))
