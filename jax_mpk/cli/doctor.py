"""jax-mpk doctor"""

from __future__ import annotations

import importlib
import importlib.metadata
import os
import platform
from collections.abc import Callable
from typing import Any, NamedTuple

import typer

import jax_mpk

from . import cuda_advice
from .terminal import activity, printable, write

EXAMPLES = ("doctor",)

_PACKAGES = ("jax", "jaxlib", "flax", "numpy", "huggingface_hub", "safetensors", "tokenizers")
_TINY_MODEL: dict[str, Any] = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "vocab_size": 1000,
}


class Caution(Exception):
    """Something works, though not as well as it could."""


class Check(NamedTuple):
    name: str
    run: Callable[[], str]  # gives what it found, or raises
    cure: str | Callable[[], str]


def doctor() -> None:
    """Check the device, the driver, the compilers and a small run, and give the cure for each failure."""
    failed = False
    for check in _checks():
        with activity() as shown:
            shown.show(f"checking {check.name}")
            try:
                status, finding = "ok", check.run()
            except Caution as caution:
                status, finding = "warn", str(caution)
            except Exception as error:
                status, finding, failed = "FAIL", str(error).strip() or repr(error), True
        lines = finding.splitlines()[:8]
        if status != "ok":
            lines.append(f"Cure: {check.cure if isinstance(check.cure, str) else check.cure()}")
        write(printable(f"{status:<5} {check.name:<13} " + f"\n{'':<20}".join(lines)) + "\n")
    if failed:
        raise typer.Exit(1)


def _checks() -> list[Check]:
    return [
        Check("versions", _versions, "Reinstall jax-mpk, which brings the packages that it needs."),
        Check(
            "library", _library, "Reinstall jax-mpk with this Python, so that its native library is rebuilt."
        ),
        Check("CUDA plugin", _plugin, _install_cuda),
        Check(
            "device",
            _device,
            lambda: f"{_install_cuda()} JAX_PLATFORMS=cpu selects the CPU; unset it for the GPU.",
        ),
        Check(
            "driver",
            _driver,
            "Install NVIDIA's driver, 530 or newer for CUDA 12 and 580 or newer for CUDA 13; "
            "`nvidia-smi` should then list the card.",
        ),
        Check("NVRTC", _nvrtc, _install_cuda),
        Check("C++ compiler", _host_compiler, "Install g++ or clang++, or name a compiler in CXX."),
        Check("kernel cache", _cache, "Set JAX_MPK_CACHE_DIR to a folder that only you can write to."),
        Check("parity", _parity, "Cure any failure above. If there is none, report this output as a bug."),
        Check("exchange", _exchange, "`nvidia-smi topo -p2p w` shows which cards can write to each other."),
    ]


def _on_gpu() -> bool:
    import jax

    return jax.default_backend() == "gpu"


def _if_needed(needed: bool, query: Callable[[], str], absent: str) -> str:
    try:
        return query()
    except RuntimeError:
        if needed:
            raise
        return absent


def _versions() -> str:
    found = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _PACKAGES)
    return f"jax-mpk {jax_mpk.__version__}, Python {platform.python_version()}, {found}"


def _library() -> str:
    return str(importlib.import_module("jax_mpk._native").__file__)


def _driver_major() -> int | None:
    try:
        from jax_mpk import runtime

        return int(runtime.driver_version().split(".")[0])
    except (ImportError, RuntimeError):  # the checks of the library and the driver report these
        return None


def _install_cuda() -> str:
    return cuda_advice.cure(cuda_advice.installed_plugins(), _driver_major())


def _plugin() -> str:
    plugins = cuda_advice.installed_plugins()
    if problem := cuda_advice.problem(plugins, _driver_major()):
        raise Caution(problem)
    return f"CUDA {plugins[0]}" if plugins else "none"


def _device() -> str:
    from jax_mpk import runtime

    target = runtime.local_target()
    if _on_gpu():
        return f"{target.name}, sm_{target.arch}, {target.workers} SMs"
    if _if_needed(False, runtime.driver_version, absent=""):
        raise Caution("This machine has an NVIDIA driver, but JAX is using the CPU.")
    return f"CPU, {target.workers} threads"


def _driver() -> str:
    from jax_mpk import _native, runtime
    from jax_mpk.compiler.limits import MAX_BUFFERS

    def recent() -> str:
        found = f"CUDA {runtime.driver_version()}"
        if _on_gpu():
            _native.require_driver_for(MAX_BUFFERS, 0)
        return found

    return _if_needed(_on_gpu(), recent, "none, and the CPU needs none")


def _nvrtc() -> str:
    from jax_mpk import runtime

    version = _if_needed(_on_gpu(), runtime.nvrtc_version, "none, and the CPU needs none")
    if _on_gpu() and int(version.split(".")[0]) > int(runtime.driver_version().split(".")[0]):
        raise RuntimeError(
            f"NVRTC {version} makes code that a CUDA {runtime.driver_version()} driver cannot load."
        )
    return version


def _host_compiler() -> str:
    from jax_mpk import runtime

    return _if_needed(not _on_gpu(), runtime.cpu_compiler_version, "none, and the GPU needs none")


def _cache() -> str:
    from jax_mpk import runtime

    folder, probe = runtime.cache_folder(), os.urandom(8)
    if not (runtime.cache_put("doctor", probe) and runtime.cache_get("doctor") == probe):
        raise Caution(f"{folder or 'The cache'} cannot be used, so every process compiles its kernels anew.")
    return str(folder)


def _parity() -> str:
    from jax_mpk.bench import Workload, measure
    from jax_mpk.models import abstract_model

    findings = []
    for dtype in ("float32", "bfloat16"):
        workload = Workload(
            "a small model", abstract_model("qwen3-0.6b", dtype, **_TINY_MODEL), batch=2, position=40
        )
        timing = measure(workload, bandwidth=1, engines=["mpk"], repeats=1).timings["mpk"]
        findings.append(f"{dtype} error {timing.parity_error:.2g} (allowed {timing.parity_allowed:.2g})")
    return "a two-layer model matches XLA: " + ", ".join(findings)


def _exchange() -> str:
    import jax

    from jax_mpk.api.meshes import check_exchange

    devices = jax.local_devices()
    if len(devices) == 1:
        return "one device, which needs none"
    check_exchange(devices)
    return f"sums across {len(devices)} devices inside a kernel match XLA's"
