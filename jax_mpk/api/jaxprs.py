"""Building and evaluating jaxprs, in the ways that work on every supported version of jax."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params

from jax_mpk.compiler.importer.compat import open_jaxpr

# Closed-over arrays up to this size stay in the jaxpr, where the compiler can fold them.
_LARGEST_KEPT_BYTES = 256 * 1024

Values = Sequence[Any]


def assemble(
    like: Any, consts: Mapping[Any, Any], invars: Values, eqns: Values, outvars: Values
) -> ClosedJaxpr:
    """A jaxpr made from parts of the jaxpr `like`."""
    effects = frozenset().union(*(eqn.effects for eqn in eqns))
    debug_info = open_jaxpr(like)[0].debug_info.with_unknown_names()
    return ClosedJaxpr(Jaxpr(list(consts), invars, outvars, eqns, effects, debug_info), list(consts.values()))


def is_foldable(const: Any) -> bool:
    """Whether a closed-over value may stay inside a kernel's jaxpr."""
    return not isinstance(const, jax.core.Tracer | jax.Ref) and size_in_bytes(const) <= _LARGEST_KEPT_BYTES


def size_in_bytes(array: Any) -> int:
    aval = jax.typeof(array)
    return int(aval.size * aval.dtype.itemsize)


def hoist_consts(closed: ClosedJaxpr) -> tuple[ClosedJaxpr, list[Any]]:
    """Turns the tracers and large arrays that a jaxpr closes over into its first arguments."""
    jaxpr, consts = open_jaxpr(closed)
    kept: dict[Any, Any] = {}
    hoisted: dict[Any, Any] = {}
    for var, const in zip(jaxpr.constvars, consts, strict=True):
        (kept if is_foldable(const) else hoisted)[var] = const
    if not hoisted:
        return closed, []
    return assemble(jaxpr, kept, [*hoisted, *jaxpr.invars], jaxpr.eqns, jaxpr.outvars), list(hoisted.values())


def nested_consts(closed: Any) -> Iterator[Any]:
    """The arrays that a jaxpr, or any jaxpr that it calls, closes over."""
    jaxpr, consts = open_jaxpr(closed)
    yield from consts
    for eqn in jaxpr.eqns:
        for param in eqn.params.values():
            for callee in param if isinstance(param, tuple) else (param,):
                if isinstance(callee, Jaxpr | ClosedJaxpr):
                    yield from nested_consts(callee)


def nested_equations(closed: Any) -> Iterator[Any]:
    """Those at any depth."""
    for eqn in open_jaxpr(closed)[0].eqns:
        yield eqn
        for callee in jaxprs_in_params(eqn.params):
            yield from nested_equations(callee)


def has_nested(closed: Any, wanted: Callable[[Any], bool]) -> bool:
    return any(map(wanted, nested_equations(closed)))


def at_line_of(eqn: Any) -> AbstractContextManager[None]:
    """What is traced meanwhile gets the equation's source line."""
    name_stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    return source_info_util.user_context(eqn.source_info.traceback, name_stack=name_stack)


def bind(eqn: Any, inputs: Values, **new_params: Any) -> Values:
    """Applies an equation's primitive again, keeping its source line."""
    with at_line_of(eqn), eqn.ctx.manager:
        outputs = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params | new_params))
    return outputs if eqn.primitive.multiple_results else [outputs]


class Environment(dict[Any, Any]):
    """The values of a jaxpr's variables."""

    def __init__(self, closed: Any, args: Values) -> None:
        jaxpr, consts = open_jaxpr(closed)
        self.write(jaxpr.constvars, consts)
        self.write(jaxpr.invars, args)

    def read(self, atoms: Values) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else self[atom] for atom in atoms]

    def write(self, variables: Values, values: Values) -> None:
        self.update(zip(variables, values, strict=True))


def evaluate(closed: Any, args: Values, apply: Callable[[Any, Values], Values] = bind) -> list[Any]:
    """Runs a jaxpr, calling `apply(eqn, inputs)` for each equation."""
    jaxpr, values = open_jaxpr(closed)[0], Environment(closed, args)
    for eqn in jaxpr.eqns:
        values.write(eqn.outvars, apply(eqn, values.read(eqn.invars)))
    return values.read(jaxpr.outvars)
