"""Element types, and the types that arithmetic on them is done in."""

from typing import Any

import jax.numpy as jnp
import numpy as np

DType = np.dtype[Any]

BOOL, I32 = np.dtype(bool), np.dtype(np.int32)
U16, U32, U64 = np.dtype(np.uint16), np.dtype(np.uint32), np.dtype(np.uint64)
BF16, F16, F32, F64 = np.dtype(jnp.bfloat16), np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
F8_E4M3, F8_E5M2 = np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)

NARROW_FLOATS = frozenset({BF16, F16, F8_E4M3, F8_E5M2})

# Every supported element type, by its name in csrc/types.h.
C_NAMES: dict[DType, str] = {
    BOOL: "bool",
    BF16: "bf16",
    F16: "f16",
    F32: "float",
    F64: "double",
    F8_E4M3: "f8e4m3",
    F8_E5M2: "f8e5m2",
    **{np.dtype(f"int{bits}"): f"i{bits}" for bits in (8, 16, 32, 64)},
    **{np.dtype(f"uint{bits}"): f"u{bits}" for bits in (8, 16, 32, 64)},
}


def compute_type(dtype: DType) -> DType:
    """Narrow floats are held as float32, and rounded only by an explicit operation or a store."""
    return F32 if dtype in NARROW_FLOATS else dtype


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_float(dtype: DType) -> bool:
    return dtype in NARROW_FLOATS or dtype.kind == "f"
