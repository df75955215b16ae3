"""Compiling on threads, beside an engine that goes on serving."""

from __future__ import annotations

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

_THREAD_NAME = "jax_mpk compiler"
_tracing = threading.RLock()


def lowered(jitted: Any, *arguments: Any) -> jax.stages.Lowered:
    """Tracing holds the GIL, so threads take turns. The second finds the kernels that the first traced."""
    with _tracing:
        traced = jitted.trace(*arguments)
    own: jax.stages.Lowered = traced.lower()
    return own


def compiler_threads(share: float = 1) -> ThreadPoolExecutor:
    """For that share of the cores."""
    return ThreadPoolExecutor(max(1, int(share * len(os.sched_getaffinity(0)))), _THREAD_NAME)


def is_compiler_thread() -> bool:
    return threading.current_thread().name.startswith(_THREAD_NAME)
