"""Runs the tensor IR on NumPy, and checks the IR's invariants as it goes."""

import jax
import numpy as np

from jax_mpk.compiler.importer import import_jaxpr
from jax_mpk.compiler.ir.dtypes import BOOL, compute_type
from jax_mpk.compiler.ir.graph import Input, Reduce, Result, Sorted, axes, topological
from jax_mpk.compiler.ir.index import Clamp, Div, Var
from jax_mpk.compiler.ir.rewrite import loads
from support.comparison import to_host
from support.scalar_ops import FUNCTIONS, cast


def grid(variables):
    """Each variable's values, along an axis of its own."""
    return dict(zip(variables, np.indices([var.size for var in variables], sparse=True), strict=True))


class Evaluator:
    """Evaluates expressions at every setting of `variables`."""

    def __init__(self, variables, arrays=None):
        self.shape = tuple(var.size for var in variables)
        self._grid, self._arrays, self._done = grid(variables), arrays or {}, {}

    def index(self, index):
        total = np.asarray(index.offset + sum(self._atom(atom) * scale for atom, scale in index.terms))
        assert index.lo <= total.min() and total.max() <= index.hi, f"{index} leaves its stated bounds"
        return total

    def _atom(self, atom):
        if isinstance(atom, Var):
            return self._grid[atom]
        if isinstance(atom, Clamp):
            value = self(atom.value)
            assert value.dtype.kind in "iu"
            signed = np.minimum(value, 2**62) if value.dtype == np.uint64 else value
            return np.clip(signed.astype(np.int64), atom.lo, atom.hi)
        assert atom.base.lo >= 0, f"{atom} may divide a negative number"
        base = self.index(atom.base)
        return base // atom.by if isinstance(atom, Div) else base % atom.by

    def __call__(self, expr):
        if expr not in self._done:
            with np.errstate(all="ignore"):
                self._done[expr] = np.asarray(self._evaluate(expr)).astype(expr.dtype)
        return self._done[expr]

    def _evaluate(self, expr):
        args, indices = [self(arg) for arg in expr.args], [self.index(index) for index in expr.indices]
        match expr.op:
            case "const":
                return np.frombuffer(expr.attr, expr.dtype)[0]
            case "undefined":
                return np.nan if expr.dtype.kind == "f" else 77
            case "index":
                limits = np.iinfo(expr.dtype)
                assert limits.min <= expr.indices[0].lo and expr.indices[0].hi <= limits.max, expr
                return indices[0]
            case "within":
                return (indices[0] >= 0) & (indices[0] < expr.attr)
            case "load":
                along = zip(expr.indices, expr.attr.shape, strict=True)
                assert all(index.lo >= 0 and index.hi < size for index, size in along), f"{expr} may overrun"
                return self._arrays[expr.attr][tuple(indices)]
            case "select":
                assert args[0].dtype == BOOL and args[1].dtype == args[2].dtype == expr.dtype, expr
                return np.where(*args)
            case "round":
                assert args[0].dtype == np.float32, expr
                return args[0].astype(expr.attr)
            case "cast":
                return cast(args[0], expr.dtype)
            case "bitcast":
                return args[0].view(expr.dtype)
        assert len({arg.dtype for arg in args}) == 1, f"{expr} mixes types"
        return FUNCTIONS[expr.op](*args)


def nodes_of(graph):
    """The nodes that the results need, each after its operands."""
    values = [result.value for result in graph.results if isinstance(result, Result)]
    return topological(access.attr for access in loads(*values))


def _stored(array, node):
    host = to_host(array)
    return np.stack([host.real, host.imag], -1) if host.dtype.kind == "c" else host.astype(node.dtype)


def _compute(body, shape, dtype, arrays, op=None, over=()):
    assert body.dtype == compute_type(dtype), f"{body} is not of type {dtype}"
    evaluate = Evaluator([*axes(shape), *over], arrays)
    values = np.broadcast_to(evaluate(body), evaluate.shape)
    if op is None:
        return values
    with np.errstate(all="ignore"):
        return FUNCTIONS[op].reduce(values, tuple(range(len(shape), values.ndim)), body.dtype)


def _sort(node, arrays):
    *rows, rank = axes(node.shape)
    evaluate = Evaluator([*rows, *node.over], arrays)
    keys = np.broadcast_to(evaluate(node.body), evaluate.shape).reshape(*node.shape[:-1], -1)
    kept = np.sort(keys)[..., node.first : node.first + rank.size]
    is_padding = kept[..., 1:] == np.iinfo(node.dtype).max
    assert ((kept[..., :-1] < kept[..., 1:]) | is_padding).all(), f"{node} has equal keys"
    return kept


def run_graph(graph, arguments):
    """The results as a list. No node is rounded, which is the most precision that a back end may keep."""
    arrays = {}
    for node in nodes_of(graph):
        if isinstance(node, Input):
            arrays[node] = _stored((arguments if node.is_argument else graph.constants)[node.position], node)
            assert arrays[node].shape == node.shape
        elif isinstance(node, Sorted):
            arrays[node] = _sort(node, arrays)
        else:
            reduction = (node.op, node.over) if isinstance(node, Reduce) else ()
            arrays[node] = _compute(node.body, node.shape, node.dtype, arrays, *reduction)

    def finish(result):
        if isinstance(result, int):
            return to_host(arguments[result])
        if 0 in result.shape:
            return np.zeros(result.declared.shape, result.declared.dtype)
        with np.errstate(all="ignore"):
            stored = _compute(result.value, result.shape, result.dtype, arrays).astype(
                result.dtype, order="C"
            )
        return stored.view(result.declared.dtype).reshape(result.declared.shape)

    return [finish(result) for result in graph.results]


def graph_of(fn, *args):
    return import_jaxpr(jax.make_jaxpr(fn)(*args))


def interpreted(fn):
    """`fn`, run by importing it. PRNG keys come back as their data."""

    def run(*args):
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        leaves = [
            leaf if hasattr(leaf, "dtype") else jax.numpy.asarray(leaf) for leaf in jax.tree.leaves(args)
        ]
        return jax.tree.unflatten(jax.tree.structure(shapes), run_graph(import_jaxpr(jaxpr), leaves))

    return run
