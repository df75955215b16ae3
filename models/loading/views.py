"""Stored tensors, seen in the arrangement that a model holds them in."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .tensors import Tensor


@dataclass(frozen=True)
class View:
    stored: Tensor
    select: Callable[[np.ndarray], np.ndarray]  # slices and transposes

    @property
    def key(self) -> str:
        return self.stored.key

    @property
    def shape(self) -> tuple[int, ...]:
        return self.select(np.broadcast_to(False, self.stored.shape)).shape

    @property
    def dtype(self) -> np.dtype:
        return self.stored.dtype

    def read(self, dtype: np.dtype) -> np.ndarray:
        return np.ascontiguousarray(self.select(self.stored.read(dtype)))


def transposed_experts(stored: dict[str, Tensor], gates: slice, ups: slice) -> dict[str, Tensor]:
    """Presents stacks that are stored as [experts, in, out]. gates and ups are columns of gate_up_proj."""

    def columns(tensor: Tensor, chosen: slice) -> View:
        return View(tensor, lambda stack: stack[..., chosen].swapaxes(1, 2))

    tensors = dict(stored)
    for key, tensor in stored.items():
        owner, _, name = key.rpartition(".")
        parts = {
            "gate_up_proj": {"gate_proj": gates, "up_proj": ups},
            "down_proj": {"down_proj": slice(None)},
        }
        if owner.endswith(".experts") and name in parts and len(tensor.shape) == 3:
            del tensors[key]
            tensors |= {f"{owner}.{part}.weight": columns(tensor, own) for part, own in parts[name].items()}
    return tensors
