"""How each maker lays a quantised matrix out in tensors. Each is repacked once, on its way to the device."""

from .base import Mismatch, StoredLayout
from .eight_bits import ByteWeights
from .fp4 import ModelOptNvfp4, Mxfp4Blocks, PackedMxfp4, PackedNvfp4
from .stacked import Stacked, read_matrix
from .words import Awq, FirstGptq, Gptq, PackedIntegers

__all__ = [
    "Awq",
    "ByteWeights",
    "FirstGptq",
    "Gptq",
    "Mismatch",
    "ModelOptNvfp4",
    "Mxfp4Blocks",
    "PackedIntegers",
    "PackedMxfp4",
    "PackedNvfp4",
    "Stacked",
    "StoredLayout",
    "read_matrix",
]
