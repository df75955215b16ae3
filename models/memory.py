"""How much memory arrays take, how much the device has, and a loop that needs no more."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax


def size_in_bytes(tree: Any) -> int:
    """The size of a model, a cache or any other pytree of arrays, real or abstract."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def free_bytes() -> int:
    """The most that could still be allocated on the first device."""
    stats = jax.local_devices()[0].memory_stats()
    if stats and stats.get("bytes_limit"):
        return int(stats["bytes_limit"] - stats["bytes_in_use"])
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(installed, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # not in a container, or in one without a limit
        return installed


def shortage(needed: int, devices: int = 1) -> str | None:
    """None if so many bytes fit on each device, and otherwise the words that say they do not."""
    free, device = free_bytes(), jax.local_devices()[0]
    needed *= devices if device.platform == "cpu" else 1  # which share one memory
    if needed <= free:
        return None
    room = f"has room for {free / 1e9:,.2f} GB"
    if device.platform == "cpu":
        return f"needs {needed / 1e9:,.2f} GB, but this computer {room}"
    share = f"JAX's share of the {device.device_kind}, which XLA_PYTHON_CLIENT_MEM_FRACTION sets,"
    each = f" on each of {devices} devices" if devices > 1 else ""
    return f"needs {needed / 1e9:,.2f} GB{each}, but {share} {room}"


def map_in_place(change: Callable[[jax.Array, jax.Array], jax.Array], blocks: jax.Array) -> jax.Array:
    """Replaces each block by change(number, block).

    With jax.lax.map, XLA would allocate every layer's result before the first layer runs.
    """
    return jax.lax.fori_loop(0, len(blocks), lambda at, held: held.at[at].set(change(at, held[at])), blocks)
