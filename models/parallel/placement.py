"""Puts shards on their devices, and joins them into sharded arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding

from jax_mpk.packing import Packed, unpack

from ..cuts import sharding_of, with_length
from .mesh import Tree, first_devices, mesh_of
from .specs import devices_of, parameters_of, shard_shapes, sharded_axis, spec_along


def scatter(
    parameter: nnx.Param,
    whole: np.ndarray,
    devices: int,
    change: Callable[[jax.Array], Any] = lambda own: own,
) -> None:
    """Sends each device its shard of an array on the host, and changes it there to what is held."""
    if devices == 1:  # left uncommitted, as any array that names no device is
        return parameter.set_value(jax.block_until_ready(change(jax.device_put(whole))))
    sharding, shards = sharding_of(parameter), []
    for rank, device in enumerate(first_devices(devices)):
        own = jax.device_put(whole if sharding is None else sharding.shard(whole, rank), device)
        shards.append(jax.block_until_ready(change(own)))
    _hold(parameter, shards)


def each_shard(model: Tree, change: Callable[[Tree, int], None]) -> Tree:
    """Calls change(shard, rank) on each device, and joins the shards again. It must treat copies alike.

    The shards of an abstract model have shapes, which it must replace with arrays.
    """
    shards = []
    for rank, device in enumerate(first_devices(devices_of(model))):
        own = functools.partial(_own_array, device)
        shards.append(jax.tree.map(own, model, shard_shapes(model)))
        with jax.default_device(device):
            change(shards[-1], rank)
    for parameters in zip(*map(parameters_of, shards), strict=True):
        _hold(parameters[0], [parameter.get_value() for parameter in parameters])
    return shards[0]


def _own_array(device: Any, held: Any, shape: jax.ShapeDtypeStruct) -> Any:
    if not isinstance(held, jax.Array):
        return shape
    return next(shard.data for shard in held.addressable_shards if shard.device == device)


def joined(shards: Sequence[jax.Array], axis: int | None) -> jax.Array:
    """One array of those on each device, without a copy. With no axis, they are the same."""
    shape, devices = shards[0].shape, first_devices(len(shards))
    sharding = NamedSharding(mesh_of(len(shards)), spec_along(axis, len(shape)))
    shape = shape if axis is None else with_length(shape, axis, shape[axis] * len(shards))
    return jax.make_array_from_single_device_arrays(shape, sharding, jax.device_put(list(shards), devices))


def _hold(parameter: nnx.Param, shards: Sequence[Any]) -> None:
    parameter.set_value(
        jax.tree.map(lambda *own: joined(own, sharded_axis(parameter)), *_packed_alike(shards))
    )


def _packed_alike(shards: Sequence[Any]) -> Sequence[Any]:
    """The values of a shard decide whether it is packed, and in how much room. All must run one program."""
    if not all(isinstance(shard, Packed) for shard in shards):
        return unpack(shards)
    room = max(shard.spilled.shape[-3] for shard in shards)

    def widened(spilled: jax.Array) -> jax.Array:
        return jnp.pad(
            spilled, [*[(0, 0)] * (spilled.ndim - 3), (0, room - spilled.shape[-3]), (0, 0), (0, 0)]
        )

    return [replace(shard, spilled=widened(shard.spilled)) for shard in shards]
