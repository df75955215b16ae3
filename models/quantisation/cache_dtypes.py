"""What a KV cache holds its keys and values as: the model's own dtype, fp8 or int8."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

KV_CACHE_DTYPES = ("auto", "fp8", "int8")
FP8 = jnp.dtype(jnp.float8_e4m3fn)
_LARGEST_FP8 = float(jnp.finfo(FP8).max)  # it has no infinity, so more would round to NaN


class Int8(NamedTuple):
    """Keys or values with one scale for each head of each token."""

    values: jax.Array  # [B, KV, S, D], int8
    scales: jax.Array  # [B, KV, S, 1], in the model's dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


def checked_cache_dtype(name: str | None, int8: bool = False) -> str | None:
    """None, like "auto", is the model's own dtype. `int8` is the flag that is short for "int8"."""
    if not (name is None or (isinstance(name, str) and name in KV_CACHE_DTYPES)):
        raise ValueError(f"The KV cache dtype must be one of {', '.join(KV_CACHE_DTYPES)}, not {name!r}.")
    if int8 and name == "fp8":
        raise ValueError("The KV cache cannot be both int8 and fp8: choose one.")
    return "int8" if int8 else None if name in (None, "auto") else str(name)


def abstract(shape: tuple[int, ...], dtype: DTypeLike, kv_cache_dtype: str | None = None) -> Any:
    """The arrays that hold keys or values of this shape and dtype."""
    describe: Any = jax.ShapeDtypeStruct
    name = checked_cache_dtype(kv_cache_dtype)
    if name == "int8":
        return Int8(describe(shape, jnp.int8), describe((*shape[:-1], 1), dtype))
    return describe(shape, FP8 if name == "fp8" else dtype)


def encoded(cache: Any, new: jax.Array) -> Any:
    """New keys or values [..., D], as this cache holds them."""
    if isinstance(cache, Int8):
        wide = new.astype(jnp.float32)
        scales = (jnp.abs(wide).max(-1, keepdims=True) / 127).astype(cache.scales.dtype)
        values = jnp.round(wide / jnp.where(scales == 0, 1, scales)).clip(-127, 127)
        return Int8(values.astype(jnp.int8), scales)
    return (new.clip(-_LARGEST_FP8, _LARGEST_FP8) if cache.dtype == FP8 else new).astype(cache.dtype)


def decoded(held: Any, dtype: DTypeLike) -> jax.Array:
    """Floats to compute with. fp8 is widened to this dtype, which is exact."""
    if isinstance(held, Int8):
        return held.values.astype(held.scales.dtype) * held.scales
    return held.astype(dtype) if held.dtype == FP8 else held


def rounded(cache: Any, new: jax.Array) -> jax.Array:
    """What this cache would give back for new keys or values."""
    if not (isinstance(cache, Int8) or cache.dtype == FP8):
        return new
    # Without the barrier, XLA on a GPU drops a narrowing that a widening follows.
    return decoded(jax.lax.optimization_barrier(encoded(cache, new)), new.dtype)
