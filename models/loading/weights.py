"""Streams a checkpoint's tensors to the devices, one at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from ..cuts import sharding_of
from ..layers import Linear
from ..parallel import scatter
from ..quantisation.formats import IN_OUT, Quantised, WeightArrays
from ..quantisation.tensors import QuantisedTensor
from .matching import match
from .parameters import Loadable, Wanted
from .tensors import Tensor

_BLOCK_VALUES = 4 << 20


def fill(model: Loadable, named: dict[str, Tensor], on_progress: Callable[[int, int], None]) -> None:
    """Puts the stored tensors into an abstract model, reporting the bytes done and the bytes in all."""
    # Largest first: a transpose holds a tensor twice, and the device has most room at the start.
    pairs = sorted(match(model, named), key=lambda pair: pair[0].size, reverse=True)
    sizes, devices, done = [want.size for want, _ in pairs], model.devices, 0
    for (want, tensor), size in zip(pairs, sizes, strict=True):
        if want.linear and isinstance(want.linear.format, Quantised):
            _fill_quantised(want.linear, tensor, want.transposed, devices)
        else:
            _fill_exact(want, tensor, devices)
        done += size
        on_progress(done, sum(sizes))


def _fill_quantised(linear: Linear, tensor: Tensor, transposed: bool, devices: int) -> None:
    """The whole matrix is quantised before it is sharded, so every number of devices has the same weights."""
    if isinstance(tensor, QuantisedTensor) and not cast(Quantised, linear.format).is_rounded:
        arrays = tensor.arrays(linear.scales.dtype)
    else:
        stored = tensor.read(tensor.dtype)
        arrays = _rounded(linear, stored.T if transposed else stored, on_host=devices > 1)
    for parameter, array in zip(linear.parameters, arrays, strict=True):
        if parameter is not None:
            scatter(parameter, array, devices)


def _rounded(linear: Linear, matrix: np.ndarray, on_host: bool) -> WeightArrays:
    """A block of rows at a time, so that no device ever holds the original."""
    rows = matrix.reshape(-1, linear.shape[-1])
    blocks = np.array_split(rows, min(len(rows), math.ceil(rows.size / _BLOCK_VALUES)))
    finish = jax.device_get if on_host else jax.block_until_ready
    parts = [finish(linear.format.encode(block, linear.dtype)) for block in blocks]

    def join(*pieces: Any) -> Any:
        shape = (*linear.shape[:-1], *pieces[0].shape[1:])
        return np.concatenate(pieces).reshape(shape) if on_host else _joined(pieces, shape)

    return jax.tree.map(join, *parts)


@partial(jax.jit, static_argnums=1)
def _joined(pieces: tuple[jax.Array, ...], shape: tuple[int, ...]) -> jax.Array:
    return jnp.concatenate(pieces).reshape(shape)


def _fill_exact(want: Wanted, tensor: Tensor, devices: int) -> None:
    linear = want.linear
    dtype = linear.dtype if linear else np.dtype(want.parameter.dtype)
    # The host holds the narrower of the two dtypes, and the device does the rest.
    stored = tensor.read(tensor.dtype if tensor.dtype.itemsize < dtype.itemsize else dtype)
    transposed = want.transposed
    if transposed and sharding_of(want.parameter):
        stored, transposed = stored.T, False

    def as_held(array: jax.Array) -> Any:
        if transposed or array.dtype != dtype:
            array = _arrange(array, dtype, transposed)
        return linear.format.encode(array, dtype).weight if linear and linear.format != IN_OUT else array

    scatter(want.parameter, stored, devices, as_held)


@partial(jax.jit, static_argnums=(1, 2))
def _arrange(array: jax.Array, dtype: np.dtype, transposed: bool) -> jax.Array:
    return (array.T if transposed else array).astype(dtype)
