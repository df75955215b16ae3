"""Integers that are packed into 32-bit words: AWQ, GPTQ and compressed-tensors."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from ...loading.tensors import FLOAT_FORMATS, StoredTensor
from ..formats import Int4, Quantised, WeightArrays
from .base import Compressed, Mismatch, StoredLayout, fields_of, on_grid, scale_shapes

_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # the output in each nibble of a word, from the lowest up


class Awq(StoredLayout):
    """Words [in, out / 8] of shuffled nibbles, with zero points likewise and scales [groups, out]."""

    main = ".qweight"

    def check(self) -> tuple[tuple[int, ...], StoredTensor]:
        self.words = self.take_main("I32", 2)
        inputs, words = self.words.shape
        groups = self.format.grid(1, inputs)[1]
        if inputs % 2:
            raise Mismatch(f"{self.words.key} has an odd number of inputs")
        self.zeros = self.take(".qzeros", ("I32",), (groups, words))
        return (8 * words, inputs), self.take(".scales", FLOAT_FORMATS, (groups, 8 * words))

    def repack(self) -> WeightArrays:
        words, (outputs, inputs) = self.words.read_as_stored(), self.shape
        weight = np.empty((outputs, inputs // 2), np.uint8)
        for place, output in enumerate(_AWQ_ORDER):
            nibbles = words.view(np.uint8)[:, place // 2 :: 4] >> place % 2 * 4 & 15
            weight[output::8] = (nibbles[::2] | nibbles[1::2] << 4).T
        zeros = fields_of(self.zeros.read_as_stored(), 4).reshape(-1, 8)[:, np.argsort(_AWQ_ORDER)]
        return WeightArrays(weight, self.read_scales().T, zeros.reshape(-1, outputs).T)


class Gptq(StoredLayout):
    """Words [in / 8, out] of nibbles, with zero points [groups, out / 8]. Or of bytes, four to a word."""

    main = ".qweight"
    zero_bias: ClassVar[int] = 0  # by how much the stored zero points are too small

    def check(self) -> tuple[tuple[int, ...], StoredTensor]:
        self.words, per_word = self.take_main("I32", 2), 32 // self.format.bits
        inputs, outputs = self.words.shape[0] * per_word, self.words.shape[1]
        groups = self.format.grid(1, inputs)[1]
        self.zeros = self.take(".qzeros", ("I32",), (groups, -(-outputs // per_word)))
        scales = self.take(".scales", FLOAT_FORMATS, (groups, outputs))
        self.take_groups(".g_idx", inputs)
        self.require_centred(self.zeros.key, self._zeros())
        return (outputs, inputs), scales

    def repack(self) -> WeightArrays:
        weight = np.ascontiguousarray(self.words.read_as_stored().T).view(np.uint8)
        return WeightArrays(_signed(weight, self.format), self.read_scales().T, self._zeros())

    def _zeros(self) -> np.ndarray:
        # The bias was taken from whole words, so a zero point of 0 borrowed from its neighbour.
        ones = np.uint32(0xFFFFFFFF // (2**self.format.bits - 1) * self.zero_bias)
        zeros = fields_of(self.zeros.read_as_stored().view(np.uint32) + ones, self.format.bits)
        return _signed(zeros[:, : self.words.shape[1]], self.format).T


class FirstGptq(Gptq):
    zero_bias = 1


class PackedIntegers(Compressed):
    """compressed-tensors' words [out, in / 8], with zero points [out / 8, groups]. Or words of bytes."""

    def check(self) -> tuple[tuple[int, ...], StoredTensor]:
        self.words, per_word = self.take_main("I32", 2), 32 // self.format.bits
        outputs, inputs = self.words.shape[0], self.words.shape[1] * per_word
        if self.has("_shape"):  # a stack may have none, or one for all its experts
            *_, outputs, inputs = self.take("_shape", ("I64", "I32"), (2,), (3,)).read_as_stored().tolist()
        if self.words.shape != (outputs, -(-inputs // per_word)) or inputs * self.format.bits % 8:
            raise Mismatch(
                f"{self.words.key} does not hold {outputs} by {inputs} numbers of {self.format.bits} bits"
            )
        self.grid, self.zeros = self.format.grid(outputs, inputs), None
        scales = self.take("_scale", FLOAT_FORMATS, *scale_shapes(self.format, self.grid))
        if self.format.has_zeros or self.has("_zero_point"):
            suffix, packed = "_zero_point", (-(-outputs // per_word), self.grid[1])
            is_packed = self.has(suffix) and self.stored[self.stem + suffix].format == "I32"
            self.zeros = self.take(suffix, ("I32", "I8"), packed if is_packed else scales.shape)
            self.require_centred(self.zeros.key, self._zeros(self.zeros))
        self.take_groups("_g_idx", inputs)
        return (outputs, inputs), scales

    def repack(self) -> WeightArrays:
        weight = self.words.read_as_stored().view(np.uint8)[:, : self.shape[1] * self.format.bits // 8]
        zeros = self.zeros and self._zeros(self.zeros)
        return WeightArrays(_signed(weight, self.format), on_grid(self.read_scales(), self.grid), zeros)

    def _zeros(self, tensor: StoredTensor) -> np.ndarray:
        zeros = tensor.read_as_stored()
        if tensor.format == "I32":
            return _signed(fields_of(zeros.T, self.format.bits), self.format).T[: self.grid[0]]
        return on_grid((zeros + 8).view(np.uint8) if isinstance(self.format, Int4) else zeros, self.grid)


def _signed(fields: np.ndarray, format: Quantised) -> np.ndarray:
    """Bytes are stored plus 128, and held without. Nibbles stay as they are."""
    return (fields ^ 128).view(np.int8) if format.bits == 8 else fields
