"""Matches stored tensors to a model's parameters, and streams them to the device."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from flax import nnx

from .decoder import Decoder
from .errors import CheckpointError
from .tensors import StoredTensor

_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class _Wanted:
    parameter: nnx.Param
    transposed: bool

    @property
    def stored_shape(self) -> tuple[int, ...]:
        shape = tuple(self.parameter.shape)
        return shape[::-1] if self.transposed else shape


def _wanted(model: Decoder) -> dict[str, _Wanted]:
    """The model's parameters under their names in a checkpoint, less its prefix."""
    wanted = {}
    for (top, *inner, leaf), node in ((p, n) for p, n in nnx.iter_graph(model) if isinstance(n, nnx.Param)):
        parts = [
            model.stored_layers if top == "layers" else top,
            *inner,
            "bias" if leaf == "bias" else "weight",
        ]
        transposed = leaf == "kernel" and (model.stores_out_in or top == "lm_head")
        wanted[".".join(map(str, parts))] = _Wanted(node, transposed)
    return wanted


def _embedding_name(model: Decoder, wanted: dict[str, _Wanted]) -> str:
    return next(name for name, want in wanted.items() if want.parameter is model.token_table.embedding)


def strip_prefix(model: Decoder, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Names the tensors as the model does, without what wrappers add ("model.", "_orig_mod.model.", ...)."""
    stored = {key: tensor for key, tensor in stored.items() if not re.search(model.unused_tensors, key)}
    wanted = _wanted(model)
    votes = Counter(key.removesuffix(name) for key in stored for name in wanted if key.endswith(name))
    prefix = max(votes, key=votes.__getitem__, default="")
    named: dict[str, StoredTensor] = {}
    for key, tensor in stored.items():
        name = _HEAD if key.endswith(_HEAD) else key.removeprefix(prefix)
        if name in named:
            raise CheckpointError(f"The checkpoint holds {name} twice, as {named[name].key} and {key}.")
        named[name] = tensor
    return named


def has_own_head(model: Decoder, named: dict[str, StoredTensor]) -> bool:
    """Whether a head is stored that is not a copy of the embedding."""
    embedding = named.get(_embedding_name(model, _wanted(model)))
    return embedding is not None and _HEAD in named and not named[_HEAD].equals(embedding)


def fill(model: Decoder, named: dict[str, StoredTensor], on_progress: Callable[[int, int], None]) -> None:
    """Puts the stored tensors into an abstract model, reporting the bytes done and the bytes in all."""
    wanted, named = _wanted(model), dict(named)
    if model.config.tied and _HEAD in named:
        named.setdefault(_embedding_name(model, wanted), named.pop(_HEAD))
    _require_match(wanted, named)

    dtype = model.dtype
    sizes = {name: math.prod(want.stored_shape) * dtype.itemsize for name, want in wanted.items()}
    done, total = 0, sum(sizes.values())
    # Largest first: a transpose holds a tensor twice, and the device has most room at the start.
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        wanted[name].parameter.set_value(_to_device(named[name], dtype, wanted[name].transposed))
        done += sizes[name]
        on_progress(done, total)


def _require_match(wanted: dict[str, _Wanted], named: dict[str, StoredTensor]) -> None:
    shared = [name for name in wanted if name in named]
    for name in shared:
        _ = named[name].dtype  # a quantised checkpoint is better named as such than by its odd shapes
    faults = {
        "missing": [name for name in wanted if name not in named],
        "unexpected": [tensor.key for name, tensor in named.items() if name not in wanted],
        "wrong shape": [
            f"{named[name].key} is {list(named[name].shape)} instead of {list(wanted[name].stored_shape)}"
            for name in shared
            if named[name].shape != wanted[name].stored_shape
        ],
    }
    if any(faults.values()):
        listed = "; ".join(f"{fault}: {', '.join(keys)}" for fault, keys in faults.items() if keys)
        raise CheckpointError(f"The weights do not match config.json ({listed}).")


def _to_device(tensor: StoredTensor, dtype: np.dtype, transposed: bool) -> jax.Array:
    # The host holds the narrower of the two dtypes, and the device does the rest.
    array = jax.device_put(tensor.read(tensor.dtype if tensor.dtype.itemsize < dtype.itemsize else dtype))
    if transposed or array.dtype != dtype:
        array = _arrange(array, dtype, transposed)
    return array.block_until_ready()


@partial(jax.jit, static_argnums=(1, 2))
def _arrange(array: jax.Array, dtype: np.dtype, transposed: bool) -> jax.Array:
    return (array.T if transposed else array).astype(dtype)
