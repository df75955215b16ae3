"""Changes a copy of a draft to the form in which it runs: the target's dtype, few bits and few tokens."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..experts import Router
from ..layers import Embedding, Linear
from ..layers.embedding import head_rows
from ..parallel import WHOLE, Devices, devices_of, weight_specs
from ..quantisation.formats import FORMATS, PLAIN, Quantised, WeightArrays, WeightFormat

if TYPE_CHECKING:
    from .base import Draft

SERVING_FORMAT = "int4"
SERVING_TOKENS = 1 << 16
_BLOCK_VALUES = 64 << 20  # that are rounded at a time, in float32


class Offsets(nnx.Variable):
    """Row i of a draft's head stands for the target's token i + offsets[i]."""


def cast(draft: Draft, dtype: jnp.dtype) -> None:
    """Scales that a checkpoint keeps in a type of their own stay so."""
    if (old := draft.dtype) == dtype:
        return
    for _, node in list(nnx.iter_graph(draft)):
        if isinstance(node, Linear) and node.format == FORMATS["lossless"]:
            node.weight.set_value(node.matrix(old))
            node.format = PLAIN
    for _, node in nnx.iter_graph(draft):
        if isinstance(node, nnx.Param) and node.dtype == old:
            node.set_value(node[...].astype(dtype))


def cheapen(draft: Draft, target: Any) -> None:
    """For a draft that is already on its target's devices."""
    devices = Devices(devices_of(target))
    tokens = np.arange(draft.config.draft_vocabulary, dtype=np.int32)
    tokens += 0 if draft.d2t is None else np.asarray(draft.d2t[...])
    rows = _kept_rows(tokens, target)
    is_cut = len(rows) < len(tokens)

    jobs: dict[tuple[nnx.Module, str], tuple[Embedding, np.ndarray | None]] = {}
    nodes = dict(nnx.iter_graph(draft))
    for path, node in nodes.items():
        is_plain = (
            isinstance(node, Linear) and not isinstance(node.format, Quantised) and node.adapter is None
        )
        if is_plain and _cheap_format(node):
            jobs[nodes[path[:-1]], str(path[-1])] = node, None
    for owner, name in draft.heads():
        if (own := getattr(owner, name)) is None or is_cut:
            jobs[owner, name] = target.head if own is None else own, rows

    # Compiling for each shape takes longer than rounding, and threads compile at the same time.
    with ThreadPoolExecutor(8) as threads:
        linears = threads.map(partial(_remade, draft.dtype, devices), *zip(*jobs.values(), strict=True))
        for (owner, name), linear in zip(jobs, list(linears), strict=True):
            setattr(owner, name, linear)
    if is_cut:
        draft.d2t = Offsets(devices.put(tokens[rows] - np.arange(len(rows), dtype=np.int32)))
    draft.config = replace(draft.config, draft_vocabulary=len(rows), has_head=True)
    draft.quantize = draft.quantize if draft.quantize not in (None, "lossless") else SERVING_FORMAT


def _kept_rows(tokens: np.ndarray, target: Any) -> np.ndarray:
    """Tokenizers give common tokens low ids, but add their markers at the end."""
    tokenizer = getattr(target, "tokenizer", None)
    markers = [*getattr(target, "stop_tokens", ()), *(tokenizer.added_tokens if tokenizer else ())]
    by_worth = np.lexsort((tokens, ~np.isin(tokens, markers)))
    return np.sort(by_worth[:SERVING_TOKENS]).astype(np.int32)


def _cheap_format(matrix: Embedding) -> WeightFormat | None:
    *_, outputs, inputs = _shape(matrix)
    if isinstance(matrix, Router) or outputs == 1:
        return None
    try:
        return FORMATS[SERVING_FORMAT].fitted(inputs, jnp.bfloat16)
    except ValueError:
        return None


def _shape(matrix: Embedding) -> tuple[int, ...]:
    return matrix.shape if isinstance(matrix, Linear) else (matrix.num_embeddings, matrix.features)


def _remade(dtype: jnp.dtype, devices: Devices, old: Embedding, rows: np.ndarray | None) -> Linear:
    """Those rows of a matrix, or all of it, in the cheap format if it fits that, and whole on each device."""
    shape = _shape(old) if rows is None else (len(rows), _shape(old)[-1])
    format, bias = _cheap_format(old) or PLAIN, getattr(old, "bias", None)
    linear = nnx.eval_shape(lambda: Linear(shape, dtype, format))
    arrays = _encoded(old, rows, format, dtype, devices)
    linear.weight.set_value(arrays.weight)
    if arrays.scales is not None:
        linear.scales.set_value(arrays.scales)
    if bias is not None:
        linear.bias = nnx.data(bias if rows is None else nnx.Param(bias[...][rows]))
    return linear


@partial(jax.jit, static_argnums=(2, 3, 4))
def _encoded(
    old: Embedding, rows: jax.Array | None, format: WeightFormat, dtype: jnp.dtype, devices: Devices
) -> WeightArrays:
    weights, structure = jax.tree.flatten(old)

    def encode(weights: list[jax.Array], rows: jax.Array | None) -> WeightArrays:
        shard = jax.tree.unflatten(structure, weights)
        matrix = shard.matrix(dtype) if rows is None else head_rows(shard, rows, dtype)
        flat = matrix.reshape(-1, matrix.shape[-1])
        block = min(len(flat), _BLOCK_VALUES // flat.shape[1])
        arrays = jax.lax.map(partial(format.encode, dtype=dtype), flat, batch_size=block)
        return jax.tree.map(lambda array: array.reshape(*matrix.shape[:-1], *array.shape[1:]), arrays)

    return devices.map(encode, (weight_specs(old), WHOLE), WHOLE)(weights, rows)
