"""Finds nvJitLink, and joins the units of a kernel with it. It needs no GPU."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jax_mpk.runtime.nvrtc import c_strings, load_nvrtc

# Where the nvidia-nvjitlink wheels put each major release.
_WHEEL_FOLDERS = {13: "nvidia/cu13/lib", 12: "nvidia/nvjitlink/lib"}
_CUBIN = 1  # as an input type


class Linker:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        major, minor = ctypes.c_uint(), ctypes.c_uint()
        library.nvJitLinkVersion(ctypes.byref(major), ctypes.byref(minor))
        self.version = major.value, minor.value

    def link(self, objects: Sequence[bytes], arch: str) -> tuple[bytes, bytes]:
        """Returns the report and the cubin."""
        handle, options = ctypes.c_void_p(), [f"-arch={arch}".encode(), b"-verbose"]
        status = self._function("Create")(ctypes.byref(handle), len(options), c_strings(options))
        try:
            for number, code in enumerate(objects):
                data = code, ctypes.c_size_t(len(code)), b"unit %d" % number
                status = status or self._function("AddData")(handle, _CUBIN, *data)
            if status := status or self._function("Complete")(handle):
                errors = self._read("ErrorLog", handle).partition(b"\0")[0].decode(errors="replace")
                raise RuntimeError(f"nvJitLink could not link the step (error {status}):\n{errors}")
            return self._read("InfoLog", handle).partition(b"\0")[0], self._read("LinkedCubin", handle)
        finally:
            self._function("Destroy")(ctypes.byref(handle))

    def _read(self, name: str, handle: ctypes.c_void_p) -> bytes:
        size = ctypes.c_size_t()
        self._function(f"Get{name}Size")(handle, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        self._function(f"Get{name}")(handle, buffer)
        return buffer.raw[: size.value]

    def _function(self, name: str) -> Any:
        """Every release has each function under a name that ends in its version."""
        return self._library[f"__nvJitLink{name}_{self.version[0]}_{self.version[1]}"]


@functools.cache
def find_linker() -> Linker | None:
    """One that is new enough to read NVRTC's output. Without it a kernel is compiled whole, more slowly."""
    nvrtc = load_nvrtc()
    major = nvrtc.version[0]
    folders = [nvrtc.folder, *(Path(entry, _WHEEL_FOLDERS.get(major, "")) for entry in sys.path if entry)]
    for folder in folders:
        with contextlib.suppress(OSError, AttributeError):  # releases before 12.3 do not tell their version
            linker = Linker(ctypes.CDLL(str(folder.absolute() / f"libnvJitLink.so.{major}")))
            if linker.version >= nvrtc.version:
                return linker
    return None
