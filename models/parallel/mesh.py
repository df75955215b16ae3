"""The mesh of devices that share a model, and functions that run on each of them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

Tree = TypeVar("Tree")

AXIS = "model"  # the mesh's only one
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


def is_on_a_shard() -> bool:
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
