"""How makers lay out matrices of float4_e2m1fn: MXFP4 and NVFP4."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from ...errors import CheckpointError
from ...loading.tensors import FLOAT_FORMATS, StoredTensor
from ..formats import WeightArrays
from ..tensors import QuantisedTensor
from .base import Compressed, InPlace, Mismatch, StoredLayout, one_each, require_numbers


class Mxfp4Blocks(StoredLayout):
    """Bytes [..., out, groups, 16] of float4_e2m1fn, and an exponent for each group."""

    main, takes_stacks = "_blocks", True

    def tensors(self) -> dict[str, QuantisedTensor]:
        return _gates_and_ups(self, super().tensors())

    def check(self) -> tuple[tuple[int, ...], StoredTensor]:
        self.values = self.take_main("U8", 3, 4)
        *leading, groups, _ = self.values.shape
        self.take(self.main, ("U8",), (*leading, groups, self.format.group // 2))
        return (*leading, groups * self.format.group), self.take(
            "_scales", ("U8", "F8_E8M0"), (*leading, groups)
        )

    def repack(self) -> WeightArrays:
        exponents = self.scales.read_as_stored().view(np.uint8)
        require_numbers(self.scales, exponents == 255)
        return WeightArrays(self.values.read_as_stored().reshape(*self.shape[:-1], -1), exponents)


class PackedMxfp4(Compressed, Mxfp4Blocks):
    """compressed-tensors' names for the same, with bytes [out, in / 2]."""

    takes_stacks = False

    def check(self) -> tuple[tuple[int, ...], StoredTensor]:
        self.values = self.take_main("U8", 2)
        outputs, inputs = self.values.shape[0], 2 * self.values.shape[1]
        return (outputs, inputs), self.take("_scale", ("U8", "F8_E8M0"), (outputs, _groups(self, inputs)))


class _Nvfp4(Compressed):
    """Bytes [..., out, in / 2], float8 scales [..., out, groups], and one more scale for each matrix."""

    takes_stacks = True
    tensor_suffix: ClassVar[str]

    @property
    def is_transposed(self) -> bool:
        """Whether the bytes and the scales lie as [experts, inputs, out]."""
        return False

    @property
    def name(self) -> str:
        """A family rearranges its stacks under the name without ".weight"."""
        stem = self.stem.removesuffix(".weight")
        return stem if len(self.shape) == 3 and not self.is_transposed else stem + ".weight"

    def check(self) -> tuple[tuple[int, ...], StoredTensor]:
        self.values = self.take_main("U8", 2, 3)
        *stack, outputs, pairs = self._turned(self.values.shape)
        infix, grid = "_weight" * self.is_transposed, (*stack, outputs, _groups(self, 2 * pairs))
        scales = self.take(infix + "_scale", ("F8_E4M3",), self._turned(grid))
        self.tensor_scale = self.take(infix + self.tensor_suffix, FLOAT_FORMATS, *one_each(stack), (), (1,))
        return (*stack, outputs, 2 * pairs), scales

    def repack(self) -> WeightArrays:
        weight, scales = self.values.read_as_stored(), self.scales.read_as_stored()
        require_numbers(self.scales, scales.view(np.uint8) & 127 == 127)
        if self.is_transposed:
            weight, scales = weight.swapaxes(-1, -2), scales.swapaxes(-1, -2)
        stack, factors = self.shape[:-2], self.read_factors()
        each = factors.reshape(*stack, 1) if factors.size > 1 else np.full((*stack, 1), factors.ravel())
        return WeightArrays(weight, scales, tensor_scale=each)

    def read_factors(self) -> np.ndarray:
        """What multiplies each matrix."""
        factors = self.tensor_scale.read_as_stored().astype(np.float32)
        require_numbers(self.tensor_scale, ~np.isfinite(factors))
        return factors

    def _turned(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], shape[-1], shape[-2]) if self.is_transposed else shape


class ModelOptNvfp4(InPlace, _Nvfp4):
    """It stores experts one by one, but for gpt-oss's, which stay stacked and transposed."""

    tensor_suffix = "_scale_2"

    @property
    def is_transposed(self) -> bool:
        return self.has("_weight_scale")

    def tensors(self) -> dict[str, QuantisedTensor]:
        return _gates_and_ups(self, super().tensors()) if self.is_transposed else super().tensors()


class PackedNvfp4(_Nvfp4):
    """compressed-tensors' scale for a matrix divides it."""

    tensor_suffix = "_global_scale"

    def read_factors(self) -> np.ndarray:
        with np.errstate(divide="ignore", over="ignore"):
            factors = 1 / super().read_factors()
        if np.isinf(factors).any():
            raise CheckpointError(
                f"{self.tensor_scale.key} holds a zero, which cannot divide the weights: use another copy."
            )
        return factors


def _groups(layout: StoredLayout, inputs: int) -> int:
    if inputs % layout.format.group:
        raise Mismatch(f"{layout.stem}{layout.main} has no whole groups of {layout.format.group} inputs")
    return inputs // layout.format.group


def _gates_and_ups(layout: StoredLayout, tensors: dict[str, QuantisedTensor]) -> dict[str, QuantisedTensor]:
    """In gpt-oss's stack of both, their rows alternate."""
    owner, _, own = layout.stem.rpartition(".")
    if own != "gate_up_proj" or len(layout.shape) < 3:
        return tensors
    halves = {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}
    return {f"{owner}.{half}.weight": tensors[layout.name].outputs(rows) for half, rows in halves.items()}
