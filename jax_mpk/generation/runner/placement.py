"""The device on which an engine runs a model that is not split among several."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
from jax.sharding import SingleDeviceSharding


def home_of(weights: Sequence[jax.Array]) -> Any:
    """The first of the devices that hold the most of them."""
    held = Counter[Any]()
    for weight in weights:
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

    def nearest(weight: jax.Array) -> jax.Array:
        if weight.sharding != there and weight.is_fully_replicated and device in weight.sharding.device_set:
            return next(shard.data for shard in weight.addressable_shards if shard.device == device)
        return weight

    own = list(map(nearest, weights))
    away = [at for at, weight in enumerate(own) if weight.sharding != there]
    for at, weight in zip(away, jax.device_put([own[at] for at in away], there), strict=True):
        own[at] = weight
    return own
