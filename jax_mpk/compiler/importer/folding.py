"""Has XLA evaluate small float work that depends on no argument.

One ulp in a rotary frequency is a visible error at a late position, so such values must have the
very bits that XLA gives them. Everything exact (views, integers, selects, conversions) stays symbolic.
"""

import hashlib
import math
import threading
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mpk.compiler.importer.constants import SMALL, is_key, is_readable, outside_any_trace
from jax_mpk.compiler.importer.ranks import COLLECTIVES
from jax_mpk.compiler.importer.steps import Slot, Step, Trace, live_steps
from jax_mpk.compiler.importer.table import rule_for

_MAX_REMEMBERED = 4096
_remembered: dict[tuple[Any, ...], np.ndarray] = {}
_lock = threading.Lock()


def fold_constants(trace: Trace) -> set[Slot]:
    """Gives folded slots their arrays, and drops their steps.

    Returns those that were computed from a table. Each layer may have its own value of such a slot.
    """
    makers = _constant_steps(trace.steps)
    folded = {step for step in makers.values() if _rounds(step)}
    if not folded:
        return set()
    trace.steps = live_steps([step for step in trace.steps if step not in folded], trace.results)
    used = dict.fromkeys([slot for step in trace.steps for slot in step.inputs] + trace.results)
    wanted = [slot for slot in used if makers.get(slot) in folded]
    work = live_steps(list(dict.fromkeys(makers.values())), wanted)
    digests, from_tables = _describe(work)
    setting = (jax.default_backend(), jax.config.jax_default_device)  # type: ignore[attr-defined]
    with _lock:
        if len(_remembered) > _MAX_REMEMBERED:
            _remembered.clear()
        missing = {digests[slot]: slot for slot in wanted if (digests[slot], setting) not in _remembered}
        if missing:
            arrays = outside_any_trace(lambda: _evaluate(work, list(missing.values())))
            _remembered.update({(key, setting): array for key, array in zip(missing, arrays, strict=True)})
        for slot in wanted:
            slot.array = _remembered[digests[slot], setting]
    return from_tables


def _is_small(slot: Slot) -> bool:
    return 0 < math.prod(slot.aval.shape) <= SMALL and not is_key(slot.aval)


def _constant_steps(steps: Sequence[Step]) -> dict[Slot, Step]:
    """The step that makes each slot that XLA could fold."""
    makers: dict[Slot, Step] = {}
    for step in steps:
        if (
            all(slot in makers or is_readable(slot.array) for slot in step.inputs)
            and all(map(_is_small, (*step.inputs, *step.outputs)))
            # These depend on a mesh or on a setting that the evaluation does not have.
            and not (step.name in COLLECTIVES or step.name.startswith("random_"))
        ):
            makers.update(dict.fromkeys(step.outputs, step))
    return makers


def _rounds(step: Step) -> bool:
    return rule_for(step).rounds and jnp.issubdtype(step.outputs[0].aval.dtype, jnp.inexact)


def _host(slot: Slot) -> np.ndarray:
    return np.asarray(slot.array).astype(slot.aval.dtype)


def _unsharded(params: dict[str, Any]) -> dict[str, Any]:
    return {name: None if name.endswith("sharding") else value for name, value in params.items()}


def _describe(steps: Sequence[Step]) -> tuple[dict[Slot, bytes], set[Slot]]:
    """A digest of how each slot is computed, and the slots that read an array or a scan's rows."""
    digests: dict[Slot, bytes] = {}
    from_tables: set[Slot] = set()
    for step in steps:
        digest = hashlib.blake2b(repr((step.name, _unsharded(step.params))).encode())
        for slot in step.inputs:
            if slot not in digests:
                host = _host(slot)
                digests[slot] = hashlib.blake2b(
                    f"{host.dtype}{host.shape}".encode() + host.tobytes()
                ).digest()
                from_tables.update([slot] if host.size > 1 else [])
            digest.update(digests[slot])
        digests.update({slot: digest.digest() + n.to_bytes(4) for n, slot in enumerate(step.outputs)})
        if step.name == "unstack" or not from_tables.isdisjoint(step.inputs):
            from_tables.update(step.outputs)
    return digests, from_tables


def _bind(step: Step, operands: Sequence[Any]) -> Sequence[Any]:
    if step.eqn is not None:
        results = step.eqn.primitive.bind(*operands, **_unsharded(step.params))
        return results if step.eqn.primitive.multiple_results else [results]
    if step.name == "optimization_barrier":
        return jax.lax.optimization_barrier(list(operands))
    if step.name == "unstack":
        return jnp.unstack(operands[0])
    return [jnp.stack(operands) if step.name == "stack" else jax.lax.select_n(*operands)]


def _evaluate(steps: Sequence[Step], wanted: Sequence[Slot]) -> list[np.ndarray]:
    def constants() -> list[Any]:
        arrays: dict[Slot, Any] = {}
        for step in live_steps(steps, wanted):
            operands = [arrays[slot] if slot in arrays else _host(slot) for slot in step.inputs]
            arrays.update(zip(step.outputs, _bind(step, operands), strict=True))
        return [arrays[slot] for slot in wanted]

    return [np.asarray(array) for array in jax.jit(constants)()]
