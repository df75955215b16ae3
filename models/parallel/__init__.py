"""Puts a split model and its cache on a mesh of devices, and runs functions on each device's share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jax_mpk.packing import Packed, unpack

from ..cuts import AXIS, split_of, with_length

Tree = TypeVar("Tree")

WHOLE = PartitionSpec()  # on every device
BY_HEAD = PartitionSpec(None, AXIS)  # keys and values


def require_count(devices: Any) -> None:
    if isinstance(devices, bool) or not isinstance(devices, Integral) or devices < 1:
        raise ValueError(f"The number of devices must be a whole number, 1 or more, not {devices!r}.")


def first_devices(count: int) -> list[Any]:
    found = jax.local_devices()
    if count <= len(found):
        return list(found[:count])
    if found[0].platform == "cpu":
        cure = f"set JAX_NUM_CPU_DEVICES={count} before JAX starts, to divide the CPU into so many"
    else:
        cure = "ask for fewer, or see that CUDA_VISIBLE_DEVICES hides none"
    raise ValueError(
        f"{count} devices were asked for, but JAX has only {len(found)} ({found[0].device_kind}): {cure}."
    )


@functools.cache
def mesh_of(devices: int) -> Mesh | AbstractMesh:
    """Where there are too few devices it is abstract, which is enough to trace a step and to plan it."""
    if devices > jax.local_device_count():
        return AbstractMesh((devices,), (AXIS,), (AxisType.Auto,))
    return Mesh(np.array(first_devices(devices)), (AXIS,), (AxisType.Auto,))


def is_on_a_share() -> bool:
    """Whether this runs inside `shard_map`."""
    return AXIS in jax.sharding.get_abstract_mesh().manual_axes


@dataclass(frozen=True)
class Devices:
    """Specs are as for `shard_map`. With one device they are ignored, and nothing is wrapped."""

    count: int = 1

    def map(self, fn: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        if self.count == 1:
            return fn
        mesh = mesh_of(self.count)
        return jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def jit(self, fn: Callable[..., Any], in_specs: Any, out_specs: Any, **options: Any) -> Any:
        """It can be lowered for bare shapes, since it knows where its arguments lie."""
        if self.count > 1:
            options |= {"in_shardings": self.shardings(in_specs), "out_shardings": self.shardings(out_specs)}
        return jax.jit(self.map(fn, in_specs, out_specs), **options)

    def shardings(self, specs: Any) -> Any:
        if self.count == 1:
            return None
        return jax.tree.map(functools.partial(NamedSharding, mesh_of(self.count)), specs)

    def put(self, tree: Tree) -> Tree:
        """A copy on every device."""
        return jax.device_put(tree, self.shardings(WHOLE))


def devices_of(model: Any) -> int:
    """For a model of any kind, or a part of one."""
    return next((split.cut.devices for split in map(split_of, _parameters(model)) if split), 1)


def _parameters(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Variable))


def _axis_of(parameter: Any) -> int | None:
    return split.axis if (split := split_of(parameter)) else None


def spec_along(axis: int | None, ndim: int) -> PartitionSpec:
    return WHOLE if axis is None else PartitionSpec(*[None] * (axis % ndim), AXIS)


def weight_specs(model: Any) -> list[PartitionSpec]:
    """For each leaf of a model, or of a part of one."""
    return [
        spec_along(_axis_of(parameter), np.ndim(leaf))
        for parameter in _parameters(model)
        for leaf in jax.tree.leaves(parameter)
    ]


def cache_spec(model: Any) -> PartitionSpec:
    return BY_HEAD if devices_of(model) > 1 else WHOLE


def share_shapes(model: Tree) -> Tree:
    """What one device holds of a model, with shapes in place of weights."""
    devices = devices_of(model)

    def share(parameter: Any) -> Any:
        if (split := split_of(parameter)) is None:
            return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), parameter)
        return jax.tree.map(lambda leaf: share_shape(leaf, split.axis, devices), parameter)

    return jax.tree.map(share, model, is_leaf=lambda node: isinstance(node, nnx.Variable))


def share_shape(held: Any, axis: int, devices: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(with_length(held.shape, axis, held.shape[axis] // devices), held.dtype)


def scatter(
    parameter: nnx.Param,
    whole: np.ndarray,
    devices: int,
    change: Callable[[jax.Array], Any] = lambda own: own,
) -> None:
    """Sends each device its share of an array on the host, and changes it there to what is held."""
    if devices == 1:  # left uncommitted, as any array that names no device is
        return parameter.set_value(jax.block_until_ready(change(jax.device_put(whole))))
    split, shares = split_of(parameter), []
    for rank, device in enumerate(first_devices(devices)):
        own = jax.device_put(whole if split is None else split.share(whole, rank), device)
        shares.append(jax.block_until_ready(change(own)))
    _hold(parameter, shares)


def each_share(model: Tree, change: Callable[[Tree, int], None]) -> Tree:
    """Calls change(share, rank) on each device, and joins the shares again. It must treat copies alike.

    The shares of an abstract model have shapes, which it must replace with arrays.
    """
    shares = []
    for rank, device in enumerate(first_devices(devices_of(model))):
        own = functools.partial(_own_array, device)
        shares.append(jax.tree.map(own, model, share_shapes(model)))
        with jax.default_device(device):
            change(shares[-1], rank)
    for parameters in zip(*map(_parameters, shares), strict=True):
        _hold(parameters[0], [parameter.get_value() for parameter in parameters])
    return shares[0]


def _own_array(device: Any, held: Any, shape: jax.ShapeDtypeStruct) -> Any:
    if not isinstance(held, jax.Array):
        return shape
    return next(shard.data for shard in held.addressable_shards if shard.device == device)


def joined(shares: Sequence[jax.Array], axis: int | None) -> jax.Array:
    """One array of those on each device, without a copy. With no axis, they are the same."""
    shape, devices = shares[0].shape, first_devices(len(shares))
    sharding = NamedSharding(mesh_of(len(shares)), spec_along(axis, len(shape)))
    shape = shape if axis is None else with_length(shape, axis, shape[axis] * len(shares))
    return jax.make_array_from_single_device_arrays(shape, sharding, jax.device_put(list(shares), devices))


def _hold(parameter: nnx.Param, shares: Sequence[Any]) -> None:
    parameter.set_value(jax.tree.map(lambda *own: joined(own, _axis_of(parameter)), *_packed_alike(shares)))


def _packed_alike(shares: Sequence[Any]) -> Sequence[Any]:
    """The values of a share decide whether it is packed, and in how much room. All must run one program."""
    if not all(isinstance(share, Packed) for share in shares):
        return unpack(shares)
    room = max(share.spilled.shape[-3] for share in shares)

    def widened(spilled: jax.Array) -> jax.Array:
        return jnp.pad(
            spilled, [*[(0, 0)] * (spilled.ndim - 3), (0, room - spilled.shape[-3]), (0, 0), (0, 0)]
        )

    return [replace(share, spilled=widened(share.spilled)) for share in shares]
