"""`convert`: from a Flax module to a pure step over two flat lists of arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Method = str | Callable[..., Any] | None
# Takes the weights and the cache as pytrees, then the call's arguments. Gives the output and the new cache.
Apply = Callable[[Any, Any, Sequence[Any], Mapping[str, Any]], tuple[Any, Any]]


class Converted(NamedTuple):
    """`output, cache = step(weights, cache, *args, **kwargs)` calls the module."""

    step: Callable[..., tuple[Any, list[jax.Array]]]
    weights: list[Any]
    cache: list[Any]


def convert(
    module: Any, variables: Mapping[str, Any] | None = None, *, method: Method = None, cache: Any = None
) -> Converted:
    """Gives a Flax module's pure step, its weights and its cache, flattened once.

    The weights are the module's own arrays. The cache is a copy, so that it can be donated.

    Args:
        module: An NNX module, or a Linen module.
        variables: For Linen, the collections that `init` gave.
        method: The method to call, by name, or a function that takes the module first. By default
            the module itself is called.
        cache: The state that a step changes. For NNX a filter, by default `nnx.Cache` and the state of
            random streams. For Linen a collection's name or several, by default "cache".
    """
    from flax import linen, nnx  # slow to import, and plain JAX does not need it

    if isinstance(module, linen.Module):
        if variables is None:
            raise TypeError("A Linen module holds no arrays. Call convert(module, variables).")
        apply, weights, state = _split_linen(module, variables, method, "cache" if cache is None else cache)
    elif isinstance(module, nnx.Module):
        if variables is not None:
            raise TypeError("An NNX module holds its own arrays. Call convert(module).")
        apply, weights, state = _split_nnx(
            module, method, (nnx.Cache, nnx.RngState) if cache is None else cache
        )
    else:
        raise TypeError(
            f"convert takes an NNX or Linen module, not {type(module).__name__}. "
            "A plain function needs no conversion: pass it to megakernel."
        )

    weight_leaves, weight_tree = jax.tree.flatten(weights)
    cache_leaves, cache_tree = jax.tree.flatten(state)
    cache_paths = _paths(state)

    def step(
        weights: Sequence[Any], cache: Sequence[Any], /, *args: Any, **kwargs: Any
    ) -> tuple[Any, list[Any]]:
        output, updated = apply(
            jax.tree.unflatten(weight_tree, weights), jax.tree.unflatten(cache_tree, cache), args, kwargs
        )
        if changed := sorted(set(cache_paths).symmetric_difference(_paths(updated))):
            raise ValueError(
                f"The step adds or removes cache entries: {', '.join(changed)}. "
                "Initialise the whole cache before convert."
            )
        return output, jax.tree.leaves(updated)

    return Converted(
        step,
        [jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in weight_leaves],
        [leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jnp.array(leaf) for leaf in cache_leaves],
    )


def _paths(tree: Any) -> list[str]:
    return [
        jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in jax.tree.leaves_with_path(tree)
    ]


def _split_linen(
    module: Any, variables: Mapping[str, Any], method: Method, cache: str | Sequence[str]
) -> tuple[Apply, Any, Any]:
    mutable = [cache] if isinstance(cache, str) else list(cache)

    def apply(weights: Any, state: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        output, updated = module.apply(weights | state, *args, method=method, mutable=mutable, **kwargs)
        return output, dict(updated)

    weights = {name: arrays for name, arrays in variables.items() if name not in mutable}
    return apply, weights, {name: arrays for name, arrays in variables.items() if name in mutable}


def _split_nnx(module: Any, method: Method, cache: Any) -> tuple[Apply, Any, Any]:
    from flax import nnx

    graph, *states = nnx.split(module, cache, ...)

    def others(model: Any) -> dict[str, Any]:
        """The state that is neither cache nor parameter, which a step must leave alone."""
        state = nnx.state(model, nnx.Not(nnx.Any(cache, nnx.Param, nnx.Intermediate)))
        return dict(zip(_paths(state), jax.tree.leaves(state), strict=True))

    def apply(weights: Any, state: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        model = nnx.merge(graph, weights, state, copy=True)
        before = others(model)
        if callable(method):
            output = method(model, *args, **kwargs)
        else:
            output = getattr(model, method or "__call__")(*args, **kwargs)
        if changed := [path for path, array in others(model).items() if array is not before.get(path)]:
            raise ValueError(
                f"The step assigns to {', '.join(changed)}, which would be lost because it is not in the "
                "cache. Make it an nnx.Cache, or pass convert a filter that takes it, as in "
                "cache=(nnx.Cache, ItsType)."
            )
        return output, nnx.state(model, cache)

    return apply, states[1], states[0]
