"""The dtype that a checkpoint is loaded in, and whether it then fits."""

from __future__ import annotations

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..errors import CheckpointError
from ..memory import shortage, size_in_bytes
from ..parallel import shard_shapes
from ..quantisation.formats import FORMATS
from ..quantisation.tensors import QuantisedTensor
from ..settings import Settings
from .parameters import Loadable
from .tensors import Tensor

DTYPES = ("float32", "bfloat16", "float16")


def float_dtype(dtype: DTypeLike) -> jnp.dtype:
    try:
        if jnp.dtype(dtype).name in DTYPES:
            return jnp.dtype(dtype)
    except TypeError:
        pass
    raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")


def declared_dtype(settings: Settings) -> jnp.dtype | None:
    for key in ("dtype", "torch_dtype"):
        name = str(settings.values.get(key)).removeprefix("torch.")
        if name in DTYPES:
            return jnp.dtype(name)
    return None


def stored_dtype(named: Mapping[str, Tensor]) -> jnp.dtype:
    """That of the largest tensor that is not quantised."""
    floats = (tensor for tensor in named.values() if not isinstance(tensor, QuantisedTensor))
    largest = max(floats, key=lambda tensor: math.prod(tensor.shape), default=None)
    return jnp.dtype(largest.dtype if largest else jnp.bfloat16)


def require_room(name: str, model: Loadable) -> None:
    if problem := shortage(size_in_bytes(shard_shapes(model)), model.devices):
        can_shrink = not model.quantize or (model.quantize in FORMATS and FORMATS[model.quantize].bits > 4)
        cure = "quantised weights or a smaller model" if can_shrink else "a smaller model"
        if model.dtype.itemsize > 2 and not model.quantize:
            cure = f"bfloat16, {cure}"
        if jax.default_backend() != "cpu" and jax.local_device_count() > model.devices:
            cure = f"more devices, {cure}"
        raise CheckpointError(f"{name} in {model.quantize or model.dtype.name} {problem}: use {cure}.")
