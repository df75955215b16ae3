"""Measures how fast the first device reads its memory."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from jax_mpk.models.memory import free_bytes

_ROW = 1 << 14  # float32 values


def read_bandwidth(devices: int = 1) -> float:
    """Bytes a second for each device, at best, over a buffer far larger than any cache."""
    on_cpu = jax.default_backend() == "cpu"
    rows = min(1 << 30 if on_cpu else 4 << 30, free_bytes() // 4) // (4 * _ROW)
    seconds = (
        _seconds_on_cpu(rows) * devices if on_cpu else _seconds_on_device(rows)
    )  # a CPU's share one memory
    return 4 * rows * _ROW / seconds


def _seconds_on_device(rows: int) -> float:
    buffer = jnp.ones((rows, _ROW), jnp.float32)
    read, queued = jax.jit(lambda values: values.sum(-1)), 8  # a queue of reads hides their launches
    return _fastest(lambda: jax.block_until_ready([read(buffer) for _ in range(queued)])) / queued


def _seconds_on_cpu(rows: int) -> float:
    # XLA's reductions on a CPU are slower than its memory. NumPy's maximum is vectorised and frees the GIL.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    parts = np.array_split(np.ones(rows * _ROW, np.int32), cores)
    with ThreadPoolExecutor(cores) as pool:
        return _fastest(lambda: list(pool.map(np.max, parts)))


def _fastest(run: Callable[[], object]) -> float:
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - started)
    return min(seconds)
