"""Traces a user's step over flat lists of arrays, and refuses one that does not fit the contract."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh

from jax_mpk.api.jaxprs import evaluate, has_nested
from jax_mpk.api.unsharding import evaluate_unsharded, names_a_mesh
from jax_mpk.compiler.importer.constants import outside_any_trace
from jax_mpk.models.errors import first_line

from .capacity import room_of
from .ragged import is_ragged, with_vmap_rule

CONTRACT = "step(weights, cache, tokens, positions) -> (logits, cache)"


@dataclass(frozen=True)
class CacheLeaf:
    """One array of a cache, as it is before any token. A PRNG key is held as its bits."""

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    contents: bytes = field(repr=False)  # of one element, if all are alike
    key_kind: Any = None

    @staticmethod
    def of(path: str, leaf: Any) -> CacheLeaf:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return CacheLeaf(path, leaf.shape, leaf.dtype, bytes(leaf.dtype.itemsize))
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
            raise TypeError(f"The cache must hold only arrays, but cache{path} is a {type(leaf).__name__}.")
        kind = jax.random.key_impl(jnp.asarray(leaf)) if _is_key(leaf) else None
        held = np.asarray(_bits(leaf))
        held = held.astype(jax.dtypes.canonicalize_dtype(held.dtype), copy=False)
        flat = held.reshape(-1)
        return CacheLeaf(
            path, held.shape, held.dtype, (flat[:1] if (flat == flat[:1]).all() else flat).tobytes(), kind
        )

    def empty(self) -> jax.Array:
        values = np.frombuffer(self.contents, self.dtype)
        return (
            jnp.full(self.shape, values[0]) if len(values) == 1 else jnp.asarray(values.reshape(self.shape))
        )


@dataclass(frozen=True)
class FlatStep:
    """Those that are equal share their programs."""

    step: Callable[..., Any]
    weight_tree: Any
    weights: tuple[jax.ShapeDtypeStruct, ...]
    cache_tree: Any
    cache: tuple[CacheLeaf, ...]
    mesh: AbstractMesh  # that it was written for, which may be empty

    @property
    def dtype(self) -> np.dtype:
        """That of its largest floating weight."""
        floats = [weight for weight in self.weights if jnp.issubdtype(weight.dtype, jnp.floating)]
        wide = [weight for weight in floats if weight.dtype.itemsize > 1]
        return max(wide, key=lambda weight: weight.size).dtype if wide else np.dtype(np.float32)

    def vocabulary(self, count: int = 1) -> int:
        return int(_traced(self, count)[0].out_avals[0].shape[-1])

    @property
    def room(self) -> float:
        """The most tokens that it can take, as far as its trace shows."""
        return room_of(_traced(self, 1)[0], len(self.weights))

    def __call__(
        self, weights: Sequence[Any], cache: Sequence[Any], tokens: jax.Array, positions: jax.Array
    ) -> tuple[jax.Array, list[jax.Array]]:
        """For tokens and positions [T], the logits [T, V] and the new cache."""
        closed, is_rewritten = _traced(self, len(tokens))
        given = [*weights, *cache, tokens[None], positions[None]]
        logits, *cache = (
            evaluate_unsharded(closed, with_vmap_rule, *given) if is_rewritten else evaluate(closed, given)
        )
        return logits[0], cache


@functools.lru_cache(maxsize=64)
def _traced(flat: FlatStep, count: int) -> tuple[Any, bool]:
    def run(weights: list[Any], cache: list[Any], tokens: jax.Array, positions: jax.Array) -> list[Any]:
        cache = [
            jax.random.wrap_key_data(held, impl=leaf.key_kind) if leaf.key_kind else held
            for leaf, held in zip(flat.cache, cache, strict=True)
        ]
        try:
            given = flat.weight_tree.unflatten(weights), flat.cache_tree.unflatten(cache)
            returned = flat.step(*given, tokens, positions)
        except Exception as error:
            raise _refusal(count, f"it raised {type(error).__name__}: {first_line(error)}") from error
        return _checked(flat, count, returned)

    cache = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in flat.cache]
    fed = [jax.ShapeDtypeStruct((1, count), np.int32)] * 2
    # As for any float32 model here, since XLA would round to TensorFloat-32 in prefill.
    precision = "highest" if flat.dtype == np.float32 else None

    def trace() -> Any:
        with jax.sharding.use_abstract_mesh(flat.mesh), jax.default_matmul_precision(precision):
            return jax.make_jaxpr(run)(list(flat.weights), cache, *fed)

    closed = outside_any_trace(trace)  # or a step might see its caller's `with mesh:` on one thread alone
    return closed, names_a_mesh(closed) or has_nested(closed, is_ragged)


def _checked(flat: FlatStep, count: int, returned: Any) -> list[Any]:
    if not (isinstance(returned, tuple | list) and len(returned) == 2):
        raise _refusal(count, f"it returned {_described(returned)}, and not a pair")
    logits, cache = returned
    fits = getattr(logits, "ndim", 0) == 3 and logits.shape[:2] == (1, count)
    if not (fits and jnp.issubdtype(logits.dtype, jnp.floating)):
        raise _refusal(count, f"its logits are {_described(logits)}, and not floats [1, {count}, vocabulary]")
    found = dict(leaves_by_path(cache))
    if changed := sorted(found.keys() ^ {leaf.path for leaf in flat.cache}):
        kind = "has a new" if changed[0] in found else "lacks the"
        raise _refusal(count, f"the cache that it returned {kind} array cache{changed[0]}")
    arrays = [jnp.asarray(_bits(found[leaf.path])) for leaf in flat.cache]
    for leaf, array in zip(flat.cache, arrays, strict=True):
        if (array.shape, array.dtype) != (leaf.shape, leaf.dtype):
            problem = f"it returned cache{leaf.path} as {_described(array)}, and was given {_described(leaf)}"
            raise _refusal(count, problem)
    return [logits, *arrays]


def leaves_by_path(tree: Any) -> list[tuple[str, Any]]:
    """A path says nothing of its nodes' types, so a frozen dictionary may come back as a plain one."""
    return [
        ("".join(f"/{jax.tree_util.keystr((key,), simple=True)}" for key in path), leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]


def _refusal(count: int, problem: str) -> TypeError:
    cure = " If it takes only one token at a time, pass chunks=False." if count > 1 else ""
    return TypeError(f"Expected {CONTRACT}, but for tokens and positions [1, {count}] {problem}.{cure}")


def _described(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype}{list(value.shape)}"
    return f"a {type(value).__name__}" + (f" of {len(value)}" if isinstance(value, tuple | list) else "")


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _bits(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf
