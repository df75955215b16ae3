"""A rule for `ragged_dot` under `vmap`, which JAX has only where each row brings its own weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap, sequential_vmap


def is_ragged(eqn: Any) -> bool:
    return bool(eqn.primitive.name == "ragged_dot_general")


def with_vmap_rule(eqn: Any, apply: Callable[..., Any]) -> Callable[..., Any]:
    """For the function that applies an equation."""
    if not is_ragged(eqn):
        return apply
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    (summed, _), (batch, _) = numbers.dot_dimension_numbers
    (axis,) = numbers.lhs_ragged_dimensions
    is_plain = eqn.invars[2].aval.ndim == 1 and eqn.params["group_offset"] is None
    if batch or axis in summed or not is_plain:
        return sequential_vmap(apply)
    out_axis, product = axis - sum(other < axis for other in summed), custom_vmap(apply)

    @product.def_vmap
    def together(count: int, is_batched: Sequence[bool], x: Array, weights: Array, sizes: Array) -> Any:
        if is_batched[1]:
            axes = [0 if each else None for each in is_batched]
            return jax.vmap(sequential_vmap(apply), tuple(axes))(x, weights, sizes), [True]
        # All requests' rows are sorted together, so that each expert is read once.
        x = jnp.moveaxis(x if is_batched[0] else jax.lax.broadcast(x, (count,)), 1 + axis, 1)
        ends = jnp.broadcast_to(sizes.cumsum(-1), (count, sizes.shape[-1]))
        groups = (ends[:, None] <= jnp.arange(x.shape[1])[:, None]).sum(-1).ravel()
        order, sizes = jnp.argsort(groups), jnp.bincount(groups, length=ends.shape[1]).astype(sizes.dtype)
        (y,) = product(jnp.moveaxis(x.reshape(-1, *x.shape[2:])[order], 0, axis), weights, sizes)
        y = jnp.moveaxis(y, out_axis, 0)[jnp.argsort(order)]
        return [jnp.moveaxis(y.reshape(*x.shape[:2], *y.shape[1:]), 1, 1 + out_axis)], [True]

    return product
