"""Gives attention layers the scales that a checkpoint has for an FP8 KV cache."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from typing import Any, cast

import jax
import numpy as np
from flax import nnx

from ..decoder import Decoder
from ..layers import Bare
from ..layers.kv_scales import ScaledAttention
from ..parallel import scatter
from .tensors import StoredTensor

# After the layer's number: self_attn.k_scale, self_attn.k_proj.k_scale, or one kv_scale for both.
_SCALE = re.compile(r"\.(\d{1,9})\.(\w+)\.(?:\w+\.)?(k|v|kv)_scale$")
_WIDEST = 2.0**14  # it and its inverse are normal numbers in float16


def add_kv_scales(model: Decoder) -> None:
    """Gives an abstract model the parameters."""
    shape: Any = jax.ShapeDtypeStruct((2,), model.dtype)
    for attention in _attentions(model).values():
        attention.kv_scales = Bare(shape, typical=1.0)


def fill_kv_scales(model: Decoder, stored: Mapping[str, StoredTensor]) -> None:
    """A scale that is not stored is 1."""
    attentions = _attentions(model)
    scales, unfit = {place: np.ones(2) for place in attentions}, []
    for key, tensor in stored.items():
        match = None if re.search(model.unused_tensors, key) else _SCALE.search(key)
        if match is None or (own := scales.get((int(match[1]), match[2]))) is None:
            continue
        scale = tensor.read_as_stored().astype(float).max(initial=0)  # there may be one for each head
        if 1 / _WIDEST <= scale <= _WIDEST:
            # Rounding up costs a float no precision, and leaves room above the calibration's largest value.
            own[[side in match[3] for side in "kv"]] = 2 ** np.ceil(np.log2(scale))
        else:
            unfit.append(f"{key} is {scale:g}")
    if unfit:
        warnings.warn(
            f"{unfit[0]}, which cannot scale an FP8 KV cache. Such scales count as 1.", stacklevel=3
        )
    for place, attention in attentions.items():
        scatter(cast(nnx.Param, attention.kv_scales), scales[place].astype(model.dtype), model.devices)


def _attentions(model: Decoder) -> dict[tuple[int, str], ScaledAttention]:
    children = (
        ((depth, name), child)
        for depth, layer in enumerate(model.layers)
        for name, child in vars(layer).items()
    )
    return {place: child for place, child in children if isinstance(child, ScaledAttention)}
