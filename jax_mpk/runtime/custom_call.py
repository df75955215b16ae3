"""Turns a Program into one XLA custom call, which holds its binary."""

import functools
import hashlib
import json
import platform
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_mpk import _native
from jax_mpk.compiler.importer.compat import register_cpu_types_at_once
from jax_mpk.compiler.program import Program
from jax_mpk.runtime.cpu_compiler import compile_cpu
from jax_mpk.runtime.cuda_compiler import log_and_cubin
from jax_mpk.runtime.faults import check_at_exit, publish_options

CALL_NAME = "jax_mpk_step"
# On GPUs, a step that exchanges values has other handlers, since it must stay out of XLA's graphs.
RANKS_CALL_NAME = f"{CALL_NAME}_with_ranks"

_registration = threading.Lock()
_registered = False


@dataclass(frozen=True)
class Step:
    """What the call needs of a Program. JAX's caches keep it, so it compares by value and holds no array."""

    source: str = field(repr=False)
    labels: tuple[str, ...] = field(repr=False)
    arch: int
    workers: int
    threads: int
    shared_bytes: int
    arguments: int  # the operands that come before the constants
    results: tuple[jax.ShapeDtypeStruct, ...]  # the arena last
    aliases: tuple[tuple[int, int], ...]
    ranks: int
    mailbox_bytes: int

    @classmethod
    def of(cls, program: Program) -> "Step":
        return cls(
            program.source,
            tuple(program.labels),
            program.target.arch,
            program.workers,
            program.threads,
            program.shared_bytes,
            len(program.operands),
            tuple(result_types(program)),
            tuple(program.aliases.items()),
            program.ranks,
            program.mailbox_bytes,
        )


def register_handlers() -> None:
    """Registers the custom call with XLA. Only a process that runs an exported step must call this."""
    global _registered
    with _registration:
        if _registered:
            return
        publish_options()
        register_cpu_types_at_once()
        jax.ffi.register_ffi_type("jax_mpk.cpu_site", _native.cpu_site_type(), platform="cpu")
        jax.ffi.register_ffi_type("jax_mpk.cuda_site", _native.cuda_site_type(), platform="CUDA")
        jax.ffi.register_ffi_target(CALL_NAME, _native.cpu_handlers(), platform="cpu")
        jax.ffi.register_ffi_target(CALL_NAME, _native.cuda_handlers(), platform="CUDA")
        jax.ffi.register_ffi_target(RANKS_CALL_NAME, _native.cuda_rank_handlers(), platform="CUDA")
        check_at_exit()
        _registered = True


def call(program: Program, *args: Any) -> list[Any]:
    """Runs `program` on its jaxpr's flat arguments, and returns the jaxpr's outputs. Traceable.

    A PRNG key may be passed as it is. One that the step computes comes back as its key data.
    """
    return call_with_results(program, *args)[0]


def call_with_results(program: Program, *args: Any) -> tuple[list[Any], list[jax.Array]]:
    """As `call`, but returns the custom call's results too, less the arena."""
    results: list[jax.Array] = []
    if program.mesh_axes:
        args = *args, jax.lax.axis_index(program.mesh_axes)
    if program.results:
        register_handlers()
        operands = map(_key_data, operands_of(program, args, program.constants))
        results = list(_step_p.bind(*operands, step=Step.of(program)))
    return outputs_of(program, args, results), results


def operands_of(program: Program, args: Sequence[Any], constants: Sequence[Any]) -> list[Any]:
    """The custom call's operands, in order."""
    return [*(args[position] for position in program.operands), *constants]


def result_types(program: Program) -> list[jax.ShapeDtypeStruct]:
    """The custom call's results, the arena last."""
    return [*program.results, jax.ShapeDtypeStruct((program.arena_bytes,), np.uint8)]


def outputs_of(program: Program, args: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """The jaxpr's outputs, picked from its arguments and the custom call's results."""
    return [(results if kind == "result" else args)[position] for kind, position in program.outputs]


def attributes(step: Step, binary: bytes, machine: str = "") -> dict[str, Any]:
    """All that a handler needs to run the kernel. Exported steps store these: see ffi/step.h."""
    texts = {"labels": "\n".join(" ".join(label.split()) for label in step.labels), "machine": machine}
    numbers = {
        "contract": _native.LAUNCH_CONTRACT,
        "arch": int(step.arch),
        "workers": int(step.workers),
        "threads": int(step.threads),
        "shared_bytes": int(step.shared_bytes),
    }
    if step.mailbox_bytes:
        numbers |= {"ranks": step.ranks, "mailbox_bytes": step.mailbox_bytes}
    key = hashlib.sha256(json.dumps([texts, numbers]).encode() + binary).hexdigest()
    aliases = np.full(len(step.results), -1, np.int32)  # as in ffi/buffers.h
    for operand, result in step.aliases:
        aliases[result] = operand
    integers = {name: np.int32(number) for name, number in numbers.items()}
    return {"key": key, "binary": binary, "aliases": aliases, **texts, **integers}


def binary_of(step: Step, on_gpu: bool, portable: bool = False) -> bytes:
    if not on_gpu:
        return compile_cpu(step.source, portable)
    # A plan for the CPU has no cubin, and the handler refuses it.
    return log_and_cubin(step.source, step.arch)[1] if step.arch else b""


def _key_data(array: Any) -> Any:
    is_key = jax.dtypes.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key)
    return jax.random.key_data(array) if is_key else array


def _custom_call(name: str, step: Step, call_attributes: dict[str, Any], *operands: Any) -> list[Any]:
    # On a GPU, XLA folds a neighbouring slice or update into an FFI call, and then drops its aliases.
    # Barriers keep them apart, and are gone by the time that buffers are assigned.
    arguments = jax.lax.optimization_barrier(operands[: step.arguments])
    custom_call = jax.ffi.ffi_call(name, step.results, input_output_aliases=dict(step.aliases))
    *results, _ = custom_call(*arguments, *operands[step.arguments :], **call_attributes)
    return jax.lax.optimization_barrier(results)


def _abstract_results(*operands: Any, step: Step) -> list[Any]:
    """As jax types an FFI call, which depends on the mesh."""
    return list(jax.make_jaxpr(functools.partial(_custom_call, CALL_NAME, step, {}))(*operands).out_avals)


@functools.partial(jax.jit, static_argnames="step")
def _bind_under_jit(*operands: Any, step: Step) -> list[Any]:
    return _step_p.bind(*operands, step=step)


def _run(*operands: Any, step: Step) -> list[Any]:
    with jax.disable_jit(False):
        return _bind_under_jit(*operands, step=step)


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, step: Step, on_gpu: bool) -> Any:
    portable = ctx.module_context.lowering_parameters.for_export
    try:
        if on_gpu and not portable and jax.default_backend() == "gpu":  # the handler would, but after NVRTC
            peers = step.ranks if step.mailbox_bytes else 0
            _native.require_driver_for(len(operands) + len(step.results), peers)
        compiled = attributes(step, binary_of(step, on_gpu, portable), "" if on_gpu else platform.machine())
    except RuntimeError as error:
        raise jax.errors.JaxRuntimeError(f"jax_mpk: {error}") from None
    name = RANKS_CALL_NAME if on_gpu and step.mailbox_bytes else CALL_NAME
    return mlir.lower_fun(functools.partial(_custom_call, name, step, compiled))(ctx, *operands)


# The CPU back end runs a GPU's plans too, so only lowering knows which binary the call needs.
_step_p = Primitive(CALL_NAME)
_step_p.multiple_results = True
_step_p.def_abstract_eval(_abstract_results)
_step_p.def_impl(_run)
mlir.register_lowering(_step_p, functools.partial(_lower, on_gpu=False), platform="cpu")
mlir.register_lowering(_step_p, functools.partial(_lower, on_gpu=True), platform="cuda")
