"""NVRTC, the driver and the host's compiler. Each function raises RuntimeError if its tool is missing."""

import contextlib
import functools
import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from jax_mpk import _native

# Where the nvidia-cuda-nvrtc wheels put each major release, newest first.
_WHEEL_FOLDERS = {13: "nvidia/cu13/lib", 12: "nvidia/cuda_nvrtc/lib"}


@dataclass(frozen=True)
class CudaBinary:
    """A compiled kernel, with the assembler's report on it."""

    cubin: bytes = field(repr=False)
    log: str = field(repr=False)
    registers: int
    spill_bytes: int  # stores and loads together
    stack_bytes: int


@functools.cache
def locate_nvrtc() -> None:
    """Tells the native library where to look: in pip's wheels, then in a toolkit, then on the system."""
    majors = list(_WHEEL_FOLDERS)
    with contextlib.suppress(RuntimeError):
        newest = _native.driver_version() // 1000
        majors.sort(key=lambda major: major > newest)  # a driver cannot load a newer major's cubins
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    candidates = []
    for major in majors:
        name = f"libnvrtc.so.{major}"
        folders = [Path(entry, _WHEEL_FOLDERS[major]) for entry in sys.path if entry]
        folders += [Path(toolkit, "lib64") for toolkit in toolkits if toolkit]
        candidates += [os.path.abspath(folder / name) for folder in folders if os.path.isfile(folder / name)]
        candidates.append(name)
    _native.set_nvrtc_candidates(candidates)


def compile_cuda(source: str, arch: int) -> CudaBinary:
    """Compiles `source` for compute capability `arch`, as in 90, through the cache. Needs no GPU."""
    locate_nvrtc()
    cubin, raw_log = _native.compile_cuda(source, arch)
    log = raw_log.decode(errors="replace")

    def figures(pattern: str) -> list[int]:
        found = [int(number) for number in re.findall(pattern, log)]
        if not found:
            raise RuntimeError(f"NVRTC reported no kernel in the source. Its log:\n{log}")
        return found

    return CudaBinary(
        cubin,
        log,
        registers=max(figures(r"Used (\d+) registers")),
        spill_bytes=sum(figures(r"(\d+) bytes spill (?:stores|loads)")),
        stack_bytes=max(figures(r"(\d+) bytes stack frame")),
    )


def kernel_headers() -> dict[str, bytes]:
    """The files of csrc/ that emitted source can include, by name."""
    return _native.headers()


def nvrtc_version() -> str:
    """As in "13.0"."""
    locate_nvrtc()
    return _native.nvrtc_version()


def driver_version() -> str:
    """The newest CUDA release that the driver supports, as in "13.0"."""
    major, rest = divmod(_native.driver_version(), 1000)
    return f"{major}.{rest // 10}"


def cpu_compiler_version() -> str:
    """How the CPU back end's C++ compiler names itself."""
    return _native.cpu_compiler_version()
