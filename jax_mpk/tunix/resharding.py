"""Moves weights between devices. `jax.device_put` would take any that it must cut anew through the host."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding


def replicated(weights: Any) -> Any:
    """Each is whole on every device of its mesh."""
    leaves, structure = jax.tree.flatten(weights)
    sharded = [at for at, leaf in enumerate(leaves) if not leaf.is_fully_replicated]
    for mesh in {leaves[at].sharding.mesh for at in sharded}:
        own = [at for at in sharded if leaves[at].sharding.mesh == mesh]
        for at, whole in zip(own, _all_gather(mesh)([leaves[at] for at in own]), strict=True):
            leaves[at] = whole
    return jax.tree.unflatten(structure, leaves)


def resharded(weight: Array, sharding: Sharding) -> Array:
    if weight.sharding == sharding:
        return weight
    if weight.sharding.shard_shape(weight.shape) != sharding.shard_shape(weight.shape):
        weight = replicated(weight).addressable_data(0)
    return jax.device_put(weight, sharding)


@lru_cache(maxsize=16)
def _all_gather(mesh: Mesh) -> Any:
    return jax.jit(lambda arrays: arrays, out_shardings=NamedSharding(mesh, PartitionSpec()))
