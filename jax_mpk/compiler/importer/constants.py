"""Turns the arrays that a step closes over into values."""

import math
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np

from jax_mpk.compiler.formats.tables import LONGEST_TABLE, Table
from jax_mpk.compiler.importer.values import (
    U8,
    ArrayType,
    Value,
    axis_indices,
    axis_vars,
    index_value,
    nibble_of,
    power_of_two,
)
from jax_mpk.compiler.ir.dtypes import BOOL, is_float, is_integer
from jax_mpk.compiler.ir.expr import Expr, const, load
from jax_mpk.compiler.ir.graph import GraphBuilder, Input
from jax_mpk.compiler.ir.index import ZERO, constant, flatten, unflatten

# Constants of up to this many elements are read on the host, and merged by content.
SMALL = 1024
# An arange over a cache's slots is longer than that, and still worth recognising.
_LONGEST_RAMP = 1 << 18

T = TypeVar("T")


def outside_any_trace(work: Callable[[], T]) -> T:
    """jax keeps its traces and meshes for each thread, so a new thread has none."""
    x64, device = jax.config.jax_enable_x64, jax.config.jax_default_device  # type: ignore[attr-defined]

    def run() -> T:
        with jax.enable_x64(x64), jax.default_device(device):
            return work()

    with ThreadPoolExecutor(1, threading.current_thread().name) as thread:  # whose work this is
        return thread.submit(run).result()


def is_key(aval: Any) -> bool:
    return bool(jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key))


def is_readable(array: Any) -> bool:
    return array is not None and not isinstance(array, jax.core.Tracer)


def input_value(graph: GraphBuilder, node: Input, kind: ArrayType) -> Value:
    indices = axis_indices(kind.shape)
    if kind.is_packed:
        node, position = (
            replace(node, dtype=U8) if is_float(kind.dtype) else node,
            flatten(indices, kind.shape),
        )
        if kind.has_nibbles:
            number = nibble_of(load(node, unflatten(position // 2, node.shape)), position % 2, kind.dtype)
        else:
            number = power_of_two(load(node, indices))
        return Value(
            kind.shape, kind.dtype, graph.map(axis_vars(kind.shape), number, kind.dtype, node.source)
        )
    if not kind.is_pair:
        return Value(kind.shape, kind.dtype, load(node, indices))
    return Value(kind.shape, kind.dtype, load(node, (*indices, ZERO)), load(node, (*indices, constant(1))))


def identity_of(array: Any) -> Hashable:
    """The same for two uses of one array, while it lives. jax wraps a NumPy array anew at each use."""
    return (array.ctypes.data, array.strides) if isinstance(array, np.ndarray) else id(array)


def is_small(array: Any, kind: ArrayType) -> bool:
    return is_readable(array) and math.prod(kind.shape) <= SMALL


def on_host(array: Any, aval: Any) -> np.ndarray:
    if is_key(aval):
        return outside_any_trace(lambda: np.asarray(jax.random.key_data(array)))
    return np.asarray(array).astype(aval.dtype)


def may_be_formula(array: Any, kind: ArrayType) -> bool:
    """Whether an array is worth reading, to see if it is uniform or a ramp."""
    is_discrete = not kind.is_pair and not kind.is_packed and (is_integer(kind.dtype) or kind.dtype == BOOL)
    size = math.prod(kind.shape)
    is_cheap = isinstance(array, np.ndarray) or size == max(kind.shape, default=1)
    return is_discrete and is_readable(array) and is_cheap and size <= _LONGEST_RAMP


class Constants:
    """Adds each distinct array to the graph once."""

    def __init__(self, graph: GraphBuilder) -> None:
        self._graph = graph
        self._values: dict[Hashable, Value] = {}
        self._seen: list[Any] = []  # an identity is only unique while its owner lives

    def value(self, array: Any, aval: Any, kind: ArrayType, inline_scalar: bool = True) -> Value:
        if is_small(array, kind):
            host = on_host(array, aval)
            if host.size == 1 and inline_scalar and not _has_payload(host):
                return _scalar(host.reshape(()), kind)
            return self._merged(host.tobytes(), host, kind)
        self._seen.append(array)
        return self._merged(identity_of(array), array, kind)

    def _merged(self, identity: Hashable, array: Any, kind: ArrayType) -> Value:
        if (identity, kind) not in self._values:
            if expr := _as_formula(array, kind):
                value = Value(kind.shape, kind.dtype, expr)
            else:
                node = self._graph.constant(array, kind.stored_shape, kind.dtype)
                if (
                    is_small(array, kind)
                    and 1 < node.size <= LONGEST_TABLE
                    and not (kind.is_pair or kind.is_packed)
                ):
                    node = Table.of(node, array)
                value = input_value(self._graph, node, kind)
            self._values[identity, kind] = value
        return self._values[identity, kind]


def _has_payload(host: np.ndarray) -> bool:
    """Whether a scalar is a NaN other than the usual one, whose bits a literal might lose."""
    return bool(host != host) and host.tobytes() != np.asarray(np.nan).astype(host.dtype).tobytes()


def _scalar(host: np.ndarray, kind: ArrayType) -> Value:
    if kind.is_pair:
        return Value(kind.shape, kind.dtype, const(host.real, kind.dtype), const(host.imag, kind.dtype))
    return Value(kind.shape, kind.dtype, const(host, kind.dtype))


def _as_formula(array: Any, kind: ArrayType) -> Expr | None:
    """The expression for integers that are uniform, or affine in their indices."""
    if not may_be_formula(array, kind):
        return None
    host = np.asarray(array)
    first = host.flat[0]
    if (host == first).all():
        return const(first, kind.dtype)
    if kind.dtype == BOOL or max(-int(host.min()), int(host.max())) >= 2**31 - 1:
        return None
    index = constant(int(first))
    for axis, position in enumerate(axis_indices(kind.shape)):
        if position.terms:
            strides: np.ndarray = np.diff(host.astype(np.int64), axis=axis)
            if (strides != strides.flat[0]).any():
                return None
            index += position * int(strides.flat[0])
    return index_value(index, kind.dtype)
