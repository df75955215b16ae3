"""Targets for this machine's devices."""

import dataclasses
import functools

import jax

from jax_mpk import _native
from jax_mpk.compiler.target import Target, cpu_target, named_target
from jax_mpk.errors import UnsupportedError

# For cards whose driver does not report a memory clock. It steers tile sizes and reports, never results.
_ASSUMED_BANDWIDTH = 1e12


def host_target() -> Target:
    """The target for this machine's CPU."""
    return cpu_target(_native.usable_cores())


@functools.cache
def local_target() -> Target:
    """The target for JAX's first local device."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return host_target()
    if "cuda" not in device.client.platform_version.lower() and not str(device).startswith("cuda"):
        raise UnsupportedError(
            f"A megakernel runs on an NVIDIA GPU or a CPU, and the first device is {device.device_kind}. "
            "Set JAX_PLATFORMS=cpu to use the CPU."
        )
    card = _native.describe_device(device.local_hardware_id or 0)
    if card.arch < 80:
        raise UnsupportedError(
            f"A megakernel needs compute capability 8.0 or newer, and {card.name} is sm_{card.arch}. "
            "Set JAX_PLATFORMS=cpu to use the CPU."
        )
    bandwidth = card.bandwidth or _ASSUMED_BANDWIDTH
    return Target(card.name, "cuda", card.arch, card.multiprocessors, card.shared_bytes, bandwidth)


def resolve_target(target: Target | str | None) -> Target:
    """What a `target=` argument means. None is the first local device, and "cpu" this machine's CPU."""
    if target is None:
        return local_target()
    if isinstance(target, Target):
        return target
    if not isinstance(target, str):
        raise TypeError(f"target must be a name such as 'h100' or a jax_mpk.Target, not {target!r}.")
    named = named_target(target)
    return dataclasses.replace(named, workers=host_target().workers) if named.platform == "cpu" else named
