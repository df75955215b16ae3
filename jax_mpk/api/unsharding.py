"""Evaluates on one device a jaxpr that was written for a mesh."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.sharding import NamedSharding

from jax_mpk.compiler.importer.compat import open_jaxpr
from jax_mpk.compiler.importer.steps import CALLS

from .jaxprs import Environment, has_nested

_CONSTRAINTS = ("sharding_constraint", "reshard", "mesh_cast")


def names_a_mesh(closed: Any) -> bool:
    def in_equation(eqn: Any) -> bool:
        return eqn.primitive.name in _CONSTRAINTS or not eqn.ctx.cur_abstract_mesh.empty

    return has_nested(closed, in_equation) or any(map(_is_on_a_mesh, open_jaxpr(closed)[1]))


def evaluate_unsharded(closed: Any, *args: Any) -> list[Any]:
    jaxpr, consts = open_jaxpr(closed)
    values = Environment(closed, args)
    values.write(jaxpr.constvars, [np.asarray(one) if _is_on_a_mesh(one) else one for one in consts])
    for eqn in jaxpr.eqns:
        values.write(eqn.outvars, _apply(eqn, values.read(eqn.invars)))
    return values.read(jaxpr.outvars)


def _is_on_a_mesh(const: Any) -> bool:
    return isinstance(getattr(const, "sharding", None), NamedSharding)


def _apply(eqn: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    primitive = eqn.primitive
    if primitive.name in _CONSTRAINTS:
        return inputs
    if primitive.name in CALLS:
        return evaluate_unsharded(eqn.params[CALLS[primitive.name]], *inputs)
    if primitive.name == "shard_map":
        raise ValueError("The step calls shard_map, but an engine runs it on one device: call it unwrapped.")
    has_bodies = primitive.name in ("scan", "while", "cond")
    params = {name: _unsharded(param, has_bodies) for name, param in eqn.params.items()}
    outputs = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return outputs if primitive.multiple_results else [outputs]


def _unsharded(param: Any, has_bodies: bool) -> Any:
    if isinstance(param, NamedSharding):
        return None
    if has_bodies and type(param) is tuple:
        return tuple(_unsharded(each, has_bodies) for each in param)
    if has_bodies and isinstance(param, Jaxpr | ClosedJaxpr):
        avals = [var.aval for var in open_jaxpr(param)[0].invars]
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type) for aval in avals]
        return jax.make_jaxpr(partial(evaluate_unsharded, param))(*shapes)
    return param
