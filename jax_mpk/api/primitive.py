"""The `megakernel` primitive. It holds a jaxpr, and is compiled when it is lowered for a platform."""

import functools
import math
import threading
import warnings
import weakref
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import mlir

from jax_mpk import runtime
from jax_mpk.compiler.program import Program
from jax_mpk.compiler.target import Target
from jax_mpk.errors import UnsupportedError
from jax_mpk.runtime.devices import host_target
from jax_mpk.runtime.plans import cached_program

# Parameters: `jaxpr`, which the compiler supports; `target`, or None for the local device; and
# `fallback`, for the transforms that trace the jaxpr anew.
megakernel_p = Primitive("megakernel")
megakernel_p.multiple_results = True

_planning = threading.RLock()
_plans: weakref.WeakKeyDictionary[ClosedJaxpr, dict[Target, Program]] = weakref.WeakKeyDictionary()


def plan(jaxpr: ClosedJaxpr, target: Target) -> Program:
    """Compiles a jaxpr, or finds its plan on disk, once for each target."""
    with _planning:
        programs = _plans.setdefault(jaxpr, {})
        if target not in programs:
            programs[target] = cached_program(jaxpr, target)
            for message in programs[target].warnings[:1]:
                warnings.warn(message, stacklevel=1)
        return programs[target]


@megakernel_p.def_abstract_eval
def _result_types(*_: Any, jaxpr: ClosedJaxpr, **__: Any) -> list[Any]:
    return list(jaxpr.out_avals)


@functools.partial(jax.jit, static_argnames=("jaxpr", "target", "fallback"))
def _bind_under_jit(*args: Any, **params: Any) -> list[Any]:
    return list(megakernel_p.bind(*args, **params))


@megakernel_p.def_impl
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
    _require_one_device(ctx.module_context.axis_context)
    program = plan(jaxpr, _target_for(platform, target))
    # A key is its uint32 data by now, so the results need no wrapping.
    return mlir.lower_fun(lambda *operands: runtime.call(program, *operands), multiple_results=True)(
        ctx, *args
    )


def _target_for(platform: str, target: Target | None) -> Target:
    if platform == "cpu":
        return target or host_target()
    target = target or runtime.local_target()
    if target.platform != "cuda":
        raise UnsupportedError(
            "This megakernel is being compiled for a GPU, but its target is the CPU. "
            "Name the card, as in target='h100', or put the arguments on the CPU."
        )
    return target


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
            "operand onto each. Call the megakernel inside jax.shard_map, over all the axes of the mesh, "
            "with fallback=True if the step has collectives."
        )


def _refuse_platform(ctx: mlir.LoweringRuleContext, *_: Any, **__: Any) -> Any:
    platforms = ", ".join(ctx.platforms or ctx.module_context.platforms)
    raise UnsupportedError(f"A megakernel runs on an NVIDIA GPU or a CPU, not on {platforms}.")


mlir.register_lowering(megakernel_p, _refuse_platform)
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(megakernel_p, functools.partial(_lower, platform=_platform), platform=_platform)
