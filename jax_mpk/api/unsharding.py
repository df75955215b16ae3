"""Evaluates on one device a jaxpr that was written for a mesh."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.sharding import NamedSharding

from jax_mpk.compiler.importer.compat import open_jaxpr
from jax_mpk.compiler.importer.steps import CALLS

from .jaxprs import Environment, at_line_of, has_nested

_CONSTRAINTS = ("sharding_constraint", "reshard", "mesh_cast")

Wrap = Callable[[Any, Callable[..., Any]], Callable[..., Any]]  # takes an equation, and what applies it


def names_a_mesh(closed: Any) -> bool:
    def in_equation(eqn: Any) -> bool:
        return eqn.primitive.name in _CONSTRAINTS or not eqn.ctx.cur_abstract_mesh.empty

    return has_nested(closed, in_equation) or any(map(_is_on_a_mesh, open_jaxpr(closed)[1]))


def evaluate_unsharded(closed: Any, wrap: Wrap, *args: Any) -> list[Any]:
    jaxpr, consts = open_jaxpr(closed)
    values = Environment(closed, args)
    values.write(jaxpr.constvars, [np.asarray(one) if _is_on_a_mesh(one) else one for one in consts])
    for eqn in jaxpr.eqns:
        with at_line_of(eqn):
            values.write(eqn.outvars, wrap(eqn, partial(_apply, eqn, wrap))(*values.read(eqn.invars)))
    return values.read(jaxpr.outvars)


def _is_on_a_mesh(const: Any) -> bool:
    return isinstance(getattr(const, "sharding", None), NamedSharding)


def _apply(eqn: Any, wrap: Wrap, *inputs: Any) -> Sequence[Any]:
    primitive = eqn.primitive
    if primitive.name in _CONSTRAINTS:
        return inputs
    if primitive.name in CALLS:
        return evaluate_unsharded(eqn.params[CALLS[primitive.name]], wrap, *inputs)
    if primitive.name == "shard_map":
        raise ValueError("The step calls shard_map, but an engine runs it on one device: call it unwrapped.")
    has_bodies = primitive.name in ("scan", "while", "cond")
    params = {name: _unsharded(param, has_bodies, wrap) for name, param in eqn.params.items()}
    outputs = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return outputs if primitive.multiple_results else [outputs]


def _unsharded(param: Any, has_bodies: bool, wrap: Wrap) -> Any:
    if isinstance(param, NamedSharding):
        return None
    if has_bodies and type(param) is tuple:
        return tuple(_unsharded(each, has_bodies, wrap) for each in param)
    if has_bodies and isinstance(param, Jaxpr | ClosedJaxpr):
        avals = [var.aval for var in open_jaxpr(param)[0].invars]
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type) for aval in avals]
        return jax.make_jaxpr(partial(evaluate_unsharded, param, wrap))(*shapes)
    return param
