"""The ways to hold a matrix on the device. Each is a `WeightFormat`.

| File | Formats |
|---|---|
| exact.py | `Plain`, `InOut` and `Lossless`, which change no weight |
| quantised.py | `Int4`, `Int8`, `Fp8` and `NativeFp8` |
| fp4.py | `Mxfp4` and `Nvfp4` |
"""

from .base import UNIFORM, Block, WeightArrays, WeightFormat
from .exact import InOut, Lossless, Plain
from .fp4 import Mxfp4, Nvfp4
from .quantised import Fp8, Int4, Int8, NativeFp8, Quantised

PLAIN, IN_OUT = Plain(), InOut()
# What `load` takes as `quantize`.
FORMATS: dict[str, WeightFormat] = {
    "lossless": Lossless(),
    "int8": Int8(is_rounded=True),
    "fp8": NativeFp8(is_rounded=True),
    "int4": Int4(is_rounded=True),
}


def require_format(name: str | None) -> WeightFormat | None:
    if name not in (None, *FORMATS):
        raise ValueError(f"quantize must be one of {', '.join(FORMATS)}, not {name!r}.")
    return None if name is None else FORMATS[name]


__all__ = [
    "FORMATS",
    "IN_OUT",
    "PLAIN",
    "UNIFORM",
    "Block",
    "Fp8",
    "Int4",
    "Int8",
    "Mxfp4",
    "Nvfp4",
    "Quantised",
    "WeightArrays",
    "WeightFormat",
    "require_format",
]
