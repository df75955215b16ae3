"""How each maker lays a quantised matrix out in tensors. Each is repacked once, on its way to the device."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from ..errors import CheckpointError
from ..loading.tensors import FLOAT_FORMATS, StoredTensor
from .formats import Fp8, Int4, Quantised, WeightArrays
from .tensors import QuantisedTensor, stack_quantised

_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # the output in each nibble of a word, from the lowest up
_SCALES = (*FLOAT_FORMATS, "F8_E8M0")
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
        zeros = _fields(self.zeros.read_as_stored(), 4).reshape(-1, 8)[:, np.argsort(_AWQ_ORDER)]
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
        zeros = _fields(self.zeros.read_as_stored().view(np.uint32) + ones, self.format.bits)
        return _signed(zeros[:, : self.words.shape[1]], self.format).T


class FirstGptq(Gptq):
    zero_bias = 1


class Compressed(StoredLayout):
    """compressed-tensors adds suffixes to the parameter's own key: up_proj.weight, or a stack's up_proj."""

    main = "_packed"

    @property
    def name(self) -> str:
        return self.stem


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
        scales = self.take("_scale", FLOAT_FORMATS, *_spellings(self.format, self.grid))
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
        return WeightArrays(_signed(weight, self.format), _on_grid(self.read_scales(), self.grid), zeros)

    def _zeros(self, tensor: StoredTensor) -> np.ndarray:
        zeros = tensor.read_as_stored()
        if tensor.format == "I32":
            return _signed(_fields(zeros.T, self.format.bits), self.format).T[: self.grid[0]]
        return _on_grid((zeros + 8).view(np.uint8) if isinstance(self.format, Int4) else zeros, self.grid)


class InPlace(Compressed):
    """The codes have the matrix's own key."""

    main, takes_stacks = "", True

    @classmethod
    def stem_of(cls, key: str, stored: Mapping[str, StoredTensor]) -> str | None:
        is_scaled = key + "_scale" in stored or key + "_scale_inv" in stored
        is_quantised = is_scaled or stored[key].format not in FLOAT_FORMATS
        return key if is_quantised and key.endswith((".weight", "_proj")) else None


class Bytes(InPlace):
    """int8 or float8_e4m3fn, with scales by tensor, output or block."""

    def check(self) -> tuple[tuple[int, ...], StoredTensor]:
        self.values = self.take_main("F8_E4M3" if isinstance(self.format, Fp8) else "I8", 2, 3)
        *stack, outputs, inputs = self.values.shape
        self.grid, self.zeros = (*stack, *self.format.grid(outputs, inputs)), None
        # Despite its name, the second multiplies too.
        suffix = "_scale_inv" if self.has("_scale_inv") else "_scale"
        scales = self.take(suffix, _SCALES, *_spellings(self.format, self.grid))
        if self.format.has_zeros or self.has("_zero_point"):
            self.zeros = self.take("_zero_point", (self.values.format, "I8"), scales.shape)
            self.require_centred(self.zeros.key, self.zeros.read_as_stored().astype(np.float32))
        self.take_groups("_g_idx", inputs)
        return self.values.shape, scales

    def repack(self) -> WeightArrays:
        weight, scales = self.values.read_as_stored(), _on_grid(self.read_scales(), self.grid)
        if not isinstance(self.format, Fp8):
            return WeightArrays(
                weight, scales, self.zeros and _on_grid(self.zeros.read_as_stored(), self.grid)
            )
        # Its two NaNs are the largest byte, signed and unsigned.
        require_numbers(self.values, weight.view(np.int8).max() == 127 or weight.view(np.uint8).max() == 255)
        return WeightArrays(weight.view(np.uint8), scales * Fp8.shrinkage)


class Stacked:
    """Experts in a layout of single matrices: each of its tensors has one more axis, in front."""

    def __init__(
        self, layout: type[StoredLayout], stored: Mapping[str, StoredTensor], stem: str, format: Quantised
    ) -> None:
        own = {key: tensor for key, tensor in stored.items() if key.startswith(stem)}
        count = own[stem + layout.main].shape[0]
        # The others, such as the shape, are for all experts. The layout checks them as any matrix's.
        each = {key: part for key, part in own.items() if len(part.shape) > 1 and part.shape[0] == count}
        self.experts = [
            layout(own | {key: tensor.row(index) for key, tensor in each.items()}, stem, format)
            for index in range(count)
        ]
        # A family rearranges its stacks under this name, so none is mistaken for one in another order.
        self.name, self.keys = self.experts[0].name.removesuffix(".weight"), self.experts[0].keys

    def tensors(self) -> dict[str, QuantisedTensor]:
        parts = [part for expert in self.experts for part in expert.tensors().values()]
        return {self.name: stack_quantised(self.name, parts)}


def read_matrix(
    layout: type[StoredLayout], stored: Mapping[str, StoredTensor], stem: str, format: Quantised
) -> StoredLayout | Stacked:
    shape = stored[stem + layout.main].shape
    if ".experts." in stem and len(shape) == 3 and shape[0] and not layout.takes_stacks:
        return Stacked(layout, stored, stem, format)
    return layout(stored, stem, format)


def _spellings(format: Quantised, grid: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The shapes that makers give these scales. One for a whole matrix stands for each output's."""
    *stack, rows, columns = grid
    if format.group or format.rows > 1:
        return [grid, (*stack, rows, 1, columns, 1)]
    return [grid, (*stack, rows), *one_each(stack)]


def one_each(stack: Sequence[int]) -> list[tuple[int, ...]]:
    """The shapes that makers give to one number for each matrix."""
    return [(*stack, *ones) for ones in ((), (1,), (1, 1))]


def _on_grid(values: np.ndarray, grid: tuple[int, ...]) -> np.ndarray:
    is_whole = values.size == math.prod(grid)
    return np.broadcast_to(values.reshape(grid if is_whole else (*grid[:-2], 1, 1)), grid)


def _fields(words: np.ndarray, bits: int) -> np.ndarray:
    """The nibbles or the bytes along the last axis, each word's lowest first."""
    each = np.ascontiguousarray(words).view(np.uint8)
    return each if bits == 8 else np.stack([each & 15, each >> 4], -1).reshape(*each.shape[:-1], -1)


def _signed(fields: np.ndarray, format: Quantised) -> np.ndarray:
    """Bytes are stored plus 128, and held without. Nibbles stay as they are."""
    return (fields ^ 128).view(np.int8) if format.bits == 8 else fields


def _with_columns(weight: np.ndarray, order: np.ndarray, bits: int) -> np.ndarray:
    result, step = np.empty(weight.shape, np.uint8), max(1, _BLOCK_BYTES // math.prod(weight.shape[1:]))
    for start in range(0, len(weight), step):
        fields = _fields(weight[start : start + step], bits).take(order, -1)
        result[start : start + step] = fields if bits == 8 else fields[..., ::2] | fields[..., 1::2] << 4
    return result.view(weight.dtype)


def require_numbers(tensor: StoredTensor, is_bad: np.ndarray | np.bool_) -> None:
    if is_bad.any():
        raise CheckpointError(
            f"{tensor.key} holds a NaN or an infinity, so {tensor.path} is damaged: "
            "delete it and download it again."
        )
