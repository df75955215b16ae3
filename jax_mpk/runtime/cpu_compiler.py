"""Compiles emitted source with the host's C++ compiler. Raises RuntimeError if there is none, or it fails."""

import functools
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

from jax_mpk.runtime.compilations import compile_once
from jax_mpk.runtime.headers import kernel_headers

_OPTIONS = (
    "-std=c++17",
    "-O2",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-shared",
    "-fPIC",
    # g++ 12 can misalign a vector that it keeps below the stack pointer, and then stores it as if aligned.
    *["-mno-red-zone"] * (platform.machine() == "x86_64"),
)
_LONGEST_LOG = 6000


def compile_cpu(source: str, portable: bool) -> bytes:
    """A shared library for this very CPU, or if `portable`, for any of its architecture."""
    command = (*_find_compiler(), *_OPTIONS, *([] if portable else ["-march=native"]))
    return compile_once(_identity(command), source, lambda: _compile(command, source))


def cpu_compiler_version() -> str:
    """How the CPU back end's C++ compiler names itself."""
    return _run(*_find_compiler(), "--version").partition("\n")[0]


def _find_compiler() -> list[str]:
    # CXX may be a path with spaces, or a command with arguments such as `ccache g++`.
    chosen = os.environ.get("CXX", "")
    commands = [[chosen], chosen.split()] if chosen.strip() else [["c++"], ["g++"], ["clang++"]]
    for command in commands:
        if shutil.which(command[0]):
            return command
    if chosen.strip():
        raise RuntimeError(
            f"the CPU back end needs a C++ compiler, but CXX is {chosen!r}, which is not a program"
        )
    raise RuntimeError(
        "the CPU back end needs a C++ compiler, and none of c++, g++ and clang++ is on PATH. "
        "Install one (on Debian or Ubuntu: apt install g++), or set CXX"
    )


@functools.cache
def _identity(command: tuple[str, ...]) -> str:
    """The predefined macros name both the compiler's version and each CPU feature that it may use."""
    return f"{command} {_run(*command, '-E', '-dM', '-x', 'c++', os.devnull)}"


def _compile(command: tuple[str, ...], source: str) -> bytes:
    files = {f"csrc/{name}": text for name, text in kernel_headers().items()} | {"step.cc": source.encode()}
    try:
        with tempfile.TemporaryDirectory(prefix="jax_mpk.", ignore_cleanup_errors=True) as folder:
            for name, text in files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(text)
            _run(*command, "-I", f"{folder}/csrc", f"{folder}/step.cc", "-o", f"{folder}/step.so")
            return Path(folder, "step.so").read_bytes()
    except OSError as error:
        raise RuntimeError(f"cannot compile in a temporary folder: {error}. TMPDIR chooses another") from None


def _run(*command: str) -> str:
    """Returns what the compiler printed."""
    try:
        done = subprocess.run(command, input="", capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise RuntimeError(f"cannot start the C++ compiler {command[0]!r}: {error.strerror}") from None
    output = done.stdout + done.stderr
    if done.returncode < 0:
        raise RuntimeError(f"the C++ compiler {command[0]!r} was ended by signal {-done.returncode}")
    if done.returncode > 0:
        raise RuntimeError(f"the C++ compiler {command[0]!r} failed:\n{output[:_LONGEST_LOG]}")
    return output
