"""What a mesh must pass before a kernel exchanges values across it."""

import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_mpk import runtime
from jax_mpk.compiler.importer.constants import outside_any_trace
from jax_mpk.errors import UnsupportedError

SELF_TESTED = ("cuda",)  # the platforms on which links between devices can fail
_USE_FALLBACK = "Pass fallback=True, or --fallback to the command, to use XLA's collectives."
_TEST_ELEMENTS, _TEST_STEPS = 4096, 8

_testing = threading.local()
_lock = threading.Lock()
_passed: set[frozenset[Any]] = set()


def require_one_process(devices: Sequence[Any], ranks: int) -> None:
    """`devices` is empty if the mesh is abstract."""
    processes = len({device.process_index for device in devices})
    if processes > 1 or (not devices and jax.process_count() > 1 and ranks > jax.local_device_count()):
        raise UnsupportedError(
            "A megakernel exchanges values among the devices of one process, and this mesh spans several "
            f"processes. {_USE_FALLBACK}"
        )


def require_working_exchange(devices: Sequence[Any]) -> None:
    """Runs `check_exchange` on the first use of these devices."""
    if getattr(_testing, "is_active", False):
        return
    with _lock:
        if frozenset(devices) not in _passed:
            check_exchange(devices)
            _passed.add(frozenset(devices))


def check_exchange(devices: Sequence[Any]) -> None:
    """Raises RuntimeError unless sums across the devices inside a kernel equal those of XLA's `psum`."""
    names = ", ".join(str(device.id) for device in devices)
    try:
        agrees = outside_any_trace(lambda: _agrees_with_xla(devices))
    except jax.errors.JaxRuntimeError as error:
        raise RuntimeError(
            f"The self-test of the exchange among devices {names} failed. {_USE_FALLBACK}\n{error}"
        ) from None
    if not agrees:
        raise RuntimeError(f"The exchange among devices {names} gave other sums than XLA. {_USE_FALLBACK}")


def _sums(x: jax.Array) -> jax.Array:
    """Integers make the order of a sum irrelevant. Three exchanges use each slot again."""
    for turn in range(3):
        x = x * 3 + jax.lax.psum(x ^ turn, "ranks")
    return x


def _agrees_with_xla(devices: Sequence[Any]) -> bool:
    from jax_mpk.api.wrapper import megakernel  # whose lowering imports this module

    _testing.is_active = True  # this thread ends with the test
    sharding = NamedSharding(Mesh(np.array(devices), ("ranks",)), PartitionSpec("ranks"))
    drawn = np.random.default_rng(0).integers(1 << 32, size=len(devices) * _TEST_ELEMENTS, dtype=np.uint32)

    def result_of(step: Any) -> jax.Array:
        def loop(x: jax.Array) -> jax.Array:
            return jax.lax.fori_loop(0, _TEST_STEPS, lambda _, x: step(x), x)

        sharded = jax.shard_map(loop, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec)
        return jax.jit(sharded)(jax.device_put(drawn, sharding))

    runtime.check(ours := result_of(megakernel(_sums)))
    return np.array_equal(ours, result_of(_sums))
