"""Decides what can be imported, and says why not."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from jax_mpk.compiler.importer import rules as rules  # fills the table
from jax_mpk.compiler.importer.steps import Slot, Step, Trace, flatten_equation, flatten_jaxpr
from jax_mpk.compiler.importer.table import RULES, has_pairs, rule_for
from jax_mpk.compiler.limits import MAX_STEPS, require_buffers, require_equations
from jax_mpk.errors import UnsupportedError

_CURE = "Pass fallback=True to leave it to XLA, or move it out of the step."
_NO_RULE = {
    "while": "its trip count is known only at run time (a scan, or a fori_loop with constant bounds, works)",
    "scan": f"unrolled, it would pass the limit of {MAX_STEPS:,} equations in a program",
    "shard_map": "it spans several devices, and is not the whole step (call megakernel inside the shard_map)",
    "platform_dependent": "it has no branch for this platform, and no default",
    "platform_index": "it has no branch for this platform, and no default",
}
PLATFORMS = ("cpu", "cuda")
# What gives the same on 4-bit integers as on the bytes that hold them.
_MOVES = frozenset(
    {"reshape", "squeeze", "transpose", "broadcast_in_dim", "slice", "split", "unstack", "rev", "tile"}
    | {"concatenate", "stack", "pad", "gather", "dynamic_slice", "select_n"}
)
_WIDENS = frozenset({"convert_element_type", "dot_general", "ragged_dot_general"})


def unsupported_reason(eqn: Any) -> str | None:
    """None if `fallback` may put this equation, with all that it calls, into a kernel on every platform."""
    traces = _on_each_platform(partial(flatten_equation, eqn))
    return next(filter(None, (_first_refusal(trace.steps, fallback=True) for trace in traces)), None)


def require_supported(closed_jaxpr: Any, *, fallback: bool = False) -> None:
    """Raises UnsupportedError unless some platform can import the jaxpr.

    With `fallback` every platform must, and collectives are left to XLA.
    """
    traces = _on_each_platform(partial(flatten_jaxpr, closed_jaxpr))
    refusals = [_refusal(trace, fallback) for trace in traces]
    if any(refusals) if fallback else all(refusals):
        raise UnsupportedError(next(filter(None, refusals)))


def check(trace: Trace) -> None:
    """Raises UnsupportedError for the first live equation that cannot be imported, or for a limit."""
    if refusal := _refusal(trace):
        raise UnsupportedError(refusal)
    arguments, read = set(trace.arguments), {slot for step in trace.steps for slot in step.inputs}
    require_buffers(len(arguments & read) + sum(slot not in arguments for slot in trace.results))


def _on_each_platform(flatten: Callable[[str], Trace]) -> Iterator[Trace]:
    """Only lowering tells which platform a step is for."""
    for platform in PLATFORMS:
        yield (trace := flatten(platform))
        if not trace.depends_on_platform:
            return


def _refusal(trace: Trace, fallback: bool = False) -> str | None:
    if refusal := _first_refusal(trace.steps, fallback):
        return f"{refusal} {_CURE}"
    require_equations(len(trace.steps))
    for slot in trace.results:
        if (slot.type is None or slot.type.is_packed) and slot not in trace.arguments:
            return f"A megakernel cannot return {_types([slot])}. Move it out of the step."
    return None


def _first_refusal(steps: Iterable[Step], fallback: bool) -> str | None:
    for step in steps:
        if reason := "it spans several devices" if fallback and "ranks" in step.params else _reason(step):
            signature = f"({_types(step.inputs)}) -> ({_types(step.outputs)})"
            return f"A megakernel cannot run `{step.name}` {signature} at {step.source}: {reason}."
    return None


def _reason(step: Step) -> str | None:
    if step.name not in RULES:
        return _NO_RULE.get(step.name, "the compiler has no rule for this primitive")
    for slot in (*step.inputs, *step.outputs):
        if slot.type is None:
            return f"arrays of type {_types([slot])} are not supported"
    widens = step.name in _WIDENS and not _has_packed(step.outputs)
    unpacks = step.name == "bitcast_convert_type" and not _has_packed(step.inputs)
    if _has_packed([*step.inputs, *step.outputs]) and not (step.name in _MOVES or widens or unpacks):
        return "4-bit and exponent-only arrays can only be moved, multiplied as matrices, or widened"
    rule = rule_for(step)
    if rule.pairs == "refused" and has_pairs(step):
        return "it is not supported on complex numbers or PRNG keys"
    return rule.limit(step) if rule.limit else None


def _has_packed(slots: Iterable[Slot]) -> bool:
    return any(slot.type and slot.type.is_packed for slot in slots)


def _types(slots: Iterable[Slot]) -> str:
    names = [slot.aval.str_short() for slot in slots]
    return ", ".join(names if len(names) <= 8 else [*names[:8], "..."])
