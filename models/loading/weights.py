"""Matches stored tensors to a model's parameters, and streams them to the device."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..cuts import split_of, with_length
from ..decoder import Decoder
from ..errors import CheckpointError
from ..experts import Router
from ..layers import Bare
from ..layers.linear import Matrix
from ..memory import size_in_bytes
from ..parallel import scatter
from ..quantisation.formats import PLAIN, Format, Planes
from ..quantisation.schemes import Scheme
from ..quantisation.tensors import CodedTensor
from .stacking import stack_experts
from .tensors import StoredTensor, Tensor
from .views import View

_HEAD = "lm_head.weight"
_BLOCK_VALUES = 4 << 20


@dataclass(frozen=True)
class _Wanted:
    module: nnx.Module
    parameter: nnx.Param
    transposed: bool
    path: tuple[Any, ...]  # of the module

    @property
    def matrix(self) -> Matrix | None:
        return (
            self.module if isinstance(self.module, Matrix) and self.parameter is self.module.weight else None
        )

    @property
    def format(self) -> Format:
        return PLAIN if self.matrix is None else self.matrix.format

    @property
    def stored_shape(self) -> tuple[int, ...]:
        shape = tuple(self.parameter.shape if self.matrix is None else self.matrix.shape)
        if split := split_of(self.parameter):
            shape = with_length(shape, split.axis, split.cut.whole)
        return shape[::-1] if self.transposed else shape

    @property
    def size(self) -> int:
        return size_in_bytes(self.parameter if self.matrix is None else self.matrix.planes)


def _wanted(model: Decoder) -> dict[str, _Wanted]:
    """The model's parameters under their names in a checkpoint, less its prefix."""
    wanted, nodes = {}, dict(nnx.iter_graph(model))
    for path, node in nodes.items():
        if not isinstance(node, nnx.Param):
            continue
        (top, *inner, leaf), module = path, nodes[path[:-1]]
        if isinstance(module, Matrix) and leaf in Planes._fields[1:]:
            continue
        parts = [
            model.stored_layers if top == "layers" else top,
            *inner,
            leaf if leaf == "bias" or isinstance(node, Bare) else "weight",
        ]
        stored_out_in = model.stores_out_in or top == "lm_head" or module is model.token_table
        stored_out_in |= isinstance(module, Matrix) and module.format.made_from == "planes"
        transposed = stored_out_in if leaf == "kernel" else leaf == "weight" and not stored_out_in
        wanted[".".join(map(str, parts))] = _Wanted(module, node, transposed, path[:-1])
    return wanted


def _embedding_name(model: Decoder, wanted: dict[str, _Wanted]) -> str:
    return next(name for name, want in wanted.items() if want.module is model.token_table)


def quantise_as_declared(model: Decoder, scheme: Scheme) -> None:
    """Gives an abstract model's matrices the formats that a checkpoint is expected to have them in."""
    _recode(model, scheme, lambda name, shape: scheme.expected(name.removesuffix(".weight"), shape[-1]))


def quantise_as_stored(model: Decoder, scheme: Scheme, named: dict[str, Tensor]) -> None:
    formats = {name: tensor.format for name, tensor in named.items() if isinstance(tensor, CodedTensor)}
    _recode(model, scheme, lambda name, shape: formats.get(name))


def _recode(
    model: Decoder, scheme: Scheme, format_of: Callable[[str, tuple[int, ...]], Format | None]
) -> None:
    nodes, makers = dict(nnx.iter_graph(model)), {}
    for name, want in _wanted(model).items():
        module = want.module
        if not name.endswith(".weight") or module is model.token_table or isinstance(module, Router):
            continue
        if isinstance(module, nnx.Linear | Matrix):
            shape = module.shape if isinstance(module, Matrix) else tuple(module.kernel.shape[::-1])
            if format := format_of(name, shape):
                cut = module.cut if isinstance(module, Matrix) else None
                makers[want.path] = partial(Matrix, shape, model.dtype, format, module.bias is not None, cut)
    if makers:
        matrices = nnx.eval_shape(lambda: [make() for make in makers.values()])
        for path, matrix in zip(makers, matrices, strict=True):
            setattr(nodes[path[:-1]], str(path[-1]), matrix)
        model.quantize = f"{scheme.name}+{model.quantize}" if model.quantize else scheme.name


def strip_prefix(model: Decoder, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Names the tensors as the model does, without what wrappers add ("model.", "_orig_mod.model.", ...)."""
    used = {key: tensor for key, tensor in stored.items() if not re.search(model.unused_tensors, key)}
    for key, tensor in used.items():
        if isinstance(tensor, View) and isinstance(tensor.stored, CodedTensor):
            used[key] = tensor.stored.transposed(tensor.select)
    tensors, wanted = stack_experts(used), _wanted(model)
    votes = Counter(key.removesuffix(name) for key in tensors for name in wanted if key.endswith(name))
    prefix = max(votes, key=votes.__getitem__, default="")
    named: dict[str, Tensor] = {}
    for key, tensor in tensors.items():
        name = _HEAD if key.endswith(_HEAD) else key.removeprefix(prefix)
        if name in named:
            raise CheckpointError(f"The checkpoint holds {name} twice, as {named[name].key} and {key}.")
        named[name] = tensor
    return named


def has_own_head(model: Decoder, named: dict[str, Tensor]) -> bool:
    """Whether a head is stored that is not a copy of the embedding."""
    embedding, head = named.get(_embedding_name(model, _wanted(model))), named.get(_HEAD)
    if isinstance(embedding, StoredTensor) and isinstance(head, StoredTensor):
        return not head.equals(embedding)
    return embedding is not None and isinstance(head, CodedTensor)


def fill(model: Decoder, named: dict[str, Tensor], on_progress: Callable[[int, int], None]) -> None:
    """Puts the stored tensors into an abstract model, reporting the bytes done and the bytes in all."""
    wanted, named = _wanted(model), dict(named)
    if model.config.tied and _HEAD in named:
        named.setdefault(_embedding_name(model, wanted), named.pop(_HEAD))
    _require_match(wanted, named)

    sizes = {name: want.size for name, want in wanted.items()}
    done, total = 0, sum(sizes.values())
    # Largest first: a transpose holds a tensor twice, and the device has most room at the start.
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        want = wanted[name]
        _FILLS[want.format.made_from](want, named[name], model.devices)
        done += sizes[name]
        on_progress(done, total)


def _require_match(wanted: dict[str, _Wanted], named: dict[str, Tensor]) -> None:
    shared = [name for name in wanted if name in named]
    for name in shared:
        _ = named[name].dtype  # a quantised checkpoint is better named as such than by its odd shapes
    faults = {
        "missing": [name for name in wanted if name not in named],
        "unexpected": [
            tensor.key for name, tensor in named.items() if name not in wanted and not _is_optional(tensor)
        ],
        "wrong shape": [
            f"{named[name].key} is {list(named[name].shape)} instead of {list(wanted[name].stored_shape)}"
            for name in shared
            if named[name].shape != wanted[name].stored_shape
        ],
    }
    if any(faults.values()):
        listed = "; ".join(f"{fault}: {', '.join(keys)}" for fault, keys in faults.items() if keys)
        is_headless = listed == f"missing: {_HEAD}"
        cure = ": set tie_word_embeddings if the embedding serves as the head" if is_headless else ""
        raise CheckpointError(f"The weights do not match config.json ({listed}){cure}.")


def _is_optional(tensor: Tensor) -> bool:
    return isinstance(tensor, StoredTensor) and tensor.is_optional


def _fill_from_planes(want: _Wanted, tensor: Tensor, devices: int) -> None:
    parameters = cast(Matrix, want.matrix).parameters
    planes = cast(CodedTensor, tensor).planes(parameters.scales.dtype)
    for parameter, plane in zip(parameters, planes, strict=True):
        if parameter is not None:
            scatter(parameter, plane, devices)


def _fill_from_rows(want: _Wanted, tensor: Tensor, devices: int) -> None:
    """Quantises a block of rows at a time, so that no device ever holds the original."""
    matrix, stored = cast(Matrix, want.matrix), tensor.read(tensor.dtype)
    rows = (stored.T if want.transposed else stored).reshape(-1, matrix.shape[-1])
    blocks = np.array_split(rows, min(len(rows), math.ceil(rows.size / _BLOCK_VALUES)))
    # Whole rows are quantised before they are cut, so every number of devices computes with the same weights.
    finish = jax.block_until_ready if devices == 1 else jax.device_get
    parts = [finish(matrix.format.encode(block, matrix.dtype)) for block in blocks]
    for parameter, *pieces in zip(matrix.parameters, *parts, strict=True):
        if parameter is None:
            continue
        shape = (*matrix.shape[:-1], *pieces[0].shape[1:])
        if devices == 1:
            parameter.set_value(_joined(pieces, shape).block_until_ready())
        else:
            scatter(parameter, np.concatenate(pieces).reshape(shape), devices)


@partial(jax.jit, static_argnums=1)
def _joined(pieces: list[jax.Array], shape: tuple[int, ...]) -> jax.Array:
    return jnp.concatenate(pieces).reshape(shape)


def _fill_from_shares(want: _Wanted, tensor: Tensor, devices: int) -> None:
    dtype = want.matrix.dtype if want.matrix else np.dtype(want.parameter.dtype)
    # The host holds the narrower of the two dtypes, and the device does the rest.
    stored = tensor.read(tensor.dtype if tensor.dtype.itemsize < dtype.itemsize else dtype)
    transposed = want.transposed
    if transposed and split_of(want.parameter):
        stored, transposed = stored.T, False

    def as_held(array: jax.Array) -> Any:
        if transposed or array.dtype != dtype:
            array = _arrange(array, dtype, transposed)
        return want.format.encode(array, dtype).weight

    scatter(want.parameter, stored, devices, as_held)


@partial(jax.jit, static_argnums=(1, 2))
def _arrange(array: jax.Array, dtype: np.dtype, transposed: bool) -> jax.Array:
    return (array.T if transposed else array).astype(dtype)


_FILLS = {"planes": _fill_from_planes, "rows": _fill_from_rows, "shares": _fill_from_shares}
