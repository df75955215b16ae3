"""Finds how many tokens a step has room for. JAX would clamp an index beyond that, and say nothing.

It follows the integers that count tokens: the positions, and the cache's cursors. One that is wrapped, as
in a ring buffer, or changed in any other way is followed no further.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from jax.extend import core

from jax_mpk.compiler.importer.compat import open_jaxpr
from jax_mpk.compiler.importer.steps import CALLS

# "sign" is the test for a negative index, and "counted" a counter after something was added to it.
Kind = Literal["fixed", "counter", "counted", "sign", "other"]

_COUNTERS = ("counter", "counted")
_MOVES = {"broadcast_in_dim", "convert_element_type", "copy", "reshape", "slice", "squeeze", "transpose"}
_MOVES |= {"concatenate", "unstack"}
_CALLEES = CALLS | {"scan": "jaxpr"}


def room_of(closed: Any, weights: int) -> float:
    """For a step's jaxpr: from so many weights, a cache, tokens and positions, to logits and a cache."""
    cache = open_jaxpr(closed)[0].invars[weights:-2]
    cursors = {at for at, var in enumerate(cache) if np.issubdtype(var.aval.dtype, np.integer)}
    while True:
        given: list[Kind] = ["counter" if at in cursors else "other" for at in range(len(cache))]
        others: list[Kind] = ["other"]
        _, *returned = _follow(closed, [*others * weights, *given, "other", "counter"], sizes := list[int]())
        if (counting := {at for at in cursors if returned[at] == "counted"}) == cursors:
            return min(sizes, default=math.inf)
        cursors = counting


def _follow(closed: Any, given: Sequence[Kind], sizes: list[int]) -> list[Kind]:
    """Appends the length of each axis that a counter indexes."""
    jaxpr = open_jaxpr(closed)[0]
    kinds = dict(zip(jaxpr.invars, given, strict=True))

    def read(atoms: Sequence[Any]) -> list[Kind]:
        return ["fixed" if isinstance(atom, core.Literal) else kinds.get(atom, "fixed") for atom in atoms]

    for eqn in jaxpr.eqns:
        inputs, name = read(eqn.invars), eqn.primitive.name
        sizes += _indexed(eqn, [kind in _COUNTERS for kind in inputs])
        if name in _CALLEES:
            outputs = _follow(eqn.params[_CALLEES[name]], inputs, sizes)
            if name == "scan":  # whose carry may change from turn to turn
                outputs = ["other" if kind == "fixed" else kind for kind in outputs]
        else:
            outputs = [_result(eqn, inputs)] * len(eqn.outvars)
        kinds.update(zip(eqn.outvars, outputs, strict=True))
    return read(jaxpr.outvars)


def _result(eqn: Any, inputs: Sequence[Kind]) -> Kind:
    name, varying = eqn.primitive.name, [kind for kind in inputs if kind != "fixed"]
    literals = [atom.val for atom in eqn.invars if isinstance(atom, core.Literal)]
    if not varying:
        return "fixed"
    if name == "select_n" and inputs[0] == "sign":
        return inputs[1]
    if len(varying) > 1 or varying[0] not in _COUNTERS:
        return "other"
    if name == "lt" and literals == [0]:
        return "sign"
    if name == "add" and all(np.all(literal >= 0) for literal in literals):
        return "counted"
    return varying[0] if name in _MOVES else "other"


def _indexed(eqn: Any, counts: Sequence[bool]) -> list[int]:
    name = eqn.primitive.name
    if name in ("dynamic_slice", "dynamic_update_slice"):
        shape = eqn.invars[0].aval.shape
        return [
            size
            for size, is_counter in zip(shape, counts[len(counts) - len(shape) :], strict=True)
            if is_counter
        ]
    if name in ("gather", "scatter") and counts[1]:
        numbers = eqn.params["dimension_numbers"]
        axes = numbers.start_index_map if name == "gather" else numbers.scatter_dims_to_operand_dims
        return [max(eqn.invars[0].aval.shape[axis] for axis in axes)] if axes else []
    return []
