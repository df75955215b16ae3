"""The ways to hold a matrix on the device. Each is a `Format`.

| File | Formats | Made from |
|---|---|---|
| exact.py | `Plain`, `Lossless` | Any weights, bit for bit |
| rounded.py | `RoundedInt8`, `RoundedFp8`, `RoundedInt4` | Any weights, rounded as they load |
| coded.py | `Int4`, `Int8`, `Fp8`, `Mxfp4`, `Nvfp4` | A checkpoint that came quantised |
"""

from .coded import Coded, Fp8, Int4, Int8, Mxfp4, Nvfp4
from .exact import Lossless, Plain
from .format import UNIFORM, Block, Format, Planes
from .rounded import RoundedFp8, RoundedInt4, RoundedInt8

PLAIN = Plain()
# What `load` takes as `quantize`.
FORMATS: dict[str, Format] = {
    format.name: format for format in (Lossless(), RoundedInt8(), RoundedFp8(), RoundedInt4())
}


def require_format(name: str | None) -> Format:
    if name not in (None, *FORMATS):
        raise ValueError(f"quantize must be one of {', '.join(FORMATS)}, not {name!r}.")
    return PLAIN if name is None else FORMATS[name]


__all__ = [
    "FORMATS",
    "PLAIN",
    "UNIFORM",
    "Block",
    "Coded",
    "Format",
    "Fp8",
    "Int4",
    "Int8",
    "Mxfp4",
    "Nvfp4",
    "Planes",
    "require_format",
]
