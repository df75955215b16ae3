"""What every layout of a quantised matrix in a checkpoint provides, and the checks that they share."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from ...errors import CheckpointError
from ...loading.tensors import FLOAT_FORMATS, StoredTensor
from ..formats import Int4, Quantised, WeightArrays
from ..tensors import QuantisedTensor

_BLOCK_BYTES = 2 << 20


class Mismatch(CheckpointError):
    """The tensors are not those of a format. They may yet be another's."""

    matched = 0  # how many of them did fit


@dataclass
class StoredLayout:
    """One matrix, as its tensors lie if it has this format. A subclass checks them as it is made."""

    main: ClassVar[str]  # how the key of its largest tensor ends
    takes_stacks: ClassVar[bool] = False  # of experts, by itself. Otherwise a `Stacked` reads them

    stored: Mapping[str, StoredTensor]
    stem: str  # what all its keys begin with
    format: Quantised

    def __post_init__(self) -> None:
        self.keys: list[str] = []
        self.groups: np.ndarray | None = None  # of each input, if they are not in order
        try:
            self.shape, self.scales = self.check()
        except Mismatch as mismatch:
            mismatch.matched = len(self.keys)
            raise

    def check(self) -> tuple[tuple[int, ...], StoredTensor]:
        """Gives the matrix's shape and its scales."""
        raise NotImplementedError

    def repack(self) -> WeightArrays:
        """With the columns and the groups as they are stored."""
        raise NotImplementedError

    @classmethod
    def stem_of(cls, key: str, stored: Mapping[str, StoredTensor]) -> str | None:
        """None unless this is the main tensor of a matrix."""
        return key.removesuffix(cls.main) if key.endswith(cls.main) else None

    @property
    def name(self) -> str:
        """The key that the matrix would have unquantised."""
        return self.stem + ".weight"

    def tensors(self) -> dict[str, QuantisedTensor]:
        format = replace(self.format, is_ordered=self.groups is not None).evened(self.shape[-1])
        return {self.name: QuantisedTensor(self.name, self.shape, format, lambda: self._arrays(format))}

    def _arrays(self, held: Quantised) -> WeightArrays:
        arrays = self.repack()
        weight, scales, zeros, *_ = arrays
        if self.groups is None or not held.is_ordered:
            order = None
        else:
            order = np.argsort(self.groups, kind="stable").astype(np.int32)
            weight = _with_columns(weight, order, held.bits)
        if held.group:
            columns = np.arange(0, self.shape[-1], held.group) // self.format.group
            scales, zeros = (None if grid is None else grid[..., columns] for grid in (scales, zeros))
        zeros = zeros if held.has_zeros else None
        return arrays._replace(weight=weight, scales=scales, zeros=zeros, order=order)

    def has(self, suffix: str) -> bool:
        return self.stem + suffix in self.stored

    def take(self, suffix: str, formats: tuple[str, ...], *shapes: tuple[int, ...]) -> StoredTensor:
        """One of its tensors, which must have one of these formats, and of these shapes if any are given."""
        key = self.stem + suffix
        if key not in self.stored:
            raise Mismatch(f"{key} is missing")
        tensor = self.stored[key]
        if tensor.format not in formats:
            raise Mismatch(f"{key} is stored as {tensor.format} instead of {' or '.join(formats)}")
        if shapes and tensor.shape not in shapes:
            raise Mismatch(f"{key} is {list(tensor.shape)} instead of {list(shapes[0])}")
        self.keys.append(key)
        return tensor

    def take_main(self, format: str, *ranks: int) -> StoredTensor:
        tensor = self.take(self.main, (format,))
        if len(tensor.shape) not in ranks or 0 in tensor.shape:
            raise Mismatch(f"{tensor.key} is {list(tensor.shape)}, which is no matrix")
        return tensor

    def take_groups(self, suffix: str, inputs: int) -> None:
        """Notes the activation order, if there is one."""
        if not self.has(suffix) and not self.format.is_ordered:
            return
        tensor = self.take(suffix, ("I32", "I64"), (inputs,))
        groups, in_order = tensor.read_as_stored(), np.arange(inputs) // (self.format.group or inputs)
        if np.array_equal(groups, in_order) or (not self.format.is_ordered and (groups == -1).all()):
            return
        if not np.array_equal(np.sort(groups), in_order):
            raise Mismatch(f"{tensor.key} does not give each group {self.format.group or inputs} inputs")
        self.groups = groups

    def read_scales(self) -> np.ndarray:
        scales = self.scales.read_as_stored().astype(np.float32)
        require_numbers(self.scales, ~np.isfinite(scales))
        return scales

    def require_centred(self, key: str, zeros: np.ndarray) -> None:
        if not self.format.has_zeros and (zeros != (8 if isinstance(self.format, Int4) else 0)).any():
            raise Mismatch(
                f"{key} has zero points off the middle, though the weights are said to be symmetric"
            )


class Compressed(StoredLayout):
    """compressed-tensors adds suffixes to the parameter's own key: up_proj.weight, or a stack's up_proj."""

    main = "_packed"

    @property
    def name(self) -> str:
        return self.stem


class InPlace(Compressed):
    """The codes have the matrix's own key."""

    main, takes_stacks = "", True

    @classmethod
    def stem_of(cls, key: str, stored: Mapping[str, StoredTensor]) -> str | None:
        is_scaled = key + "_scale" in stored or key + "_scale_inv" in stored
        is_quantised = is_scaled or stored[key].format not in FLOAT_FORMATS
        return key if is_quantised and key.endswith((".weight", "_proj")) else None


def scale_shapes(format: Quantised, grid: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The shapes that makers give these scales. One for a whole matrix stands for each output's."""
    *stack, rows, columns = grid
    if format.group or format.rows > 1:
        return [grid, (*stack, rows, 1, columns, 1)]
    return [grid, (*stack, rows), *one_each(stack)]


def one_each(stack: Sequence[int]) -> list[tuple[int, ...]]:
    """The shapes that makers give to one number for each matrix."""
    return [(*stack, *ones) for ones in ((), (1,), (1, 1))]


def on_grid(values: np.ndarray, grid: tuple[int, ...]) -> np.ndarray:
    is_whole = values.size == math.prod(grid)
    return np.broadcast_to(values.reshape(grid if is_whole else (*grid[:-2], 1, 1)), grid)


def fields_of(words: np.ndarray, bits: int) -> np.ndarray:
    """The nibbles or the bytes along the last axis, each word's lowest first."""
    each = np.ascontiguousarray(words).view(np.uint8)
    return each if bits == 8 else np.stack([each & 15, each >> 4], -1).reshape(*each.shape[:-1], -1)


def _with_columns(weight: np.ndarray, order: np.ndarray, bits: int) -> np.ndarray:
    result, step = np.empty(weight.shape, np.uint8), max(1, _BLOCK_BYTES // math.prod(weight.shape[1:]))
    for start in range(0, len(weight), step):
        fields = fields_of(weight[start : start + step], bits).take(order, -1)
        result[start : start + step] = fields if bits == 8 else fields[..., ::2] | fields[..., 1::2] << 4
    return result.view(weight.dtype)


def require_numbers(tensor: StoredTensor, is_bad: np.ndarray | np.bool_) -> None:
    if is_bad.any():
        raise CheckpointError(
            f"{tensor.key} holds a NaN or an infinity, so {tensor.path} is damaged: "
            "delete it and download it again."
        )
