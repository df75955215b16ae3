"""Which of JAX's CUDA packages a machine needs. Releases of CUDA are given by their major number."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Sequence

_RELEASES = (12, 13)


def installed_plugins() -> list[int]:
    return [
        release
        for release in _RELEASES
        if any(importlib.metadata.distributions(name=f"jax-cuda{release}-plugin"))
    ]


def problem(plugins: Sequence[int], driver: int | None) -> str | None:
    if len(plugins) > 1:
        return "JAX's plugins for CUDA 12 and CUDA 13 are both installed, and they clash."
    if plugins and driver is not None and plugins[0] > driver:
        return f"JAX's plugin is for CUDA {plugins[0]}, but the driver supports only CUDA {driver}."
    return None


def cure(plugins: Sequence[int], driver: int | None) -> str:
    """Commands that leave one plugin, with its NVRTC. A plugin that the driver supports is kept."""
    supported = [release for release in _RELEASES if driver is None or release <= driver]
    if not supported:
        return "Install NVIDIA's driver 530 or newer."
    chosen = max(set(plugins) & set(supported) or supported)
    removals = [
        f"pip uninstall jax-cuda{release}-plugin jax-cuda{release}-pjrt && "
        for release in plugins
        if release != chosen
    ]
    return (
        f"Install one CUDA plugin for JAX, with NVRTC: `{''.join(removals)}pip install 'jax[cuda{chosen}]'`."
    )
