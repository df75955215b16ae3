"""Stages a jaxpr into the current trace: as one kernel, or with `fallback` as kernels between XLA's work."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from jax_mpk.api.jaxprs import Environment, Values, assemble, bind, evaluate, has_nested, is_foldable
from jax_mpk.api.partition import VIEWS, Segment, partition
from jax_mpk.api.primitive import bind_kernel
from jax_mpk.compiler.importer import require_supported, unsupported_reason
from jax_mpk.compiler.importer.compat import open_jaxpr, scan_counts
from jax_mpk.compiler.importer.sources import is_library_function
from jax_mpk.compiler.importer.steps import CALLS
from jax_mpk.compiler.target import Target
from jax_mpk.errors import UnsupportedError

# A scan over stacked weights is unrolled up to this length, because XLA would copy each layer's slice.
_LONGEST_UNROLLED_SCAN = 256


def stage(jaxpr: ClosedJaxpr, args: Values, target: Target | None, fallback: bool) -> list[Any]:
    """The outputs of `jaxpr`, which closes over no tracer."""
    if not fallback and is_one_shard_map(jaxpr):
        return evaluate(jaxpr, args, functools.partial(_enter_shard_map, target))
    try:
        require_supported(jaxpr, fallback=fallback)
    except UnsupportedError:
        if not fallback:
            raise
    else:
        return bind_kernel(args, jaxpr, target, fallback)
    return _Fallback(target).run(jaxpr, *args)


def _is_supported(eqn: Any) -> bool:
    return unsupported_reason(eqn) is None


def _spans_devices(eqn: Any) -> bool:
    return eqn.primitive.name == "shard_map" and eqn.params["mesh"].size > 1


def is_one_shard_map(jaxpr: Any) -> bool:
    """Whether it computes nothing around a `shard_map` over several devices."""
    work = list(islice((eqn for eqn in _inlined(jaxpr) if eqn.primitive.name not in VIEWS), 2))
    return len(work) == 1 and _spans_devices(work[0])


def _inlined(jaxpr: Any) -> Iterator[Any]:
    for eqn in open_jaxpr(jaxpr)[0].eqns:
        name = eqn.primitive.name
        yield from _inlined(eqn.params[CALLS[name]]) if name in CALLS else [eqn]


def _enter_shard_map(target: Target | None, eqn: Any, inputs: Values) -> Values:
    if (name := eqn.primitive.name) in CALLS:
        return evaluate(eqn.params[CALLS[name]], inputs, functools.partial(_enter_shard_map, target))
    if name != "shard_map":
        return bind(eqn, inputs)
    inner, consts = open_jaxpr(eqn.params["jaxpr"])
    # What the body closes over has become an operand. As a constant again, the compiler can fold it.
    given = zip(inner.invars, inputs, eqn.params["in_specs"], strict=True)
    whole = {var: x for var, x, spec in given if is_foldable(x) and all(axis is None for axis in spec)}
    invars = [var for var in inner.invars if var not in whole]
    body = assemble(
        inner, dict(zip(inner.constvars, consts, strict=True)) | whole, invars, inner.eqns, inner.outvars
    )

    def kernel(*shards: Any) -> Values:
        operands = [x for var, x in zip(inner.invars, shards, strict=True) if var not in whole]
        return stage(body, operands, target, fallback=False)

    return same_shard_map(eqn, kernel, inputs)


def same_shard_map(eqn: Any, body: Callable[..., Values], inputs: Values) -> Values:
    """The same `shard_map` around another body."""
    return jax.shard_map(
        lambda *shards: tuple(body(*shards)),
        mesh=eqn.params["mesh"],
        in_specs=eqn.params["in_specs"],
        out_specs=eqn.params["out_specs"],
        axis_names=eqn.params["newly_manual_axes"],
        check_vma=eqn.params["check_vma"],
    )(*inputs)


def _open(eqn: Any, inputs: Values) -> Values:
    """Inlines the wrappers around what is unsupported, so that kernels can reach across their edges."""
    name = eqn.primitive.name
    if name in CALLS and not _is_supported(eqn):
        callee = eqn.params[CALLS[name]]
        if not is_library_function(open_jaxpr(callee)[0]):
            return evaluate(callee, inputs, _open)
        return evaluate(callee, inputs, lambda inner, x: _open(inner.replace(source_info=eqn.source_info), x))
    if name == "scan" and _scans_layers(eqn) and not _is_supported(eqn):
        return _unroll(eqn, inputs)
    return bind(eqn, inputs)


def _scans_layers(eqn: Any) -> bool:
    stacked = eqn.invars[sum(scan_counts(eqn.params)) :]
    return 0 < eqn.params["length"] <= _LONGEST_UNROLLED_SCAN and any(var.aval.ndim >= 3 for var in stacked)


def _unroll(eqn: Any, inputs: Values) -> Values:
    fixed, carried = scan_counts(eqn.params)
    consts, carry, xs = inputs[:fixed], inputs[fixed : fixed + carried], inputs[fixed + carried :]
    ys = {}
    for trip in range(eqn.params["length"])[:: -1 if eqn.params["reverse"] else 1]:
        rows = [jax.lax.index_in_dim(x, trip, keepdims=False) for x in xs]
        outputs = evaluate(eqn.params["jaxpr"], [*consts, *carry, *rows], _open)
        carry, ys[trip] = outputs[:carried], outputs[carried:]
    return [*carry, *(jnp.stack(rows) for rows in zip(*(ys[trip] for trip in sorted(ys)), strict=True))]


@dataclass(frozen=True)
class _Fallback:
    target: Target | None

    def run(self, closed: Any, *args: Any) -> list[Any]:
        opened = jax.make_jaxpr(lambda *args: evaluate(closed, args, _open))(*args)
        jaxpr, values = open_jaxpr(opened)[0], Environment(opened, args)
        # Around a shard_map, arrays lie on several devices. The kernels go inside it.
        is_supported = (lambda _: False) if has_nested(opened, _spans_devices) else _is_supported
        segments = partition(jaxpr.eqns, jaxpr.outvars, is_supported)
        for segment in segments:
            if segment.is_kernel:
                self._run_kernel(jaxpr, segment, values)
            else:
                for eqn in segment.eqns:
                    values.write(eqn.outvars, self._run_in_xla(eqn, values.read(eqn.invars)))
        return values.read(jaxpr.outvars)

    def _run_kernel(self, jaxpr: Any, segment: Segment, values: Environment) -> None:
        inputs, constvars = segment.inputs(), set(jaxpr.constvars)
        consts = {var: values[var] for var in inputs if var in constvars and is_foldable(values[var])}
        invars = [var for var in inputs if var not in consts]
        kernel = assemble(jaxpr, consts, invars, segment.eqns, segment.outputs)
        require_supported(kernel)  # each equation passed, but their number is limited too
        values.write(segment.outputs, bind_kernel(values.read(invars), kernel, self.target, fallback=True))

    def _run_in_xla(self, eqn: Any, inputs: Values) -> Values:
        """Control flow stays in XLA, with kernels in its bodies."""
        name, params = eqn.primitive.name, eqn.params
        if name == "scan":
            return bind(eqn, inputs, jaxpr=self._rewrite(params["jaxpr"]))
        if name == "while":
            return bind(eqn, inputs, body_jaxpr=self._rewrite(params["body_jaxpr"]))
        if name == "cond":
            return bind(eqn, inputs, branches=tuple(map(self._rewrite, params["branches"])))
        if name == "shard_map":
            return same_shard_map(eqn, functools.partial(self.run, params["jaxpr"]), inputs)
        return bind(eqn, inputs)

    def _rewrite(self, body: ClosedJaxpr) -> ClosedJaxpr:
        return jax.make_jaxpr(functools.partial(self.run, body))(*body.in_avals)
