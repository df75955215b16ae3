"""The device on which an engine runs a model that is not split among several."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import SingleDeviceSharding

from jax_mpk.models.parallel import devices_of


def device_for(model: Any, given: Any) -> Any:
    """By default the first that holds the most of its weights. None if `load` has split it among several."""
    if (count := devices_of(model)) > 1 and given is not None:
        raise ValueError(f"The model is split among {count} devices, so it cannot be given one.")
    if count > 1 or given is not None:
        return given
    held = Counter[Any]()
    for weight in jax.tree.leaves(model):
        if isinstance(weight, jax.Array):
            held.update(dict.fromkeys(weight.sharding.addressable_devices, weight.size))
    # A GPU serves weights that lie in the host's memory.
    usable = [device for device in jax.local_devices() if device in held]
    return max(usable, key=held.__getitem__, default=jax.local_devices()[0])


@contextmanager
def running_on(device: Any) -> Iterator[None]:
    """Whatever mesh or default device the calling thread has."""
    with jax.set_mesh(None), jax.default_device(device):
        yield


def placed(weights: Sequence[jax.Array], device: Any) -> list[jax.Array]:
    """Only those of which the device has no whole copy are copied."""
    there = SingleDeviceSharding(device)
    return [weight if weight.sharding == there else _gathered(weight, there) for weight in weights]


def _gathered(weight: jax.Array, there: SingleDeviceSharding) -> jax.Array:
    """By shards: `device_put` of the whole would go through the host, and a collective could deadlock."""
    shards = sorted(weight.addressable_shards, key=lambda shard: shard.device in there.device_set)
    parts = {tuple(part.start or 0 for part in shard.index): shard.data for shard in shards}
    if sum(part.size for part in parts.values()) < weight.size:
        raise ValueError("Parts of a weight lie in other processes: replicate it, and give the engine that.")
    own = [part if part.sharding == there else jax.device_put(part, there) for part in parts.values()]
    return own[0] if len(own) == 1 else _joined(own, tuple(parts), weight.shape)


@partial(jax.jit, static_argnums=(1, 2))
def _joined(
    parts: list[jax.Array], corners: tuple[tuple[int, ...], ...], shape: tuple[int, ...]
) -> jax.Array:
    whole = jnp.zeros(shape, parts[0].dtype)
    for part, corner in zip(parts, corners, strict=True):
        whole = jax.lax.dynamic_update_slice(whole, part, corner)
    return whole
