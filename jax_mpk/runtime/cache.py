"""The kernel cache on disk, which ffi/cache.cc keeps."""

import os
from pathlib import Path

from jax_mpk import _native


def cache_folder() -> Path | None:
    """Where entries are kept, or None if the user has no cache folder."""
    folder = _native.cache_folder()
    return Path(os.fsdecode(folder)) if folder else None


def cache_get(key: str) -> bytes | None:
    """The value stored under `key`, or None if it is missing or damaged."""
    return _native.cache_get(key)


def cache_put(key: str, value: bytes) -> bool:
    """Stores `value` if the cache can take it, and returns whether it did."""
    return _native.cache_put(key, value)


def compilation_count() -> int:
    """How many kernels this process has compiled. Hits in the cache do not count."""
    return _native.compilation_count()
