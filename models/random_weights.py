"""Random weights and caches, made in place on the device."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from .cuts import sharding_of
from .decoder import Cache, Decoder
from .layers import Bare, Linear
from .parallel import devices_of, each_shard, first_devices, joined, shard_shape, shard_shapes
from .quantisation.cache_dtypes import checked_cache_dtype
from .quantisation.formats import UNIFORM

Model = TypeVar("Model", bound=nnx.Module)


def with_random_weights(abstract: Model, seed: int = 0) -> Model:
    """A copy of the model with weights drawn on the device, scaled to keep activations near 1."""
    if devices_of(abstract) > 1:
        return each_shard(abstract, lambda shard, rank: _draw_weights(shard, seed, rank))
    model = nnx.clone(abstract)
    _draw_weights(model, seed, 0)
    return model


def random_shard(abstract: Decoder, rank: int, seed: int = 0) -> Decoder:
    """What one device would hold of that copy, on the default device."""
    shard = nnx.clone(shard_shapes(abstract))
    _draw_weights(shard, seed, rank)
    return shard


def _draw_weights(model: nnx.Module, seed: int, rank: int) -> None:
    modules = [module for _, module in nnx.iter_graph(model) if isinstance(module, nnx.Module)]
    found = [
        (module, role, value)
        for module in modules
        for role, value in sorted(vars(module).items())
        if isinstance(value, nnx.Param)
    ]
    for index, (module, role, parameter) in enumerate(found):
        key = _key(seed, index + (rank * len(found) if sharding_of(parameter) else 0))
        if isinstance(module, Linear) and role != "bias":
            parameter.set_value(_draw_array(module, role, key, rank))
            continue
        shape = tuple(parameter.shape)
        parameter.set_value(_draw(key, *_moments(module, role, shape), shape, parameter.dtype))


def random_cache(
    model: Decoder,
    batch: int,
    capacity: int,
    seed: int = 0,
    int8: bool = False,
    *,
    kv_cache_dtype: str | None = None,
) -> Cache:
    """A cache that looks as if every slot had been written."""
    name = checked_cache_dtype(kv_cache_dtype, int8)
    shapes, structure = jax.tree.flatten(model.cache_shapes(batch, capacity, name))
    spread, drawn = 127 * UNIFORM, []
    for index, leaf in enumerate(shapes):
        moments = (0.0, spread if leaf.dtype == jnp.int8 else 1.0)
        if index and shapes[index - 1].dtype == jnp.int8:  # an Int8's scales follow its values
            moments = 1 / spread, 0.1 / spread
        drawn.append(_draw_by_head(seed, 2**31 + index, moments, leaf, model.devices))
    return jax.tree.unflatten(structure, drawn)


def _draw_by_head(seed: int, index: int, moments: tuple[float, float], held: Any, devices: int) -> jax.Array:
    if devices == 1:
        return _draw(_key(seed, index), *moments, held.shape, held.dtype)
    shape, shards = shard_shape(held, 1, devices).shape, []
    for rank, device in enumerate(first_devices(devices)):
        key = jax.device_put(_key(seed, index + (rank << 32)), device)
        shards.append(_draw(key, *moments, shape, held.dtype))
    return joined(shards, 1)


def _moments(module: nnx.Module, role: str, shape: tuple[int, ...]) -> tuple[float, float]:
    """A parameter's mean and standard deviation."""
    if isinstance(parameter := getattr(module, role), Bare):
        return getattr(parameter, "typical", 0.0), 0.1
    if role in ("scale", "bias"):
        return float(role == "scale"), 0.1
    return 0.0, shape[0 if role in ("kernel", "lora_a", "lora_b") else -1] ** -0.5


def _draw_array(matrix: Linear, role: str, key: np.ndarray, rank: int) -> Any:
    parameter = getattr(matrix, role)
    held = parameter.get_value()
    sample = partial(_draw, key, shape=tuple(held.shape), dtype=held.dtype)
    if role == "order":
        first = rank * held.shape[-1] if sharding_of(parameter) else 0
        return first + jnp.argsort(sample(0.0, 1.0, dtype=jnp.float32)).astype(held.dtype)
    return matrix.format.draw(role, sample, matrix.shape[-1] ** -0.5)


def _key(seed: int, index: int) -> np.ndarray:
    return np.random.SeedSequence([seed, index]).generate_state(2)


@partial(jax.jit, static_argnames=("shape", "dtype", "is_normal"))
def _draw(
    key: jax.Array,
    mean: float,
    deviation: float,
    shape: tuple[int, ...],
    dtype: DTypeLike,
    is_normal: bool = False,
) -> jax.Array:
    # A hash of each element's index fuses into one pass. Threefry may hold temporaries of the array's size.
    bits: Any = sum(
        jax.lax.broadcasted_iota(jnp.uint32, shape, axis) * np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        for axis in range(len(shape))
    )
    for word, odd in ((key[0], 0x9E3779B1), (key[1], 0x85EBCA6B), (key[0], 0xC2B2AE35)):
        bits = ((bits ^ bits >> 16) + word) * np.uint32(odd)
    unit = (bits >> 8).astype(jnp.float32) * 2.0**-23 - 1
    if is_normal:
        return (mean + deviation * 2**0.5 * jax.lax.erf_inv(unit + 2.0**-24)).astype(dtype)
    return (mean + deviation / UNIFORM * unit).astype(dtype)
