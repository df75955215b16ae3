"""Presents a checkpoint's experts as [experts, out, in] stacks, however it stores them."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ..errors import CheckpointError
from ..quantisation.tensors import QuantisedTensor, stack_quantised
from .tensors import Tensor

_MIXTRAL_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


@dataclass(frozen=True)
class _Stack:
    """Experts that are stored one by one."""

    key: str
    parts: list[Tensor]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.parts), *self.parts[0].shape)

    @property
    def dtype(self) -> np.dtype:
        return self.parts[0].dtype

    def read(self, dtype: np.dtype) -> np.ndarray:
        values = np.empty(self.shape, dtype)
        for index, part in enumerate(self.parts):
            values[index] = part.read(dtype)
        return values


@dataclass(frozen=True)
class _Half:
    """The gates (0) or the ups (1) of a stack that holds both."""

    key: str
    both: Tensor
    which: int

    @property
    def shape(self) -> tuple[int, ...]:
        experts, outputs, inputs = self.both.shape
        return experts, outputs // 2, inputs

    @property
    def dtype(self) -> np.dtype:
        return self.both.dtype

    def read(self, dtype: np.dtype) -> np.ndarray:
        return np.ascontiguousarray(np.split(self.both.read(dtype), 2, axis=1)[self.which])


def _half(key: str, both: Tensor, which: int) -> Tensor:
    if not isinstance(both, QuantisedTensor):
        return _Half(key, both, which)
    outputs = both.shape[1] // 2
    return both.outputs(slice(which * outputs, (which + 1) * outputs))


def stack_experts(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Names each stack as in "mlp.experts.up_proj.weight". Other tensors pass through."""
    tensors: dict[str, Tensor] = {}
    singles: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for key, tensor in stored.items():
        name = key.replace(".block_sparse_moe.", ".mlp.")
        if found := re.fullmatch(r"(.*\.experts)\.(\d{1,9})\.(\w+)\.weight", name):
            singles[f"{found[1]}.{_MIXTRAL_NAMES.get(found[3], found[3])}.weight"][int(found[2])] = tensor
        elif name.endswith(".experts.gate_up_proj") and len(tensor.shape) == 3 and tensor.shape[1] % 2 == 0:
            for which, half in enumerate(("gate", "up")):
                tensors[name.replace("gate_up_proj", f"{half}_proj.weight")] = _half(key, tensor, which)
        else:
            is_stack = re.search(r"\.experts\.(gate|up|down)_proj$", name)
            tensors[name + ".weight" if is_stack else name] = tensor

    for name, parts in singles.items():
        for index in range(len(parts)):
            if index not in parts or parts[index].shape != parts[0].shape:
                raise CheckpointError(
                    f"Expert {index} of {name} is missing, or differs in shape from expert 0."
                )
        in_order = [parts[index] for index in range(len(parts))]
        is_quantised = any(isinstance(part, QuantisedTensor) for part in in_order)
        tensors[name] = stack_quantised(name, in_order) if is_quantised else _Stack(name, in_order)
    return tensors
