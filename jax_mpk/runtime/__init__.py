"""The Python side of the FFI handlers: calling a compiled step, and the toolchain behind it."""

from jax_mpk.runtime.cache import cache_folder, cache_get, cache_put
from jax_mpk.runtime.compilations import compilation_count
from jax_mpk.runtime.cpu_compiler import cpu_compiler_version
from jax_mpk.runtime.cuda_compiler import CudaBinary, compile_cuda, nvrtc_version
from jax_mpk.runtime.custom_call import CALL_NAME, RANKS_CALL_NAME, call, call_with_results, register_handlers
from jax_mpk.runtime.devices import driver_version, local_target, resolve_target
from jax_mpk.runtime.faults import check, fault_count, options
from jax_mpk.runtime.headers import kernel_headers

__all__ = [
    "CALL_NAME",
    "RANKS_CALL_NAME",
    "CudaBinary",
    "cache_folder",
    "cache_get",
    "cache_put",
    "call",
    "call_with_results",
    "check",
    "compilation_count",
    "compile_cuda",
    "cpu_compiler_version",
    "driver_version",
    "fault_count",
    "kernel_headers",
    "local_target",
    "nvrtc_version",
    "options",
    "register_handlers",
    "resolve_target",
]
