"""The bound on a kernel's waits, and the report when one is passed."""

import atexit
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import jax

from jax_mpk import _native

_LONGEST_TIMEOUT_MS = 1e12  # keeps a deadline in nanoseconds within 63 bits

_lock = threading.Lock()
_overrides: dict[object, dict[str, int]] = {}  # the open `options` blocks, oldest first


def check(*results: Any) -> None:
    """Raises JaxRuntimeError if a kernel has timed out, and no check or call has said so yet.

    JAX runs calls in the background. Pass any `results` that are still on their way, to wait for them.
    """
    jax.block_until_ready(results)
    if faults := _native.take_faults():
        raise jax.errors.JaxRuntimeError("jax_mpk: " + "\n".join(faults))


def fault_count() -> int:
    """How many timeouts this process has raised, where one caller can be told of another's: on a GPU."""
    return 0 if jax.default_backend() == "cpu" else _native.fault_count()


def check_at_exit() -> None:
    """Makes the process fail if it ends with a timeout that nothing has raised."""
    atexit.register(_check_before_exit, os.getpid())


def _check_before_exit(process: int) -> None:
    if os.getpid() != process:  # a fork has none of CUDA's memory
        return
    try:
        check()
    except jax.errors.JaxRuntimeError as error:
        _native.fail_at_exit()
        print(f"JaxRuntimeError: {error}", file=sys.stderr)


@contextlib.contextmanager
def options(*, timeout_ms: float | None = None, chaos_seed: int | None = None) -> Iterator[None]:
    """Sets the bound on any one wait, or a seed that perturbs timing and order, for the whole process.

    They apply to the launches made inside the block, so wait for results before leaving it. A CUDA
    graph keeps the values that it was captured with.
    """
    block, chosen = object(), {}
    if timeout_ms is not None:
        chosen["timeout_ns"] = _timeout_ns("timeout_ms", timeout_ms)
    if chaos_seed is not None:
        chosen["chaos_seed"] = _seed("chaos_seed", chaos_seed)
    try:
        with _lock:
            _overrides[block] = chosen
            _publish()
        yield
    finally:
        with _lock:
            del _overrides[block]
            _publish()


def publish_options() -> None:
    """Hands the options in force, the environment's included, to the handlers."""
    with _lock:
        _publish()


def _publish() -> None:
    values = dict(_from_environment())
    for chosen in _overrides.values():
        values.update(chosen)
    _native.set_options(values["timeout_ns"], values["chaos_seed"])


@functools.cache
def _from_environment() -> dict[str, int]:
    timeout, seed = os.environ.get("JAX_MPK_TIMEOUT_MS"), os.environ.get("JAX_MPK_CHAOS_SEED")
    return {
        "timeout_ns": _timeout_ns("JAX_MPK_TIMEOUT_MS", timeout)
        if timeout
        else 0,  # 0: the back end's default
        "chaos_seed": _seed("JAX_MPK_CHAOS_SEED", seed) if seed else 0,
    }


def _timeout_ns(name: str, milliseconds: float | str) -> int:
    with contextlib.suppress(ValueError, TypeError):
        if float(milliseconds) > 0:
            return max(1, int(min(float(milliseconds), _LONGEST_TIMEOUT_MS) * 1e6))
    raise ValueError(f"{name} must be a positive number of milliseconds, not {milliseconds!r}.")


def _seed(name: str, seed: int | str) -> int:
    if str(seed).isdecimal() and int(seed) < 2**64:
        return int(seed)
    raise ValueError(f"{name} must be a whole number from 0 to 2**64 - 1, not {seed!r}.")
