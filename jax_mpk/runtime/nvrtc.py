"""Finds NVRTC and calls it. It is loaded on first use, and needs no GPU. ctypes releases the GIL."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jax_mpk import _native

# Where the nvidia-cuda-nvrtc wheels put each major release, newest first.
_WHEEL_FOLDERS = {13: "nvidia/cu13/lib", 12: "nvidia/cuda_nvrtc/lib"}
_LONGEST_LOG = 8000


class Nvrtc:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        library.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self.version = major.value, minor.value
        file = _file_of(library.nvrtcVersion)
        self.folder = file.parent
        self.file_bytes = file.stat().st_size  # tells patch releases apart, which the version does not
        # NVRTC opens this library by its bare name, which some wheels' copies cannot find beside themselves.
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(file.with_name(f"libnvrtc-builtins.so.{major.value}.{minor.value}")))

    def compile(
        self, source: str, headers: Mapping[str, bytes], options: Sequence[str]
    ) -> tuple[bytes, bytes]:
        """Returns the log and the cubin."""
        program = ctypes.c_void_p()
        included = len(headers), c_strings(headers.values()), c_strings(map(str.encode, headers))
        self._call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"step.cu", *included)
        try:
            status = self._library.nvrtcCompileProgram(
                program, len(options), c_strings(map(str.encode, options))
            )
            log = self._read("nvrtcGetProgramLog", program).partition(b"\0")[0]
            if status:
                raise RuntimeError(
                    f"NVRTC could not compile the step with {options[0]} ({self._describe(status)}):\n"
                    + log[:_LONGEST_LOG].decode(errors="replace")
                )
            return log, self._read("nvrtcGetCUBIN", program)
        finally:
            self._library.nvrtcDestroyProgram(ctypes.byref(program))

    def _read(self, getter: str, program: ctypes.c_void_p) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"{getter}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(getter, program, buffer)
        return buffer.raw

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise RuntimeError(f"NVRTC failed: {self._describe(status)}")

    def _describe(self, status: int) -> str:
        return self._library.nvrtcGetErrorString(status).decode()


@functools.cache
def load_nvrtc() -> Nvrtc:
    reasons = ""
    for candidate in candidates():
        try:
            return Nvrtc(ctypes.CDLL(candidate))
        except OSError as error:
            reasons += f"\n  {error}"
    raise RuntimeError(
        "NVRTC, which compiles the CUDA kernel, was not found. It comes with JAX's CUDA packages: "
        "pip install 'jax[cuda12]' if you have JAX's CUDA 12 plugin or a driver before 580, "
        f"and otherwise pip install 'jax[cuda13]'.{reasons}"
    )


def candidates() -> list[str]:
    """Where to look, in order: in pip's wheels, then in a toolkit, then on the system."""
    majors = list(_WHEEL_FOLDERS)
    with contextlib.suppress(RuntimeError):
        newest = _native.driver_version() // 1000
        majors.sort(key=lambda major: major > newest)  # a driver cannot load a newer major's cubins
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    found = []
    for major in majors:
        name = f"libnvrtc.so.{major}"
        folders = [Path(entry, _WHEEL_FOLDERS[major]) for entry in sys.path if entry]
        folders += [Path(toolkit, "lib64") for toolkit in toolkits if toolkit]
        found += [os.path.abspath(folder / name) for folder in folders if os.path.isfile(folder / name)]
        found.append(name)
    return found


def c_strings(texts: Iterable[bytes]) -> Any:
    listed = list(texts)
    return (ctypes.c_char_p * len(listed))(*listed)


def _file_of(function: Any) -> Path:
    """Which file the system's loader chose."""
    info: Any = (ctypes.c_char_p * 4)()  # a Dl_info, whose first field is the file's name
    ctypes.CDLL(None).dladdr(function, info)
    return Path(os.fsdecode(info[0]))
