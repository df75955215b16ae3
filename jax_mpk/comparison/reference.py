"""A step in float32, whatever 16-bit types it spells out: the truth that both engines are judged by."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from jax_mpk.api.jaxprs import Values, bind, evaluate
from jax_mpk.api.staging import same_shard_map
from jax_mpk.compiler.importer.compat import open_jaxpr
from jax_mpk.compiler.importer.steps import CALLS

NARROW = np.dtype(jnp.bfloat16), np.dtype(jnp.float16)  # the coarser first
_PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")
_BODIES = {"scan": ("jaxpr",), "while": ("cond_jaxpr", "body_jaxpr"), "cond": ("branches",)}
_BY_BITS = ("bitcast_convert_type", "nextafter")


def in_float32(jaxpr: Any) -> Callable[..., list[Any]]:
    """It takes the jaxpr's own arguments. Each is widened where it is used, so that there is room."""
    return lambda *arrays: list(map(_widened, evaluate(jaxpr, arrays, _apply)))


def coarsest_type(closed: Any) -> np.dtype | None:
    """Of the 16-bit floats in a jaxpr, at any depth."""
    found, pending = set(), [closed]
    while pending:
        jaxpr = open_jaxpr(pending.pop())[0]
        for eqn in jaxpr.eqns:
            found |= {getattr(var.aval, "dtype", None) for var in (*eqn.invars, *eqn.outvars)}
            pending += jaxprs_in_params(eqn.params)
    return next((dtype for dtype in NARROW if dtype in found), None)


def _is_narrow(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype in NARROW


def _widened(value: Any) -> Any:
    return jnp.asarray(value, jnp.float32) if _is_narrow(getattr(jax.typeof(value), "dtype", None)) else value


def _apply(eqn: Any, inputs: Values) -> Values:
    name = eqn.primitive.name
    if name in CALLS:
        return evaluate(eqn.params[CALLS[name]], inputs, _apply)
    if name == "shard_map":
        return same_shard_map(eqn, in_float32(eqn.params["jaxpr"]), inputs)
    if name in _BODIES:
        bodies = {key: jax.tree.map(_widened_body, eqn.params[key]) for key in _BODIES[name]}
        return bind(eqn, list(map(_widened, inputs)), **bodies)
    if name in _BY_BITS or "call" in name or any(jaxprs_in_params(eqn.params)):
        # Its types are fixed, as are those of a scatter's update or of a callback.
        types = [getattr(var.aval, "dtype", None) for var in eqn.invars]
        return bind(
            eqn, [jnp.asarray(x, t) if _is_narrow(t) else x for x, t in zip(inputs, types, strict=True)]
        )
    changes: dict[str, Any] = {
        key: np.dtype("float32") for key, value in eqn.params.items() if _is_narrow(value)
    }
    if name in _PRODUCTS:
        changes["precision"] = (jax.lax.Precision.HIGHEST,) * 2
    return bind(eqn, list(map(_widened, inputs)), **changes)


def _widened_body(body: Any) -> Any:
    avals = [
        aval.update(dtype=np.dtype("float32")) if _is_narrow(aval.dtype) else aval for aval in body.in_avals
    ]
    return jax.make_jaxpr(in_float32(body))(*avals)
