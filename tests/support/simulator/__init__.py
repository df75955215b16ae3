"""Runs a step's CUDA code on the host, so that a machine with no GPU can test csrc/cuda/.

Threads are fibers, and each PTX instruction is a function. That shows wrong layouts, missing waits and
deadlocks. It cannot show speed, a fault of the assembler, or a misreading of the PTX ISA that both share.
"""

import contextlib
import hashlib
from pathlib import Path
from unittest import mock

from jax_mpk.runtime import cpu_compiler, custom_call
from jax_mpk.runtime.compilations import compile_once

_FOLDER = Path(__file__).parent
_OPTIONS = "-std=c++17 -O1 -w -ffp-contract=off -fno-strict-aliasing -shared -fPIC -fvisibility=hidden"
_DIGEST = hashlib.sha256(
    b"".join(file.read_bytes() for file in sorted(_FOLDER.rglob("*")) if file.suffix in (".h", ".cc"))
).hexdigest()


def _compile(source, portable):
    if "constexpr int kWarps = 1;" in source or "constexpr int kRanks = 1;" not in source:
        return cpu_compiler.compile_cpu(source, portable)
    # A jump to another fiber's stack would trip the checked longjmp.
    command = (*cpu_compiler._find_compiler(), *_OPTIONS.split(), "-U_FORTIFY_SOURCE", "-I", str(_FOLDER))
    source = f'#include "language.h"\n{source}\n#include "launch.cc"\n'
    return compile_once(f"{command} {_DIGEST}", source, lambda: cpu_compiler._compile(command, source))


@contextlib.contextmanager
def simulating():
    """Meanwhile, the CPU runs a GPU's plans through their CUDA code."""
    custom_call._bind_under_jit.clear_cache()
    with mock.patch.object(custom_call, "compile_cpu", _compile):
        yield
    custom_call._bind_under_jit.clear_cache()
