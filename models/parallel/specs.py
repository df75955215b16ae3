"""What a model's parameters say of its sharding: its devices, its partition specs and a shard's shapes."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec

from ..cuts import sharding_of, with_length
from .mesh import AXIS, BY_HEAD, WHOLE, Tree


def devices_of(model: Any) -> int:
    """For a model of any kind, or a part of one."""
    return next((own.spec.devices for own in map(sharding_of, parameters_of(model)) if own), 1)


def parameters_of(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Variable))


def sharded_axis(parameter: Any) -> int | None:
    return sharding.axis if (sharding := sharding_of(parameter)) else None


def spec_along(axis: int | None, ndim: int) -> PartitionSpec:
    return WHOLE if axis is None else PartitionSpec(*[None] * (axis % ndim), AXIS)


def weight_specs(model: Any) -> list[PartitionSpec]:
    """For each leaf of a model, or of a part of one."""
    return [
        spec_along(sharded_axis(parameter), np.ndim(leaf))
        for parameter in parameters_of(model)
        for leaf in jax.tree.leaves(parameter)
    ]


def cache_spec(model: Any) -> PartitionSpec:
    return BY_HEAD if devices_of(model) > 1 else WHOLE


def shard_shapes(model: Tree) -> Tree:
    """What one device holds of a model, with shapes in place of weights."""
    devices = devices_of(model)

    def shard(parameter: Any) -> Any:
        if (sharding := sharding_of(parameter)) is None:
            return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), parameter)
        return jax.tree.map(lambda leaf: shard_shape(leaf, sharding.axis, devices), parameter)

    return jax.tree.map(shard, model, is_leaf=lambda node: isinstance(node, nnx.Variable))


def shard_shape(held: Any, axis: int, devices: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(with_length(held.shape, axis, held.shape[axis] // devices), held.dtype)
