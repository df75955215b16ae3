"""Weights that have a byte each."""

from __future__ import annotations

import numpy as np

from ...loading.tensors import FLOAT_FORMATS, StoredTensor
from ..formats import Fp8, WeightArrays
from .base import InPlace, on_grid, require_numbers, scale_shapes

_SCALES = (*FLOAT_FORMATS, "F8_E8M0")


class ByteWeights(InPlace):
    """int8 or float8_e4m3fn, with scales by tensor, output or block."""

    def check(self) -> tuple[tuple[int, ...], StoredTensor]:
        self.values = self.take_main("F8_E4M3" if isinstance(self.format, Fp8) else "I8", 2, 3)
        *stack, outputs, inputs = self.values.shape
        self.grid, self.zeros = (*stack, *self.format.grid(outputs, inputs)), None
        # Despite its name, the second multiplies too.
        suffix = "_scale_inv" if self.has("_scale_inv") else "_scale"
        scales = self.take(suffix, _SCALES, *scale_shapes(self.format, self.grid))
        if self.format.has_zeros or self.has("_zero_point"):
            self.zeros = self.take("_zero_point", (self.values.format, "I8"), scales.shape)
            self.require_centred(self.zeros.key, self.zeros.read_as_stored().astype(np.float32))
        self.take_groups("_g_idx", inputs)
        return self.values.shape, scales

    def repack(self) -> WeightArrays:
        weight, scales = self.values.read_as_stored(), on_grid(self.read_scales(), self.grid)
        if not isinstance(self.format, Fp8):
            return WeightArrays(
                weight, scales, self.zeros and on_grid(self.zeros.read_as_stored(), self.grid)
            )
        # Its two NaNs are the largest byte, signed and unsigned.
        require_numbers(self.values, weight.view(np.int8).max() == 127 or weight.view(np.uint8).max() == 255)
        return WeightArrays(weight.view(np.uint8), scales * Fp8.shrinkage)
