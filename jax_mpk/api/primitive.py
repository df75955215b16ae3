"""The `megakernel` primitive. It holds a jaxpr, and is compiled when it is lowered for a platform."""

import functools
import math
import threading
import warnings
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import mlir

from jax_mpk import runtime
from jax_mpk.api.jaxprs import nested_equations
from jax_mpk.api.meshes import SELF_TESTED, require_one_process, require_working_exchange
from jax_mpk.compiler.importer.compat import require_devices_when_lowering
from jax_mpk.compiler.importer.support import PLATFORMS
from jax_mpk.compiler.program import Program
from jax_mpk.compiler.target import Target
from jax_mpk.errors import UnsupportedError
from jax_mpk.runtime.custom_call import Step, binary_of
from jax_mpk.runtime.devices import device_target, host_target, platform_of
from jax_mpk.runtime.plans import cached_program

# Parameters: `jaxpr`, which the compiler supports; `target`, or None for the device that it runs on; and
# `fallback`, for the transforms that trace the jaxpr anew. Only the second primitive learns its device
# from jax, which forbids that on an abstract mesh.
PRIMITIVES = _on_a_mesh_p, _on_a_device_p = Primitive("megakernel"), Primitive("megakernel")
require_devices_when_lowering(_on_a_device_p)

_plans: weakref.WeakKeyDictionary[ClosedJaxpr, tuple[threading.RLock, dict[tuple[Target, str], Program]]] = (
    weakref.WeakKeyDictionary()
)


def bind_kernel(args: Sequence[Any], jaxpr: ClosedJaxpr, target: Target | None, fallback: bool) -> list[Any]:
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(arg).sharding.mesh for arg in args)]
    primitive = _on_a_device_p if target is None and all(mesh.empty for mesh in meshes) else _on_a_mesh_p
    return list(primitive.bind(*args, jaxpr=jaxpr, target=target, fallback=fallback))


def plan(jaxpr: ClosedJaxpr, target: Target, platform: str, apart: bool = False) -> Program:
    """Compiles a jaxpr, or finds its plan on disk, once for each target."""
    planning, programs = _plans.setdefault(jaxpr, (threading.RLock(), {}))
    with planning:
        if (target, platform) not in programs:
            program = programs[target, platform] = cached_program(jaxpr, target, platform, apart)
            for message in program.warnings[:1]:
                warnings.warn(message, stacklevel=1)
        return programs[target, platform]


def compile_kernels(caller: Any) -> None:
    """Those of a jaxpr, for the default device, and with little use of the GIL. Lowering then finds them."""
    here = runtime.local_target()
    with ThreadPoolExecutor() as compilers:
        for eqn in nested_equations(caller):
            if eqn.primitive in PRIMITIVES:
                program = plan(eqn.params["jaxpr"], eqn.params["target"] or here, here.platform, apart=True)
                # Lowering reports a failure.
                compilers.submit(binary_of, Step.of(program), on_gpu=here.platform == "cuda")


def _result_types(*_: Any, jaxpr: ClosedJaxpr, **__: Any) -> list[Any]:
    return list(jaxpr.out_avals)


@functools.partial(jax.jit, static_argnames=("jaxpr", "target", "fallback"))
def _bind_under_jit(*args: Any, **params: Any) -> list[Any]:
    return bind_kernel(args, **params)


def _run(*args: Any, **params: Any) -> list[Any]:
    with jax.disable_jit(False):
        return _bind_under_jit(*args, **params)


def _lower(
    ctx: mlir.LoweringRuleContext,
    *args: Any,
    platform: str,
    jaxpr: ClosedJaxpr,
    target: Target | None,
    fallback: bool,
) -> Any:
    context = ctx.module_context.axis_context
    _require_one_device(context)
    program = plan(jaxpr, _target_for(platform, target, context), platform)
    if program.ranks > 1:
        _require_linked_devices(ctx, program.ranks, platform)
    # A key is its uint32 data by now, so the results need no wrapping.
    return mlir.lower_fun(lambda *operands: runtime.call(program, *operands), multiple_results=True)(
        ctx, *args
    )


def _target_for(platform: str, target: Target | None, context: Any) -> Target:
    if platform == "cpu":
        return target or host_target()
    if target is None:
        device = _device_of(context)
        target = device_target(device) if device and device.platform != "cpu" else runtime.local_target()
    if target.platform != "cuda":
        raise UnsupportedError(
            "This megakernel is being compiled for a GPU, but its target is the CPU. "
            "Name the card, as in target='h100', or put the arguments on the CPU."
        )
    return target


def _devices_of(context: Any) -> list[Any]:
    """Those that the computation runs on, if jax says."""
    if isinstance(context, mlir.SPMDAxisContext):
        return list(context.mesh.devices.flat) if isinstance(context.mesh, jax.sharding.Mesh) else []
    return list(getattr(context, "device_assignment", None) or [])


def _device_of(context: Any) -> Any:
    """This process's own come first."""
    return min(
        _devices_of(context), key=lambda device: device.process_index != jax.process_index(), default=None
    )


def _require_linked_devices(ctx: mlir.LoweringRuleContext, ranks: int, platform: str) -> None:
    devices = _devices_of(ctx.module_context.axis_context)
    require_one_process(devices, ranks)
    if platform in SELF_TESTED and not ctx.module_context.lowering_parameters.for_export:
        here = [device for device in jax.local_devices() if platform_of(device) == platform]
        # Others are only described, for compiling ahead of time. An abstract mesh is known by its size alone.
        if len(used := [device for device in here if device in devices or not devices]) == ranks:
            require_working_exchange(used)


def _require_one_device(context: Any) -> None:
    if isinstance(context, mlir.SPMDAxisContext):
        devices = math.prod(
            size for axis, size in context.mesh.shape.items() if axis not in context.manual_axes
        )
    else:
        devices = getattr(context, "num_devices", 1)
    if devices > 1:
        raise UnsupportedError(
            f"A megakernel runs on one device, and this computation spans {devices}: XLA would gather every "
            "operand onto each. Call the megakernel inside jax.shard_map, over all the axes of the mesh."
        )


def _refuse_platform(ctx: mlir.LoweringRuleContext, *_: Any, **__: Any) -> Any:
    platforms = ", ".join(ctx.platforms or ctx.module_context.platforms)
    raise UnsupportedError(f"A megakernel runs on an NVIDIA GPU or a CPU, not on {platforms}.")


for _primitive in PRIMITIVES:
    _primitive.multiple_results = True
    _primitive.def_abstract_eval(_result_types)
    _primitive.def_impl(_run)
    mlir.register_lowering(_primitive, _refuse_platform)
    for _platform in PLATFORMS:
        mlir.register_lowering(_primitive, functools.partial(_lower, platform=_platform), platform=_platform)
