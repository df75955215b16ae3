"""How much memory arrays take, how much the device has, and a loop that needs no more."""

from __future__ import annotations

import ctypes
import math
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax


def size_in_bytes(tree: Any) -> int:
    """The size of a model, a cache or any other pytree of arrays, real or abstract."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def default_device() -> Any:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return (
        jax.local_devices(backend=chosen)[0] if isinstance(chosen, str) else chosen or jax.local_devices()[0]
    )


def free_bytes() -> int:
    """The most that could still be allocated on the default device."""
    device = default_device()
    if (share := _free_in_jax_share(device)) is not None:
        return share
    if device.platform == "gpu":
        return _free_on_card(device.local_hardware_id)
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(installed, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # not in a container, or in one without a limit
        return installed


def _free_in_jax_share(device: Any) -> int | None:
    """A CPU has no share, and nor has a GPU under XLA_PYTHON_CLIENT_ALLOCATOR=platform."""
    stats = device.memory_stats()
    return int(stats["bytes_limit"] - stats["bytes_in_use"]) if stats and stats.get("bytes_limit") else None


def _free_on_card(ordinal: int) -> int:
    """Asks the CUDA driver, in the card's primary context, which is the one that XLA uses."""
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: Any) -> None:
        if status := getattr(driver, name)(*arguments):
            raise RuntimeError(f"The GPU's free memory is unknown, since {name} gave CUDA error {status}.")

    card, context, free, total = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    with ExitStack() as undo:
        call("cuDeviceGet", ctypes.byref(card), ordinal)
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), card)
        undo.callback(driver.cuDevicePrimaryCtxRelease_v2, card)
        call("cuCtxPushCurrent_v2", context)
        undo.callback(driver.cuCtxPopCurrent_v2, ctypes.byref(context))
        call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return free.value


def shortage(needed: int, devices: int = 1) -> str | None:
    """None if so many bytes fit on each device, and otherwise the words that say they do not."""
    free, device = free_bytes(), default_device()
    needed *= devices if device.platform == "cpu" else 1  # which share one memory
    if needed <= free:
        return None
    room = f"has room for {free / 1e9:,.2f} GB"
    if device.platform == "cpu":
        return f"needs {needed / 1e9:,.2f} GB, but this computer {room}"
    share = f"the {device.device_kind}"
    if _free_in_jax_share(device) is not None:
        share = f"JAX's share of {share}, which XLA_CLIENT_MEM_FRACTION sets,"
    each = f" on each of {devices} devices" if devices > 1 else ""
    return f"needs {needed / 1e9:,.2f} GB{each}, but {share} {room}"


def map_in_place(change: Callable[[jax.Array, jax.Array], jax.Array], blocks: jax.Array) -> jax.Array:
    """Replaces each block by change(number, block).

    With jax.lax.map, XLA would allocate every layer's result before the first layer runs.
    """
    return jax.lax.fori_loop(0, len(blocks), lambda at, held: held.at[at].set(change(at, held[at])), blocks)
