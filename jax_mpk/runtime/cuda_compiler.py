"""Compiles emitted source to a cubin. Raises RuntimeError if NVRTC is missing, or fails."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from jax_mpk.runtime.compilations import compile_once
from jax_mpk.runtime.headers import kernel_headers
from jax_mpk.runtime.linker import Linker, find_linker
from jax_mpk.runtime.nvrtc import load_nvrtc

_OPTIONS = ("-std=c++17", "--fmad=false", "-default-device", "--ptxas-options=-v")
_REGISTERS_PER_SM = 65_536
_MOST_REGISTERS = 255  # of one thread


@dataclass(frozen=True)
class CudaBinary:
    """A compiled kernel, with the assembler's report on it."""

    cubin: bytes = field(repr=False)
    log: str = field(repr=False)
    registers: int
    spill_bytes: int  # stores and loads together, with the registers that a linked routine saves
    stack_bytes: int


def compile_cuda(source: str, arch: int) -> CudaBinary:
    """Compiles `source` for compute capability `arch`, as in 90, through the cache. Needs no GPU."""
    log, cubin = log_and_cubin(source, arch)

    def figures(pattern: str) -> list[int]:
        found = [int(number) for number in re.findall(pattern, log)]
        if not found:
            raise RuntimeError(f"NVRTC reported no kernel in the source. Its log:\n{log}")
        return found

    return CudaBinary(
        cubin,
        log,
        registers=max(figures(r"[Uu]sed (\d+) registers")),
        spill_bytes=sum(figures(r"(\d+) bytes spill (?:stores|loads)")),
        stack_bytes=max(figures(r"(\d+) (?:bytes stack frame|stack,)")),
    )


def log_and_cubin(source: str, arch: int) -> tuple[str, bytes]:
    """As `compile_cuda`, for a caller that must not depend on the wording of the assembler's report."""
    nvrtc = load_nvrtc()
    name = "sm_90a" if arch == 90 else f"sm_{arch}"  # which has wgmma
    options = [f"--gpu-architecture={name}", *_OPTIONS]
    if nvrtc.version >= (12, 9):
        options.append("--no-cache")  # NVRTC's own starts the driver, and its hits have no report
    identity = f"NVRTC {nvrtc.version} {nvrtc.file_bytes} {options}"
    linker = find_linker() if _constant(source, "Units") > 1 else None

    def build() -> bytes:
        if linker:
            return b"\0".join(_compile_in_units(source, name, options, linker))
        return b"\0".join(nvrtc.compile(source, kernel_headers(), options))

    packed = compile_once(f"{identity} nvJitLink {linker.version}" if linker else identity, source, build)
    log, _, cubin = packed.partition(b"\0")
    return log.decode(errors="replace"), cubin


def _compile_in_units(source: str, arch: str, options: list[str], linker: Linker) -> tuple[bytes, bytes]:
    # A routine that is compiled apart does not see the kernel's launch bounds.
    threads = 32 * (_constant(source, "Warps") + _constant(source, "LoaderWarps"))
    registers = min(_REGISTERS_PER_SM // threads // 8 * 8, _MOST_REGISTERS)
    options, headers = (
        [*options, "--relocatable-device-code=true", f"--maxrregcount={registers}"],
        kernel_headers(),
    )

    def compile_unit(unit: int) -> tuple[bytes, bytes]:
        return load_nvrtc().compile(source, headers, [*options, f"-DMPK_UNIT={unit}"])

    with ThreadPoolExecutor() as pool:
        logs, objects = zip(*pool.map(compile_unit, range(1 + _constant(source, "Units"))), strict=True)
    report, cubin = linker.link(objects, arch)
    return b"".join([*logs, report]), cubin


def _constant(source: str, name: str) -> int:
    found = re.search(rf"^constexpr int k{name} = (\d+);$", source, re.MULTILINE)
    return int(found[1]) if found else 0


def nvrtc_version() -> str:
    """As in "13.0"."""
    major, minor = load_nvrtc().version
    return f"{major}.{minor}"
