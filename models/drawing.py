"""Random weights and caches, made in place on the device."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from .cache_dtypes import checked_cache_dtype
from .coded import FP8_SHRINKAGE, CodedMatrix
from .cuts import split_of
from .decoder import Cache, Decoder
from .layers import Bare
from .matrix import Matrix
from .quantisation import LARGEST
from .sharding import devices_of, each_share, first_devices, joined, share_shape, share_shapes

_UNIFORM = 3**-0.5  # the standard deviation of a uniform draw from -1 to 1
# And of the numbers that are drawn in each code, before their scales.
_SPREADS = {"int4": 8 * _UNIFORM, "int8": 128 * _UNIFORM, "fp8": 448 * _UNIFORM / FP8_SHRINKAGE, "mxfp4": 2.9}


def with_random_weights(abstract: Decoder, seed: int = 0) -> Decoder:
    """A copy of the model with weights drawn on the device, scaled to keep activations near 1."""
    if devices_of(abstract) > 1:
        return each_share(abstract, lambda share, rank: _draw_weights(share, seed, rank))
    model = nnx.clone(abstract)
    _draw_weights(model, seed, 0)
    return model


def random_share(abstract: Decoder, rank: int, seed: int = 0) -> Decoder:
    """What one device would hold of that copy, on the default device."""
    share = nnx.clone(share_shapes(abstract))
    _draw_weights(share, seed, rank)
    return share


def _draw_weights(model: Decoder, seed: int, rank: int) -> None:
    modules = [module for _, module in nnx.iter_graph(model) if isinstance(module, nnx.Module)]
    found = [
        (module, role, value)
        for module in modules
        for role, value in sorted(vars(module).items())
        if isinstance(value, nnx.Param)
    ]
    for index, (module, role, parameter) in enumerate(found):
        key = _key(seed, index + (rank * len(found) if split_of(parameter) else 0))
        if isinstance(module, Matrix) and module.is_lossless and role == "weight":
            # Bell-shaped, as trained weights are. Fewer of a uniform draw would escape their window.
            deviation = module.shape[-1] ** -0.5
            module.hold(_draw(key, 0.0, deviation, module.share_shape, module.dtype, is_normal=True))
            continue
        if isinstance(module, CodedMatrix) and role != "bias":
            parameter.set_value(_draw_plane(module, role, key, rank))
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
    spread, drawn = 127 * _UNIFORM, []
    for index, leaf in enumerate(shapes):
        moments = (0.0, spread if leaf.dtype == jnp.int8 else 1.0)
        if index and shapes[index - 1].dtype == jnp.int8:  # an Int8's scales follow its values
            moments = 1 / spread, 0.1 / spread
        drawn.append(_draw_by_head(seed, 2**31 + index, moments, leaf, model.devices))
    return jax.tree.unflatten(structure, drawn)


def _draw_by_head(seed: int, index: int, moments: tuple[float, float], held: Any, devices: int) -> jax.Array:
    if devices == 1:
        return _draw(_key(seed, index), *moments, held.shape, held.dtype)
    shape, shares = share_shape(held, 1, devices).shape, []
    for rank, device in enumerate(first_devices(devices)):
        key = jax.device_put(_key(seed, index + (rank << 32)), device)
        shares.append(_draw(key, *moments, shape, held.dtype))
    return joined(shares, 1)


def _moments(module: nnx.Module, role: str, shape: tuple[int, ...]) -> tuple[float, float]:
    """A parameter's mean and standard deviation."""
    if isinstance(parameter := getattr(module, role), Bare):
        return getattr(parameter, "typical", 0.0), 0.1
    if role in ("scale", "bias"):
        return float(role == "scale"), 0.1
    if not isinstance(module, Matrix):
        return 0.0, shape[0 if role == "kernel" else -1] ** -0.5
    if module.quantize is None:
        return 0.0, module.shape[-1] ** -0.5
    spread = LARGEST[module.quantize] * _UNIFORM
    scale = module.shape[-1] ** -0.5 / spread
    if module.quantize == "int4":  # any byte is a pair of levels, and a scale has either sign
        return (128.0, 127.9 * _UNIFORM) if role == "weight" else (0.0, scale)
    return (0.0, spread) if role == "weight" else (scale, 0.1 * scale)


def _draw_plane(matrix: CodedMatrix, role: str, key: np.ndarray, rank: int) -> jax.Array:
    parameter, code = getattr(matrix, role), matrix.format.code
    shape, dtype = tuple(parameter.shape), parameter.dtype
    if role == "order":
        first = rank * shape[-1] if split_of(parameter) else 0
        return first + jnp.argsort(_draw(key, 0.0, 1.0, shape, jnp.float32)).astype(dtype)
    if role == "zeros":
        return _draw(key, 8.0 * (code == "int4"), 1.0, shape, dtype)
    if role == "weight" and code == "fp8":
        return _draw(key, 0.0, _SPREADS[code] * FP8_SHRINKAGE, shape, jnp.float8_e4m3fn).view(dtype)
    if role == "weight":  # any byte will do
        return _draw(key, 128.0 * (dtype == jnp.uint8), 127.9 * _UNIFORM, shape, dtype)
    scale = matrix.shape[-1] ** -0.5 / _SPREADS[code]
    if code == "mxfp4":
        return _draw(key, 127.5 + math.log2(scale), 0.5, shape, dtype)
    # With scales of one sign, the mean of the levels of int4 would pile up.
    return _draw(key, *((0.0, scale) if code == "int4" else (scale, 0.1 * scale)), shape, dtype)


def _key(seed: int, index: int) -> np.ndarray:
    return np.random.SeedSequence([seed, index]).generate_state(2)


@partial(jax.jit, static_argnums=(3, 4), static_argnames="is_normal")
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
    return (mean + deviation / _UNIFORM * unit).astype(dtype)
